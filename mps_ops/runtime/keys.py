"""Reads the plan cache's keys, which csrc/call.cpp writes, back into arguments."""

from collections.abc import Container
from typing import Any

import torch

from mps_ops.runtime import private_torch
from mps_ops.runtime.integers import cdiv
from mps_ops.runtime.runtime_values import CallFloat, CallInt
from mps_ops.runtime.tensor_meta import TensorMeta

# c10::ScalarType and c10::DeviceType, whose numbers the stable ABI fixes.
_DTYPE_NAMES = """uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64
    complex128 bool qint8 quint8 qint32 bfloat16 quint4x2 quint2x4 bits1x8 bits2x4 bits4x2 bits8
    bits16 float8_e5m2 float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz uint16 uint32 uint64"""
_DTYPES: list[torch.dtype] = [getattr(torch, name) for name in _DTYPE_NAMES.split()]
DTYPE_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}
_DEVICES = {0: torch.device("cpu"), 1: torch.device("cuda"), 13: torch.device("mps")}

_PREFIXES = {"OptionalType": "?", "ListType": "["}
_LETTERS = {
    "TensorType": "T",
    "StringType": "s",
    "IntType": "i",
    "SymIntType": "i",
    "BoolType": "b",
    "FloatType": "f",
}


def signature_of(op: private_torch.OpOverload, runtime_ints: Container[str] = ()) -> list[str]:
    """Returns the kind of each argument, in the notation of csrc/call.h."""
    signature, written = [], private_torch.written_arguments(op)
    for index, argument in enumerate(private_torch.arguments_of(op)):
        kind = _kind_of(argument.real_type)
        kind = kind.replace("T", "W") if index in written else kind
        signature.append(kind.replace("i", "r") if argument.name in runtime_ints else kind)
    return signature


def _kind_of(schema_type: Any) -> str:
    name = schema_type.kind()
    if name in _PREFIXES:
        return _PREFIXES[name] + _kind_of(schema_type.getElementType())
    return _LETTERS[name]


class KeyReader:
    def __init__(self, key: bytes) -> None:
        self._words = memoryview(key).cast("q")
        self._position = 0
        self._float_count = 0
        self._int_count = 0
        self.tensor_count = 0
        _operator_index, self.override_id = self._take(2)
        self.writes_overlap = bool(self._words[-1])  # a written tensor, with another argument

    def read(self, kind: str) -> object:
        if kind in ("T", "W"):
            return self._read_tensor()
        if kind == "f":
            self._float_count += 1
            return CallFloat(self._float_count - 1)
        if kind == "r":
            self._int_count += 1
            return CallInt(self._int_count - 1)
        (word,) = self._take(1)
        if kind[0] == "?":
            return self.read(kind[1:]) if word else None
        if kind[0] == "[":
            return [self.read(kind[1:]) for _ in range(word)]
        if kind == "s":
            return self._take(cdiv(word, 8)).tobytes()[:word].decode(errors="replace")
        return bool(word & 0xFF) if kind == "b" else word

    def _read_tensor(self) -> TensorMeta:
        device, dtype, alignment_bytes, rank = self._take(4)
        shape = tuple(self._take(rank))
        strides = tuple(self._take(rank))
        if dtype >= len(_DTYPES) or device not in _DEVICES:
            raise RuntimeError(f"mps_ops cannot take dtype number {dtype} on device type {device}")
        slot = self.tensor_count
        self.tensor_count += 1
        return TensorMeta(slot, _DEVICES[device], _DTYPES[dtype], shape, strides, alignment_bytes)

    def _take(self, count: int) -> memoryview:
        self._position += count
        return self._words[self._position - count : self._position]
