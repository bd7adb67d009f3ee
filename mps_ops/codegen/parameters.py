"""Packs a kernel's parameters by reading its own struct, so that the two sides cannot drift."""

import ctypes
import functools
import re
from typing import Any

from mps_ops.codegen.assembly import with_includes

_FIELD = re.compile(r"(\w+) (\w+)(?:\[(\w+)\])?;")


def pack(file: str, struct: str, **fields: object) -> bytes:
    return bytes(fill(file, struct, **fields))


def fill(file: str, struct: str, **fields: object) -> ctypes.Structure:
    """Returns a ctypes struct. Nested structs and arrays may be tuples. Missing fields are 0."""
    layout: type[ctypes.Structure] = _layout(file, struct)
    if unknown := [name for name in fields if not hasattr(layout, name)]:
        raise TypeError(f"{struct} has no field {unknown[0]}")
    return layout(**fields)


def bits_of(value: float) -> int:
    """Returns a float32 as the uint that a kernel reads back with as_type."""
    return ctypes.c_uint32.from_buffer(ctypes.c_float(value)).value


def divisor(value: int) -> tuple[int, int, int]:
    """Returns the fields of Divisor in kernels/divisor.h, by Granlund and Montgomery's method."""
    by = max(value, 1)  # Nothing is divided by the size of an empty axis.
    shift = (by - 1).bit_length()
    return value, 2**32 * (2**shift - by) // by + 1, shift


@functools.cache
def constant(file: str, name: str) -> int:
    return int(_find(rf"CONSTANT int {name} = (\d+);", file))


@functools.cache
def _layout(file: str, struct: str) -> Any:
    if struct == "uint":
        return ctypes.c_uint32
    if alias := re.search(rf"using {struct} = (\w+);", with_includes(file)):
        return _layout(file, alias[1])
    body = re.sub("//.*", "", _find(rf"(?s)struct {struct} {{(.*?)}};", file))
    fields = []
    for kind, name, length in _FIELD.findall(body):
        element = _layout(file, kind)
        fields.append((name, element * constant(file, length) if length else element))
    return type(struct, (ctypes.Structure,), {"_fields_": fields})


def _find(pattern: str, file: str) -> str:
    found = re.search(pattern, with_includes(file))
    if found is None:
        raise LookupError(f"kernels/{file} has nothing like {pattern}")
    return found[1]
