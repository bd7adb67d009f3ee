"""Casts, copies, fills, and what a tensor says of itself."""

from collections.abc import Sequence
from typing import Any

import torch

from mps_ops.compiler.ir import layouts, nodes, shaping
from mps_ops.compiler.ir.nodes import Node, Unfusable
from mps_ops.compiler.lowering.context import Context
from mps_ops.compiler.lowering.promotion import cast, explicit_cast, in_range
from mps_ops.compiler.lowering.rules import RULES, Changed, Rule, listed, lowers
from mps_ops.compiler.scheduling.schedule import target
from mps_ops.runtime.tensor_meta import dense_strides


def _strides_for(input: Node, memory_format: torch.memory_format | None) -> layouts.Sizes | None:
    if memory_format in (None, torch.preserve_format):
        return None
    if memory_format != torch.contiguous_format and (memory_format, input.rank) != (
        torch.channels_last,
        4,
    ):
        raise Unfusable(f"we have no {memory_format} for {input.rank} axes")
    return dense_strides(input.shape, memory_format == torch.channels_last)


def _require_our_device(device: Any) -> None:
    if device is not None and torch.device(device).type != target.device_type:
        raise Unfusable(f"its result is on {device}")


@lowers("Tensor.to")
def _to(
    input: Node,
    *wanted: Any,
    dtype: Any = None,
    device: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: Any = None,
) -> Node:
    for each in wanted:
        if isinstance(each, nodes.Scalar) or each is True:
            raise Unfusable("it may move or copy the tensor")
        if isinstance(each, Node | torch.dtype):
            dtype = each.dtype if isinstance(each, Node) else each
        elif each is not False:
            device = each
    _require_our_device(device)
    result = nodes.stored_as(
        explicit_cast(input, dtype or input.dtype), strides=_strides_for(input, memory_format)
    )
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
    context: Context, input: Node, memory_format: Any = torch.contiguous_format
) -> Node:
    if context.options.channels_last and shaping.lies_channels_last(input):
        return nodes.stored_as(input, strides=dense_strides(input.shape, channels_last=True))
    return nodes.stored_as(input, strides=_strides_for(input, memory_format))


@lowers("clone")
def _clone(input: Node, *, memory_format: Any = None) -> Node:
    return nodes.copy(input, strides=_strides_for(input, memory_format))


def restride(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """With its axes in this order in memory, innermost first. It is copied only if they are not."""
    axes = list(reversed(order))
    if _is_in_order(tuple(tensor.shape), tensor.stride(), order):
        return tensor
    return tensor.permute(axes).contiguous().permute([axes.index(i) for i in range(len(axes))])


def _is_in_order(shape: layouts.Sizes, strides: layouts.Sizes, order: Sequence[int]) -> bool:
    steps = [strides[axis] for axis in order if shape[axis] > 1 and strides[axis]]
    return steps == sorted(steps)


def _restride(input: Node, order: Sequence[int]) -> Node:
    if _is_in_order(input.shape, input.strides, order):
        return input
    return nodes.copy(input, strides=layouts.strides_in(order, input.shape))


RULES[restride] = Rule("restride", _restride)


def _filled(
    model: Node, value: Any, shape: Any = None, *, dtype: Any = None, device: Any = None
) -> Node:
    _require_our_device(device)
    dtype = dtype or model.dtype
    filling = cast(in_range(value, dtype), dtype)
    if shape is None:
        return nodes.copy(shaping.expand(filling, model.shape), strides=nodes.copy(model).strides)
    return nodes.copy(shaping.expand(filling, listed([shape])))


for _name, _value in ("zeros", 0), ("ones", 1):
    lowers(f"{_name}_like")(lambda input, *, _with=_value, **named: _filled(input, _with, **named))
    lowers(f"new_{_name}")(
        lambda input, *size, _with=_value, **named: _filled(input, _with, listed(size), **named)
    )
lowers("full_like")(lambda input, fill_value, **named: _filled(input, fill_value, **named))
lowers("new_full")(
    lambda input, size, fill_value, **named: _filled(input, fill_value, size, **named)
)


@lowers("Tensor.copy_ Tensor.fill_")
def _overwrite(input: Node, value: Any, non_blocking: bool = False) -> Changed:
    convert = cast if getattr(value, "dtype", None) == input.dtype else explicit_cast
    return Changed(input, [(input, convert(in_range(value, input.dtype), input.dtype))])


lowers("Tensor.zero_")(lambda input: _overwrite(input, 0))
lowers("Tensor.size")(
    lambda input, dim=None: torch.Size(input.shape) if dim is None else input.shape[dim]
)
lowers("Tensor.dim")(lambda input: input.rank)
lowers("numel")(lambda input: input.numel)


def _attribute(input: Node, name: str) -> Any:
    readers = {
        "T": lambda: shaping.permute(input, list(range(input.rank))[::-1]),
        "mT": lambda: shaping.transpose(input),
        "shape": lambda: torch.Size(input.shape),
    }
    if name not in readers:
        raise Unfusable(f"it reads .{name}")
    return readers[name]()


RULES[getattr] = Rule("getattr", _attribute)
