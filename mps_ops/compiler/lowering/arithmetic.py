"""Lowers arithmetic, comparisons, logic and the math functions."""

import math
from collections.abc import Callable
from functools import partial

import torch

from mps_ops.compiler.ir import nodes
from mps_ops.compiler.ir.derivatives import sign
from mps_ops.compiler.ir.nodes import Node, Unfusable, pointwise, where
from mps_ops.compiler.lowering import ties
from mps_ops.compiler.lowering.promotion import (
    Argument,
    cast,
    finished_as,
    floating_dtype,
    in_range,
    operand,
    promoted,
    result_dtype,
)
from mps_ops.compiler.lowering.rounding import round_operands
from mps_ops.compiler.lowering.rules import lowers
from mps_ops.runtime.tensor_meta import dense_strides

Formula = Callable[..., Node]


def in_floats(formula: Formula, *values: Argument) -> Node:
    dtype = floating_dtype(*values)
    return _fresh(formula(*(promoted(value, dtype) for value in values)), dtype)


def _promoted(formula: Formula, *values: Argument, kinds: str = "float long") -> Node:
    dtype = result_dtype(*values)
    operands = [promoted(value, dtype) for value in values]
    if operands[0].kind not in kinds:
        raise Unfusable(f"we have no such kernel for {dtype}")
    return _fresh(formula(*operands), dtype)


def _fresh(node: Node, dtype: torch.dtype) -> Node:
    """Returns a new node, so that a later in-place update does not change an operand too."""
    return nodes.copy(finished_as(node, dtype)) if node.dtype == dtype else finished_as(node, dtype)


def _op(name: str) -> Formula:
    return partial(pointwise, name)


def _equal(x: Node, y: nodes.Operand) -> Node:
    return pointwise("eq", x, y)


_SAME_NAME = "sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh erf erfc"
_UNARY: dict[str, Formula] = {
    **{name: _op(name) for name in _SAME_NAME.split()},
    **{f"a{name} arc{name}": _op(f"a{name}") for name in "sin cos tan sinh cosh tanh".split()},
    "sigmoid expit": _op("sigmoid"),
    "ndtr": _op("normal_cdf"),
    "reciprocal": lambda x: 1 / x,
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "sinc": lambda x: where(
        _equal(x, 0), 1, pointwise("sin", x * math.pi) / where(_equal(x, 0), 1, x * math.pi)
    ),
}
_SAME_DTYPE: dict[str, tuple[Formula, str]] = {
    "neg negative __neg__": (_op("neg"), "float long"),
    "abs absolute __abs__": (_op("abs"), "float long"),
    "square": (lambda x: x * x, "float long"),
    "sign sgn": (lambda x: sign(x) + where(x < x, x, 0), "float"),  # Its gradient is 0, not None.
    "floor": (_op("floor"), "float"),
    "ceil": (_op("ceil"), "float"),
    "trunc fix": (_op("trunc"), "float"),
    "round": (_op("round"), "float"),
    "frac": (lambda x: x - pointwise("trunc", x), "float"),
}


def _register_unary() -> None:
    for names, formula in _UNARY.items():
        lowers(names)(lambda input, *, _of=formula: in_floats(_of, input))
    for names, (formula, kinds) in _SAME_DTYPE.items():
        lowers(names)(lambda input, *, _of=formula, _in=kinds: _promoted(_of, input, kinds=_in))


def _binary(names: str, lower: Callable[[Argument, Argument], Node], reflected: str = "") -> None:
    lowers(names)(lambda input, other: lower(input, other))
    lowers(reflected)(lambda input, other: lower(other, input))


@lowers("add __add__ __radd__")
def add(input: Argument, other: Argument, *, alpha: Argument = 1) -> Node:
    if result_dtype(input, other) == torch.bool and alpha == 1:
        return _promoted(_op("or"), input, other, kinds="bool")
    return _with_alpha("add", input, other, alpha)


@lowers("sub subtract __sub__")
def _sub(input: Argument, other: Argument, *, alpha: Argument = 1) -> Node:
    return _with_alpha("sub", input, other, alpha)


@lowers("rsub __rsub__")
def _rsub(input: Argument, other: Argument, *, alpha: Argument = 1) -> Node:
    return _with_alpha("sub", other, input, alpha)


def _with_alpha(op: str, input: Argument, other: Argument, alpha: Argument) -> Node:
    def formula(x: Node, y: Node) -> Node:
        return pointwise(op, x, y if alpha == 1 else y * promoted(in_range(alpha, dtype), dtype))

    dtype = result_dtype(input, other)
    return _promoted(formula, input, other)


def _mul(input: Argument, other: Argument) -> Node:
    dtype = result_dtype(input, other)
    if dtype.is_floating_point:
        factors = (other, input) if _is_number(input) else (input, other)
        return _scaled(_op("mul"), *factors)
    return _promoted(_op("and" if dtype == torch.bool else "mul"), input, other, kinds="long bool")


def _is_number(value: Argument) -> bool:
    return not isinstance(value, Node) or (isinstance(value, nodes.Scalar) and not value.is_tensor)


def _is_single(value: Argument) -> bool:
    return not isinstance(value, Node) or value.numel == 1


def _scaled(formula: Formula, input: Argument, other: Argument) -> Node:
    """Multiplies or divides as eager does, without rounding a one-element factor or divisor."""
    dtype = floating_dtype(input, other)
    second = operand(other) if _is_single(other) else promoted(other, dtype)
    return _fresh(formula(promoted(input, dtype), second), dtype)


@lowers("div divide true_divide truediv __truediv__ __div__")
def _div(input: Argument, other: Argument, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None:
        if _is_number(input):  # Eager computes `2 / x` as a reciprocal and a multiplication.
            return _mul(in_floats(lambda x: 1 / x, other), input)
        return _scaled(_op("truediv"), input, other)
    dtype = result_dtype(input, other)
    if not dtype.is_floating_point:
        raise Unfusable(f"we have no such kernel for {dtype}")

    def truncated(x: Node, y: Node) -> Node:
        value = pointwise("trunc", x / y if _is_single(other) else finished_as(x / y, dtype))
        # Its gradient is 0 even where that of x / y is not finite.
        return nodes.with_gradient_of(value, pointwise("floor_divide", x, y))

    formulas: dict[str, Formula] = {"floor": _op("floor_divide"), "trunc": truncated}
    quotient = _scaled(formulas[rounding_mode], input, other)
    round_operands([quotient])
    return quotient


def _square_in_a_power(x: Node) -> Node:
    """Returns x * x, which eager's pow rounds in bfloat16 but not in float16."""
    return finished_as(x * x, x.dtype) if x.dtype == torch.bfloat16 else x * x


_CHEAP_POWERS: dict[float, Formula] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: _square_in_a_power(x) * x,
    0.5: _op("sqrt"),
    -0.5: _op("rsqrt"),
    -1: lambda x: 1 / x,
    -2: lambda x: nodes.with_gradient_of(1 / _square_in_a_power(x), (1 / x) * (1 / x)),
}


@lowers("pow __pow__")
def _pow(input: Argument, exponent: Argument) -> Node:
    if isinstance(exponent, Node) or exponent not in _CHEAP_POWERS:
        return _promoted(_op("pow"), input, exponent, kinds="float")
    kinds = "float long" if exponent > 0 else "float"
    return _promoted(lambda x, _: _CHEAP_POWERS[exponent](x), input, exponent, kinds=kinds)


def extreme(op: str, input: Argument, other: Argument) -> Node:
    def formula(x: Node, y: Node) -> Node:
        if x.kind == "float":
            return pointwise(op, x, y)
        return where(x > y if op == "maximum" else x < y, x, y)

    return _promoted(formula, input, other)


def _ignoring_nan(test: str) -> Formula:
    def formula(x: Node, y: Node) -> Node:
        value = where(pointwise(test, x, y) | pointwise("isnan", y), x, y)
        if not ties.ARE_SHARED:
            return value
        return nodes.with_gradient_of(value, where(_equal(x, y), (x + y) * 0.5, value))

    return formula


def _log_add_exp(x: Node, y: Node) -> Node:
    gap = where(_equal(x, y), 0, -pointwise("abs", x - y))  # inf - inf would be NaN.
    return pointwise("maximum", x, y) + pointwise("log1p", pointwise("exp", gap))


def _x_log_y(x: Node, y: Node) -> Node:
    has_no_logarithm = (y <= 0) | _equal(y, math.inf)
    logarithm = pointwise("log", where(_equal(x, 0) & has_no_logarithm, 1, y))
    value = x * finished_as(logarithm, result_dtype(x, y))
    return nodes.with_gradient_of(where(_equal(x, 0) & _equal(y, y), 0, value), value)


def _hypot(x: Node, y: Node) -> Node:
    """Scales by a power of two where the squares would overflow or underflow."""
    size = pointwise("abs", x) + pointwise("abs", y)
    scale = where(size > 2.0**60, 2.0**-70, where(size < 2.0**-60, 2.0**80, 1))
    length = pointwise("sqrt", (x * scale) * (x * scale) + (y * scale) * (y * scale)) / scale
    return where(_is_infinite(x) | _is_infinite(y), math.inf, length)


def _is_infinite(x: Node) -> Node:
    return _equal(pointwise("abs", x), math.inf)


def _compare(op: str, input: Argument, other: Argument) -> Node:
    """Compares in the promoted dtype, to which a number is first rounded or wrapped."""
    dtype = result_dtype(input, other)
    dtype = torch.int64 if dtype == torch.bool else dtype
    return pointwise(op, promoted(input, dtype), promoted(other, dtype))


def _logic(op: str, *values: Argument) -> Node:
    dtype = result_dtype(*values)
    return pointwise(op, *(operand(promoted(value, dtype), torch.bool) for value in values))


def _register_binary() -> None:
    def only(kinds: str, formula: Formula) -> Formula:
        return partial(_promoted, formula, kinds=kinds)

    _binary("mul multiply __mul__ __rmul__", _mul)
    _binary("", _div, "__rtruediv__ __rdiv__")
    _binary("", _pow, "__rpow__")
    floored = partial(_div, rounding_mode="floor")
    _binary("floor_divide floordiv __floordiv__", floored, "__rfloordiv__")
    _binary("remainder mod __mod__", only("float", _op("remainder")), "__rmod__")
    _binary("fmod", only("float", _op("fmod")))
    _binary("maximum", partial(extreme, "maximum"))
    _binary("minimum", partial(extreme, "minimum"))
    _binary("fmax", only("float", _ignoring_nan("ge")))
    _binary("fmin", only("float", _ignoring_nan("le")))
    _binary("atan2 arctan2", partial(in_floats, _op("atan2")))
    _binary("copysign", partial(in_floats, _op("copysign")))
    _binary("hypot", partial(in_floats, _hypot))
    _binary("logaddexp", partial(in_floats, _log_add_exp))
    _binary("xlogy", partial(in_floats, _x_log_y))
    longhands = "equal not_equal less less_equal greater greater_equal".split()
    for op, longhand in zip("eq ne lt le gt ge".split(), longhands, strict=True):
        names = f"{op} __{op}__" + f" {longhand}" * (op != "eq")  # torch.equal is a reduction.
        _binary(names, partial(_compare, op))
    for name, op in {"and": "and", "or": "or", "xor": "ne"}.items():
        _binary(f"logical_{name}", partial(_logic, op))
        spellings = f"bitwise_{name} __{name}__ __r{name}__ operator.{name}_ operator.{name}"
        _binary(spellings, only("bool", _op(op)))


_register_unary()
_register_binary()
lowers("logical_not")(lambda input: _logic("not", input))
lowers("bitwise_not invert __invert__")(lambda input: _promoted(_op("not"), input, kinds="bool"))
lowers("isnan")(lambda input: pointwise("isnan", operand(input)))
lowers("isinf")(lambda input: _is_infinite(operand(input)))
lowers("isposinf")(lambda input: _equal(operand(input), math.inf))
lowers("isneginf")(lambda input: _equal(operand(input), -math.inf))
lowers("isfinite")(lambda input: pointwise("abs", operand(input)) < math.inf)


@lowers("torch.where")
def _where(condition: Node, input: Argument, other: Argument) -> Node:
    if condition.dtype != torch.bool:
        raise Unfusable(f"its condition is {condition.dtype}")
    if not (dtype := result_dtype(input, other)).is_floating_point:
        input, other = in_range(input, dtype), in_range(other, dtype)
    select = partial(where, operand(condition, torch.bool))
    return _promoted(select, input, other, kinds="float long bool")


@lowers("Tensor.where")
def _where_method(input: Node, condition: Node, other: Argument) -> Node:
    return _where(condition, input, other)


@lowers("masked_fill")
def masked_fill(input: Node, mask: Node, value: Argument) -> Node:
    filled = _where(mask, cast(in_range(value, input.dtype), input.dtype), input)
    return nodes.copy(filled, input.dtype, dense_strides(filled.shape))


@lowers("clamp clip")
def _clamp(input: Node, min: Argument | None = None, max: Argument | None = None) -> Node:
    has_numbers = all(bound is None or _is_number(bound) for bound in (min, max))
    for_gradients = ties.open_clamp if has_numbers else ties.sharing_clamp
    for_gradients = for_gradients if ties.ARE_SHARED else ties.closed_clamp
    bounds = {op: bound for op, bound in (("lt", min), ("gt", max)) if bound is not None}

    def formula(x: Node, *limits: Node) -> Node:
        value = x
        for (op, given), limit in zip(bounds.items(), limits, strict=True):
            is_past = pointwise(op, value, limit)
            if limit.kind == "float" and (isinstance(given, Node) or math.isnan(given)):
                is_past |= pointwise("isnan", limit)
            value = where(is_past, limit, value)
        low, high = (dict(zip(bounds, limits, strict=True)).get(op) for op in ("lt", "gt"))
        is_float = value.kind == "float"
        return nodes.with_gradient_of(value, for_gradients(x, low, high)) if is_float else value

    if not bounds:
        raise Unfusable("clamp needs a bound")
    dtype = result_dtype(input, *bounds.values())
    if dtype == torch.uint8 and any(type(bound) is int and bound < 0 for bound in (min, max)):
        raise Unfusable("a negative bound for uint8 wraps or not, by the release of torch")
    return _promoted(formula, input, *(in_range(bound, dtype) for bound in bounds.values()))


lowers("clamp_min")(lambda input, min: _clamp(input, min=min))
lowers("clamp_max")(lambda input, max: _clamp(input, max=max))


@lowers("lerp")
def _lerp(input: Node, end: Node, weight: Argument) -> Node:
    def formula(x: Node, y: Node, promoted_weight: Node) -> Node:
        # Starting from the nearer end makes both ends exact.
        share = operand(weight) if _is_number(weight) else promoted_weight
        is_near = pointwise("abs", share) < 0.5
        return where(is_near, x, y) + where(is_near, share, share - 1) * (y - x)

    return _promoted(formula, input, end, weight, kinds="float")


@lowers("addcmul")
def _addcmul(input: Node, tensor1: Node, tensor2: Node, *, value: Argument = 1) -> Node:
    dtype = result_dtype(input, tensor1, tensor2)
    factor = operand(value if dtype.is_floating_point else in_range(value, dtype), dtype)
    return _promoted(lambda x, y, z: x + factor * y * z, input, tensor1, tensor2)


@lowers("addcdiv")
def _addcdiv(input: Node, tensor1: Node, tensor2: Node, *, value: Argument = 1) -> Node:
    return _promoted(
        lambda x, y, z: x + operand(value) * y / z, input, tensor1, tensor2, kinds="float"
    )


@lowers("logit")
def _logit(input: Node, eps: Argument | None = None) -> Node:
    def formula(x: Node) -> Node:
        if eps is not None:  # Unlike in clamp, the lower bound wins if the two have crossed.
            low, high = operand(eps), 1 - operand(eps)
            inside = where(x < low, low, where(x > high, high, x))
            x = nodes.with_gradient_of(inside, ties.closed_clamp(x, low, high))
        return pointwise("log", x / (1 - x))

    return in_floats(formula, input)


@lowers("nan_to_num")
def _nan_to_num(
    input: Node,
    nan: Argument | None = 0.0,
    posinf: Argument | None = None,
    neginf: Argument | None = None,
) -> Node:
    def formula(x: Node) -> Node:
        largest = torch.finfo(input.dtype).max
        x = where(_equal(x, math.inf), operand(largest if posinf is None else posinf), x)
        x = where(_equal(x, -math.inf), operand(-largest if neginf is None else neginf), x)
        return where(pointwise("isnan", x), operand(0.0 if nan is None else nan), x)

    return _promoted(formula, input, kinds="float")
