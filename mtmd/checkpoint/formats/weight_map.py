"""The mapping between a model's parameter names and the stored names in each format, in both directions."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from einops import rearrange
from torch import Tensor

from mtmd.checkpoint.formats.interface import Checkpoint, CheckpointFormat
from mtmd.errors import CheckpointError

Shape = tuple[int, ...]
_BLOCK_INDEX = re.compile(r"(?<=\bblocks\.)\d+")
_STORED_INDEX = re.compile(r"\.(?:layers|blk)\.(\d{1,4})\.")
FUSED_QKV = "v.blk.{}.attn_qkv"
SPLIT_QKV = "v.blk.{}.attn_q", "v.blk.{}.attn_k", "v.blk.{}.attn_v"


@dataclass(frozen=True, eq=False)
class TensorMapping:
    """The stored names of a layer or tensor, with `{}` for the block index. Several are joined on `axis`."""

    safetensors: str | tuple[str, ...]
    gguf: str | tuple[str, ...] = ()
    axis: int = 0
    flat: tuple[CheckpointFormat, ...] = ()
    """The formats that flatten the first two axes."""
    row_order: Mapping[CheckpointFormat, Tensor] = field(default_factory=dict)
    """For each format that permutes `axis`: the stored index of each of the parameter's rows."""
    proportions: tuple[int, ...] = ()
    """The relative sizes of the stored parts, if they are not equal."""
    skipped_rows: int = 0
    """The number of unused rows that precede the parameter's in safetensors."""
    alias: str | None = None
    """Another name in safetensors, such as `save_pretrained`'s, if more than a leading `model.` differs."""
    einops_pattern: str | None = None
    """An einops pattern from the parameter's axes to those in safetensors, where `flat` is not enough."""
    chunk: tuple[int, int] = (0, 1)
    """The index and the count of chunks, if one safetensors tensor holds the rows of several parameters."""
    transposed: bool = False
    batched: bool = False
    """Whether both formats have an extra leading axis of length 1."""
    is_zero_centered: bool = False
    """Whether safetensors store the weight minus 1, as for Gemma 3's norms."""

    def iter_name_variants(self, file_format: CheckpointFormat) -> Iterator[tuple[str, ...]]:
        """Yield the default stored names, and then the variants that other writers use."""
        declared: str | tuple[str, ...] = getattr(self, file_format)
        names = (declared,) if isinstance(declared, str) else declared
        yield names
        if file_format == "safetensors":
            yield (self.alias,) if self.alias else tuple(f"model.{name}" for name in names)
        elif declared in (FUSED_QKV, SPLIT_QKV):
            yield from ((FUSED_QKV,), SPLIT_QKV)

    def split_shape(self, shape: Shape, file_format: CheckpointFormat, part_count: int) -> list[Shape]:
        """Return the stored shapes of a parameter of `shape` that is stored as `part_count` tensors."""
        shape = (math.prod(shape[:2]), *shape[2:]) if file_format in self.flat else shape
        shape = shape[::-1] if self.transposed else shape
        if file_format == "safetensors":
            if self.einops_pattern:
                shape = tuple(rearrange(torch.empty(shape, device="meta"), self.einops_pattern).shape)
            shape = (*(size * self.chunk[1] + self.skipped_rows for size in shape[:1]), *shape[1:])
        ratios = self.proportions if len(self.proportions) == part_count else (1,) * part_count
        return [
            tuple(size * ratio // sum(ratios) if dim == self.axis else size for dim, size in enumerate(shape))
            for ratio in ratios
        ]

    def to_parameter(self, tensor: Tensor, shape: Shape, file_format: CheckpointFormat) -> Tensor:
        """Convert the joined stored `tensor` to a parameter of `shape`."""
        tensor = tensor[self.skipped_rows :] if file_format == "safetensors" and self.skipped_rows else tensor
        tensor = tensor.T.contiguous() if self.transposed else tensor
        if file_format == "safetensors":
            tensor = tensor.float() + 1 if self.is_zero_centered else tensor
            tensor = tensor.chunk(self.chunk[1])[self.chunk[0]].clone() if self.chunk[1] > 1 else tensor
            if self.einops_pattern:
                axes, stored_axes = self.einops_pattern.split("->")
                sizes = {axis: size for axis, size in zip(axes.split(), shape, strict=True) if axis != "1"}
                tensor = rearrange(tensor, f"{stored_axes} -> {axes}", **sizes).contiguous()
        tensor, row_order = tensor.view(shape), self.row_order.get(file_format)
        return tensor if row_order is None else tensor.index_select(self.axis, row_order)


@dataclass(frozen=True)
class WeightMap:
    """Maps the names of a model's modules or parameters to the tensors of a checkpoint."""

    mappings: Mapping[str, TensorMapping]
    ignored: tuple[str, ...] = ()
    """Substrings of the names of stored tensors that may go unused."""
    ignored_blocks: range = range(0)
    """The indices of stored blocks that never run."""
    aliases: tuple[tuple[str, str], ...] = ()
    """Name prefixes, each with the replacement that another writer may use."""

    def get_stored_names(self, name: str, checkpoint: Checkpoint) -> list[str]:
        """Return the names of the parameter `name` in `checkpoint`, or the default names if it is absent."""
        variants = self._list_name_variants(name, checkpoint.format)
        return next((keys for keys in variants if keys[0] in checkpoint.names), variants[0])

    def validate(
        self, checkpoint: Checkpoint, shapes: Mapping[str, Shape], owned: Iterable[str]
    ) -> list[str]:
        """Reject a missing or misshapen tensor, or an unused one of `owned`. Return the names in use."""
        used_keys: dict[str, None] = {}
        for name, shape in shapes.items():
            mapping, keys = self._find_mapping(name)[0], self.get_stored_names(name, checkpoint)
            [joined_shape] = mapping.split_shape(shape, checkpoint.format, 1)
            part_shapes = mapping.split_shape(shape, checkpoint.format, len(keys))
            divides_evenly = sum(map(math.prod, part_shapes)) == math.prod(joined_shape)
            for key, expected in zip(keys, map(list, part_shapes), strict=True):
                actual = list(checkpoint.get_shape(key))
                if _squeeze_shape(actual) != _squeeze_shape(expected) or not divides_evenly:
                    raise CheckpointError(f"the tensor {key} is {actual}, but the settings need {expected}")
            used_keys |= dict.fromkeys(keys)
        for key in owned:
            if key not in used_keys and not self._is_ignored(key):
                raise CheckpointError(f"the tensor {key} is not used by a model with these settings")
        return list(used_keys)

    def read(self, checkpoint: Checkpoint, name: str, shape: Shape) -> Tensor:
        """Read the parameter `name`. A stored tensor that needs no conversion is not copied."""
        mapping, keys = self._find_mapping(name)[0], self.get_stored_names(name, checkpoint)
        part_shapes = mapping.split_shape(shape, checkpoint.format, len(keys))
        parts = [checkpoint.read(key).view(size) for key, size in zip(keys, part_shapes, strict=True)]
        joined = torch.cat(parts, dim=mapping.axis) if len(parts) > 1 else parts[0]
        return mapping.to_parameter(joined, shape, checkpoint.format)

    def to_stored(self, name: str, tensor: Tensor, file_format: CheckpointFormat) -> dict[str, Tensor]:
        """Invert `read`, without joining chunks. A meta `tensor` gives only the shapes."""
        mapping, keys = self._find_mapping(name)[0], self._list_name_variants(name, file_format)[0]
        if (row_order := mapping.row_order.get(file_format)) is not None:
            tensor = tensor.index_select(mapping.axis, row_order.argsort().to(tensor.device))
        tensor = tensor.T.contiguous() if mapping.transposed else tensor
        tensor = tensor.flatten(0, 1) if file_format in mapping.flat else tensor
        if file_format == "safetensors":
            tensor = tensor - 1 if mapping.is_zero_centered else tensor
            if mapping.einops_pattern:
                tensor = rearrange(tensor, mapping.einops_pattern).contiguous()
            if mapping.skipped_rows:
                tensor = torch.cat([torch.zeros_like(tensor[: mapping.skipped_rows]), tensor])
        tensor = tensor[None] if mapping.batched else tensor
        ratios = mapping.proportions or (1,) * len(keys)
        sizes = (tensor.shape[mapping.axis] * ratio // sum(ratios) for ratio in ratios)
        parts = tensor.split(list(sizes), mapping.axis) if len(keys) > 1 else [tensor]
        # A single-frame Conv3D kernel is stored as Conv2D. GGUF allows four axes, so it has one per frame.
        return {key: x.squeeze(2) if x.ndim == 5 else x for key, x in zip(keys, parts, strict=True)}

    def with_prefixes(self, prefixes: tuple[tuple[str, str], ...]) -> "WeightMap":
        """Return the map of a related model, whose safetensors names have other `prefixes`."""

        def rename(key: str) -> str:
            return next((key.replace(old, new, 1) for old, new in prefixes if key.startswith(old)), key)

        mappings = {}
        for name, mapping in self.mappings.items():
            keys = next(mapping.iter_name_variants("safetensors"))
            mappings[name] = replace(mapping, safetensors=tuple(map(rename, keys)))
        return replace(self, mappings=mappings, aliases=tuple((new, old) for old, new in prefixes))

    def _is_ignored(self, key: str) -> bool:
        in_ignored_block = any(int(index) in self.ignored_blocks for index in _STORED_INDEX.findall(key))
        return in_ignored_block or any(substring in key for substring in self.ignored)

    def _find_mapping(self, name: str) -> tuple[TensorMapping, str]:
        """Return the mapping of the parameter `name`, and the suffix that follows the mapping's key."""
        pattern = _BLOCK_INDEX.sub("{}", name)
        key = pattern if pattern in self.mappings else pattern.rpartition(".")[0]
        if key not in self.mappings:
            raise CheckpointError(f"these settings need {name}, which this family does not have")
        return self.mappings[key], pattern[len(key) :]

    def _list_name_variants(self, name: str, file_format: CheckpointFormat) -> list[list[str]]:
        (mapping, suffix), indices = self._find_mapping(name), _BLOCK_INDEX.findall(name)
        templates = mapping.iter_name_variants(file_format)
        variants = [[key.format(*indices) + suffix for key in keys] for keys in templates]
        return variants + [[key.replace(*alias, 1) for key in variants[0]] for alias in self.aliases]


def _squeeze_shape(shape: list[int]) -> list[int]:
    return [size for size in shape if size != 1]
