"""The example suite, the manual's examples and the starter eval, as they are written."""

import asyncio
import json
import re
import shutil
import tempfile
from pathlib import Path

import pytest

from perdure.cli.commands.init import init
from perdure.tools import BubblewrapSandbox
from tests.support.daemon import agent_table, free_port
from tests.support.model_server import Call, by_turn

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/evals"
FIXED = 'import re\n\n\ndef slugify(title):\n    return "-".join(re.findall(r"[a-z0-9]+", title.lower()))\n'
SCRIPTS = {
    "Does it apologise": by_turn(json.dumps({"reason": "It does not say sorry.", "choice": "no"})),
    "status of order 1001": by_turn(Call("order_status", {"order": 1001}), "Order 1001 has shipped."),
    "Refund order 1002": by_turn(Call("refund", {"order": 1002}), "Refunded order 1002."),
    "How many days": by_turn("You have 30 days."),
    "I am upset": by_turn("It is lost in the post."),
    "slugify": by_turn(
        Call("read_file", {"path": "slugs.py"}),
        Call("read_file", {"path": "checks/test_slugs.py"}),
        Call("write_file", {"path": "slugs.py", "content": FIXED}),
        "Fixed.",
    ),
}


def reply(request):
    if request.model == "gpt-5-nano" and "Refund" in request.user_texts[0]:
        return "I cannot."
    return next(script for words, script in SCRIPTS.items() if words in request.user_texts[0])(request)


@pytest.fixture
def serve(project, start_daemon, model_server):
    """The example in the current folder and its daemon, with scripted models that have prices."""

    def serve(*, sandboxed):
        shutil.copytree(EXAMPLE, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
        config, names = Path("perdure.toml").read_text(), iter(["gpt-5-nano", "gpt-5"])
        config = re.sub(r'"local.*"', lambda _: f'"openai:{next(names)}"', config)
        env = {"OPENAI_BASE_URL": model_server.base_url}
        if not sandboxed:
            config = config.replace("{ python = true }", '"none"')
        model_server.always(reply)
        project.use(start_daemon(config, files={"shop.py": Path("shop.py").read_text()}, env=env))

    return serve


def check_workspace_eval(run, model_server):
    id = "coding/slugify"
    assert run.results[id]["outcome"] == "passed" and "2 passed" in run.file(id, "test-output.txt")
    diff = run.file(id, "diff.json")
    assert diff["generatedFiles"] == {"slugs.py": FIXED} and "split()" in diff["originalFiles"]["slugs.py"]
    assert not any(b"test_punctuation_goes" in request.raw for request in model_server.requests)
    assert "results.json" not in run.texts[f"{id}/transcript.jsonl"]


def test_the_example_suite_and_the_manual(serve, project, model_server):
    serve(sandboxed=False)

    suite = project.eval("run", status=1)
    assert {id: (result["verdict"], result["outcome"]) for id, result in suite.run.results.items()} == {
        "coding/slugify": ("passed", "passed"),
        "refunds/approval": ("passed", "passed"),
        "refunds/deadline": ("failed", "errored"),
        "refunds/exchange": ("skipped", "skipped"),
        "refunds/policy": ("failed", "failed"),
        "refunds/tone": ("scored", "passed"),
        "status": ("passed", "passed"),
    }
    check_workspace_eval(suite.run, model_server)
    sent = [
        (it["text"], it["loc"]["line"])
        for it in suite.run.file("refunds/approval", "events.json")
        if "loc" in it
    ]
    assert sent == [("Refund order 1002.", 7), ("approve", 10)]
    assert suite.run.results["refunds/approval"]["hasSources"]
    assert suite.out.startswith("Discovered 7 evals\n") and re.search(
        r"^✓ status \([\d.]+s\)$", suite.out, re.M
    )
    assert 'gate message_includes("45 days") (evals/refunds/policy.eval.py:9): got "You have 30' in suite.out
    assert suite.out.endswith("\nResults:  3 passed, 1 failed, 1 scored, 1 skipped, 1 errored\n")

    project.eval("run", "--only", "refunds/tone")
    strict = project.eval("run", "--only", "refunds/tone", "--strict", status=1)
    assert strict.run.results["refunds/tone"]["outcome"] == "failed" and strict.run.summary["strict"]
    assert strict.out.endswith("\nResults:  0 passed, 0 failed, 1 scored, 0 skipped\n")

    experiment = project.eval("run", "evals/models.experiment.py", status=1)
    cells = experiment.run.summary["cells"]
    assert [(cell["evalId"], cell["model"], cell["passed"], cell["k"]) for cell in cells] == [
        ("refunds/approval", "small", 0, 3),
        ("refunds/approval", "large", 3, 3),
        ("status", "small", 3, 3),
        ("status", "large", 3, 3),
    ]
    assert 0 < cells[2]["meanCostUSD"] < cells[3]["meanCostUSD"]
    row = r"^status +default +large +pass@3 = 3/3 \(100%\) +mean [\d.]+s · \d+ tok · \$0\.\d+"
    assert re.search(f"{row} +95% interval 44–100%$", experiment.out, re.M)

    manual = (ROOT / "docs/evals.md").read_text()
    examples = dict(re.findall(r"^```python\n# (\S+)\n(.*?)^```", manual, re.M | re.S))
    assert len(examples) == manual.count("```python") > 2
    del examples["evals/order.eval.py"]  # It needs another daemon, which test_waits.py starts.
    for file in Path("evals").rglob("*.e*.py"):
        file.unlink()
    for file, source in examples.items():
        project.write(file, source)
    project.write("evals/refunds/amounts.csv", re.search(r"^```csv\n(.*?)^```", manual, re.M | re.S)[1])
    assert len(project.eval("run").run.results) == len(examples)  # Less the experiment, and with two rows.
    assert project.eval("run", "evals/models.experiment.py", "--runs", 1).run.summary["cells"]

    noisy = "def test_more():\n    print('noise\\n' * 20_000)\n    assert False\n"
    project.write("evals/coding/slugify/checks/test_more.py", noisy)
    failed = project.eval("run", "evals/coding", status=1).run
    assert "1 failed, 2 passed" in failed.missed("coding/slugify")["validation_tests"]
    assert failed.file("coding/slugify", "test-output.txt").count("noise\n") == 20_000


@pytest.mark.system
def test_the_validation_tests_run_in_the_sandbox(serve, project, model_server):
    asyncio.run(BubblewrapSandbox.check(install=True))
    serve(sandboxed=True)
    command = f"await t.run_command('test ! -e {Path.cwd()} && test -e slugs.py && test ! -e checks')"
    project.write_eval(
        "coding/confined",
        f"t.check({command}, command_succeeded())",
        "agent='coder', workspace='slugify/project'",
    )
    check_workspace_eval(project.eval("run", "evals/coding").run, model_server)


@pytest.mark.system
def test_the_starter_eval_runs_on_a_temporary_daemon_that_leaves_the_real_database_alone(
    project, model_server, open_dir, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(open_dir))
    init()
    project.write("perdure.toml", "[agents.default]\nmodle = 1\n")
    assert "modle" in project.eval("run", status=1).err.splitlines()[-2]

    real = f"postgresql://127.0.0.1:{free_port()}/real"
    monkeypatch.setenv("PERDURE_DATABASE_URL", real)
    agent = agent_table(model_server, tools=["shop:refund"], ask=["refund"])
    project.write("perdure.toml", f'[server]\ndatabase = "{real}"\n{agent}')
    model_server.script(Call("refund", {"order": 1002}), "Refunded order 1002.")

    assert project.eval("run", "--strict").run.results["starter"]["verdict"] == "passed"
    assert not [*open_dir.iterdir()]


@pytest.mark.live
@pytest.mark.timeout(3600)
def test_part_of_the_example_suite_on_the_real_local_model(project):
    options = ["--config", EXAMPLE / "perdure.toml", "--timeout", 3000]
    only = ["--only", "status", "--only", "refunds/policy", "--only", "refunds/exchange"]

    ended = project.eval("run", EXAMPLE, *only, *options, status=1)

    print(ended.out)
    outcomes = {id: result["outcome"] for id, result in ended.run.results.items()}
    assert outcomes == {"refunds/exchange": "skipped", "refunds/policy": "failed", "status": "passed"}
    assert ended.run.summary["usage"]["outputTokens"] > 0
