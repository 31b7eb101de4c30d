"""The tables in docs/api.md say what the descriptors, the daemon and the client do."""

import inspect
import re
import typing
from pathlib import Path

from perdure.client import Client, IfBusy
from perdure.server.api import rpc
from perdure.server.api.services import SERVICES

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/api.md").read_text()
ROWS = re.findall(r"^\| `(\w+Service/\w+)` \|(.*?)\| (\w+).*?\|(.*)\|$", PAGE, re.M)


def role_of(method, service):
    """The role in its comment, since a handler may ask for more than it takes to be let in."""
    source = (ROOT / "proto" / method.containing_service.file.name).read_text()
    comment = re.search(rf"((?: +//.*\n)*) +rpc {method.name}\(", source)[1].lower()
    if stated := re.search(r"role:[\s/]+(\w+)|(any) role", comment):
        return stated[1] or stated[2]
    return getattr(service, re.sub(r"(?<!^)(?=[A-Z])", "_", method.name).lower()).rpc[0]


def test_every_call_is_listed_with_its_streams_and_role():
    served = {}
    for descriptor, service in SERVICES.items():
        for method in descriptor.methods if descriptor.name != "RelayService" else ():
            streams = "both ways" if method.client_streaming else "replies" if method.server_streaming else ""
            served[f"{descriptor.name}/{method.name}"] = (streams, role_of(method, service))

    assert {name: (streams.strip(), role) for name, streams, role, _ in ROWS} == served


def test_every_method_of_the_client_stands_beside_a_call():
    methods = {name for name, _ in inspect.getmembers(Client, inspect.isfunction) if name[0] != "_"}

    assert {name for *_, cell in ROWS for name in re.findall(r"\w+", cell)} == methods - {"close"}


def test_every_refusal_is_listed_with_its_status():
    listed = dict(re.findall(r"^\| `([A-Z_]+)` \| `([A-Z_]+)` \|", PAGE, re.M))

    assert listed == {reason.upper(): status.name for reason, status in rpc._STATUS.items()}


def test_every_way_to_meet_a_busy_session_is_listed():
    assert set(re.findall(r'^\| `"(\w+)"`', PAGE, re.M)) == set(typing.get_args(IfBusy))
