from typing import Any

from numpy.typing import NDArray

type _Array = NDArray[Any]
type _Layer = tuple[int, int, int, int, bool]  # inputs, outputs, activation, precision, bfloat16 weights
type _Attention = tuple[int, int, int, int, bool]  # patches, heads, key/value heads, head size, int8
type _Norm = tuple[_Array | None, _Array | None, float, bool]  # weight, bias, eps, centred
type _Decoder = tuple[
    int, int, int, int, float, *tuple[_Layer, ...]
]  # blocks, heads, key/value heads, head size, eps, and the layers: qkv, proj, up, down and head

ALIGNMENT: int
MOST_HEAD_SIZE: int
MOST_INPUTS: int
PAGE: int

def instruction_sets() -> list[tuple[str, str, bool]]: ...  # name, precision, whether the CPU has it
def layer_bytes(isa: str, layer: _Layer, threads: int, /) -> tuple[int, int]: ...  # packed, scratch
def pack(
    isa: str,
    layer: _Layer,
    packed: _Array,
    weight: _Array,
    bias: _Array | None,
    scratch: _Array,
    threads: int,
    /,
) -> None: ...
def linear(
    isa: str,
    layer: _Layer,
    packed: _Array,
    x: _Array,
    norm: _Norm,
    out: _Array,
    add: bool,
    scratch: _Array,
    threads: int,
    /,
) -> None: ...
def attention_bytes(isa: str, shape: _Attention, /) -> int: ...
def attend(
    isa: str,
    shape: _Attention,
    qkv: _Array,
    order: _Array,
    lengths: _Array,
    radius: int,
    rotary: tuple[_Array, _Array] | tuple[None, None],
    sinks: _Array | None,
    out: _Array,
    scratch: _Array,
    threads: int,
    /,
) -> None: ...
def decoder_bytes(
    isa: str, shape: _Decoder, rows: int, threads: int, /
) -> tuple[int, int]: ...  # page, scratch
def decode(
    isa: str,
    shape: _Decoder,
    weights: tuple[_Array | None, ...],  # the five layers, the norms, the QK norms and the head's rows
    x: _Array,
    deepstack: _Array | None,
    rotary: tuple[_Array, _Array],
    pages: _Array,
    spans: list[tuple[_Array, int, int]],  # a block table, its cached token count, and its row count in x
    outputs: tuple[_Array, _Array] | tuple[None, None],  # indexes of rows of x, and their logits
    scratch: _Array,
    threads: int,
    /,
) -> None: ...
