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
