"""PyTorch's type promotion, and conversions between the kinds that a kernel computes in."""

import functools
import math
import numbers
from typing import Any

import torch

from mps_ops.codegen.operations import STORED_AS, cast_name, is_16_bit, kind_of
from mps_ops.compiler.ir import nodes
from mps_ops.compiler.ir.nodes import Node, Scalar, Unfusable, pointwise
from mps_ops.compiler.lowering.rounding import round_as_eager

_EXACT_IN_FLOAT32 = 2**24
_CATEGORIES = {"bool": 0, "long": 1, "float": 2}


def _tier_and_dtype(value: Any) -> tuple[int, torch.dtype]:
    """Tensors with axes come first, then those with none, then Python's numbers."""
    if isinstance(value, Node) and (not isinstance(value, Scalar) or value.is_tensor):
        return int(value.rank == 0), value.dtype
    if isinstance(value, bool):
        return 2, torch.bool
    if isinstance(value, numbers.Integral):
        return 2, torch.int64
    if isinstance(value, numbers.Real | Scalar):
        return 2, torch.get_default_dtype()
    raise Unfusable(f"it has a {type(value).__name__} for an operand")


def result_dtype(*values: Any) -> torch.dtype:
    """A later tier counts only if it is of a higher category."""
    described = sorted(map(_tier_and_dtype, values), key=lambda each: each[0])
    result = None
    for tier in dict.fromkeys(tier for tier, _ in described):
        dtype = functools.reduce(torch.promote_types, (d for t, d in described if t == tier))
        if result is None or _CATEGORIES[kind_of(dtype)] > _CATEGORIES[kind_of(result)]:
            result = dtype
    assert result is not None
    return require_dtype(result)


def floating_dtype(*values: Any) -> torch.dtype:
    dtype = result_dtype(*values)
    return dtype if dtype.is_floating_point else require_dtype(torch.get_default_dtype())


def require_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype not in STORED_AS:
        raise Unfusable(f"we have no kernel for {dtype}")
    return dtype


def operand(value: Any, dtype: torch.dtype = torch.float32) -> Node:
    """In the kind of `dtype`. A float is not rounded."""
    kind = kind_of(dtype)
    if not isinstance(value, Node):
        _tier_and_dtype(value)
        if kind == "long" and abs(value) > _EXACT_IN_FLOAT32:
            raise Unfusable(f"the integer {value} is past 2^24")
        value = nodes.scalar(float(value))
    elif isinstance(value, Scalar):
        if kind == "long" and value.kind == "long":
            raise Unfusable("it has integer arithmetic on a CPU tensor")
        value = Scalar((), torch.float32, (), (), value.value, value.position)
    assert isinstance(value, Node)
    if value.kind == kind:
        return value
    widest = torch.float32 if kind == "float" else dtype
    return pointwise(cast_name(widest), value, dtype=widest)


def promoted(value: Any, dtype: torch.dtype) -> Node:
    """As eager hands it to a kernel of `dtype`, which a number or a 0-dim tensor may not fit."""
    node = operand(value, dtype)
    return node if torch.promote_types(node.dtype, dtype) == dtype else finished_as(node, dtype)


def in_range(value: Any, dtype: torch.dtype) -> Any:
    """For the arguments that eager does not let overflow. ATen then has the last word."""
    if isinstance(value, int | float) and math.isfinite(value) and dtype != torch.bool:
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        if not min(limits.min, -limits.max) <= value <= limits.max:
            raise Unfusable(f"{value} overflows {dtype}")
    return value


def explicit_cast(value: Any, dtype: torch.dtype) -> Node:
    """A user's own cast, which starts from the value that eager would hold."""
    if isinstance(value, Node) and (is_16_bit(value.dtype) or kind_of(dtype) != value.kind):
        round_as_eager(value)
    return cast(value, dtype)


def cast(value: Any, dtype: torch.dtype) -> Node:
    """If it narrows the value, it rounds there and then."""
    node = operand(value, require_dtype(dtype))
    if node.dtype == dtype:
        return node
    if torch.promote_types(node.dtype, dtype) == dtype:
        return nodes.copy(node, dtype)
    return pointwise(cast_name(dtype), node, dtype=dtype)


def finished_as(node: Node, dtype: torch.dtype) -> Node:
    """An integer wraps around at once. A float is rounded if it is stored, or leads to a jump."""
    if node.kind == "float" == kind_of(dtype):
        return nodes.stored_as(node, dtype)
    return cast(node, dtype)
