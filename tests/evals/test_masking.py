"""Masking hides secrets and changes nothing else."""

import json

import pytest
from hypothesis import example, given, strategies as st

from perdure.evals import record_sessions
from perdure.evals.reports.masking import masked, masked_file
from tests.evals.results import Run
from tests.support.model_server import Call

MASK = "[redacted]"
KEY = "sk-" + "live0123456789abcdefghij"


@pytest.mark.parametrize(
    "code",
    [
        "token = make_token(user)",
        "self.password = hash_password(raw)",
        "api_key = os.environ['API_KEY']",
        "API_KEY = os.getenv('KEY')",
        "const token = await fetchToken();",
        "def login(password: str, token: Token) -> None:",
        "connect(user=user, password=pw, token=new_token)",
        "password = self.password",
        "secret = settings.SECRET_KEY",
        "if token==expected: pass",
        'url = "https://example.com/?token="+token',
        "tests/test_auth.py::test_token::test_expiry FAILED",
        "E   AssertionError: Invalid token: expired",
        "test_password: FAILED",
        "bypass = cached",
        '{\n  "max_tokens": 5,\n  "properties": {"token": {"type": "string"}}\n}',
    ],
)
def test_code_and_test_output_are_left_as_they_are(code):
    assert masked(code) == masked_file("a.py", code) == code


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ('password = "%s"', "hunter two"),
        ("token = make_token('%s')", KEY),
        ("token = %s", KEY),
        ("password = %s", "swordfish"),
        ("password: %s", "hunter2"),
        ("token: %s", "9f8e7d6c5b4a"),
        ("DB_PASSWORD=%s\nDEBUG=1", "my_secret"),
        ("TOKEN=%s", "abc"),
        ("login --password %s", "swordfish"),
        ("https://example.com/?token=%s&x=1", "abc"),
        ("postgres://token:%s@db/x", "abc"),
        ("Authorization: Bearer %s", "abc"),
        ('got {"amount":5,"token":"%s"}', "abc"),
        ('got "{\\"password\\": \\"%s\\"}"', "hunter two"),
        ('{\n  "a": 1.50,\n  "credentials": {"key": ["%s"]},\n  "b": "caf\\u00e9"\n}\n', "a b"),
    ],
)
def test_only_the_secret_is_masked(template, secret):
    assert masked(template % secret) == template % MASK


def test_in_source_code_only_strings_and_comments_hold_secrets():
    source = "password = p2\n# password = %s\nrun('password=%s')\n"
    assert masked_file("a.py", source % ("hunter2", "hunter2")) == source % (MASK, MASK)


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text('ab"\\:{ ', max_size=6),
        lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["a", "token", '"']), inner),
        max_leaves=8,
    )
)
@example([float("inf"), "a", float("-inf"), 1])
@example({"token": float("nan"), "a": "b"})
def test_json_in_text_is_masked_like_the_value_itself(value):
    assert json.dumps(json.loads(masked(json.dumps([value], indent=1)))) == json.dumps(masked([value]))


async def test_a_diff_keeps_its_code_and_its_real_counts_and_leaves_out_caches(shop, client, tmp_path):
    before = {"auth.py": "token = old_token(user)\n", ".env": "A=1\nPASSWORD=first1\n"}
    after = {
        "auth.py": "token = make_token(user)\n",
        ".env": "A=1\nPASSWORD=second2\n",
        "lex/token": "text\n",
    }
    written = after | {"__pycache__/auth.cpython-311.pyc": "x", ".pytest_cache/README.md": "x"}
    calls = [Call("write_file", {"path": path, "content": text}) for path, text in written.items()]
    name = shop.script(calls, "Done.")
    await client.create_session(name)
    await client.put_files(name, before)
    await client.send(name, session=name)

    run = Run(await record_sessions(client, [name], tmp_path))

    diff = run.file(name, "diff.json")
    assert diff["generatedFiles"] == after | {".env": f"A=1\nPASSWORD={MASK}\n"}
    assert diff["lineCounts"] == {".env": {"added": 1, "removed": 1}}
    assert "second2" not in "".join(run.texts.values())
