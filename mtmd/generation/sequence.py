"""One request to the generation engine: its sampling parameters, its tokens and its progress."""

import math
import random
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, NamedTuple, Protocol, cast

from torch import Tensor

from mtmd.errors import PromptError
from mtmd.generation.proposer import NgramProposer
from mtmd.generation.tokens import Token
from mtmd.types import MediaKey

UNSET = -1  # llama.cpp's value for a random seed, or for no limit
MAX_LOGPROBS = 20
_MAX_LOGIT_BIAS = 1e30  # a biased logit stays finite in float32, with any repeat_penalty

_COUNT = Integral, UNSET, math.inf, "a whole number, or -1 for no limit"
_PROBABILITY = Real, 0, 1, "from 0 to 1"
_PENALTY = Real, -1e3, 1e3, "from -1000 to 1000"
_RANGES: dict[str, tuple[type[Any], float, float, str]] = {
    "max_new_tokens": _COUNT,
    "temperature": (Real, 0, sys.float_info.max, "0 or more"),
    "top_k": _COUNT,
    "top_p": _PROBABILITY,
    "min_p": _PROBABILITY,
    "seed": (Integral, -math.inf, math.inf, "a whole number"),
    "presence_penalty": _PENALTY,
    "frequency_penalty": _PENALTY,
    "repeat_penalty": (Real, 1e-3, 1e3, "from 0.001 to 1000, and 1 for none"),
    "repeat_last_n": _COUNT,
    "logprobs": (Integral, 0, MAX_LOGPROBS, f"how many alternatives to give, from 0 to {MAX_LOGPROBS}"),
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Validated options for choosing tokens, with llama.cpp's meanings."""

    max_new_tokens: int | None = None
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None

    def __post_init__(self) -> None:
        for name, (kind, minimum, maximum, expected) in _RANGES.items():
            value = getattr(self, name)
            if value is None and not isinstance(getattr(SamplingParams, name), float):
                continue
            is_switch = name == "logprobs" and isinstance(value, bool)  # as in OpenAI's API
            if is_switch or not isinstance(value, kind) or not minimum <= value <= maximum:
                raise PromptError(f"{name} must be {expected}, not {value!r}")
        if self.logit_bias is not None:
            _validate_logit_bias(self.logit_bias)


def _validate_logit_bias(logit_bias: Any) -> None:
    if not isinstance(logit_bias, Mapping):
        raise PromptError(f"logit_bias must map token IDs to numbers, not {logit_bias!r:.60}")
    for token, bias in logit_bias.items():
        if isinstance(token, bool) or not isinstance(token, Integral) or int(token) < 0:
            raise PromptError(f"a key of logit_bias must be a token ID, not {token!r:.60}")
        if not issubclass(type(bias), Real) or not (abs(bias) <= _MAX_LOGIT_BIAS or bias == -math.inf):
            expected = f"negative infinity or within ±{_MAX_LOGIT_BIAS:g}"
            raise PromptError(f"logit_bias[{token}] must be {expected}, not {bias!r:.60}")


class TokenLogprobs(NamedTuple):
    """The sampled token and then the most likely ones, each with its log probability."""

    token_ids: list[int]
    values: list[float]


class TokenConstraint(Protocol):
    """The state that a logits processor keeps for one sequence."""

    def accept_token(self, token_id: int, logits: Tensor) -> bool:
        """Advance by a sampled token, or return False to have it masked and another sampled."""


@dataclass(eq=False, kw_only=True)
class Sequence:
    """A prompt, with the generated tokens appended. Its progress is derived from `tokens` alone."""

    tokens: list[Token]
    params: SamplingParams = field(default_factory=SamplingParams)
    max_new_tokens: int = 1
    is_eos: Callable[[int], bool] = lambda _: False
    embeddings: Mapping[MediaKey, Tensor] = field(default_factory=dict)
    encoder_output: Tensor | None = None
    """What cross-attention reads, in an encoder-decoder model."""
    constraint: TokenConstraint | None = None
    proposer: NgramProposer | None = None
    use_chunked_prefill: bool = False
    """Whether other requests may arrive at any time, so that its steps are short even when it runs alone."""
    is_streamed: bool = True
    """Whether it pauses while its consumer does not read its tokens."""
    is_pooling: bool = False
    """Whether its result is `pooled_output`, the model's output for the prompt's last token."""

    pooled_output: Tensor | None = field(default=None, init=False)
    logprobs: list[TokenLogprobs] = field(default_factory=list, init=False)
    error: Exception | None = field(default=None, init=False)
    is_aborted: bool = field(default=False, init=False)
    read_count: int = field(default=0, init=False)
    """The number of generated tokens that its consumer has taken."""
    cached_token_count: int | None = field(default=None, init=False)
    """The number of prompt tokens that the KV cache held when it was first scheduled."""

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self._seed = random.SystemRandom().random() if self.params.seed in (None, UNSET) else self.params.seed

    def draw_uniform(self, attempt: int) -> float:
        """Return the next token's random number. It is stateless, so a repeated step draws the same."""
        return random.Random(f"{self._seed} {self.generated_count} {attempt}").random()

    @property
    def generated_count(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def generated_ids(self) -> list[int]:
        return cast(list[int], self.tokens[self.prompt_length :])

    @property
    def unread_count(self) -> int:
        return self.generated_count - self.read_count

    @property
    def is_finished(self) -> bool:
        if self.is_aborted or self.error or self.pooled_output is not None:
            return True
        count = self.generated_count
        return count >= self.max_new_tokens or (count > 0 and self.is_eos(cast(int, self.tokens[-1])))
