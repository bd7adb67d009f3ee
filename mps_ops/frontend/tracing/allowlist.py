"""Lists what a traced function may use directly. It gets a proxy for everything else."""

import builtins
import collections
import contextlib
import dis
import enum
import functools
import itertools
import logging
import math
import operator
import types
import warnings
from typing import Any

import numpy
import torch

from mps_ops.frontend.tracing.placeholders import is_tracing
from mps_ops.runtime import private_torch

_IMMUTABLE_TYPES = {
    *(bool, int, float, complex, str, bytes, range, types.NoneType, types.EllipsisType),
    *(torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format),
    *(torch.finfo, torch.iinfo, types.NotImplementedType),
}
# These are safe because the tracer records the modes that they set.
_MODES = (
    torch.no_grad,
    torch.enable_grad,
    torch.set_grad_enabled,
    torch.inference_mode,
    torch.autocast,
    torch.cuda.amp.autocast,
    contextlib.nullcontext,
)
_BUILTINS = """abs all any bool complex dict divmod enumerate filter float format frozenset getattr
    hasattr int iter len list map max min next pow range repr reversed round set slice sorted str
    sum tuple zip"""
_PURE = (
    *(getattr(builtins, name) for name in _BUILTINS.split()),
    *(
        value
        for module in (math, operator, itertools)
        for name, value in vars(module).items()
        if callable(value) and not name.startswith("_")
    ),
    *(collections.OrderedDict, functools.partial, functools.reduce),
    *(numpy.prod, numpy.float32, numpy.float64, *private_torch.ASSERTIONS),
    *(torch.Tensor, torch.nn.Parameter, *_IMMUTABLE_TYPES, *_MODES),
    # These return the same value at every replay of a trace.
    *(torch.is_grad_enabled, torch.get_default_dtype, is_tracing),
    *(torch.jit.is_scripting, torch.jit.is_tracing),  # type: ignore[attr-defined]
    *(torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling, torch.compiler.is_exporting),
)
_PURE_IDS = set(map(id, _PURE))
# These modules' functions only call operators, which the tracer sees.
_OPERATOR_MODULES = {
    "torch.functional",
    "torch.nn.functional",
    "mps_ops.functional",
    "mps_ops.nn.modules",
    "mps_ops.nn.quantized_calls",
}
_QUERIES = (torch.is_autocast_enabled, torch.get_autocast_dtype, logging.getLogger)
_CACHED_FUNCTION = type(functools.cache(len))
_LOG_LEVELS = "debug", "info", "warning", "error"
_MESSAGES = (
    print,
    warnings.warn,
    *(getattr(owner, level) for owner in (logging, logging.Logger) for level in _LOG_LEVELS),
)
_MATCHES_BY_TYPE = {"MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE"}


def is_immutable(value: Any) -> bool:
    kind = type(value)
    if kind in _IMMUTABLE_TYPES or issubclass(kind, numpy.number | numpy.bool_):
        return True
    if kind is slice:
        return is_immutable((value.start, value.stop, value.step))
    if kind is frozenset or is_tuple_type(kind):
        return all(map(is_immutable, value))
    return issubclass(kind, enum.Enum) and _adds_no_code(kind) and is_immutable(value.value)


def is_tuple_type(kind: type) -> bool:
    """Returns whether it is tuple, or a named tuple with no methods that could run untraced."""
    is_named = hasattr(kind, "_fields") or hasattr(kind, "n_fields")
    return kind is tuple or (issubclass(kind, tuple) and is_named and _adds_no_code(kind))


@functools.lru_cache(maxsize=256)
def _adds_no_code(kind: type) -> bool:
    for member in (member for base in kind.__mro__ for member in vars(base).values()):
        function = member.fget if type(member) is property else getattr(member, "__func__", member)
        is_generated = _module_of(function) in ("", "enum", "collections")
        if not is_generated and not _module_of(function).startswith("namedtuple_"):
            return False
    return True


def _module_of(function: object) -> str:
    """Returns the defining module's name, even under functools.wraps; empty for a non-function."""
    if not isinstance(function, types.FunctionType):
        return ""
    return str(function.__globals__.get("__name__", "?"))


def is_pure(value: object) -> bool:
    """Returns whether the tracer sees every effect of using the value, and all that it reads."""
    if id(value) in _PURE_IDS or type(value) in _MODES or type(value) is numpy.ufunc:
        return True
    if isinstance(value, type):
        return is_tuple_type(value) or issubclass(value, BaseException)
    return _module_of(value) in _OPERATOR_MODULES or private_torch.is_operator(value)


def is_query(function: object) -> bool:
    """Returns whether a guard can check the function's result by calling it again."""
    return type(function) is _CACHED_FUNCTION or any(function is query for query in _QUERIES)


def is_message(function: object) -> bool:
    return any(function is known for known in _MESSAGES)


@functools.lru_cache(maxsize=1024)
def unsupported_statement(code: types.CodeType) -> str | None:
    """Names a statement that could take another branch in a trace than on real values."""
    counts = collections.Counter(instruction.opname for instruction in dis.get_instructions(code))
    # From Python 3.11 every handler starts alike, whether it is a `try`'s or a `with`'s.
    if counts["SETUP_FINALLY"] or counts["PUSH_EXC_INFO"] > counts["WITH_EXCEPT_START"]:
        return "try"
    if counts.keys() & _MATCHES_BY_TYPE:
        return "match"
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return next(filter(None, map(unsupported_statement, inner)), None)
