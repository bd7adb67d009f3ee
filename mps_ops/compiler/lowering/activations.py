"""Lowers the activations. Each formula propagates NaN and has PyTorch's gradient at its kinks."""

import math
from collections.abc import Callable
from functools import partial

from mps_ops.compiler.ir import nodes, shaping
from mps_ops.compiler.ir.nodes import Node, Operand, Unfusable, pointwise, where
from mps_ops.compiler.lowering.arithmetic import in_floats
from mps_ops.compiler.lowering.promotion import Argument, finished_as, in_range, operand, promoted
from mps_ops.compiler.lowering.rules import Changed, axis_of, lowers

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


def _between(x: Node, low: Operand, high: Operand) -> Node:
    return where(x <= low, low, where(x >= high, high, x))


def _hard_limited(x: Node, low: Operand, high: Operand) -> Node:
    """Clamps like _between, but keeps the sign of a -0.0 on a bound of 0."""
    value = where(x < low, low, where(x > high, high, x))
    return nodes.with_gradient_of(value, _between(x, low, high))


def _gelu_tanh(x: Node) -> Node:
    """Follows kernels/activations.h, which has no tanh to overflow and keeps the cube finite."""
    near = _between(x, -30, 30)
    linear = 2 * math.sqrt(2 / math.pi)
    return x * pointwise("gate", near * (near * near * (0.044715 * linear) + linear))


def _hardsigmoid(x: Node) -> Node:
    slope = where(pointwise("abs", x) < 3, x / 6, 0)  # The gradient is 0 at NaN.
    return nodes.with_gradient_of(_between(x + 3, 0, 6) / 6, slope)


def _softplus(x: Node) -> Node:
    is_positive = x > 0
    ramp = where(is_positive, x, 0)
    return ramp + pointwise("log1p", pointwise("exp", where(is_positive, -x, x)))


def _elu(x: Node, alpha: Operand, stretch: Operand = 1) -> Node:
    return where(x > 0, x, pointwise("expm1", where(x > 0, 0, x * stretch)) * alpha)


# The keys include every value of the operators' `activation` argument.
FORMULAS: dict[str, Callable[[Node], Node]] = {
    "none": lambda x: x,
    "relu": lambda x: pointwise("relu", x),
    "relu6": lambda x: _hard_limited(x, 0, 6),
    "gelu": lambda x: x * pointwise("normal_cdf", x),
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: x * pointwise("gate", x),
    "sigmoid": lambda x: pointwise("sigmoid", x),
    "tanh": lambda x: pointwise("tanh", x),
    "mish": lambda x: x * pointwise("tanh", _softplus(x)),
    "selu": lambda x: _elu(x, _SELU_ALPHA) * _SELU_SCALE,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _between(x + 3, 0, 6) / 6,
    "logsigmoid": lambda x: 0 - _softplus(-x),
    "softsign": lambda x: x / finished_as(pointwise("abs", x) + 1, x.dtype),
    "tanhshrink": lambda x: x - finished_as(pointwise("tanh", x), x.dtype),
}


def activate(formula: Callable[[Node], Node], input: Node, inplace: bool = False) -> Node | Changed:
    if input.kind != "float":
        raise Unfusable(f"we have no activations for {input.dtype}")
    result = in_floats(formula, input)
    return Changed(input, [(input, result)]) if inplace else result


_PLAIN = "relu relu6 silu mish selu hardsigmoid hardswish logsigmoid softsign tanhshrink"
for _name in _PLAIN.split():
    lowers(_name)(partial(activate, FORMULAS[_name]))


@lowers("gelu")
def _gelu(input: Node, approximate: str = "none") -> Node | Changed:
    return activate(FORMULAS[{"none": "gelu", "tanh": "gelu_tanh"}[approximate]], input)


@lowers("leaky_relu")
def _leaky_relu(
    input: Node, negative_slope: Argument = 0.01, inplace: bool = False
) -> Node | Changed:
    return activate(lambda x: where(x > 0, x, x * operand(negative_slope)), input, inplace)


@lowers("prelu")
def _prelu(input: Node, weight: Node) -> Node | Changed:
    per_channel = [weight.numel, *[1] * (input.rank - 2)] if input.rank > 1 else []
    slopes = shaping.reshape(weight, per_channel)
    return activate(lambda x: where(x > 0, x, x * operand(slopes)), input)


@lowers("elu")
def _elu_rule(input: Node, alpha: Argument = 1.0, inplace: bool = False) -> Node | Changed:
    return activate(lambda x: _elu(x, operand(alpha)), input, inplace)


@lowers("celu")
def _celu(input: Node, alpha: Argument = 1.0, inplace: bool = False) -> Node | Changed:
    return activate(lambda x: _elu(x, operand(alpha), 1 / operand(alpha)), input, inplace)


@lowers("hardtanh")
def _hardtanh(
    input: Node, min_val: Argument = -1.0, max_val: Argument = 1.0, inplace: bool = False
) -> Node | Changed:
    low, high = (operand(in_range(bound, input.dtype)) for bound in (min_val, max_val))
    return activate(lambda x: _hard_limited(x, low, high), input, inplace)


@lowers("threshold")
def _threshold(
    input: Node, threshold: Argument, value: Argument, inplace: bool = False
) -> Node | Changed:
    filling = operand(in_range(value, input.dtype))
    return activate(lambda x: where(x <= operand(threshold), filling, x), input, inplace)


@lowers("softplus")
def _softplus_rule(input: Node, beta: Argument = 1.0, threshold: Argument = 20.0) -> Node | Changed:
    def formula(x: Node) -> Node:
        scale = operand(beta)
        return where(x * scale > operand(threshold), x, _softplus(x * scale) / scale)

    return activate(formula, input)


@lowers("hardshrink")
def _hardshrink(input: Node, lambd: Argument = 0.5) -> Node | Changed:
    return activate(lambda x: where(pointwise("abs", x) <= promoted(lambd, x.dtype), 0, x), input)


@lowers("softshrink")
def _softshrink(input: Node, lambd: Argument = 0.5) -> Node | Changed:
    def formula(x: Node) -> Node:
        # Eager rounds the margin only for the gradient.
        size, margin = pointwise("abs", x), operand(lambd)
        value = where(size <= margin, 0, x - where(x > 0, margin, -margin))
        return nodes.with_gradient_of(value, where(size <= promoted(lambd, x.dtype), 0, x))

    return activate(formula, input)


@lowers("glu")
def _glu(input: Node, dim: int = -1) -> Node:
    axis = axis_of(input, dim)
    half, rest = divmod(input.shape[axis], 2)
    if rest:
        raise Unfusable(f"glu cannot halve an axis of size {input.shape[axis]}")
    value, gate = (shaping.narrow(input, axis, start, half) for start in (0, half))
    return nodes.copy(value * pointwise("sigmoid", gate), input.dtype)


@lowers("F.dropout F.dropout1d F.dropout2d F.dropout3d")
def _dropout(input: Node, p: Argument = 0.5, training: bool = True, inplace: bool = False) -> Node:
    if training and p != 0:
        raise Unfusable("it draws random numbers")
    return input
