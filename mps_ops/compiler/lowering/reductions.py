"""Lowers sums, extremes, variances, vector norms and softmax."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from mps_ops.compiler.ir import nodes, shaping
from mps_ops.compiler.ir.matmul import as_matmul
from mps_ops.compiler.ir.nodes import Node, Unfusable, pointwise, scalar, where
from mps_ops.compiler.lowering.arithmetic import extreme
from mps_ops.compiler.lowering.context import Context
from mps_ops.compiler.lowering.promotion import EXACT_IN_FLOAT32, Argument, explicit_cast, operand
from mps_ops.compiler.lowering.rounding import round_as_eager
from mps_ops.compiler.lowering.rules import axis_of, lowers
from mps_ops.runtime.tensor_meta import dense_strides

Dims = int | Sequence[int] | None


def _axes(input: Node, dim: Dims) -> list[int]:
    dims = [dim] if isinstance(dim, int) else list(dim or range(input.rank))
    axes = sorted(axis_of(input, axis) for axis in dims)
    if len(set(axes)) < len(axes):
        raise Unfusable(f"the axes {dim} repeat")
    return axes if input.rank else []


def floating(input: Node, dtype: torch.dtype | None = None) -> Node:
    input = input if dtype is None else explicit_cast(input, dtype)
    if input.kind != "float":
        raise Unfusable(f"we have no such reduction of {input.dtype}")
    return input


def _result(value: Node, dtype: torch.dtype, axes: Sequence[int], keepdim: bool) -> Node:
    value = value if keepdim else shaping.without_axes(value, axes)
    return contiguous_as(operand(value, dtype), dtype)


def contiguous_as(value: Node, dtype: torch.dtype) -> Node:
    return nodes.copy(value, dtype, dense_strides(value.shape))


def _total(context: Context, terms: Node, axes: Sequence[int]) -> Node:
    return as_matmul(terms, axes, context.matmul()) or shaping.reduce("sum", terms, axes)


@lowers("sum", takes_context=True)
def _sum(
    context: Context,
    input: Node,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Node:
    axes = _axes(input, dim)
    is_count = input.dtype == torch.bool and dtype is None
    if is_count and shaping.count_along(input, axes) <= EXACT_IN_FLOAT32:
        return _result(shaping.reduce("sum", operand(input), axes), torch.int64, axes, keepdim)
    terms = floating(input, dtype)
    return _result(_total(context, terms, axes), terms.dtype, axes, keepdim)


@lowers("mean", takes_context=True)
def _mean(
    context: Context,
    input: Node,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Node:
    axes, terms = _axes(input, dim), floating(input, dtype)
    value = _total(context, terms, axes) / scalar(shaping.count_along(terms, axes))
    return _result(value, terms.dtype, axes, keepdim)


def _extreme_along(op: str, input: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    axes = _axes(input, dim)
    return _result(shaping.reduce(op, floating(input), axes), input.dtype, axes, keepdim)


def _extreme_and_mask(op: str, terms: Node, axes: Sequence[int]) -> tuple[Node, Node]:
    best = shaping.reduce(op, terms, axes)
    return best, pointwise("eq", terms, best) | pointwise("isnan", terms)


def _shared_extreme(op: str, input: Node, axes: Sequence[int]) -> Node:
    """Returns the max or min. Unlike amax's, its gradient is shared among any NaNs."""
    best, is_best = _extreme_and_mask(op, shaping.detach(input), axes)
    count = shaping.reduce("sum", where(is_best, 1, 0), axes)
    chosen = shaping.reduce("sum", where(is_best, input, 0), axes) / count
    return nodes.with_gradient_of(best, chosen)


def _extreme_and_index(op: str, input: Node, dim: int, keepdim: bool) -> tuple[Node, Node]:
    """Returns the max or min and its first index. Only that element gets the gradient."""
    axis = axis_of(input, dim)
    if input.rank == 0 or input.shape[axis] > EXACT_IN_FLOAT32:
        raise Unfusable(f"we cannot index along axis {axis} of shape {input.shape}")
    terms, size = shaping.detach(floating(input)), input.shape[axis]
    arange = nodes.Position((size,), torch.float32, (1,), ())
    places = shaping.reshape(arange, [size, *[1] * (input.rank - axis - 1)])
    best, is_best = _extreme_and_mask(op, terms, [axis])
    index = shaping.reduce("min", where(is_best, places, math.inf), [axis])
    chosen = shaping.reduce("sum", where(pointwise("eq", places, index), input, 0), [axis])
    value = _result(nodes.with_gradient_of(best, chosen), input.dtype, [axis], keepdim)
    return value, _result(index, torch.int64, [axis], keepdim)


def _max_or_min(
    op: str,
    input: Node,
    dim: Node | int | None = None,
    keepdim: bool = False,
    *,
    other: Node | None = None,
) -> Node | tuple[Node, ...]:
    if isinstance(other, Node):
        return extreme(f"{op}imum", input, other)
    if isinstance(dim, Node):
        return extreme(f"{op}imum", input, dim)
    if dim is None:
        axes = _axes(input, None)
        return _result(_shared_extreme(op, floating(input), axes), input.dtype, axes, keepdim=False)
    return_type: type[tuple[Node, ...]] = getattr(torch.return_types, op)
    return return_type(_extreme_and_index(op, input, dim, keepdim))


def _arg_extreme(op: str, input: Node, dim: int, keepdim: bool = False) -> Node:
    return _extreme_and_index(op, input, dim, keepdim)[1]


for _op in "max", "min":
    lowers(f"a{_op}")(partial(_extreme_along, _op))
    lowers(_op)(partial(_max_or_min, _op))
    lowers(f"arg{_op}")(partial(_arg_extreme, _op))


def _any_or_all(op: str, input: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    if input.dtype != torch.bool:
        raise Unfusable(f"we have no such reduction of {input.dtype}")
    axes = _axes(input, dim)
    return _result(shaping.reduce(op, operand(input), axes), torch.bool, axes, keepdim)


lowers("any")(partial(_any_or_all, "max"))
lowers("all")(partial(_any_or_all, "min"))


def moments(terms: Node, axes: Sequence[int], correction: float = 0) -> tuple[Node, Node]:
    """Returns the variance and the mean."""
    count = shaping.count_along(terms, axes)
    # The mean is refined, or its rounding error would give a constant row a nonzero variance.
    rough = shaping.detach(shaping.mean(terms, axes))
    mean = rough + shaping.reduce("offset", terms, axes, rough) / scalar(count)
    freedom = max(count - correction, 0)
    return shaping.reduce("deviation", terms, axes, mean) / scalar(freedom), mean


def _root(x: Node) -> Node:
    """Returns the square root, with a gradient of 0 at 0."""
    is_zero = pointwise("eq", x, 0)
    return where(is_zero, 0, pointwise("sqrt", where(is_zero, 1, x)))


def _var_or_std(
    name: str,
    input: Node,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Node | tuple[Node, Node]:
    if isinstance(dim, bool):  # This is the overload var(input, unbiased).
        unbiased, dim = dim, ()
    axes = _axes(input, dim)
    correction = unbiased if correction is None else float(correction)
    variance, mean = moments(floating(input), axes, correction)
    values = _root(variance) if name.startswith("std") else variance, mean
    spread, centre = (_result(value, input.dtype, axes, keepdim) for value in values)
    return (spread, centre) if name.endswith("mean") else spread


for _name in "var", "std", "var_mean", "std_mean":
    lowers(_name)(partial(_var_or_std, _name))


@lowers("vector_norm")
def _vector_norm(
    x: Node,
    ord: float | str = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Node:
    axes, terms = _axes(x, dim), floating(x, dtype)
    if ord == 2:
        length = _root(shaping.reduce("sum", terms * terms, axes))
        return _result(length, terms.dtype, axes, keepdim)
    if ord not in (1, math.inf):
        raise Unfusable(f"we have no norm of order {ord}")
    if ord == math.inf or torch.is_grad_enabled():
        round_as_eager(terms)
    sizes = pointwise("abs", terms)
    length = shaping.reduce("sum", sizes, axes) if ord == 1 else _shared_extreme("max", sizes, axes)
    return _result(length, terms.dtype, axes, keepdim)


@lowers("torch.norm Tensor.norm", takes_context=True)
def _norm(
    context: Context,
    input: Node,
    p: float | str | None = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    out: None = None,
    dtype: torch.dtype | None = None,
) -> Node:
    if context.autocast and p == "fro":  # ATen widens for "fro", but not for p=2.
        dtype = dtype or torch.float32
    return _vector_norm(input, 2 if p is None or p == "fro" else p, dim, keepdim, dtype=dtype)


@lowers("normalize")
def _normalize(
    input: Node, p: float = 2.0, dim: Dims = 1, eps: Argument = 1e-12, out: None = None
) -> Node:
    length, least = _vector_norm(input, p, dim, keepdim=True), operand(eps)
    return nodes.copy(input / where(length < least, least, length), input.dtype)


def _shifted(terms: Node, axes: Sequence[int]) -> tuple[Node, Node, Node]:
    """Returns x - max(x), its exponentials, and their sum."""
    shifted = terms - shaping.reduce("peak", shaping.detach(terms), axes)
    powers = pointwise("decay", shifted)
    return shifted, powers, shaping.reduce("sum", powers, axes)


@lowers("F.softmax")
def _softmax(input: Node, dim: int, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Node:
    terms = floating(input, dtype)
    _, powers, total = _shifted(terms, _axes(terms, dim))
    return contiguous_as(powers * (1 / total), terms.dtype)


@lowers("F.log_softmax")
def _log_softmax(
    input: Node, dim: int, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Node:
    terms = floating(input, dtype)
    shifted, _, total = _shifted(terms, _axes(terms, dim))
    return contiguous_as(shifted - pointwise("log", total), terms.dtype)


@lowers("softmin")
def _softmin(input: Node, dim: int, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Node:
    return _softmax(nodes.copy(-floating(input), input.dtype), dim, dtype=dtype)


for _name, _rule in ("softmax", _softmax), ("log_softmax", _log_softmax):
    lowers(f"torch.{_name} Tensor.{_name} special.{_name}")(
        lambda input, dim, dtype=None, _of=_rule: _of(input, dim, dtype=dtype)
    )


@lowers("logsumexp")
def _logsumexp(input: Node, dim: Dims, keepdim: bool = False) -> Node:
    axes = _axes(input, dim)
    peak = shaping.reduce("peak", shaping.detach(floating(input)), axes)
    peak = where(pointwise("abs", peak) < math.inf, peak, 0)
    total = shaping.reduce("sum", pointwise("exp", input - peak), axes)
    return _result(pointwise("log", total) + peak, input.dtype, axes, keepdim)
