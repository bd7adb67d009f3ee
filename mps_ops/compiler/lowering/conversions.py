"""Lowers casts, copies, fills and queries of a tensor's shape."""

from collections.abc import Sequence

import torch

from mps_ops.compiler.ir import layouts, nodes, shaping
from mps_ops.compiler.ir.nodes import Node, Unfusable
from mps_ops.compiler.lowering.context import Context
from mps_ops.compiler.lowering.promotion import (
    Argument,
    cast,
    explicit_cast,
    in_range,
    require_dtype,
)
from mps_ops.compiler.lowering.rules import RULES, Changed, Rule, listed, lowers
from mps_ops.compiler.scheduling.schedule import target
from mps_ops.runtime.tensor_meta import dense_strides

Device = torch.device | str | int


def _strides_for(input: Node, memory_format: torch.memory_format | None) -> layouts.Sizes | None:
    if memory_format in (None, torch.preserve_format):
        return None
    is_channels_last = memory_format == torch.channels_last and input.rank == 4
    if memory_format != torch.contiguous_format and not is_channels_last:
        raise Unfusable(f"we have no {memory_format} for {input.rank} axes")
    return dense_strides(input.shape, is_channels_last)


def _require_our_device(device: Device | None) -> None:
    if device is not None and torch.device(device).type != target.device_type:
        raise Unfusable(f"its result is on {device}")


@lowers("Tensor.to")
def _to(
    input: Node,
    *args: Node | torch.dtype | Device,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: torch.memory_format | None = None,
) -> Node:
    for arg in args:
        if isinstance(arg, nodes.Scalar) or arg is True:
            raise Unfusable("it may move or copy the tensor")
        if isinstance(arg, Node | torch.dtype):
            dtype = arg.dtype if isinstance(arg, Node) else arg
        elif arg is not False:
            device = arg
    _require_our_device(device)
    converted = explicit_cast(input, dtype or input.dtype)
    result = nodes.stored_as(converted, strides=_strides_for(input, memory_format))
    return nodes.copy(result) if copy else result


for _name in "float half bfloat16 bool short int long".split():
    lowers(f"Tensor.{_name}")(
        lambda input, *, _as=_name, **named: _to(input, getattr(torch, _as), **named)
    )
lowers("Tensor.byte")(lambda input: explicit_cast(input, torch.uint8))
lowers("Tensor.type_as")(lambda input, other: _to(input, other))
lowers("Tensor.type")(lambda input, dtype: explicit_cast(input, dtype))
lowers("positive pos __pos__")(lambda input: input)


@lowers("contiguous", takes_context=True)
def _contiguous(
    context: Context, input: Node, memory_format: torch.memory_format = torch.contiguous_format
) -> Node:
    if context.options.channels_last and shaping.lies_channels_last(input):
        return nodes.stored_as(input, strides=dense_strides(input.shape, channels_last=True))
    return nodes.stored_as(input, strides=_strides_for(input, memory_format))


@lowers("clone")
def _clone(input: Node, *, memory_format: torch.memory_format | None = None) -> Node:
    return nodes.copy(input, strides=_strides_for(input, memory_format))


def restride(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """Lays the tensor out with its axes in `order`, innermost first, copying only if it must."""
    axes = list(reversed(order))
    if _is_in_order(tuple(tensor.shape), tensor.stride(), order):
        return tensor
    return tensor.permute(axes).contiguous().permute([axes.index(i) for i in range(len(axes))])


def _is_in_order(shape: layouts.Sizes, strides: layouts.Sizes, order: Sequence[int]) -> bool:
    ordered = [strides[axis] for axis in order if shape[axis] > 1 and strides[axis]]
    return ordered == sorted(ordered)


def _restride(input: Node, order: Sequence[int]) -> Node:
    if _is_in_order(input.shape, input.strides, order):
        return input
    return nodes.copy(input, strides=layouts.strides_in(order, input.shape))


RULES[restride] = Rule("restride", _restride)


def _filled(
    like: Node,
    value: Argument,
    shape: Sequence[int] | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    **others: object,
) -> Node:
    if others:
        raise Unfusable(f"we cannot take its {' or '.join(others)}")
    _require_our_device(device)
    dtype = require_dtype(dtype or like.dtype)
    filling = cast(in_range(value, dtype), dtype)
    if shape is None:
        return nodes.copy(shaping.expand(filling, like.shape), strides=nodes.copy(like).strides)
    return nodes.copy(shaping.expand(filling, listed([shape])))


for _name, _value in ("zeros", 0), ("ones", 1):
    lowers(f"{_name}_like")(lambda input, *, _with=_value, **named: _filled(input, _with, **named))
    lowers(f"new_{_name}")(
        lambda input, *sizes, size=(), _with=_value, **named: _filled(
            input, _with, listed(sizes or [size]), **named
        )
    )
lowers("full_like")(lambda input, fill_value, **named: _filled(input, fill_value, **named))
lowers("new_full")(
    lambda input, size, fill_value, **named: _filled(input, fill_value, size, **named)
)


@lowers("Tensor.copy_ Tensor.fill_")
def _overwrite(input: Node, value: Argument, non_blocking: bool = False) -> Changed:
    convert = cast if getattr(value, "dtype", None) == input.dtype else explicit_cast
    return Changed(input, [(input, convert(in_range(value, input.dtype), input.dtype))])


lowers("Tensor.zero_")(lambda input: _overwrite(input, 0))
lowers("Tensor.size")(
    lambda input, dim=None: torch.Size(input.shape) if dim is None else input.shape[dim]
)
lowers("Tensor.dim")(lambda input: input.rank)
lowers("numel")(lambda input: input.numel)


def _attribute(input: Node, name: str) -> Node | torch.Size:
    if name == "T":
        return shaping.permute(input, list(range(input.rank))[::-1])
    if name == "mT":
        return shaping.transpose(input)
    if name == "shape":
        return torch.Size(input.shape)
    raise Unfusable(f"it reads .{name}")


RULES[getattr] = Rule("getattr", _attribute)
