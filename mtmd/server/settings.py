"""What the operator decides."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mtmd.preprocess.budget import Budget


@dataclass(frozen=True, kw_only=True)
class Settings:
    api_key: str | None = field(default=None, repr=False)
    hosts: tuple[str, ...] = ()
    """Those that pictures may be fetched from, as HOST or HOST:PORT."""
    origins: tuple[str, ...] = ()
    """Those whose pages may read the answers in a browser."""
    is_on_loopback: bool = True
    max_body_bytes: int = 32_000_000
    max_media: int = 16
    max_media_tokens: int = 16_384
    max_queue: int = 32
    patience_seconds: float = 60
    """How long a request may take to arrive, a fetch to end, and a client to take what was sent."""
    max_connections: int = 512
    max_unsent_bytes: int = 256_000_000
    """Of all the answers that their clients have yet to take."""
    grace_seconds: float = 2.5
    """How long requests may go on after Ctrl-C. Python then takes up to two more to exit."""
    cache_bytes: int = 2**29
    budget: Budget = field(default_factory=Budget)
    video_fps: float | None = None
    reply: Mapping[str, Any] = field(default_factory=dict)
    """`ReplyOptions`' arguments, where a request has none of its own."""
