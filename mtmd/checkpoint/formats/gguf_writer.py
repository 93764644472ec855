"""Writing an mmproj GGUF file, one tensor at a time."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as GgmlType
from gguf import GGUFValueType
from numpy.typing import NDArray
from torch import Tensor

from mtmd.errors import CheckpointError

FILE_TYPES = {
    "f32": gguf.LlamaFileType.ALL_F32,
    "f16": gguf.LlamaFileType.MOSTLY_F16,
    "bf16": gguf.LlamaFileType.MOSTLY_BF16,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
}


def write_gguf(
    path: Path,
    file_type: str,
    settings: Mapping[str, Any],
    shapes: Mapping[str, tuple[int, ...]],
    tensors: Iterable[Tensor],
    float32_names: Collection[str] = (),
) -> None:
    """Write `tensors`, which are in the order of `shapes`. Those in `float32_names` ignore `file_type`."""
    dtypes = {name: _choose_dtype(name, shape, GgmlType[file_type.upper()]) for name, shape in shapes.items()}
    dtypes |= dict.fromkeys(float32_names, GgmlType.F32)
    with closing(gguf.GGUFWriter(path, "clip")) as writer:
        writer.add_type("mmproj")
        writer.add_file_type(FILE_TYPES[file_type])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in settings.items():
            if isinstance(value, tuple):
                writer.add_array(key, list(value))
            else:
                value_type = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
                writer.add_key_value(key, value, value_type)
        for name, shape in shapes.items():
            byte_shape = gguf.quant_shape_to_byte_shape(shape, dtypes[name])
            writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), dtypes[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for (name, dtype), tensor in zip(dtypes.items(), tensors, strict=True):
            writer.write_tensor_data(_convert_tensor(name, tensor, dtype))


def _choose_dtype(name: str, shape: tuple[int, ...], requested: GgmlType) -> GgmlType:
    """llama.cpp requires F32 for all but the weights of linear layers that it does not transpose."""
    if len(shape) != 2 or re.search(r"position_embd|input_projection|\.pos_|_query_", name):
        return GgmlType.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[requested]
    return GgmlType.F16 if shape[-1] % block_size else requested


def _convert_tensor(name: str, tensor: Tensor, dtype: GgmlType) -> NDArray[Any]:
    max_value = torch.finfo(torch.float16 if dtype in (GgmlType.F16, GgmlType.Q8_0) else torch.float32).max
    values = tensor.float().contiguous()
    if name.endswith(("_min", "_max")):  # a clamp's bound may be infinite
        values = values.clamp(-max_value, max_value)
    if not (max_magnitude := float(values.abs().max())) <= max_value:
        raise CheckpointError(f"the tensor {name} contains {max_magnitude:g}, outside {dtype.name}")
    return gguf.quantize(values.numpy(), dtype)
