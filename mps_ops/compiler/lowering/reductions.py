"""Sums, extremes, variances and softmax."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from mps_ops.compiler.ir import nodes, products, shaping
from mps_ops.compiler.ir.nodes import Node, Unfusable, pointwise, scalar, where
from mps_ops.compiler.lowering.arithmetic import extreme
from mps_ops.compiler.lowering.context import Context
from mps_ops.compiler.lowering.promotion import explicit_cast, operand
from mps_ops.compiler.lowering.rounding import round_as_eager
from mps_ops.compiler.lowering.rules import axis_of, lowers
from mps_ops.runtime.tensor_meta import dense_strides

Dims = int | Sequence[int] | None

_COUNTABLE = 2**24  # in float32


def _axes(input: Node, dim: Dims) -> list[int]:
    dims = [dim] if isinstance(dim, int) else list(dim or range(input.rank))
    axes = sorted(axis_of(input, each) for each in dims)
    if len(set(axes)) < len(axes):
        raise ValueError(f"the axes {dim} repeat")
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
    product = products.as_product(
        terms, axes, prefer_aten_until_tuned=context.options.prefer_aten_until_tuned
    )
    return product or shaping.reduce("sum", terms, axes)


@lowers("sum", takes_context=True)
def _sum(
    context: Context, input: Node, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Node:
    axes = _axes(input, dim)
    if (
        input.dtype == torch.bool
        and dtype is None
        and shaping.count_along(input, axes) <= _COUNTABLE
    ):
        return _result(shaping.reduce("sum", operand(input), axes), torch.int64, axes, keepdim)
    terms = floating(input, dtype)
    return _result(_total(context, terms, axes), terms.dtype, axes, keepdim)


@lowers("mean", takes_context=True)
def _mean(
    context: Context, input: Node, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Node:
    axes, terms = _axes(input, dim), floating(input, dtype)
    value = _total(context, terms, axes) / scalar(shaping.count_along(terms, axes))
    return _result(value, terms.dtype, axes, keepdim)


def _extreme_along(op: str, input: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    axes = _axes(input, dim)
    return _result(shaping.reduce(op, floating(input), axes), input.dtype, axes, keepdim)


def _shared_extreme(op: str, input: Node, axes: Sequence[int]) -> Node:
    """Unlike amax's, its gradient is shared among the NaNs, if there are any."""
    terms = shaping.detach(input)
    best = shaping.reduce(op, terms, axes)
    is_best = pointwise("eq", terms, best) | pointwise("isnan", terms)
    count = shaping.reduce("sum", where(is_best, 1, 0), axes)
    chosen = shaping.reduce("sum", where(is_best, input, 0), axes) / count
    return nodes.with_gradient_of(best, chosen)


def _first_extreme(op: str, input: Node, axis: int) -> tuple[Node, Node]:
    """And its index. Unlike amax's, the gradient goes to that one element."""
    if input.rank == 0 or input.shape[axis] > _COUNTABLE:
        raise Unfusable(f"we cannot index along axis {axis} of shape {input.shape}")
    terms, size = shaping.detach(floating(input)), input.shape[axis]
    places = shaping.reshape(
        nodes.Position((size,), torch.float32, (1,), ()), [size, *[1] * (input.rank - axis - 1)]
    )
    best = shaping.reduce(op, terms, [axis])
    is_best = pointwise("eq", terms, best) | pointwise("isnan", terms)
    index = shaping.reduce("min", where(is_best, places, math.inf), [axis])
    chosen = shaping.reduce("sum", where(pointwise("eq", places, index), input, 0), [axis])
    return nodes.with_gradient_of(best, chosen), index


def _max_or_min(
    op: str, input: Node, dim: Any = None, keepdim: bool = False, *, other: Any = None
) -> Any:
    if isinstance(other := dim if other is None else other, Node):
        return extreme(f"{op}imum", input, other)
    if dim is None:
        axes = _axes(input, None)
        return _result(_shared_extreme(op, floating(input), axes), input.dtype, axes, keepdim=False)
    axis = axis_of(input, dim)
    value, index = _first_extreme(op, input, axis)
    pair = (
        _result(value, input.dtype, [axis], keepdim),
        _result(index, torch.int64, [axis], keepdim),
    )
    return getattr(torch.return_types, op)(pair)


for _op in "max", "min":
    lowers(f"a{_op}")(lambda *args, _of=_op, **named: _extreme_along(_of, *args, **named))
    lowers(_op)(lambda *args, _of=_op, **named: _max_or_min(_of, *args, **named))
    lowers(f"arg{_op}")(
        lambda input, dim, keepdim=False, _of=_op: _max_or_min(
            _of, input, operator.index(dim), keepdim
        )[1]
    )


def _any_or_all(op: str, input: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    if input.dtype != torch.bool:
        raise Unfusable(f"we have no such reduction of {input.dtype}")
    axes = _axes(input, dim)
    return _result(shaping.reduce(op, operand(input), axes), torch.bool, axes, keepdim)


lowers("any")(lambda *args, **named: _any_or_all("max", *args, **named))
lowers("all")(lambda *args, **named: _any_or_all("min", *args, **named))


def moments(terms: Node, axes: Sequence[int], correction: float = 0) -> tuple[Node, Node]:
    """The variance and the mean."""
    # A sum's rounding would show in a constant row, whose deviations are then all of it.
    rough = shaping.detach(shaping.mean(terms, axes))
    mean = rough + shaping.reduce("offset", terms, axes, rough) / scalar(
        shaping.count_along(terms, axes)
    )
    freedom = max(shaping.count_along(terms, axes) - correction, 0)
    return shaping.reduce("deviation", terms, axes, mean) / scalar(freedom), mean


def _root(x: Node) -> Node:
    """With a gradient of 0 at 0."""
    is_zero = pointwise("eq", x, 0)
    return where(is_zero, 0, pointwise("sqrt", where(is_zero, 1, x)))


def _spread(
    name: str,
    input: Node,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> Any:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    axes = _axes(input, dim)
    variance, mean = moments(
        floating(input), axes, unbiased if correction is None else float(correction)
    )
    values = _root(variance) if name.startswith("std") else variance, mean
    spread, centre = (_result(each, input.dtype, axes, keepdim) for each in values)
    return (spread, centre) if name.endswith("mean") else spread


for _name in "var", "std", "var_mean", "std_mean":
    lowers(_name)(lambda *args, _of=_name, **named: _spread(_of, *args, **named))


@lowers("vector_norm")
def _vector_norm(
    x: Node, ord: Any = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Node:
    axes, terms = _axes(x, dim), floating(x, dtype)
    if ord == 2:
        return _result(
            _root(shaping.reduce("sum", terms * terms, axes)), terms.dtype, axes, keepdim
        )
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
    p: Any = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    out: None = None,
    dtype: Any = None,
) -> Node:
    if context.autocast and p == "fro":  # as ATen, which does not for p=2
        dtype = dtype or torch.float32
    return _vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)


@lowers("normalize")
def _normalize(
    input: Node, p: Any = 2.0, dim: Dims = 1, eps: Any = 1e-12, out: None = None
) -> Node:
    length, least = _vector_norm(input, p, dim, keepdim=True), operand(eps)
    return nodes.copy(input / where(length < least, least, length), input.dtype)


def _shifted(terms: Node, axes: Sequence[int]) -> tuple[Node, Node, Node]:
    """The terms less their largest, the exponentials of those, and the sum of these."""
    shifted = terms - shaping.reduce("peak", shaping.detach(terms), axes)
    powers = pointwise("decay", shifted)
    return shifted, powers, shaping.reduce("sum", powers, axes)


@lowers("F.softmax")
def _softmax(input: Node, dim: int, _stacklevel: int = 3, dtype: Any = None) -> Node:
    terms = floating(input, dtype)
    _, powers, total = _shifted(terms, _axes(terms, operator.index(dim)))
    return contiguous_as(powers * (1 / total), terms.dtype)


@lowers("F.log_softmax")
def _log_softmax(input: Node, dim: int, _stacklevel: int = 3, dtype: Any = None) -> Node:
    terms = floating(input, dtype)
    shifted, _, total = _shifted(terms, _axes(terms, operator.index(dim)))
    return contiguous_as(shifted - pointwise("log", total), terms.dtype)


lowers("softmin")(
    lambda input, *args, **named: _softmax(
        nodes.copy(-floating(input), input.dtype), *args, **named
    )
)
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


@lowers("adaptive_avg_pool2d")
def _global_average(input: Node, output_size: Any) -> Node:
    if output_size not in (1, (1, 1), [1, 1]) or input.rank not in (3, 4):
        raise Unfusable(f"we pool only to one pixel, not to {output_size}")
    axes = [input.rank - 2, input.rank - 1]
    return _result(shaping.mean(floating(input), axes), input.dtype, axes, keepdim=True)
