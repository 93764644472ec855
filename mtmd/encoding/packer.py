"""Packs a model's weights for the kernels one layer at a time, to bound peak memory."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mtmd.kernels.interface import Kernels, Linear, MinPrecision, Norm
from mtmd.layers.blocks import RMSNorm
from mtmd.layers.config import Activation
from mtmd.models.vision.stems import PatchConv, TimeConv


class WeightPacker:
    """Packs the layers of `model`, which may be on the meta device: `read` loads a weight by name."""

    def __init__(
        self,
        model: nn.Module,
        read: Callable[[str], Tensor],
        kernels: Kernels,
        min_precisions: Mapping[nn.Module, MinPrecision],
    ) -> None:
        self.kernels, self._read = kernels, read
        self._names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._min_precisions = {
            layer: precision for child, precision in min_precisions.items() for layer in child.modules()
        }

    def load_float32(self, parameter: Tensor) -> Tensor:
        return self._read_parameter(parameter).to(self.kernels.device, torch.float32, copy=True)

    def load_optional(self, parameter: Tensor | None) -> Tensor | None:
        return None if parameter is None else self.load_float32(parameter)

    def pack_norm(self, norm: nn.LayerNorm | RMSNorm, eps: float) -> Norm:
        weight, bias = self.load_float32(norm.weight), self.load_optional(norm.bias)
        return Norm("rms" if isinstance(norm, RMSNorm) else "layer", weight, bias, eps)

    def pack_linear(
        self,
        *layers: Any,
        activation: Activation | None = None,
        pad_inputs: int = 0,
        pad_outputs: int = 0,
        scale: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Linear:
        """Concatenate `layers` along their outputs. Each is zero-padded by `pad_inputs` and `pad_outputs`.

        `scale` is a parameter that multiplies the outputs, and is folded into the weights.
        `bias` is for layers that have none.
        """
        weights = [self._read_parameter(layer.weight).flatten(1) for layer in layers]
        biases = [self.load_float32(layer.bias) for layer in layers if layer.bias is not None]
        if scale is not None:
            factors = self._read_parameter(scale).float()
            weights = [weight * factors[:, None] for weight in weights]
            biases = [vector * factors.to(vector.device) for vector in biases]
        if pad_inputs or pad_outputs:
            weights = [functional.pad(weight, (0, pad_inputs, 0, pad_outputs)) for weight in weights]
            biases = [functional.pad(vector, (0, pad_outputs)) for vector in biases]
        if biases and bias is not None:
            biases = [torch.cat(biases).to(bias) + bias]
        return self.kernels.linear(
            torch.cat(weights) if len(weights) > 1 else weights[0],
            torch.cat(biases) if biases else bias,
            activation,
            min_precision=self._min_precisions.get(layers[0], "int8"),
        )

    def pack_module[Module: nn.Module](
        self, module: Module, prepacked: Mapping[nn.Module, nn.Module] | None = None
    ) -> Module:
        """Return a copy that runs the module's own `forward`, in float32, over packed linear layers.

        `prepacked` maps submodules that are already packed to their replacements.
        """
        memo: dict[int, object] = {id(child): packed for child, packed in (prepacked or {}).items()}
        for _, child in module.named_modules(memo=set(prepacked or ())):
            if isinstance(child, nn.Linear | PatchConv | TimeConv):
                memo[id(child)] = _PackedLayer(self.pack_linear(child), len(child.weight))
            else:
                for parameter in child.parameters(recurse=False):
                    memo[id(parameter)] = nn.Parameter(self.load_float32(parameter), requires_grad=False)
        return copy.deepcopy(module, memo)

    def _read_parameter(self, parameter: Tensor) -> Tensor:
        return self._read(self._names[id(parameter)])


class _PackedLayer(nn.Module):
    def __init__(self, linear: Linear, out_features: int) -> None:
        super().__init__()
        self._linear, self._out_features = linear, out_features

    def forward(self, x: Tensor) -> Tensor:
        return self._linear(x.flatten(1).contiguous(), out=x.new_empty(len(x), self._out_features))
