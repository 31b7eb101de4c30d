"""Reading what a browser sends."""

from collections import defaultdict
from urllib.parse import parse_qsl

from starlette.exceptions import HTTPException
from starlette.requests import Request

from perdure.client import UnauthenticatedError

FORM_BYTES_MAX = 8_000_000

_FIELDS_MAX = 32


def bearer_token(request: Request) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not token.strip():  # A client with no token would use this process's.
        raise UnauthenticatedError("There is no bearer token.")
    return token.strip()


async def read_body(request: Request, bytes_max: int) -> bytearray | None:
    """`None` if it is over `bytes_max`. The rest of it is then not read."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > bytes_max:
            return None
    return body


async def read_form(request: Request) -> dict[str, str]:
    """A form's fields, with a browser's CRLF as a newline. A missing field reads as empty."""
    if (body := await read_body(request, FORM_BYTES_MAX)) is None:
        raise HTTPException(413, f"A form may hold at most {FORM_BYTES_MAX:,} bytes.")
    try:
        fields = parse_qsl(body.decode(errors="replace"), max_num_fields=_FIELDS_MAX)
    except ValueError:
        raise HTTPException(400, "The form has too many fields.") from None
    return defaultdict(str, {name: value.replace("\r\n", "\n") for name, value in fields})


def number(text: str, name: str) -> int:
    """A whole number from a query or a form; 0 if it is empty."""
    if text and not (text.isascii() and text.isdigit() and len(text) < 10):
        raise HTTPException(400, f"{name} must be a whole number.")
    return int(text or 0)
