"""How a request to a model server is authorised, and which parts of that no message may show."""

import re
from dataclasses import replace
from urllib.parse import unquote

from perdure.kernel import ProviderError
from perdure.providers.address import Address, address_of
from perdure.providers.failures import Endpoint
from perdure.providers.replies import Json
from perdure.providers.settings import Settings
from perdure.providers.vendors import Vendor

# The SDKs would look for other credentials if they were given none. This one is never sent.
NO_KEY = "no-key"

_KEY_HEADERS = ("authorization", "api-key", "x-api-key")
_PLAIN_PARAMETER = re.compile(r"api[-_]version")


def check_access(endpoint: Endpoint, address: Address, settings: Settings, vendor: Vendor) -> None:
    """Raise `ProviderError` if there is no address, or no key where one is needed."""
    if not endpoint.base_url:
        variable = vendor.base_url_variable or vendor.region_variables[0]
        raise ProviderError(f"{endpoint.model_id} has no address. Set {variable} or base_url.")
    is_vendors_own = address.host == address_of(replace(vendor, base_url_variable=""), None).host
    has_own_header = any(name.lower() in _KEY_HEADERS for name in settings.headers)
    endpoint.check_key(is_required=bool(vendor.price_list) and is_vendors_own and not has_own_header)


def request_headers(key: str, address: Address, settings: Settings, vendor: Vendor) -> Json:
    """A key is a bearer token unless the vendor has a header for it. A login in the URL comes first."""
    bearer = f"Bearer {key}" if key and not vendor.key_header else ""
    headers: Json = {"Authorization": authorization} if (authorization := address.login or bearer) else {}
    if key and vendor.key_header:
        headers[vendor.key_header] = key
    for name, value in settings.headers.items():
        headers["Authorization" if name.lower() == "authorization" else name.lower()] = value.strip()
    return headers


def secrets_in(address: Address, settings: Settings) -> tuple[str, ...]:
    """What a server may echo of the headers and the address, which is often a token without its scheme."""
    values = [value.strip() for value in (*settings.headers.values(), address.login)]
    found = {address.password, *values, *(value.rpartition(" ")[2] for value in values)}
    for parameter in address.query.split("&"):
        if not _PLAIN_PARAMETER.match(parameter):
            value = parameter.split("=", 1)[-1]
            found |= {value, unquote(value)}
    return tuple(sorted(found, key=len, reverse=True))
