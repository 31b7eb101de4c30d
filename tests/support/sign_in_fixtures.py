"""A provider, and one daemon that trusts it."""

import os
from unittest import mock

import pytest

from tests.support.daemon import Daemon, free_port
from tests.support.model_server import ScriptedModel
from tests.support.shop_fixtures import Shop

PEOPLE = {"ann": {}, "bob": {}, "sam": {"groups": ["finance"]}, "cal": {"groups": ["customers"]}}


class Mall(Shop):
    """A shop with issuers. The agent `other` has a rule that only finance can meet."""

    def config(self, finance='"approve"'):
        own, url = self.provider.own, self.provider.url
        return f"""{super().config()}
[[agents.other.rules]]
tool = "refund"
decision = "ask"
approvers = ["finance"]

[auth.people]
issuer = "{own}"
audience = "perdure"
roles = ["chat"]
group_roles.finance = [{finance}]
group_roles."IT staff" = ["admin"]

[auth.partners]
issuer = "{own}"
audience = "partners"
tenant_claim = "org.id"
groups_claim = "https://example.com/teams"
group_roles.bots = "run"
agents = "helper"
requests_per_s = 5
streams_per_person = 1

[auth.keyless]
issuer = "{url}/keyless"
audience = "perdure"
roles = ["chat"]

[auth.staff]
issuer = "{url}"
audience = "perdure"
group_roles = {{ finance = [{finance}], customers = ["chat"] }}
client_id = "console"
client_secret = "console-secret"
title = "Example ID"
"""


@pytest.fixture(scope="session")
def provider():
    from tests.support.issuer import Provider

    with mock.patch.dict(os.environ, AUTHLIB_INSECURE_TRANSPORT="1"), Provider(**PEOPLE) as provider:
        yield provider


@pytest.fixture(scope="session")
def _shared_mall(postgres, provider, tmp_path_factory):
    folder, web = tmp_path_factory.mktemp("mall"), f"127.0.0.1:{free_port()}"
    with ScriptedModel() as model:
        mall = Mall(folder, model)
        mall.provider, mall.console = provider, f"http://{web}"
        mall.database_url = postgres.create_database()
        options = mall.daemon_options(log_level="debug")
        mall.daemon = Daemon(folder / "daemon", mall.database_url, mall.config(), web=web, **options)
        try:
            mall.daemon.start()
            yield mall
        finally:
            mall.daemon.kill()


@pytest.fixture
def mall(_shared_mall):
    printed = len(_shared_mall.daemon.output)
    yield _shared_mall
    print(news := _shared_mall.daemon.output[printed:])
    assert "Traceback" not in news
    assert not any(secret in news for secret in ("eyJ", "pp_", "console-secret")), "a credential was logged"
