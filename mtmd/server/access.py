"""Who may use the server: the key, and on loopback this machine's own programs and pages alone."""

import hmac
import ipaddress
import os
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from mtmd.server.refusals import Refusal
from mtmd.server.settings import Settings

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob:; "
    "media-src 'self' blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
SAFE_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"cross-origin-resource-policy", b"same-origin"),  # an <img> on another site sends no Origin
    (b"x-content-type-options", b"nosniff"),
]


def check_key(headers: Headers, settings: Settings) -> None:
    if settings.api_key is None:
        return
    scheme, _, key = headers.get("authorization", "").partition(" ")
    matches = hmac.compare_digest(key.strip().encode("latin-1"), os.fsencode(settings.api_key))
    if scheme.lower() != "bearer" or not matches:
        raise Refusal(401, "invalid_api_key", "send the server's key as `Authorization: Bearer KEY`")


def check_site(headers: Headers, settings: Settings) -> None:
    """A web site can post to loopback, and can point a name of its own there. Either shows in a header."""
    if not settings.is_on_loopback or "*" in settings.origins:
        return
    host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
    name = _name_in(f"//{host}")
    if not _is_loopback(name) and name not in map(_name_in, settings.origins):
        advice = "use localhost, or have its operator name a proxy's address with --allow-origin"
        raise Refusal(403, "foreign_host", f"this server does not answer to that Host; {advice}")
    if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}", *settings.origins):
        advice = "have its operator name that Origin with --allow-origin"
        raise Refusal(403, "foreign_origin", f"this server does not answer other sites' pages; {advice}")


def _name_in(url: str) -> str:
    with suppress(ValueError):
        return urlsplit(url).hostname or ""
    return ""


def _is_loopback(name: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost" or name.endswith(".localhost")
