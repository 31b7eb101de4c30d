"""From a bearer secret to a caller, and that caller's share of the daemon."""

import asyncio
import contextlib
import hmac
import secrets
import time
from collections import deque
from collections.abc import Iterator
from weakref import WeakValueDictionary

from perdure.kernel import RefusedError, User
from perdure.kernel.internal import checked_user
from perdure.server.access.callers import OWNER, Caller
from perdure.server.access.token_secrets import digest
from perdure.server.callbacks import SECRET_PREFIX, Callbacks
from perdure.server.config import Config
from perdure.server.failures import reported
from perdure.server.identity.errors import BadCredentialError, UnauthenticatedError
from perdure.server.identity.issuers import Issuers
from perdure.server.identity.jwts import bearer_of, looks_like_jwt
from perdure.server.identity.people import Person, admitted
from perdure.server.identity.strangers import Strangers
from perdure.storage import Database, DatabaseUnavailableError, StorageError
from perdure.storage.queries import sign_ins
from perdure.storage.queries.tokens import Token, find_tokens

SIGN_IN_LIFE_S = 7 * 86_400
SIGN_INS_PER_TOKEN_MAX = 200

_REPLICA = Token("replica", "", ("replica",))
_SHARE = Token("a person", "", ("chat",))  # It only counts, and never makes a call.
_SIGN_IN_PREFIX = "ps_"
_PERSON_PREFIX = "pp_"
_RECENT_CALLS_MAX = 20_000  # More than a replica takes in the second after which an allowance is full again.


class Access:
    def __init__(
        self, database: Database, owner_secret: str, relay_secret: str, callbacks: Callbacks, config: Config
    ) -> None:
        self.config = config
        self.callbacks = callbacks
        self._database = database
        self._fixed = {digest(owner_secret): Caller(OWNER), digest(relay_secret): Caller(_REPLICA)}
        self._owner_secret = owner_secret
        self._known: dict[bytes, Caller] = {}
        self._sign_ins: dict[bytes, Caller] = {}
        self._callback_rates: dict[str, Caller] = {}  # A tenant's callbacks count as one token.
        self.issuers = Issuers(config.auth)
        self._strangers = Strangers(database, config.limits.bad_credentials_per_s)
        self._people_signed_in: dict[bytes, Caller] = {}
        # A person's share of the limits is kept while a stream or a recent call refers to it.
        self._shares: WeakValueDictionary[tuple[str, str], Caller] = WeakValueDictionary()
        self._recent_shares: deque[Caller] = deque(maxlen=_RECENT_CALLS_MAX)
        self._streaming: set[Caller] = set()

    def reload(self, config: Config) -> None:
        """Take new limits and issuers. People whose table changed reconnect, and so are judged again."""
        self.config = self.config.model_copy(update={"limits": config.limits, "auth": config.auth})
        self._strangers.rate = config.limits.bad_credentials_per_s
        self.issuers.configure(config.auth)
        for caller in self._streaming:
            if self._is_outdated(caller):
                caller.end_streams()

    async def authenticate(self, authorization: str) -> Caller:
        scheme, _, secret = authorization.partition(" ")
        if scheme.lower() != "bearer" or not secret.strip():
            raise UnauthenticatedError("no token: set PERDURE_TOKEN, or send `authorization: Bearer TOKEN`")
        try:
            return await self._identify(secret.strip())
        except BadCredentialError:
            await self._strangers.count()
            raise

    async def _identify(self, secret: str) -> Caller:
        if caller := self._fixed.get(key := digest(secret)):
            return caller
        if secret.startswith(SECRET_PREFIX) and (target := self.callbacks.verify(secret)):
            token = Token("a callback", target.tenant, ("callback",))
            return Caller(
                token, parent=self._callback_rates.setdefault(target.tenant, Caller(token)), callback=target
            )
        if looks_like_jwt(secret) and not secret.startswith(SECRET_PREFIX):
            return self._caller_for(await bearer_of(secret, self.issuers.by_name.values()))
        try:
            caller = await self._find(secret, key)
        except DatabaseUnavailableError:  # Its message names the database, which is not for strangers.
            raise DatabaseUnavailableError("the token cannot be checked now; try again") from None
        if caller:
            caller.check_expiry()
            return caller
        if secret.startswith((_SIGN_IN_PREFIX, _PERSON_PREFIX)):
            raise BadCredentialError("this sign-in has ended; sign in again")
        raise BadCredentialError("the token is not known to this daemon, or was revoked; check PERDURE_TOKEN")

    def customer_issuers(self, tenant: str) -> set[str]:
        return {auth.issuer for auth in self.config.auth.values() if auth.has_customers_in(tenant)}

    def user_named(self, id: str, issuer: str, tenant: str) -> User:
        """Whom a backend means. With no `issuer`, it is a customer of the one issuer that has any."""
        issuers = self.customer_issuers(tenant)
        if not issuer and len(issuers) > 1:
            raise RefusedError("invalid", f"name the user's issuer, one of {', '.join(sorted(issuers))}")
        if issuer and issuer not in {auth.issuer for auth in self.config.auth.values()}:
            raise RefusedError("invalid", f"no table of [auth] has the issuer {issuer!r:.200}")
        return checked_user(User(id, issuer or next(iter(issuers), "")))

    async def sign_in(self, caller: Caller) -> tuple[str, float]:
        """A new secret that stands for the caller's token, and when it expires."""
        if caller.person and not caller.digest:
            return await self._sign_in_person(caller.person)
        if caller.parent:  # Or it could outlast its own end.
            raise RefusedError("forbidden", "a sign-in cannot make another; use the token itself")
        secret = _SIGN_IN_PREFIX + secrets.token_hex(24)
        key = digest(secret) if caller.digest else self._owner_sign_in_digest(secret)
        life_s = min(SIGN_IN_LIFE_S, caller.life_s or SIGN_IN_LIFE_S)
        expires_at = await sign_ins.add_sign_in(
            self._database, key, caller.digest or None, life_s, SIGN_INS_PER_TOKEN_MAX
        )
        if expires_at is None:
            raise UnauthenticatedError("the token was revoked")
        return secret, expires_at

    async def finish_sign_in(
        self, name: str, redirect_uri: str, code: str, verifier: str
    ) -> tuple[str, float]:
        """A new secret that stands for the person to whom an issuer gave `code`, and when it expires."""
        try:
            person = await self.issuers.flow(name).finish(redirect_uri, code, verifier)
        except UnauthenticatedError as error:
            if isinstance(error, BadCredentialError):
                await self._strangers.count()
            raise RefusedError("forbidden", str(error)) from None  # The call's own token is good.
        return await self._sign_in_person(person)

    async def sign_out(self, caller: Caller) -> None:
        if not (caller.parent and caller.digest):
            remedy = "it ends when it expires" if caller.person else "to end it, revoke it"
            raise RefusedError("state", f"this is a token and not a sign-in; {remedy}")
        await sign_ins.remove_sign_in(self._database, caller.digest)
        _end(self._people_signed_in if caller.person else self._sign_ins, caller.digest)

    def charge(self, caller: Caller) -> None:
        """Count one request against the token's or the person's rate. A second's worth may come at once."""
        own_rate = caller.person.issuer.table.requests_per_s if caller.person else None
        caller = caller.parent or caller
        rate, now = own_rate or self.config.limits.requests_per_s, time.monotonic()
        caller.allowance = min(rate, caller.allowance + (now - caller.allowance_at) * rate)
        caller.allowance_at = now
        if caller.allowance < 1 and not caller.has("replica"):
            raise RefusedError(
                "limit",
                f"over {rate:g} requests a second, the limit requests_per_s; slow down",
                limit="requests_per_s",
            )
        caller.allowance -= 1

    @contextlib.contextmanager
    def streaming(self, caller: Caller, stream: asyncio.Timeout) -> Iterator[None]:
        """Count a stream against the caller's limit, and end it when the caller's right to it ends."""
        share, most = caller.parent or caller, self.config.limits.streams_per_token
        own_most = caller.person.issuer.table.streams_per_person if caller.person else None
        if share.streams_shared >= (own_most or most) and not caller.has("replica"):
            who, limit = ("person", "streams_per_person") if own_most else ("token", "streams_per_token")
            raise RefusedError("limit", f"this {who} has {own_most or most} streams open, the limit {limit}")
        share.streams_shared += 1
        caller.streams.add(stream)
        self._streaming.add(caller)
        if caller.revoked or self._is_outdated(caller):  # That happened while the call was being admitted.
            caller.end_streams()
        try:
            yield
        finally:
            share.streams_shared -= 1
            caller.streams.discard(stream)
            if not caller.streams:
                self._streaming.discard(caller)

    async def forget_revoked(self) -> None:
        for callers, find in (
            (self._known, find_tokens),
            (self._sign_ins, sign_ins.find_sign_ins),
            (self._people_signed_in, sign_ins.find_people),
        ):
            if keys := set(callers):
                for key in keys.difference(await find(self._database, keys)):
                    _end(callers, key)

    async def keep_checking(self) -> None:
        """Notice tokens that were revoked, and sign-ins that were ended, through another replica."""
        while True:
            await asyncio.sleep(self.config.server.poll_interval_s)
            with reported("checking tokens", StorageError):
                await self.forget_revoked()

    def end_all_streams(self) -> None:
        for caller in self._streaming:
            caller.end_streams()

    def _is_outdated(self, caller: Caller) -> bool:
        return caller.person is not None and caller.person.issuer not in self.issuers.by_name.values()

    def _caller_for(self, person: Person, key: bytes = b"") -> Caller:
        share = self._shares.setdefault((person.token.tenant, person.user.name), Caller(_SHARE))
        self._recent_shares.append(share)
        return Caller(person.token, key, share, person=person)

    async def _sign_in_person(self, person: Person) -> tuple[str, float]:
        if person.token.roles == ("chat",):
            raise RefusedError("forbidden", "this is a customer's account, and the console is for staff")
        secret, longest = _PERSON_PREFIX + secrets.token_hex(24), time.time() + person.issuer.table.sign_in_s
        expires_at = min(person.token.expires_at or longest, longest)
        stored = sign_ins.SignedIn(person.issuer.name, person.token.tenant, person.user, expires_at)
        await sign_ins.add_person(self._database, digest(secret), stored, SIGN_INS_PER_TOKEN_MAX)
        return secret, expires_at

    async def _find(self, secret: str, key: bytes) -> Caller | None:
        is_sign_in = secret.startswith(_SIGN_IN_PREFIX)
        keys = (key, self._owner_sign_in_digest(secret)) if is_sign_in else (key,)
        is_new = not any(
            it in seen for it in keys for seen in (self._known, self._sign_ins, self._people_signed_in)
        )
        if is_new and not await self._strangers.any_is_stored(keys):
            return None
        if secret.startswith(_PERSON_PREFIX):
            return await self._find_person(key)
        return await (self._find_sign_in(keys) if is_sign_in else self._find_token(key))

    async def _find_person(self, key: bytes) -> Caller | None:
        """Read at every call. The groups are those of the sign-in, and the roles those of today's config."""
        stored = (await sign_ins.find_people(self._database, [key])).get(key)
        issuer = self.issuers.by_name.get(stored.auth_name) if stored else None
        if not (stored and issuer and issuer.table.issuer == stored.user.issuer):
            return None
        try:
            person = admitted(issuer, stored.user, stored.tenant, stored.expires_at)
        except RefusedError:
            return None
        if person.token.roles == ("chat",) or not issuer.table.grants(person.token.roles[0], stored.tenant):
            return None
        if key not in self._people_signed_in or self._people_signed_in[key].person != person:
            self._people_signed_in[key] = self._caller_for(person, key)
        return self._people_signed_in[key]

    async def _find_token(self, key: bytes) -> Caller | None:
        if key not in self._known and (token := (await find_tokens(self._database, [key])).get(key)):
            self._known.setdefault(key, Caller(token, key))
        return self._known.get(key)

    async def _find_sign_in(self, keys: tuple[bytes, ...]) -> Caller | None:
        """Read at every call, so that no replica takes one after the sign-out has been answered."""
        for key, token_key in (await sign_ins.find_sign_ins(self._database, keys)).items():
            parent = (
                await self._find_token(token_key) if token_key else self._fixed[digest(self._owner_secret)]
            )
            if parent:
                return self._sign_ins.setdefault(key, Caller(parent.token, key, parent))
        return None

    def _owner_sign_in_digest(self, secret: str) -> bytes:
        """Changes with the daemon's token, yet lets no reader of the database test guesses at it."""
        return hmac.digest(secret.encode(errors="replace"), digest(self._owner_secret), "sha256")


def _end(callers: dict[bytes, Caller], key: bytes) -> None:
    if caller := callers.pop(key, None):
        caller.revoked = True
        caller.end_streams()
