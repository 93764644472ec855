"""Taking what grants access out of URLs, before they are stored or printed."""

import re

_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"\?(?:[^#?\n]*&)?[^\s#]*|#[^\s#?]*")  # a pasted one may hold spaces
_SECRET_NAME = re.compile(
    r"sig|token|secret|pass|pwd|credential|auth|key|hmac|hash|jwt|session|^code$", re.IGNORECASE
)
_OPAQUE = re.compile(r"[0-9a-z]{32}|^[\w%=+~-]{32,}$", re.IGNORECASE)
_PUNCTUATION = ":;,.)'\""


def without_secrets(text: str) -> str:
    """Drop each URL's user and password, and its whole query if that is signed."""
    return _QUERY.sub(_unless_signed, _USER.sub("", text)) if "://" in text else text


def _unless_signed(match: re.Match[str]) -> str:
    query = match[0].rstrip(_PUNCTUATION)
    fields = (field.partition("=") for field in query[1:].split("&") if "=" in field)
    is_signed = any(
        _SECRET_NAME.search(name) or (_OPAQUE.search(value) and not name.lower().endswith("id"))
        for name, _, value in fields
    )
    return match[0].removeprefix(query) if is_signed else match[0]
