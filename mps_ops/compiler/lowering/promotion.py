"""Implements PyTorch's type promotion, and casts between the kinds that a kernel computes in."""

import functools
import math
import numbers

import torch

from mps_ops.codegen.operations import STORED_AS, cast_name, is_16_bit, kind_of
from mps_ops.compiler.ir import nodes
from mps_ops.compiler.ir.nodes import Node, Scalar, Unfusable, pointwise
from mps_ops.compiler.lowering.rounding import round_as_eager

Argument = Node | float  # a user's tensor or number, which `operand` keeps out of the Metal source

EXACT_IN_FLOAT32 = 2**24  # Float32 holds every integer up to this.
_CATEGORIES = {"bool": 0, "long": 1, "float": 2}


def _tier_and_dtype(value: object) -> tuple[int, torch.dtype]:
    """Ranks a value for promotion: 0 for a tensor, 1 for a 0-dim tensor, 2 for a Python number."""
    if isinstance(value, Node) and (not isinstance(value, Scalar) or value.is_tensor):
        return int(value.rank == 0), value.dtype
    if isinstance(value, bool):
        return 2, torch.bool
    if isinstance(value, numbers.Integral):
        return 2, torch.int64
    if isinstance(value, numbers.Real | Scalar):
        return 2, torch.get_default_dtype()
    raise Unfusable(f"it has a {type(value).__name__} for an operand")


def result_dtype(*values: Argument) -> torch.dtype:
    """Mirrors torch.result_type, where a later tier counts only if its category is higher."""
    described = [_tier_and_dtype(value) for value in values]
    result = None
    for tier in sorted({tier for tier, _ in described}):
        dtype = functools.reduce(torch.promote_types, (d for t, d in described if t == tier))
        if result is None or _CATEGORIES[kind_of(dtype)] > _CATEGORIES[kind_of(result)]:
            result = dtype
    assert result is not None
    return require_dtype(result)


def floating_dtype(*values: Argument) -> torch.dtype:
    dtype = result_dtype(*values)
    return dtype if dtype.is_floating_point else require_dtype(torch.get_default_dtype())


def require_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype not in STORED_AS:
        raise Unfusable(f"we have no kernel for {dtype}")
    return dtype


def operand(value: Argument, dtype: torch.dtype = torch.float32) -> Node:
    """Returns the value as a node of `dtype`'s kind, without rounding a float."""
    kind = kind_of(dtype)
    if not isinstance(value, Node):
        _tier_and_dtype(value)
        if kind == "long" and abs(value) > EXACT_IN_FLOAT32:
            raise Unfusable(f"the integer {value} is past 2^24")
        value = nodes.scalar(float(value))
    elif isinstance(value, Scalar):
        if kind == "long" and value.kind == "long":
            raise Unfusable("it has integer arithmetic on a CPU tensor")
        value = Scalar((), torch.float32, (), (), value.value, value.position)
    if value.kind == kind:
        return value
    widest = torch.float32 if kind == "float" else dtype
    return pointwise(cast_name(widest), value, dtype=widest)


def promoted(value: Argument, dtype: torch.dtype) -> Node:
    """Converts as eager does for a kernel of `dtype`, which may narrow a number or 0-dim tensor."""
    node = operand(value, dtype)
    return node if torch.promote_types(node.dtype, dtype) == dtype else finished_as(node, dtype)


def in_range(value: Argument, dtype: torch.dtype) -> Argument:
    """Declines a number that overflows `dtype`, so that ATen raises its own error for it."""
    if isinstance(value, int | float) and math.isfinite(value) and dtype != torch.bool:
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        if not min(limits.min, -limits.max) <= value <= limits.max:
            raise Unfusable(f"{value} overflows {dtype}")
    return value


def explicit_cast(value: Argument, dtype: torch.dtype) -> Node:
    """Lowers a user's own cast, which must start from the rounded value that eager would hold."""
    kind = kind_of(require_dtype(dtype))
    if isinstance(value, Node) and (is_16_bit(value.dtype) or kind != value.kind):
        round_as_eager(value)
    return cast(value, dtype)


def cast(value: Argument, dtype: torch.dtype) -> Node:
    """Converts to `dtype`. A narrowing cast rounds at once, even if its result is never stored."""
    node = operand(value, require_dtype(dtype))
    if node.dtype == dtype:
        return node
    if torch.promote_types(node.dtype, dtype) == dtype:
        return nodes.copy(node, dtype)
    return pointwise(cast_name(dtype), node, dtype=dtype)


def finished_as(node: Node, dtype: torch.dtype) -> Node:
    """Gives a result its dtype. An integer wraps at once; rounding.py decides for a float."""
    if node.kind == "float" == kind_of(dtype):
        return nodes.stored_as(node, dtype)
    return cast(node, dtype)
