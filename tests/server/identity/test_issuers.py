"""An issuer's table, how its keys are fetched and kept, and the doctor's check of them."""

import asyncio

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from werkzeug.wrappers import Response

from perdure.machine import SetupError
from perdure.server.config import Config, load_config
from perdure.server.config.auth_table import AuthConfig
from perdure.server.doctor.issuers import examine_issuers
from perdure.server.identity import fetching
from perdure.server.identity.errors import IssuerError, UnauthenticatedError
from perdure.server.identity.issuer import Issuer
from perdure.server.identity.jwts import verified
from tests.support.issuer import new_key

TABLE = '[auth.a]\nissuer = "https://id.example.com"\naudience = "perdure"\nroles = ["chat"]\n'


@pytest.fixture
def issuer(provider, request):
    """Call it for an issuer whose keys are at `issuer.path`, a page of this test's own."""

    def make(**keys):
        provider.pages[path] = provider.pages["/own/keys"]
        keys = {"issuer": provider.own, "jwks_url": provider.url + path, **keys}
        return Issuer("a", AuthConfig(audience="perdure", roles=["chat"], **keys))

    make.path = path = f"/{request.node.originalname}"
    return make


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        (TABLE.replace("https", "http"), "must be an https URL"),
        (TABLE + 'jwks_url = "http://localhost.example.com/keys"', "must be an https URL"),
        (TABLE + 'algorithms = ["HS256"]', "must be 'RS256'"),
        (TABLE + 'algorithms = ["none"]', "must be 'RS256'"),
        (TABLE + 'user_claim = "email"', "nobody can change"),
        (TABLE + 'tenant = "a"\ntenant_claim = "org"', "not both"),
        (TABLE + 'agents = ["suport"]', "there is no agent"),
        (TABLE + 'agents = "default"\ngroup_roles.it = "admin"', "cannot be limited"),
        (TABLE + 'client_secret = "x"', "needs client_id"),
        (TABLE.replace('"chat"', '"chat", "view"'), "goes with no other"),
        (TABLE.replace('"chat"', ""), "lets nobody in"),
        (TABLE + TABLE.replace("auth.a", "auth.b"), "same issuer and audience"),
        (
            TABLE + TABLE.replace("auth.a", "auth.b").replace("perdure", "b") + 'user_claim = "oid"',
            "user_claim",
        ),
    ],
    ids=lambda text: text[-24:],
)
def test_a_table_that_is_unsafe_or_unclear_is_a_mistake(tmp_path, config, problem):
    (tmp_path / "perdure.toml").write_text(config)
    with pytest.raises(SetupError, match=problem):
        load_config(tmp_path / "perdure.toml")


async def test_callers_share_a_fetch_and_unknown_key_ids_cause_no_more_within_the_gap(provider, issuer):
    trusted = issuer()
    tokens = [provider.mint("ann"), *(provider.mint("ann", kid=f"k{number}") for number in range(20))]
    for _ in range(2):
        checks = (verified(token, trusted, "perdure", gap_s=86_400) for token in tokens)
        good, *bad = await asyncio.gather(*checks, return_exceptions=True)
        assert good["sub"] == "ann" and all(isinstance(it, UnauthenticatedError) for it in bad)
    assert provider.hits[issuer.path] == 1


async def test_the_last_good_keys_outlast_any_bad_answer_but_not_their_withdrawal(provider, issuer):
    trusted, token = issuer(), provider.mint("ann")
    await verified(token, trusted, "perdure")
    for page, problem in [
        (Response("down", 503), "status 503"),
        (Response("", 302, {"Location": "/own/keys"}), "status 302"),
        (Response("<html>"), "did not send a JSON object"),
        (Response("[" * 100_000), "did not send a JSON object"),
        (Response(" " * (fetching.BODY_BYTES_MAX + 1)), "sent over"),
        ({"keys": [{}] * 51}, "at most 50 keys"),
    ]:
        provider.pages[issuer.path] = page
        await trusted.keys.get(0, 0)
        assert problem in trusted.keys.problem and await verified(token, trusted, "perdure")

    provider.pages[issuer.path] = {"keys": []}
    await trusted.keys.get(0, 0)
    with pytest.raises(UnauthenticatedError, match="not signed by any"):
        await verified(token, trusted, "perdure")


async def test_an_issuer_that_never_answers_is_given_up_on(provider, issuer, monkeypatch):
    monkeypatch.setattr(fetching, "TIMEOUT_S", 0.05)
    writers = []
    async with await asyncio.start_server(lambda _, writer: writers.append(writer), "127.0.0.1", 0) as silent:
        trusted = issuer(jwks_url=f"http://127.0.0.1:{silent.sockets[0].getsockname()[1]}")
        with pytest.raises(UnauthenticatedError, match="cannot be had"):
            await verified(provider.mint("ann"), trusted, "perdure")
        for writer in writers:
            writer.close()
    assert "did not answer" in trusted.keys.problem


async def test_only_public_signing_keys_that_fit_the_configured_algorithms_are_used(provider, issuer):
    def entry(algorithm, key, **more):
        return jwt.get_algorithm_by_name(algorithm).to_jwk(key, as_dict=True) | {
            "kid": provider.key_id,
            **more,
        }

    curve, edwards = ec.generate_private_key(ec.SECP256R1()), ed25519.Ed25519PrivateKey.generate()
    trusted, public = issuer(algorithms=["RS256", "ES256", "EdDSA"]), provider.key.public_key()
    unusable = [entry("RS256", public, use="enc"), entry("RS256", public, alg="RS512"), {"kty": "RSA"}, 5]
    unusable += [entry("RS256", provider.key), entry("RS256", new_key(1024).public_key())]
    usable = [entry("ES256", curve.public_key()), entry("EdDSA", edwards.public_key())]
    provider.pages[issuer.path] = {"keys": [*unusable, entry("HS256", b"k" * 32), *usable]}

    assert [key.algorithm_name for key in await trusted.keys.get()] == ["ES256", "EdDSA"]
    for algorithm, key in (("ES256", curve), ("EdDSA", edwards)):
        assert await verified(provider.mint("ann", algorithm=algorithm, key=key), trusted, "perdure")


async def test_discovery_must_name_the_same_issuer_and_keep_to_tls(provider, issuer):
    url, page = provider.url + issuer.path, f"{issuer.path}/.well-known/openid-configuration"
    for document, problem in [
        ({"issuer": provider.own, "jwks_uri": f"{provider.own}/keys"}, "calls itself"),
        ({"issuer": url, "jwks_uri": "http://id.example.com/keys"}, "no https jwks_uri"),
    ]:
        provider.pages[page] = document
        with pytest.raises(IssuerError, match=problem):
            await issuer(issuer=url).endpoint("jwks_uri")


async def test_the_doctor_reports_each_issuer(provider, issuer):
    tables = {
        "good": issuer(issuer=provider.url, jwks_url=None, client_id="console").table,
        "gone": issuer(jwks_url=f"{provider.url}/nothing").table,
        "other": issuer(algorithms=["ES256"]).table,
        "no-sign-in": issuer(client_id="console").table,
    }
    good, *faults = [finding async for finding in examine_issuers(Config(auth=tables))]
    assert good.status == "ok" and "/sign-in/good/done" in good.message
    for finding, words in zip(faults, ("404", "no key for ES256", "authorization_endpoint"), strict=True):
        assert finding.status == "fault" and words in finding.message
