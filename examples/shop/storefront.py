"""The shop's own site. It signs customers in and opens conversations. The page talks to perdure itself."""

import base64
import hashlib
import os
import secrets
from pathlib import Path
from urllib.parse import urlencode

import httpx2
import jwt
import uvicorn
from shop import orders_of, transaction
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from perdure.client import Client, UnauthenticatedError

ISSUER = os.environ.get("SHOP_ISSUER", "http://127.0.0.1:9400")
AGUI = os.environ.get("SHOP_AGUI", "http://127.0.0.1:7438/agui/support")
PORT = int(os.environ.get("SHOP_PORT", "8000"))
TOKEN = os.environ["SHOP_TOKEN"]
CLIENT_ID, CLIENT_SECRET = "storefront", "the mock provider takes any secret"
BACK = f"http://127.0.0.1:{PORT}/signed-in"
CARDS = {"ann": "the card ending 4242", "bob": "the card ending 1881"}


async def sign_in(request: Request) -> Response:
    verifier = secrets.token_urlsafe(48)
    query = {"response_type": "code", "scope": "openid", "client_id": CLIENT_ID, "redirect_uri": BACK}
    query |= {"state": hashed(f"state {verifier}"), "nonce": hashed(f"nonce {verifier}")}
    query |= {"code_challenge": hashed(verifier), "code_challenge_method": "S256"}
    response = RedirectResponse(f"{ISSUER}/oauth2/authorize?{urlencode(query)}", 303)
    response.set_cookie("shop-attempt", verifier, 600, httponly=True)
    return response


async def signed_in(request: Request) -> Response:
    verifier, query = request.cookies.get("shop-attempt"), request.query_params
    if not verifier or query.get("state") != hashed(f"state {verifier}") or "code" not in query:
        raise HTTPException(400, "You were not signed in.")
    form = {"grant_type": "authorization_code", "code": query["code"], "redirect_uri": BACK}
    async with httpx2.AsyncClient(auth=(CLIENT_ID, CLIENT_SECRET), trust_env=False) as http:
        answer = await http.post(f"{ISSUER}/oauth2/token", data=form | {"code_verifier": verifier})
    token = answer.json()["id_token"] if answer.is_success else ""
    if (await claims_of(token)).get("nonce") != hashed(f"nonce {verifier}"):
        raise HTTPException(400, "You were not signed in.")
    response = RedirectResponse("/", 303)
    response.set_cookie("shop-jwt", token, httponly=True)
    response.delete_cookie("shop-attempt")
    return response


async def sign_out(request: Request) -> Response:
    response = RedirectResponse("/", 303)
    response.delete_cookie("shop-jwt")
    return response


async def account(request: Request) -> Response:
    customer = (await claims_of(token := request.cookies.get("shop-jwt", "")))["sub"]
    async with Client(token=token) as theirs:  # The daemon lists only their own.
        conversations = [{"id": it.id, "title": it.title} for it in await theirs.sessions(limit=20)]
    with transaction() as shop:
        orders = orders_of(shop, customer)
    body = {"name": customer, "orders": orders, "conversations": conversations, "token": token, "agui": AGUI}
    return JSONResponse(body, headers={"Cache-Control": "no-store"})


async def open_conversation(request: Request) -> Response:
    """Only a backend can give a session a context, so this makes it on the customer's behalf."""
    customer = (await claims_of(request.cookies.get("shop-jwt", "")))["sub"]
    context = {"refund_to": CARDS[customer]} if customer in CARDS else {}
    async with Client(token=TOKEN, user=customer) as backend:
        return JSONResponse({"id": await backend.create_session(agent="support", context=context)})


async def claims_of(token: str) -> dict[str, str]:
    """The daemon checks the JWT, so its signature need not be checked again here."""
    if not token:  # Given no token, a client would look for this machine's own.
        raise HTTPException(401)
    try:
        claims = jwt.decode(token, options={"verify_signature": False})
        async with Client(token=token) as theirs:
            if (await theirs.whoami()).roles != ("chat",):
                raise HTTPException(403)
    except (jwt.PyJWTError, UnauthenticatedError):
        raise HTTPException(401) from None
    return claims


def hashed(text: str) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")


app = Starlette(
    routes=[
        Route("/sign-in", sign_in),
        Route("/signed-in", signed_in),
        Route("/sign-out", sign_out, methods=["POST"]),
        Route("/account", account),
        Route("/conversations", open_conversation, methods=["POST"]),
        Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True)),
    ]
)

if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=PORT, access_log=False)
