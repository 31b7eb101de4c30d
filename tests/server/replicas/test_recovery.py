"""Daemons recover from each fault of their database, or say why not."""

import pytest

from tests.server.replicas.outages import OUTAGES, play

pytestmark = [pytest.mark.system, pytest.mark.timeout(240)]


@pytest.mark.parametrize("outage", OUTAGES, ids=lambda outage: outage.__name__)
async def test_daemons_recover_from(outage):
    print(await play(outage))
