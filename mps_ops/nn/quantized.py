"""Defines the layers that hold a packed weight, in buffers that docs/quantized-format.md lists."""

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from mps_ops import functional
from mps_ops.families.quantized import repack
from mps_ops.families.quantized.formats import PARTS, Format, PackedWeight
from mps_ops.frontend.tracing.placeholders import is_tracing
from mps_ops.nn import lazy_weight, quantized_calls
from mps_ops.runtime import private_torch, settings

Layer = TypeVar("Layer", bound="QuantizedLayer")
Device = torch.device | str | None

_SETTINGS = "bits", "group_size", "mode", "dense_dtype", "_dense_class"
_say_once = functools.cache(settings.log.info)


class QuantizedLayer(nn.Module):
    packed: Tensor
    scales: Tensor
    offsets: Tensor | None
    block_scales: Tensor | None
    table: Tensor | None
    bits: int
    group_size: int
    mode: str
    dense_dtype: torch.dtype
    _dense_class: type[nn.Module]  # which it becomes if its weight is written

    def dequantize(self) -> Tensor:
        """Returns the dense weight, in the layer's dtype."""
        return quantized_calls.dequantize(self)

    @property
    def weight(self) -> Tensor:
        """Stands for the dense weight. A write to it turns this into a dense layer."""
        if torch.compiler.is_compiling() or is_tracing():
            return self.dequantize()
        return lazy_weight.of(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif (owner := lazy_weight.owner_of(value)) is not None:
            self.hold(owner.packed_weight, owner.dense_dtype)  # which ties the two
        elif isinstance(value, nn.Parameter):
            self.become_dense(value)
        else:
            raise TypeError(f"a layer's weight must be a Parameter, not a {type(value).__name__}")

    @property
    def packed_weight(self) -> PackedWeight:
        return PackedWeight(*(getattr(self, name) for name in PackedWeight._fields))

    def hold(self, weight: PackedWeight, dtype: torch.dtype) -> None:
        lazy_weight.forget(self)
        for name in PARTS:
            self.register_buffer(name, getattr(weight, name))
        self.bits, self.group_size, self.mode = weight.bits, weight.group_size, weight.mode
        self.dense_dtype = dtype

    def become_dense(self, weight: nn.Parameter) -> None:
        _say_once("a quantized layer becomes dense when its weight is written, as in a merge")
        lazy_weight.forget(self)
        kind = self._dense_class
        for name in *PARTS, *_SETTINGS:
            delattr(self, name)
        self.__class__ = kind  # type: ignore[assignment]
        self.register_parameter("weight", weight)

    def _apply(self: Layer, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Layer:
        """Serves `to`, `half` and the like. Tied layers stay tied, and only affine scales cast."""
        parts = list(self.packed_weight.parts.values())
        dtype = fn(self.packed.new_empty(0, dtype=self.dense_dtype)).dtype

        def apply(tensor: Tensor) -> Tensor:
            if not any(tensor is part for part in parts):
                return fn(tensor)
            is_cast = self.mode == "affine" or not tensor.is_floating_point()
            new = fn(tensor) if is_cast else fn(tensor.view(torch.uint8)).view(tensor.dtype)
            return private_torch.with_data_of(tensor, new)

        lazy_weight.forget(self)
        super()._apply(apply, recurse)
        self.dense_dtype = dtype
        return self

    def _start_with(self, dense: Tensor, mode: str, bits: int, group_size: int) -> None:
        """Packs a new layer's random weight. We cannot write the other modes, so they get zeros."""
        label, (rows, columns) = type(self).__name__, dense.shape
        format = Format.usual(mode, dense.dtype, bits, group_size, label)
        if columns % format.row_multiple:
            raise ValueError(f"{label}: rows of {columns} are no multiple of {format.row_multiple}")
        if mode == "affine":
            parts = functional.quantize(dense, bits, group_size)
            weight = PackedWeight(*parts, bits=bits, group_size=group_size)
        else:
            shapes = format.part_shapes([rows], columns).items()
            zeros = {name: dense.new_zeros(shape, dtype=dtype) for name, (shape, dtype) in shapes}
            weight = PackedWeight.of(format, **zeros)
        self.hold(weight, dense.dtype)

    def reset_parameters(self) -> None:
        raise RuntimeError(f"a {type(self).__name__} cannot be reset: reset it, then quantize it")

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.packed_weight.format}"


class QuantizedLinear(QuantizedLayer, nn.Linear):  # type: ignore[override]
    """Runs torch.nn.Linear with a packed weight. Its input and bias get gradients."""

    __module__ = "mps_ops.nn"  # Pickles store this path, so it must not follow the file.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        bits: int = 4,
        group_size: int = 64,
        mode: str = "affine",
    ) -> None:
        dense = _adopt(self, nn.Linear(in_features, out_features, bias, device, dtype))
        self._start_with(dense, mode, bits, group_size)

    @classmethod
    def from_gguf(
        cls, data: Any, type_name: str, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> nn.Linear:
        """Takes the bytes of a GGUF tensor, with a row for each output."""
        return _linear_with(_from_gguf(data, type_name), bias, dtype or torch.get_default_dtype())

    @classmethod
    def from_bitsandbytes(cls, state: Mapping[str, Tensor]) -> nn.Linear:
        """Takes a Linear4bit's state_dict. The layer is dense if 32 does not divide its inputs."""
        weight, dtype = repack.from_bitsandbytes(state)
        return _linear_with(weight, state.get("bias"), dtype)

    def forward(self, input: Tensor) -> Tensor:
        return quantized_calls.linear(self, input, self.bias)


class QuantizedEmbedding(QuantizedLayer, nn.Embedding):  # type: ignore[override]
    """Runs torch.nn.Embedding with a packed weight, and unpacks only the rows that it looks up."""

    __module__ = "mps_ops.nn"

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        bits: int = 4,
        group_size: int = 64,
        mode: str = "affine",
    ) -> None:
        layer = nn.Embedding(num_embeddings, embedding_dim, padding_idx, device=device, dtype=dtype)
        self._start_with(_adopt(self, layer), mode, bits, group_size)

    @classmethod
    def from_gguf(cls, data: Any, type_name: str, dtype: torch.dtype | None = None) -> nn.Embedding:
        weight = _from_gguf(data, type_name)
        layer = nn.Embedding(weight.shape[0], weight.shape[1], device="meta")
        pack_layer(layer, weight, dtype or torch.get_default_dtype())
        return layer

    def forward(self, input: Tensor) -> Tensor:
        return quantized_calls.embedding(self, input)


class TransposedLinear(nn.Linear):
    """This was GPT-2's Conv1D until it was quantized. It saves its weight as that does."""

    __module__, __qualname__ = "mps_ops.nn", "_TransposedLinear"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = destination[f"{prefix}weight"].T.contiguous()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if (key := f"{prefix}weight") in state_dict:
            state_dict[key] = state_dict[key].t()
        super()._load_from_state_dict(state_dict, prefix, *args)


def _from_gguf(data: Any, type_name: str) -> PackedWeight:
    return repack.from_gguf(data if isinstance(data, Tensor) else torch.tensor(data), type_name)


def _adopt(layer: QuantizedLayer, dense: nn.Linear | nn.Embedding) -> Tensor:
    """Gives the layer all of the dense one's state but its weight, and returns that."""
    weight = dense.weight
    del dense.weight
    vars(layer).update(vars(dense), _dense_class=type(dense))
    return weight


def _linear_with(
    weight: PackedWeight | Tensor, bias: Tensor | None, dtype: torch.dtype
) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach().to(dtype))
    if isinstance(weight, Tensor):
        settings.log.warning("a weight of shape %s stays dense", tuple(weight.shape))
        layer.weight = nn.Parameter(weight, requires_grad=False)
    else:
        pack_layer(layer, weight, dtype)
    return layer


def pack_layer(layer: nn.Module, weight: PackedWeight, dtype: torch.dtype) -> None:
    """Replaces a dense layer's weight and class. Its hooks, its bias and its identity stay."""
    kind: type = type(layer)
    if not isinstance(layer, nn.Linear | nn.Embedding):  # GPT-2's Conv1D
        kind = TransposedLinear
        vars(layer).update(out_features=weight.shape[0], in_features=weight.shape[1])
    del layer.weight
    layer.__class__ = quantized_class(kind)
    assert isinstance(layer, QuantizedLayer)
    layer._dense_class = kind
    layer.hold(weight, dtype)


@functools.cache
def quantized_class(kind: type) -> type[QuantizedLayer]:
    """A subclass keeps its own forward, whose `super().forward` then finds ours."""
    base = QuantizedEmbedding if issubclass(kind, nn.Embedding) else QuantizedLinear
    if kind.__module__.startswith(("torch.nn.", "mps_ops.")):
        return base

    def reduce(self: nn.Module, protocol: int) -> tuple[object, ...]:
        return new_quantized_module, (kind,), self.__getstate__()

    members = {"__module__": kind.__module__, "__reduce_ex__": reduce}
    name = f"Quantized{kind.__name__}"
    return types.new_class(name, (kind, base), exec_body=lambda body: body.update(members))


def new_quantized_module(kind: type) -> nn.Module:
    """Returns an empty module to unpickle. Pickles rely on this path and signature."""
    return object.__new__(quantized_class(kind))


new_quantized_module.__module__ = "mps_ops.nn"
new_quantized_module.__name__ = new_quantized_module.__qualname__ = "_new_quantized_module"
