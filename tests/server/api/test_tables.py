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
ROWS = re.findall(r"^\| `(\w+Service)` \|(.*)\|$", PAGE, re.M)
PUBLIC = {descriptor: it for descriptor, it in SERVICES.items() if descriptor.name != "RelayService"}
# These handlers let a weaker role in, and then check the request for the role that their comments name.
CHECKED_INSIDE = {
    "Answer": ("approve", "view"),
    "Reconfigure": ("run", "view"),
    **dict.fromkeys(["Heartbeat", "TakeCalls", "ReturnCall"], ("work", "run")),
}


def stated_role(method):
    """The role in the comment on the RPC, or else on its service. Any role includes view."""
    source = (ROOT / "proto" / method.containing_service.file.name).read_text()
    comment = re.search(rf"((?: +//.*\n)*) +rpc {method.name}\(", source)[1].lower()
    if "any role" in comment:
        return "view"
    stated = re.search(r"role:[\s/]+(\w+)", comment) or re.search(
        r"Every RPC here needs the role (\w+)", source
    )
    return stated and stated[1]


def test_every_service_is_listed():
    assert {name for name, _ in ROWS} == {descriptor.name for descriptor in PUBLIC}


def test_the_comment_on_every_call_names_its_role():
    differing = {}
    for descriptor, service in PUBLIC.items():
        for method in descriptor.methods:
            needed = getattr(service, re.sub(r"(?<!^)(?=[A-Z])", "_", method.name).lower()).rpc[0]
            if (stated := stated_role(method)) != needed:
                differing[method.name] = (stated, needed)

    assert differing == CHECKED_INSIDE


def test_every_method_of_the_client_stands_beside_a_service():
    methods = {name for name, _ in inspect.getmembers(Client, inspect.isfunction) if name[0] != "_"}

    assert {name for _, cell in ROWS for name in re.findall(r"\w+", cell)} == methods - {"close"}


def test_every_refusal_is_listed_with_its_status():
    listed = dict(re.findall(r"^\| `([A-Z_]+)` \| `([A-Z_]+)` \|", PAGE, re.M))

    assert listed == {reason.upper(): status.name for reason, status in rpc._STATUS.items()}


def test_every_way_to_meet_a_busy_session_is_listed():
    assert set(re.findall(r'^\| `"(\w+)"`', PAGE, re.M)) == set(typing.get_args(IfBusy))
