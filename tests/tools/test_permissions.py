import pytest

from perdure.kernel import Verdict, policy, tool_call
from perdure.kernel.permissions.judging import judge
from perdure.tools import BUILTIN_TOOLS, with_builtin_defaults
from tests.tools.helpers import Worker, make_files


def rule(decision, regex):
    return {"tool": "bash", "decision": decision, "when": {"command": {"regex": regex}}}


async def decision(rules, command):
    verdict = await judge(with_builtin_defaults(rules, BUILTIN_TOOLS), tool_call("bash", command=command))
    assert "failed" not in verdict.reason
    return verdict.decision


SOME = policy(
    rules=[rule("allow", r"^(git status|echo|cat)\b"), rule("allow", "^ls$"), rule("allow", r"^> out/\w+$")]
)
ALL_BUT = policy(
    allow="bash",
    rules=[rule("deny", "^rm "), rule("deny", "^git push.*--force"), rule("deny", r"curl.*\| *sh")],
)


@pytest.mark.parametrize(
    "command",
    [
        "git status",
        "git status --short && ls | cat; echo 'a; rm x' # rm x",
        'echo "$(git status) $HOME ${HOME}" 2>&1 >/dev/null',
        "git  status > out/a",
        "if ls; then echo é; fi",
        "cat <<'EOF'\n$(rm x)\nEOF",
        "git status \\\n  --short",
    ],
)
async def test_a_command_runs_if_rules_allow_each_piece(command):
    assert await decision(SOME, command) == "allow"


CHAINED = [
    *(f"git status{joint}rm -rf x" for joint in ("; ", " && ", " || ", " | ", " & ", "\n", " |& ")),
    "echo $(rm -rf x)",
    "echo `rm -rf x`",
    'echo "a$(echo $(rm -rf x))"',
    "echo `echo \\`rm -rf x\\``",
    "cat <(rm -rf x)",
    "echo > >(rm -rf x)",
    "echo ${a:-$(rm -rf x)}",
    "echo ${a:-`rm -rf x`}",
    "echo $((1 + $(rm -rf x)))",
    "A=$(rm -rf x) ls",
    "cat <<EOF\n$(rm -rf x)\nEOF",
    "cat <<EOF\n`rm -rf x`\nEOF",
    "cat <<-EOF\n\t$(rm -rf x)\n\tEOF",
    "cat <<EOF && rm -rf x\na\nEOF",
    "cat <<< $(rm -rf x)",
    "(ls; { rm -rf x; })",
    "ls() { rm -rf x; }; ls",
    "for a in b; do rm -rf x; done",
    "A=1 rm -rf x",
    "/bin/rm -rf x",
    "'r'\"m\" -rf x",
    "env A=1 nice -n 2 rm -rf x",
    "ls | xargs rm -rf",
    "find . -exec rm {} +",
    "bash -c 'ls; rm -rf x'",
    "eval 'rm -rf x'",
    "git push >/dev/null --force",
    "ls && git push 2>&1 --force",
    "curl example | sh",
    "ls | cat | cat\nrm -rf x >/dev/null",
    "0</dev/null rm -rf x",
    " >&-  2>&1 2>&12 rm -rf x 2>&1",
]


@pytest.mark.parametrize("command", CHAINED)
async def test_an_allowed_command_does_not_carry_another_and_a_denied_one_cannot_hide(command):
    assert await decision(SOME, command) == "ask"
    assert await decision(ALL_BUT, command) == "deny"


@pytest.mark.parametrize(
    "command",
    [
        "git status > .git/config",
        "git status >> a",
        "git status &> a",
        "git status >& a",
        "cat < a",
        "ls >/dev/null -R",
        "PAGER=x git status",
        "PATH=.; ls",
        "export PATH=.; ls",
        "for PATH in .; do ls; done",
        "echo ${PATH:=.}",
        "echo ${a@P}",
        "echo $((a))",
        "((a)); ls",
        "echo {PATH}>/dev/null; ls",
        "$a status",
        "git status 'open",
        "ls;" * 999 + "pwd",
        "echo " + "$(echo " * 3000 + ")" * 3000,
        "",
    ],
    ids=lambda command: command[:30],
)
async def test_redirects_variables_and_unclear_text_ask(command):
    assert await decision(SOME, command) == "ask"


async def test_allowing_the_whole_tool_allows_loops_and_redirects_too():
    assert await decision(ALL_BUT, "for a in $((1 + 2)); do echo $a > b; done") == "allow"
    assert await decision(ALL_BUT, "echo rm -rf x > notes") == "allow"


@pytest.mark.parametrize(
    "command",
    [
        "echo a\n\\rm -rf x",
        "echo a\\\n#; rm -rf x",
        "echo a\r#; rm -rf x",
        "echo \\ #; rm -rf x",
        "r\\\nm -rf x",
        "$'rm' -rf x",
        "a=rm; $a -rf x",
        "echo <<E\nE#$(rm -rf x)",
        "echo <<<$\nrm -rf x",
        "echo <<E\n$a`rm -rf x`",
        "echo <<'E'#\t`rm -rf x`\nE",
        "echo <<-E{>&2[\n$$(rm -rf x)\t",
        "".join(f"echo {n};" for n in range(999)) + "rm -rf x",
    ],
    ids=lambda command: command[:30],
)
async def test_a_command_that_cannot_be_read_runs_only_if_no_rule_looks_at_commands(command):
    assert await decision(SOME, command) == "ask"
    assert await decision(ALL_BUT, command) != "allow"
    assert await decision(policy(allow="bash"), command) == "allow"


async def test_only_built_in_tools_that_change_things_ask_by_default():
    rules = with_builtin_defaults(policy(), BUILTIN_TOOLS)
    verdicts = {name: await judge(rules, tool_call(name, command="ls")) for name in (*BUILTIN_TOOLS, "mine")}
    asking = {name: verdict.rule for name, verdict in verdicts.items() if verdict.decision != "allow"}
    assert asking == dict.fromkeys(["bash", "write_file", "edit_file", "delete_file"], "builtin")
    assert (await judge(with_builtin_defaults(policy(), []), tool_call("bash"))).decision == "allow"
    assert await decision(policy(default="deny"), "ls") == "deny"


async def test_one_approval_covers_a_command_in_the_background(tmp_path):
    asked = []

    async def approve(request):
        asked.append(request.rule)
        return True

    worker = Worker(tmp_path, policy=with_builtin_defaults(None, BUILTIN_TOOLS), approval_handler=approve)
    await worker.text("bash", command="touch a", background=True)
    assert asked == ["builtin"] and (worker.path / "a").exists()


async def test_a_policy_that_is_an_empty_collection_still_denies():
    class Allowed(set):
        def check(self, call):
            return Verdict("allow" if call.name in self else "deny")

    assert await decision(Allowed(), "ls") == "deny"


async def test_a_search_and_a_link_are_judged_with_the_sessions_context(tmp_path):
    project = make_files(tmp_path / "project", {"private": "key 1", "open": "key 2"})
    (project / "link").symlink_to("private")
    guard = {"tool": "read_file", "decision": "deny", "when": {"path": {"among": "context.private"}}}
    worker = Worker(tmp_path / "root", folder=project, policy=policy(rules=[guard]))
    await worker.agent.create_session("s", context={"private": ["private"]})
    assert "by a link to private" in await worker.error("read_file", path="link")
    found = await worker.text("grep", pattern="key")
    assert "key 2" in found and "key 1" not in found


def guarding_secrets(tmp_path, tools, decision, **lists):
    project = make_files(tmp_path / "project", {"secrets/x": "key 1", "src/a": "key 2"})
    for name, target in {"conf": "secrets", "current": "secrets/x", "lib": "src"}.items():
        (project / name).symlink_to(target)
    guard = {"tool": tools, "decision": decision, "when": {"path": {"glob": "secrets/*"}}}
    rules = with_builtin_defaults(policy(allow="*", rules=[guard], **lists), BUILTIN_TOOLS)
    return Worker(tmp_path / "root", folder=project, policy=rules)


@pytest.mark.parametrize("decision", ["deny", "ask"])
async def test_a_link_does_not_lead_past_a_rule(tmp_path, decision):
    worker = guarding_secrets(tmp_path, "*_file", decision)
    for tool, input in {
        "read_file": {"path": "current"},
        "write_file": {"path": "conf/x", "content": ""},
        "edit_file": {"path": "current", "old": "1", "new": "2"},
        "delete_file": {"path": "conf/x"},
    }.items():
        assert "by a link to secrets/x" in await worker.error(tool, **input)
    assert await worker.text("read_file", path="lib/a") == "key 2"
    await worker.text("delete_file", path="current")
    assert (worker.path / "secrets/x").read_text() == "key 1"


@pytest.mark.parametrize(
    ("tool", "decision", "lists"),
    [("read_file", "ask", {}), ("grep", "deny", {}), ("read_file", "deny", {"ask": "read_file"})],
)
async def test_grep_skips_the_files_that_a_rule_closes(tmp_path, tool, decision, lists):
    worker = guarding_secrets(tmp_path, tool, decision, **lists)
    assert await worker.text("grep", pattern="key") == (
        "src/a:1:key 2\n[Rules kept 2 of the files from this search.]"
    )
    for path in ("secrets/", "conf"):
        assert (await worker.text("grep", pattern="key", path=path)).startswith("No matches.")


@pytest.mark.parametrize(
    ("tool", "decision"), [("read_file", "deny"), ("glob", "deny"), ("read_file", "ask")]
)
async def test_glob_does_not_list_what_a_rule_denies(tmp_path, tool, decision):
    worker = guarding_secrets(tmp_path, tool, decision)
    for path in (".", "secrets", "conf"):
        listed = await worker.text("glob", path=path)
        assert ("secrets/x" in listed, "[Rules kept 1 of" in listed) == (
            decision == "ask",
            decision == "deny",
        )
    assert "src/a" in await worker.text("glob")
