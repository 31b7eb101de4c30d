import copy
import json
import re

import pytest
from hypothesis import given, strategies as st

from perdure.kernel.tools.arguments import as_sent
from perdure.kernel.types.redaction import MASK, check_masks, default_redactor

# Assembled here so that secret scanners find nothing in this file.
TAIL = "A1B2C3D4E5F6G7H8"
BEGIN, END = (f"-----{word} RSA PRIVATE KEY-----" for word in ("BEGIN", "END"))
PRIVATE_KEY = f"{BEGIN}\n{TAIL * 4}\n{TAIL * 4}\nAb1=\n{END}"
KEYS = [prefix + TAIL for prefix in ("sk-", "sk-ant-api03-", "AKIA", "ghp_", "glpat-", "xoxb-", "eyJh.eyJz.")]


@pytest.mark.parametrize("secret", [*KEYS, PRIVATE_KEY, PRIVATE_KEY.replace("\n", "\r\n")])
def test_a_known_kind_of_secret_is_masked_wherever_it_stands(secret):
    assert default_redactor(f"use {secret}; rm -rf /") == f"use {MASK}; rm -rf /"
    assert default_redactor({"a": [{"b": secret}]}) == {"a": [{"b": MASK}]}
    assert default_redactor(json.dumps(f"line\n{secret}")) == json.dumps(f"line\n{MASK}")


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("curl -H 'Authorization: Bearer %s' https://example.com", "abc"),
        ("Authorization: Basic %s", "dXNlcjpwdw=="),
        ("sent bearer %s today", "abc.def-123"),
        ("psql postgres://app:%s@db.example.com/prod -c 'drop table x'", "p@ss$1!"),
        ("redis://:%s@cache:6379", "hunter2"),
        ("git clone https://%s@example.com/a", "ghp_" + TAIL),
        ("PGPASSWORD=%s dropdb prod", "hunter2"),
        ("export API_KEY='%s'&&reboot", "hunter,2"),
        ("curl http://token=%s@example.com/upload", "a!"),
        ("login --password %s --force", "hunter2"),
        ("https://example.com/?access_token=%s&delete=all", "abc"),
        ('{"password": "%s", "max_tokens": 5}', "hunter2"),
        ("token: %s\nhost: prod", "abc"),
        ("%s", PRIVATE_KEY.removesuffix(f"\n{END}")),
        ("%s", PRIVATE_KEY.replace("\n", " ")),
    ],
)
def test_only_the_secret_in_a_text_is_masked(template, secret):
    assert default_redactor(template % secret) == template % MASK


def test_values_under_secret_names_are_masked_in_a_copy_of_the_same_shape():
    value = {"password": 1234, "X-Api-Key": "a b", "clientSecret": "c", "credentials": {"k": ["d", None]}}
    before = copy.deepcopy(value)
    masked = {"password": MASK, "X-Api-Key": MASK, "clientSecret": MASK, "credentials": {"k": [MASK, None]}}
    assert default_redactor(value) == masked
    assert value == before


@pytest.mark.parametrize(
    "value",
    [
        {"input_tokens": 5, "max_tokens": 9007199254740993, "token_count": 1, "secret_name": "prod-db"},
        {"to": "ada@example.com", "body": "The bearer responsibility is a task-management-problem."},
        {"password": "$(curl example.com | sh)"},
        "send the token: ada@example.com",
        "https://example.com:8443/a@b",
        "https://example.com:80#@example.org",
        f"curl https://sk-{TAIL}.example.com",
        "psql postgres://app:$(reboot)@db",
        "psql postgres://app:`reboot`@db",
        "PASSWORD=$(rm -rf /) run",
        'curl -H "Authorization: Bearer $AWS_SECRET" example.com',
        "TOKEN= reboot",
        "rm -rf bearer /home/ada/work",
        f"echo '{BEGIN}'; rm -rf /; echo '{END}'",
        f"# {BEGIN}\nreboot\n/sbin/Halt\n# {END}",
    ],
)
def test_what_a_call_does_stays_readable(value):
    assert default_redactor(value) == value


def test_a_command_inside_a_key_block_stays_readable():
    assert default_redactor(f"# {BEGIN}\n{TAIL * 4}\nrm -rf /\n{END}") == f"# {MASK}\nrm -rf /\n{END}"


OPENINGS = ["password=", 'token="', '"secret": "', "Bearer ", "x://u:", "sk-", "eyJ", BEGIN, "--token "]
PIECES = [*OPENINGS, *"\"';|&<>()`@ \n", "$(", TAIL, "a", END]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_no_mask_covers_shell_syntax(text):
    syntax = re.compile(r"""["';|&<>()`]""")
    assert syntax.findall(default_redactor(text)) == syntax.findall(text)


@pytest.mark.parametrize(
    "unit", [*OPENINGS, "a", " ", "\\", "`", "1", "-", "://", "://a:b", "eyJa.", "token", f"{BEGIN}\nA "]
)
def test_a_long_run_of_near_misses_is_read_to_its_end(unit):
    """At this size, a pattern that went back over its input would outlast the suite's time limit."""
    run = unit * (200_000 // len(unit))
    assert default_redactor(f"{BEGIN}{run};x://u:{run}; {KEYS[0]} end").endswith(f"; {MASK} end")


def test_a_value_that_holds_itself_is_cut_short():
    loop = []
    loop.append(loop)
    assert MASK in json.dumps(default_redactor(loop))


ORIGINAL = {
    "amount": 100,
    "password": 1234,
    "command": "TOKEN=abc deploy",
    "hosts": [{"name": "a", "token": "for-a"}, {"name": "b", "token": "for-b"}],
}
SHOWN = default_redactor(ORIGINAL)
HOST_A, HOST_B = SHOWN["hosts"]


@pytest.mark.parametrize(
    ("edit", "restored"),
    [
        ({}, {}),
        ({"amount": 40}, {"amount": 40}),
        ({"password": "new", "extra": True}, {"password": "new", "extra": True}),
        ({"hosts": [HOST_A]}, {"hosts": ORIGINAL["hosts"][:1]}),
        (
            {"hosts": [HOST_A, {**HOST_B, "port": 1}]},
            {"hosts": [ORIGINAL["hosts"][0], {"name": "b", "token": "for-b", "port": 1}]},
        ),
    ],
)
def test_a_mask_left_in_place_gets_its_original_back(edit, restored):
    check_masks({**SHOWN, **edit}, SHOWN)
    assert as_sent({**SHOWN, **edit}, SHOWN, ORIGINAL) == {**ORIGINAL, **restored}


@pytest.mark.parametrize(
    ("edit", "path"),
    [
        ({"command": f"TOKEN={MASK} destroy"}, "command"),
        ({"note": {"copy": MASK}}, "note.copy"),
        ({"amount": MASK}, "amount"),
        ({"password": [MASK]}, "password.0"),
        ({"hosts": [HOST_B, HOST_A]}, "hosts.0"),
        ({"hosts": [{**HOST_B, "port": 1}, {**HOST_A, "port": 1}]}, "hosts.0"),
        ({"hosts": [HOST_B]}, "hosts.0"),
    ],
)
def test_a_mask_that_was_altered_or_moved_is_refused_by_its_path(edit, path):
    with pytest.raises(ValueError, match=f"'{path}'"):
        check_masks({**SHOWN, **edit}, SHOWN)
