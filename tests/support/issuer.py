"""A real OpenID Connect provider on loopback, and beside it an issuer whose JWTs a test makes itself."""

import base64
import hashlib
import io
import json
import re
import secrets
import threading
import time
from collections import Counter

import jwt
import oidc_provider_mock
from cryptography.hazmat.primitives.asymmetric import rsa
from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.wrappers import Request, Response


class _Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


class Provider:
    """`url` is oidc-provider-mock's issuer, and `own` is the one that `mint` signs for.

    `people` maps a subject to its further claims. A path in `pages` is answered with that JSON or response.
    """

    def __init__(self, **people):
        self.people = people
        self.hits = Counter()
        self._challenges = {}
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True, request_handler=_Quiet)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.own = f"{self.url}/own"
        discovery = {"issuer": self.own, "jwks_uri": f"{self.own}/keys"}
        self.pages = {"/own/.well-known/openid-configuration": discovery}
        self.rotate()
        self.rotate_own()

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()

    def rotate(self):
        """A new provider at the same address, which has a new key and has withdrawn the old one."""
        users = [oidc_provider_mock.User(sub=sub, claims=claims) for sub, claims in self.people.items()]
        self._app = oidc_provider_mock.app(require_nonce=True, user_claims=users)

    def rotate_own(self):
        self.key, self.key_id = new_key(), secrets.token_hex(4)
        public = jwt.algorithms.RSAAlgorithm.to_jwk(self.key.public_key(), as_dict=True)
        self.pages["/own/keys"] = {"keys": [public | {"kid": self.key_id}]}

    def mint(self, sub, *, key=None, algorithm="RS256", kid=None, **claims):
        """A JWT of `own`. A claim that is `None` is left out."""
        claims = {"iss": self.own, "aud": "perdure", "sub": sub, "exp": time.time() + 3600, **claims}
        payload = json.dumps({name: value for name, value in claims.items() if value is not None}).encode()
        key = None if algorithm == "none" else key or self.key
        return jwt.api_jws.encode(payload, key, algorithm, {"kid": kid or self.key_id})

    @Request.application
    def _serve(self, request):
        self.hits[request.path] += 1
        if (page := self.pages.get(request.path)) is not None:
            return page if isinstance(page, Response) else Response(json.dumps(page))
        request.get_data()  # Cached, so that the form can be read here and passed on.
        if request.path == "/oauth2/token" and not self._proves_challenge(request.form):
            return Response('{"error": "invalid_grant"}', 400)
        request.environ["wsgi.input"] = io.BytesIO(request.get_data())
        response = Response.from_app(self._app, request.environ, buffered=True)
        if code := re.search(r"[?&]code=([^&]+)", response.headers.get("location", "")):
            self._challenges[code[1]] = request.args.get("code_challenge")
        if response.mimetype == "text/html":  # Its style sheet is on the internet.
            body = re.sub(r"<link[^>]*>", "", response.get_data(as_text=True))
            response.set_data(body)
        return response

    def _proves_challenge(self, form):
        """The mock does not check PKCE itself."""
        proof = base64.urlsafe_b64encode(hashlib.sha256(form.get("code_verifier", "").encode()).digest())
        return self._challenges.get(form.get("code")) == proof.decode().rstrip("=")


def new_key(bits=2048):
    return rsa.generate_private_key(65537, bits)
