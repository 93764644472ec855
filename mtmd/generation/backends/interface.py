"""What a back end provides to the generation engine, and the options that configure one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from mtmd.errors import CheckpointError
from mtmd.generation.kv_cache import KVCache
from mtmd.generation.tokens import InputChunk
from mtmd.layers.text_rope import Position
from mtmd.options import RunOptions

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_BACKENDS = "auto", "native", "transformers", "llama.cpp"
_CACHE_TYPES = "f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"
_LOAD_MODES = "auto", "none", "mmap", "mlock", "mmap+mlock", "dio"
_SPLIT_MODES = "none", "layer", "row", "tensor"
_MAX_INT32 = 2**31 - 1
_MAX_SLOTS = 256  # llama.cpp's limit


@dataclass(frozen=True, kw_only=True)
class BackendOptions(RunOptions):
    """The options of `load_chat` that a back end reads."""

    text_backend: str = "auto"
    context: int | None = None
    gpu_layers: int | None = None
    flash_attention: bool | None = None
    cache_type_k: str | None = None
    cache_type_v: str | None = None
    batch_size: int | None = None
    ubatch_size: int | None = None
    load_mode: str | None = None
    split_mode: str | None = None
    main_gpu: int | None = None
    tensor_split: Sequence[float] | None = None
    tensor_overrides: Mapping[str, str] | None = None
    parallel: int = 4

    def __post_init__(self) -> None:
        if self.text_backend not in _BACKENDS:
            raise CheckpointError(
                f"text_backend must be one of {', '.join(_BACKENDS)}, not {self.text_backend!r}"
            )
        validate_count("context", self.context, minimum=1)
        validate_count("gpu_layers", self.gpu_layers, minimum=-2)
        if type(self.parallel) is not int or not 1 <= self.parallel <= _MAX_SLOTS:
            raise CheckpointError(f"parallel must be from 1 to {_MAX_SLOTS}, not {self.parallel!r}")
        if self.flash_attention not in (None, True, False):
            raise CheckpointError(
                f"flash_attention must be True, False or None, not {self.flash_attention!r}"
            )
        for kind in (self.cache_type_k, self.cache_type_v):
            if kind not in (None, *_CACHE_TYPES):
                raise CheckpointError(f"a cache type must be one of {', '.join(_CACHE_TYPES)}, not {kind!r}")
        for name, minimum in (("batch_size", 1), ("ubatch_size", 1), ("main_gpu", -1)):
            validate_count(name, value := getattr(self, name), minimum=minimum)
            if value is not None and value > _MAX_INT32:
                raise CheckpointError(f"{name} must be at most {_MAX_INT32}, not {value}")
        for name, modes in (("load_mode", _LOAD_MODES), ("split_mode", _SPLIT_MODES)):
            if (value := getattr(self, name)) not in (None, *modes):
                raise CheckpointError(f"{name} must be one of {', '.join(modes)}, not {value!r}")
        if (split := self.tensor_split) is not None and not (
            isinstance(split, Sequence)
            and all(isinstance(x, int | float) and 0 <= x < math.inf for x in split)
        ):
            raise CheckpointError(f"tensor_split must be a list of non-negative numbers, not {split!r:.60}")
        if (overrides := self.tensor_overrides) is not None and not (
            isinstance(overrides, Mapping)
            and all(isinstance(x, str) for x in (*overrides, *overrides.values()))
        ):
            raise CheckpointError(f"tensor_overrides must map regexes to buffer types, not {overrides!r:.60}")


def validate_count(name: str, value: int | None, minimum: int) -> None:
    if value is not None and (type(value) is not int or value < minimum):
        raise CheckpointError(f"{name} must be a whole number of at least {minimum}, not {value!r}")


class Tokenizer(Protocol):
    """A text model's tokenizer and chat template."""

    template: str | None
    """The chat template: Jinja text, or a name."""
    template_variables: dict[str, str]
    """`bos_token` and the like."""
    special: set[str]
    """The spelling of every token that a user's text must not produce."""

    @property
    def size(self) -> int:
        """The number of token IDs."""

    @property
    def start(self) -> int | None:
        """The token that every prompt must begin with."""

    @property
    def grammar_tokenizer(self) -> "LLTokenizer":
        """The same vocabulary for llguidance. Building it takes about a second."""

    def tokenize(self, text: str, *, special: bool) -> list[int]: ...

    def detokenize(self, tokens: Sequence[int]) -> str:
        """Special tokens are spelled out. A character that is not yet whole comes out as U+FFFD."""

    def is_eos(self, token: int) -> bool: ...


def get_token_bytes(tokenizer: "LLTokenizer", token_id: int) -> bytes:
    """A model's embedding table may have more rows than its tokenizer has tokens."""
    return tokenizer.decode_bytes([token_id]) if token_id < tokenizer.vocab_size else b""


class BatchItem(NamedTuple):
    """The tokens that a batch appends to one slot of the KV cache."""

    slot: int
    start: int
    """The number of tokens that the slot holds already."""
    inputs: list[InputChunk]
    positions: list[Position]
    output_count: int
    """The number of last tokens whose logits are needed. It is above 1 only with a draft."""
    encoder_output: Tensor | None = None


def get_output_indexes(batch: list[BatchItem]) -> list[int]:
    """Return the indexes of the tokens whose logits are needed, with the items end to end."""
    ends = accumulate(len(item.positions) for item in batch)
    return [i for item, end in zip(batch, ends, strict=True) for i in range(end - item.output_count, end)]


class Backend(ABC):
    """A model as the generation engine runs it. One thread runs it at a time."""

    cache: KVCache
    slot_count: int
    max_batch_tokens = 2048
    mrope_axes = 0
    """The number of axes in an image token's position: 3 for M-RoPE, 4 for XD-RoPE, or 0."""
    has_bidirectional_images = False
    """Whether an image's tokens attend to each other in both directions, and so must share a batch."""

    @abstractmethod
    def forward(self, batch: list[BatchItem]) -> Tensor:
        """Append the items to the KV cache, and return their float32 logits as [outputs, vocabulary]."""


class TextBackend(Backend):
    """A chat's text model."""

    name: str
    tokenizer: Tokenizer
    width: int
    """The width of an input embedding, which may include DeepStack's features."""
    context: int
    """The maximum number of tokens in a prompt and its reply together."""
    is_batch_invariant = False
    """Whether a token's logits have the same bits in any batch, so that a draft cannot change a reply."""


class LibraryBackend(TextBackend, KVCache):
    """Another library's model. It manages its own KV cache, and cannot mix prefill and decoding in a call."""

    def __init__(self, options: BackendOptions) -> None:
        self.cache, self.slot_count = self, options.parallel

    def forward(self, batch: list[BatchItem]) -> Tensor:
        decoding = [i for i in batch if len(i.positions) == i.output_count and isinstance(i.inputs[0], list)]
        slots = [item.slot for item in decoding]
        logits = {item.slot: self.prefill(item) for item in batch if item.slot not in slots}
        logits.update(zip(slots, self.decode(decoding) if decoding else (), strict=True))
        rows = [logits[item.slot] for item in batch if item.output_count]
        return torch.stack(rows) if rows else torch.empty(0)

    @abstractmethod
    def prefill(self, item: BatchItem) -> Tensor:
        """Append one item, and return the logits after its last token."""

    @abstractmethod
    def decode(self, items: list[BatchItem]) -> list[Tensor]:
        """Append one token ID for each item, in one call if possible, and return the logits after each."""
