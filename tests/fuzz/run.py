"""Fuzzes one of the parsers that decide whether something runs: `python -m tests.fuzz.run TARGET SECONDS`.

The corpus, and any input that breaks a property, stay in .fuzz/TARGET. To try such an input again, give its
file in place of the seconds.
"""

import importlib
import sys
from pathlib import Path

TARGETS = ("lenient_json", "codecs", "shell")
_INPUT_BYTES_MAX = 200
_INPUT_TIMEOUT_S = 20


def text_of(data, tokens):
    """Bytes that are not UTF-8 stand for whole tokens, which coverage cannot lead to inside a regex or C."""
    table = {0xDC80 + number: tokens[number % len(tokens)] for number in range(128)}
    return data.decode(errors="surrogateescape").translate(table)


def main(name, seconds_or_file):
    import atheris

    with atheris.instrument_imports(include=["perdure"]):
        target = importlib.import_module(f"tests.fuzz.{name}")
    corpus = Path(".fuzz", name, "corpus")
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.SEEDS):
        (corpus / f"seed-{number}").write_bytes(seed.encode())
    options = [f"-max_len={_INPUT_BYTES_MAX}", f"-timeout={_INPUT_TIMEOUT_S}", "-print_final_stats=1"]
    options += ["-len_control=0", f"-artifact_prefix={corpus.parent}/"]
    if seconds_or_file.isdecimal():
        options += [f"-max_total_time={seconds_or_file}", str(corpus)]
    else:
        options += [seconds_or_file]

    def check(data):
        text = text_of(data, target.TOKENS)
        try:
            target.check(text)
        except Exception:
            print(f"The input, to add to the target's SEEDS: {text!r}", flush=True)
            raise

    atheris.Setup([sys.argv[0], *options], check)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
