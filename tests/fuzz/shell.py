"""Every command that bash would run is seen by the rules, unless the splitter says that it cannot tell.

The judge is bash's own parser. `bash -n` only parses, so no fuzzed text is ever run.
"""

import re
import shutil
import subprocess

from perdure.kernel.permissions.shell_syntax import read_command

TOKENS = [
    *(
        "rm",
        " rm -f x",
        "; rm",
        "\nrm ",
        "$(rm)",
        "<(rm)",
        "echo a",
        "echo ",
        " && ",
        " || ",
        " | ",
        " |& ",
        " & ",
    ),
    *(
        "$(",
        "${a",
        "${a:-",
        "$((",
        "))",
        "$[",
        "$'",
        '$"',
        "<(",
        ">(",
        "{ ",
        "; }",
        "((",
        "[[ ",
        " ]]",
        "[ ",
        " ]",
    ),
    *(
        " >x",
        " 2>&1",
        " >&-",
        " &>x",
        " <<<",
        "<<E\n",
        "<<'E'\n",
        "<<-E ",
        "\nE\n",
        "\\\n",
        "\\\\",
        " #",
        " -f",
    ),
    *(
        "if a; then ",
        "; fi",
        "; else ",
        "while a; do ",
        "; done",
        "for a in b; do ",
        "case a in a) ",
        ";; esac",
    ),
    *("f() ", "function f ", "time ", "coproc ", "! ", "a=", "a=(", "a[0]=", "export ", " =~ ", " == ", "@("),
]
SEEDS = [
    " >&-  2>&1 2>&12 rm -f x 2>&1",
    "0<a rm 0<b -f",
    "a | b | c\nrm -f x >log",
    "git status; rm -f x",
    'echo "$(rm x)" | wc >out 2>&1',
    "A=1 rm >log -f && (rm) || { rm; }",
    "cat <<E\nrm\nE\nrm x",
    "if [ -f x ]; then rm x; fi # rm",
    "echo 'rm' \\; rm <(rm)",
]

_BASH = shutil.which("bash")
_MARKED = "rm"
_MARKS_MAX = 3
_PLAIN_COMMAND = re.compile(r"[a-z][a-z -]*")


def check(text):
    reading = read_command(text)
    if reading.opaque or "\0" in text or (printed := _parsed_by_bash(text)) is None:
        return
    _check_commands_are_seen(text)
    # Bash prints what it parsed in a regular form, with each command's words together.
    for piece in read_command(printed).pieces:
        if _PLAIN_COMMAND.fullmatch(piece) and piece.split()[0] == _MARKED:
            assert piece in reading.pieces, f"bash reads {printed!r}, and the rules see {reading.pieces}"


def _check_commands_are_seen(text):
    for mark in list(re.finditer(_MARKED, text))[:_MARKS_MAX]:
        before, after = text[: mark.start()], text[mark.end() :]
        # `then` is an ordinary word everywhere but where a command begins. There it is a syntax error.
        if _parsed_by_bash(f"{before}then{after}") is not None:
            continue
        named = f"{before}marked{after}"
        forms = [named]
        if not set(named) & set("`\\"):  # Bash parses what is in backquotes only when it runs them.
            forms += [f"echo `{named}`", re.sub(r"(?<!\$)\$\(marked\)", "`marked`", named)]
        for form in forms:
            reading = read_command(form)
            is_seen = any(it.split()[:1] == ["marked"] for it in (*reading.pieces, *reading.aliases))
            is_definition = re.match(r"\s*\(\s*\)", after)
            assert is_seen or is_definition or reading.opaque, f"in {form!r} the rules see {reading.pieces}"


def _parsed_by_bash(text):
    """The script as bash prints it, or None for a syntax error."""
    command = [_BASH, "--noprofile", "--norc", "--pretty-print", "-n", "/dev/stdin"]
    env = {"PATH": "/nonexistent", "LC_ALL": "C.UTF-8"}
    done = subprocess.run(command, input=text.encode(), capture_output=True, env=env, timeout=10)
    return None if done.returncode or b"syntax error" in done.stderr else done.stdout.decode(errors="replace")
