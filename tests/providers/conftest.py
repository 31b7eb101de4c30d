from dataclasses import replace
from urllib.parse import urlsplit

import pytest

from perdure.providers import make_provider


@pytest.fixture
async def connect(model_server):
    """Makes providers that talk to the scripted server, and closes them afterwards."""
    providers = []

    def connect(model, **settings):
        providers.append(make_provider(model, **{"base_url": model_server.base_url, **settings}))
        return providers[-1]

    yield connect
    for provider in providers:
        await provider.aclose()


@pytest.fixture
async def connect_as_hosted(model_server):
    """Makes a provider for its vendor's real address, and then points it at the scripted server."""
    providers = []

    def connect(model, **settings):
        provider = make_provider(model, **{"api_key": "scripted-key", **settings})
        provider.hosted_at = provider.base_url
        url = f"http://127.0.0.1:{model_server.port}{urlsplit(provider.base_url).path}"
        provider._address = replace(provider._address, base_url=url)
        provider.endpoint = replace(provider.endpoint, base_url=url)
        providers.append(provider)
        return provider

    yield connect
    for provider in providers:
        await provider.aclose()
