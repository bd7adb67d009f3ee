"""The derivative of each pointwise operation, in terms of the same operations."""

import math
from collections.abc import Callable, Sequence

from mps_ops.compiler.ir.nodes import Node, pointwise, where

Rule = Callable[..., Sequence[Node | None] | Node]  # (gradient, result, *operands)


def sign(x: Node) -> Node:
    return where(x > 0, 1, where(x < 0, -1, 0))


def _equal(x: Node, y: Node | float) -> Node:
    return pointwise("eq", x, y)


def _bell(x: Node, width: float) -> Node:
    return pointwise("decay", x * -width * x)


def _extreme(grad: Node, loses: Node, wins: Node, ties: Node) -> list[Node]:
    share = where(ties, grad * 0.5, grad)
    return [where(loses, 0, share), where(wins, 0, share)]


def _power(grad: Node, out: Node, x: Node, y: Node) -> list[Node]:
    of_base = where(_equal(y, 0), 0, grad * (y * pointwise("pow", x, y - 1)))
    return [of_base, grad * where(_equal(x, 0) & (y >= 0), 0, out * pointwise("log", x))]


def _atan2(grad: Node, out: Node, y: Node, x: Node) -> list[Node]:
    square = x * x + y * y
    scaled = grad * where(_equal(square, 0), 0, 1 / square)
    return [scaled * x, -scaled * y]


def _same(grad: Node, *_: Node) -> Node:
    return grad


def _flat(grad: Node, out: Node, *operands: Node) -> list[Node]:
    return [where(out < out, grad, 0)] * len(operands)


DERIVATIVES: dict[str, Rule] = {
    **dict.fromkeys(("copy", "keep", "to_float32", "to_float16", "to_bfloat16"), _same),
    **dict.fromkeys(("floor", "ceil", "trunc", "round", "floor_divide"), _flat),
    "add": lambda g, out, x, y: [g, g],
    "sub": lambda g, out, x, y: [g, -g],
    "mul": lambda g, out, x, y: [g * y, g * x],
    "truediv": lambda g, out, x, y: [g / y, -g * (x / y / y)],
    "neg": lambda g, out, x: -g,
    "abs": lambda g, out, x: g * sign(x),
    "sqrt": lambda g, out, x: g / (out * 2),
    "rsqrt": lambda g, out, x: g * (out * out * out * -0.5),
    "exp": lambda g, out, x: g * out,
    "decay": lambda g, out, x: g * out,
    "exp2": lambda g, out, x: g * (out * math.log(2)),
    "expm1": lambda g, out, x: g * pointwise("exp", x),
    "log": lambda g, out, x: g / x,
    "log2": lambda g, out, x: g / (x * math.log(2)),
    "log10": lambda g, out, x: g / (x * math.log(10)),
    "log1p": lambda g, out, x: g / (x + 1),
    "sin": lambda g, out, x: g * pointwise("cos", x),
    "cos": lambda g, out, x: -g * pointwise("sin", x),
    "tan": lambda g, out, x: g * (out * out + 1),
    "asin": lambda g, out, x: g * pointwise("rsqrt", (1 - x) * (1 + x)),
    "acos": lambda g, out, x: -g * pointwise("rsqrt", (1 - x) * (1 + x)),
    "atan": lambda g, out, x: g / (x * x + 1),
    "atan2": _atan2,
    "sinh": lambda g, out, x: g * pointwise("cosh", x),
    "cosh": lambda g, out, x: g * pointwise("sinh", x),
    "tanh": lambda g, out, x: g * (pointwise("sigmoid_slope", x * 2) * 4),
    "asinh": lambda g, out, x: g * pointwise("rsqrt", x * x + 1),
    "acosh": lambda g, out, x: g * pointwise("rsqrt", (x - 1) * (x + 1)),
    "atanh": lambda g, out, x: g / ((1 - x) * (1 + x)),
    "erf": lambda g, out, x: g * (_bell(x, 1) * (2 / math.sqrt(math.pi))),
    "erfc": lambda g, out, x: g * (_bell(x, 1) * (-2 / math.sqrt(math.pi))),
    "normal_cdf": lambda g, out, x: g * (_bell(x, 0.5) * (2 * math.pi) ** -0.5),
    "sigmoid": lambda g, out, x: g * pointwise("sigmoid_slope", x),
    "sigmoid_slope": lambda g, out, x: g * out * (1 - pointwise("sigmoid", x) * 2),
    "gate": lambda g, out, x: g * pointwise("gate_slope", x),
    "gate_slope": lambda g, out, x: g * out * (1 - pointwise("gate", x) * 2),
    "relu": lambda g, out, x: where(
        out <= 0, 0, g
    ),  # from the result, which is often stored anyway
    "copysign": lambda g, out, x, y: [g * sign(x) * sign(out), where(y < y, g, 0)],
    "fmod": lambda g, out, x, y: [g, -g * pointwise("trunc", x / y)],
    "remainder": lambda g, out, x, y: [g, -g * pointwise("floor_divide", x, y)],
    "pow": _power,
    "maximum": lambda g, out, x, y: _extreme(g, x < y, x > y, _equal(x, y)),
    "minimum": lambda g, out, x, y: _extreme(g, x > y, x < y, _equal(x, y)),
    "first": lambda g, out, x, y: [None, g],
    "where": lambda g, out, test, x, y: [None, where(test, g, 0), where(test, 0, g)],
}
