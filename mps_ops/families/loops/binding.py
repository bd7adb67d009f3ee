"""Binds a program to the tensors and numbers of one call."""

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mps_ops.codegen import parameters
from mps_ops.codegen.program import Program
from mps_ops.runtime.runtime_values import CallFloat, Patch, ProgramParams, RuntimeInt
from mps_ops.runtime.tensor_meta import TensorMeta

Number = float | CallFloat

_LARGEST_FLOAT = 3.4028235677973362e38  # from here, a double rounds to infinity


class Address(NamedTuple):
    """In one call, an Access has the offset start + dot(strides, indices), in elements."""

    start: int
    strides: tuple[int, ...]
    limit: int = 0  # of a guard
    moves_with: RuntimeInt | None = None  # each unit of it adds `pitch` to the start
    pitch: int = 0


class Binding(NamedTuple):
    program: Program
    buffers: Sequence[TensorMeta]
    addresses: Sequence[Address]  # one for each access
    scalars: Sequence[Number]

    def arguments(
        self, file: str, accesses: Sequence[Mapping[str, object]]
    ) -> list[TensorMeta | ProgramParams]:
        """Returns PROGRAM_BUFFERS. `accesses` has the fields of the struct Access in `file`."""
        packed = b"".join(parameters.pack(file, "Access", **fields) for fields in accesses or [{}])
        # The start is the first field of every struct Access.
        size = len(parameters.pack(file, "Access"))
        patches = tuple(
            Patch(address.moves_with, index * size, address.pitch, address.start)
            for index, address in enumerate(self.addresses)
            if address.moves_with
        )
        return [*self.buffers, with_floats(packed, self.scalars or [0.0])._replace(patches=patches)]


def with_floats(packed: bytes, numbers: Sequence[Number]) -> ProgramParams:
    """Appends the numbers as float32. The executor fills in those that change between calls."""
    floats = []
    for number in numbers:
        if isinstance(number, CallFloat):
            floats.append((number.position, len(packed)))
        packed += _as_float32(0.0 if isinstance(number, CallFloat) else number)
    return ProgramParams(packed, tuple(floats))


def _as_float32(value: float) -> bytes:
    return struct.pack("f", value * float("inf") if abs(value) > _LARGEST_FLOAT else value)
