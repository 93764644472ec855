"""Getting what a URL holds: from the URL itself, or from a host that the operator has named."""

import asyncio
from collections.abc import Sequence

import httpx2

from mtmd.errors import Error, MediaError, brief
from mtmd.server.refusals import Refusal

_MOST_REDIRECTS = 5
_USUAL_PORTS = {"http": 80, "https": 443}


class Fetcher:
    """Downloads from the allowed hosts only, within limits of size and time."""

    def __init__(self, hosts: Sequence[str], patience_seconds: float) -> None:
        self._allowed, self._patience = {place for host in hosts for place in _places(host)}, patience_seconds
        self._certificates = httpx2.create_ssl_context() if hosts else True

    async def fetch(self, url: str, name: str, room: int) -> bytes:
        """Return at most `room` bytes."""
        try:
            target = self._checked(httpx2.URL(url), name)
            # A proxy from the environment would be one more host, and a shared client would share cookies.
            client = httpx2.AsyncClient(verify=self._certificates, trust_env=False, timeout=None)
            async with client, asyncio.timeout(self._patience):
                for _ in range(1 + _MOST_REDIRECTS):
                    async with client.stream(
                        "GET", target, headers={"Accept-Encoding": "identity"}
                    ) as response:
                        if not response.has_redirect_location:
                            return await _content(response, name, room)
                        target = self._checked(target.join(response.headers["location"]), name)
        except (httpx2.InvalidURL, ValueError):  # its words may quote a password that has a / in it
            raise MediaError(f"{name}: cannot fetch it: the URL is not valid") from None
        except (httpx2.HTTPError, TimeoutError) as error:
            raise MediaError(f"{name}: cannot fetch it: {brief(error)}") from error
        raise MediaError(f"{name}: cannot fetch it: more than {_MOST_REDIRECTS} redirects")

    def _checked(self, url: httpx2.URL, name: str) -> httpx2.URL:
        if url.scheme not in _USUAL_PORTS:
            raise MediaError(f"{name}: this server reads no paths; send a data URL")
        if (url.host, url.port or _USUAL_PORTS[url.scheme]) not in self._allowed:
            raise Refusal(
                400, "host_not_allowed", f"{name}: this server may not fetch from there; send a data URL"
            )
        return url


async def _content(response: httpx2.Response, name: str, room: int) -> bytes:
    if response.status_code != 200:
        raise MediaError(f"{name}: cannot fetch it: the host answered {response.status_code}")
    content = bytearray()
    async for chunk in response.aiter_raw():
        content += chunk
        if len(content) > room:
            raise Refusal(
                413, "body_too_large", f"{name}: what is fetched counts as body, and is over its limit"
            )
    return bytes(content)


def _places(host: str) -> list[tuple[str, int]]:
    try:
        url = httpx2.URL(f"//{host}")
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if not url.host or any(sign in host for sign in "/@*?#, "):
        raise Error("--allow-host takes HOST or HOST:PORT, with no scheme, user, path or wildcard")
    return [(url.host, port) for port in ([url.port] if url.port else _USUAL_PORTS.values())]
