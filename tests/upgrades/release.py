"""What one released version stored, in `stored/VERSION/`. Every later version must go on reading it."""

import gzip
import hashlib
import json
import re
import subprocess
from pathlib import Path

from perdure.kernel import fold_events
from perdure.kernel.events import MessageEvent
from perdure.wire import event_to_json
from tests.support.daemon import Daemon
from tests.upgrades import office

STORED = Path(__file__).with_name("stored")
SAMPLES = "samples"  # The SQLite file's session with every field of every event set. It cannot be folded.
_TEXT_CHARS_MAX = 500
# Comments, and the commands and settings that differ from one version of Postgres to the next.
_NOT_PORTABLE = re.compile(r"^(--|\\(un)?restrict |SET |SELECT pg_catalog.set_config).*\n+", re.M)


class Release:
    def __init__(self, version):
        self.version = version
        self.folder = STORED / version
        self.dump = self.folder / "postgres.sql.gz"
        self.sqlite = self.folder / "library.sqlite"
        self.meaning = self.folder / "meaning.json"
        self.interface = self.folder / "interface.json"

    @property
    def sql(self):
        return gzip.decompress(self.dump.read_bytes()).decode()

    @property
    def expected(self):
        """What that version read from each log, and a token that it issued."""
        return json.loads(self.meaning.read_text())


def meaning_of(session, events):
    """A log's events and their fold, as JSON."""
    meaning = {"events": [event_to_json(event) for event in events]}
    if session != SAMPLES:
        state = fold_events(events)
        meaning |= {
            "messages": [event_to_json(MessageEvent(message))["message"] for message in state.view.messages],
            "requests": sorted(state.requests),
            "runs": state.runs,
            "run_open": state.run is not None,
            "input_tokens": state.usage.input_tokens,
        }
    return _shortened(meaning)


def pg_dump(postgres, url, *options):
    command = [postgres.embedded.bin_dir / "pg_dump", "--inserts", "--no-owner", "--no-acl", *options, url]
    return _NOT_PORTABLE.sub("", subprocess.check_output(command, text=True))


def office_daemon(folder, url):
    files = {"office.py": Path(office.__file__).read_text()}
    return Daemon(
        folder, url, office.CONFIG, files=files, server={"lease_ttl_s": 2, "public_url": "http://127.0.0.1"}
    )


def _shortened(value):
    if isinstance(value, dict):
        return {key: _shortened(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_shortened(each) for each in value]
    if isinstance(value, str) and len(value) > _TEXT_CHARS_MAX:
        return f"sha256:{hashlib.sha256(value.encode()).hexdigest()}"
    return value
