"""Defines each operation of a generated program twice: in Metal, and as a PyTorch reference."""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mps_ops.codegen.assembly import METAL_TYPES

# These are the buffers' element types. Programs compute in only three kinds: float, long and bool.
STORED_AS = {
    **METAL_TYPES,
    torch.bool: "uchar",
    torch.uint8: "uchar",
    torch.int8: "int8_t",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "long",
}


def kind_of(dtype: torch.dtype) -> str:
    return "float" if dtype.is_floating_point else "bool" if dtype == torch.bool else "long"


def is_16_bit(dtype: torch.dtype) -> bool:
    return dtype in (torch.float16, torch.bfloat16)


class Operation(NamedTuple):
    metal: str  # with {0}, {1} and {2} for its arguments
    reference: Callable[..., Tensor]
    jumps: bool = False  # It is discontinuous: one ulp in an argument can change the result a lot.


def _logistic_slope(x: Tensor) -> Tensor:
    return torch.sigmoid(x) * torch.sigmoid(-x)


def _cast_to(dtype: torch.dtype) -> Operation:
    """Returns the cast to `dtype`. A float is rounded, then widened to float32 again."""

    def reference(x: Tensor) -> Tensor:
        return x.to(dtype).float() if dtype.is_floating_point else x.to(dtype)

    if dtype == torch.bool:
        return Operation("bool({0})", reference, jumps=True)
    kind, stored = kind_of(dtype), STORED_AS[dtype]
    metal = f"{kind}({{0}})" if kind == stored else f"{kind}({stored}({kind}({{0}})))"
    return Operation(metal, reference, jumps=dtype != torch.float32)


def cast_name(dtype: torch.dtype) -> str:
    return f"to_{str(dtype).removeprefix('torch.')}"


_SAME_NAME = (
    "sqrt rsqrt exp exp2 log log2 log10 sin cos tan asin acos atan sinh cosh asinh acosh atanh"
)
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

OPERATIONS = {
    **{
        name: Operation(f"precise::{name}({{0}})", getattr(torch, name))
        for name in _SAME_NAME.split()
    },
    **{
        name: Operation(f"{{0}} {sign} {{1}}", getattr(operator, name))
        for name, sign in _SYMBOLS.items()
    },
    **{
        name: Operation(f"{{0}} {sign} {{1}}", getattr(operator, name), jumps=True)
        for name, sign in _COMPARISONS.items()
    },
    **{cast_name(dtype): _cast_to(dtype) for dtype in STORED_AS},
    "fma": Operation("fma({0}, {1}, {2})", lambda x, y, z: x * y + z),
    "neg": Operation("-{0}", torch.neg),
    "abs": Operation("abs({0})", torch.abs),
    "floor": Operation("floor({0})", torch.floor, jumps=True),
    "ceil": Operation("ceil({0})", torch.ceil, jumps=True),
    "trunc": Operation("trunc({0})", torch.trunc, jumps=True),
    "round": Operation("rint({0})", torch.round, jumps=True),
    "tanh": Operation("precise::tanh({0})", torch.tanh),
    "atan2": Operation("precise::atan2({0}, {1})", torch.atan2, jumps=True),
    "copysign": Operation("copysign({0}, {1})", torch.copysign, jumps=True),
    "fmod": Operation("fmod({0}, {1})", torch.fmod, jumps=True),
    "remainder": Operation("floor_remainder({0}, {1})", torch.remainder, jumps=True),
    # floor_quotient() loses the sign of a zero.
    "floor_divide": Operation(
        "copysign(floor_quotient({0}, {1}), {0} / {1})",
        functools.partial(torch.div, rounding_mode="floor"),
        jumps=True,
    ),
    "pow": Operation("power({0}, {1})", torch.pow),
    "maximum": Operation("maximum({0}, {1})", torch.maximum),
    "minimum": Operation("minimum({0}, {1})", torch.minimum),
    "erf": Operation("error_function({0})", torch.erf),
    "erfc": Operation("error_function_complement({0})", torch.erfc),
    "expm1": Operation("exp_minus_one({0})", torch.expm1),
    "log1p": Operation("log_one_plus({0})", torch.log1p),
    # This is exp for arguments of at most 0, where fast::exp errs only as the result vanishes.
    "decay": Operation("fast::exp({0})", torch.exp),
    "sigmoid": Operation("logistic({0})", torch.sigmoid),
    "sigmoid_slope": Operation("logistic_slope({0})", _logistic_slope),
    "gate": Operation("logistic<true>({0})", torch.sigmoid),
    "gate_slope": Operation("logistic_slope<true>({0})", _logistic_slope),
    "normal_cdf": Operation("normal_cdf({0})", lambda x: 0.5 * torch.erfc(x * -(0.5**0.5))),
    "relu": Operation("relu({0})", torch.relu),
    "relu6": Operation("relu6({0})", F.relu6),
    "gelu": Operation("gelu({0})", F.gelu),
    "gelu_tanh": Operation("gelu_tanh({0})", functools.partial(F.gelu, approximate="tanh")),
    "silu": Operation("silu({0})", F.silu),
    "isnan": Operation("is_nan({0})", torch.isnan, jumps=True),
    "where": Operation("{0} ? {1} : {2}", torch.where),
    "and": Operation("{0} && {1}", torch.logical_and),
    "or": Operation("{0} || {1}", torch.logical_or),
    "not": Operation("!{0}", torch.logical_not),
}


class Reduction(NamedTuple):
    reducer: str  # reduces one thread's terms; see kernels/loops/reducers.h
    combine: str  # combines the threads' results
    reference: Callable[..., Tensor]  # takes (terms, axes, keepdim)


# With a centre c as second argument, "offset" is sum(x - c) and "deviation" is sum((x - c)^2).
# Without one, they are mean(x) and sum((x - mean(x))^2). "peak" is a max that skips NaNs.
REDUCTIONS = {
    "sum": Reduction("Fold<Sum>", "Sum", torch.sum),
    "max": Reduction("Fold<Max>", "Max", torch.amax),
    "min": Reduction("Fold<Min>", "Min", torch.amin),
    "peak": Reduction("Fold<Peak>", "Peak", torch.amax),
    "offset": Reduction("Mean", "Sum", torch.sum),
    "deviation": Reduction("Deviation", "Sum", torch.sum),
}


def reduce_in_torch(op: str, axes: tuple[int, ...], terms: Tensor, *centre: Tensor) -> Tensor:
    if op == "offset" and not centre:
        return terms.mean(axes, keepdim=True)
    if op in ("offset", "deviation"):
        terms = terms - (centre[0] if centre else terms.mean(axes, keepdim=True))
    return REDUCTIONS[op].reference(terms.square() if op == "deviation" else terms, axes, True)
