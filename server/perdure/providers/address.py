"""A model server's address, read as people paste it."""

import base64
import os
import re
from dataclasses import dataclass, field
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from perdure.providers.vendors import Vendor

# Portals and manuals give the address of one call, and not that of the API.
_CALL_PATH = re.compile(r"/(chat/completions|responses|(?<=/v1/)messages)$")
_REGION = re.compile(r"[a-z0-9-]+")


@dataclass(frozen=True, slots=True)
class Address:
    """`base_url` has neither the login nor the query, so it is safe to show."""

    base_url: str = ""
    host: str = ""
    query: str = field(default="", repr=False)
    login: str = field(default="", repr=False)  # As an Authorization header.
    call_path: str = ""
    password: str = field(default="", repr=False)

    def of(self, path: str, *, beside_v1: bool = False) -> str:
        """The URL of `path`, which may have a query of its own."""
        base_url = self.base_url.removesuffix("/v1") if beside_v1 else self.base_url
        separator = "&" if "?" in path else "?"
        return f"{base_url}{path}{separator}{self.query}" if self.query else base_url + path


def address_of(vendor: Vendor, base_url: str | None) -> Address:
    """The address that is set, or else the vendor's own. It is empty if there is neither."""
    if base_url is not None:
        return parse_address(base_url, vendor)
    if from_environment := os.environ.get(vendor.base_url_variable):
        return parse_address(from_environment, vendor, vendor.base_url_variable)
    region = next(filter(None, (os.environ.get(name, "").strip() for name in vendor.region_variables)), "")
    if not vendor.base_url or (vendor.region_variables and not _REGION.fullmatch(region)):
        return Address()
    return parse_address(vendor.base_url.format(region=region), vendor)


def parse_address(text: str, vendor: Vendor, source: str = "base_url") -> Address:
    try:
        url = urlsplit(text.strip())
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not text.strip().isprintable():
        raise ValueError(f"{source} must be an http or https URL, such as http://127.0.0.1:8080/v1")
    login, _, server = url.netloc.rpartition("@")
    path = url.path.rstrip("/") or vendor.default_path
    call = _CALL_PATH.search(path)
    base_url = f"{url.scheme}://{server}{path[: call.start()] if call else path}"
    password = unquote(url.password or "")
    return Address(base_url, url.hostname or "", url.query, _basic(login), call[0] if call else "", password)


def _basic(login: str) -> str:
    user, _, password = login.partition(":")
    return login and f"Basic {base64.b64encode(unquote_to_bytes(f'{user}:{password}')).decode()}"
