"""Tenants and tokens on the shared daemon."""

import secrets

import grpc
import pytest

from tests.server.access.rpcs import call


@pytest.fixture
def new_token(client):
    """Make a token and return its secret. Without a tenant, it gets one to itself."""

    async def make(*roles, tenant=None):
        tenant = tenant or f"t{secrets.token_hex(4)}"
        return (await client.create_token(f"n{secrets.token_hex(4)}", roles, tenant=tenant)).secret

    return make


@pytest.fixture
async def rpc(shop):
    """Call a method by name on the shared daemon."""
    async with grpc.aio.insecure_channel(shop.daemon.address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield lambda name, request, token=shop.daemon.token: call(channel, name, request, token)
