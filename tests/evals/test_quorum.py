"""Evals of an agent whose calls need a quorum."""

import pytest

from perdure.client import SyncClient
from tests.support.model_server import Call, wait_for

pytestmark = pytest.mark.system


def test_a_session_that_met_a_quorum_after_an_edit_replays_with_one_approval(treasury, project):
    daemon, name = treasury.daemon, treasury.script(Call("refund", {"amount": 900}), "Refunded.")
    project.use(daemon)
    with SyncClient(daemon.address, daemon.token) as admin:
        admin.start(name, session=name)
        for person, edit in (("kai", {"amount": 800}), ("liv", None)):
            wait_for(lambda: admin.approvals(session=name), "a request")
            with SyncClient(
                daemon.address, admin.create_token(person, "approve", groups="finance").secret
            ) as it:
                it.approve(admin.approvals(session=name)[0].id, input=edit)
            admin.revoke_token(person)
        list(admin.watch(name, until_idle=True))

    project.eval("capture", name)
    project.eval("run")
    assert treasury.journal(name) == ["refund 800 0"]
