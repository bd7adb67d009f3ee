"""Defines the formats of packed weights, which docs/quantized-format.md describes."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from mps_ops.runtime.integers import cdiv

PARTS = "packed", "scales", "offsets", "block_scales", "table"
RUN = 32  # the most weights that a kernel decodes at once. It divides K
BLOCK_SIZE = 256  # the weights in a block of GGUF's K types, and the groups in a nested one of NF4
LEVELS = 16

PartShapes = dict[str, tuple[tuple[int, ...], torch.dtype]]


class Mode(NamedTuple):
    decoder: str  # its macro in kernels/quantized/decoder.h
    bits: Sequence[int]
    group_sizes: Sequence[int]
    scale_dtypes: Sequence[torch.dtype]
    block_size: int = 0  # where blocks, and not groups, must divide K


_FLOATS = torch.float32, torch.float16, torch.bfloat16, torch.float64
MODES = {
    "affine": Mode("AFFINE", (4, 8), (32, 64, 128), _FLOATS),
    "nf4": Mode("NF4", (4,), [2**n for n in range(5, 13)], (torch.float32, torch.uint8), RUN),
    "q8_0": Mode("SYMMETRIC", (8,), (32,), (torch.float16,)),
    "q4_0": Mode("SYMMETRIC", (4,), (32,), (torch.float16,)),
    "q4_k": Mode("Q4_K", (4,), (32,), (torch.uint8,), BLOCK_SIZE),
    "q6_k": Mode("Q6_K", (6,), (16,), (torch.int8,), BLOCK_SIZE),
}


class Format(NamedTuple):
    mode: str
    bits: int
    group_size: int
    scale_dtype: torch.dtype

    @classmethod
    def usual(
        cls, mode: str, dtype: torch.dtype, bits: int = 4, group_size: int = 64, label: str = ""
    ) -> "Format":
        """Takes the mode's own settings where it has no choice. NF4 is nested."""
        if (known := MODES.get(mode)) and len(known.group_sizes) == 1:
            bits, group_size = known.bits[0], known.group_sizes[0]
        require_settings(label, mode, bits, group_size)
        scale_dtype = dtype if mode == "affine" else MODES[mode].scale_dtypes[-1]
        return cls(mode, bits, group_size, scale_dtype)

    def __str__(self) -> str:
        if self.mode == "affine":
            return f"affine{self.bits} g{self.group_size}"
        if self.mode == "nf4":
            return f"nf4{' nested' * self.is_nested} g{self.group_size}"
        return self.mode

    @property
    def is_nested(self) -> bool:
        return self.mode == "nf4" and self.scale_dtype == torch.uint8

    @property
    def row_multiple(self) -> int:
        return MODES[self.mode].block_size or self.group_size

    def part_shapes(self, rows: Sequence[int], columns: int) -> PartShapes:
        """Returns the shape and dtype of each tensor that holds a (*rows, columns) weight."""
        shapes = {"packed": ((*rows, columns * self.bits // 32), torch.int32)}
        if self.mode == "nf4":
            groups = cdiv(torch.Size([*rows, columns]).numel(), self.group_size)
            shapes["scales"] = (groups,), self.scale_dtype
            if self.is_nested:
                shapes["block_scales"] = (cdiv(groups, BLOCK_SIZE),), torch.float32
            return shapes | {"table": ((LEVELS + 257 * self.is_nested,), torch.float32)}
        shapes["scales"] = (*rows, columns // self.group_size), self.scale_dtype
        if self.mode in ("affine", "q4_k"):
            shapes["offsets"] = shapes["scales"]
        if self.mode in ("q4_k", "q6_k"):
            factors = len(shapes) - 1  # one for the scales, and one for any offsets
            shapes["block_scales"] = (*rows, columns // BLOCK_SIZE * factors), torch.float16
        return shapes


def require_settings(label: str, mode: str, bits: int, group_size: int) -> None:
    if mode not in MODES:
        raise ValueError(f"{label}: mode must be {_either(list(MODES))}, not {mode!r}")
    choices = {"bits": MODES[mode].bits, "group_size": MODES[mode].group_sizes}
    for (name, allowed), value in zip(choices.items(), (bits, group_size), strict=True):
        if type(value) is not int or value not in allowed:
            raise ValueError(
                f"{label}: {name} must be {_either(allowed)} in mode {mode!r}, not {value!r}"
            )


def _either(options: Sequence[object]) -> str:
    *others, last = map(repr, options)
    return f"{', '.join(others)} or {last}" if others else last


class PackedWeight(NamedTuple):
    """Its parts are real, fake or planned tensors, or nodes."""

    packed: Any
    scales: Any
    offsets: Any = None
    block_scales: Any = None
    table: Any = None
    bits: int = 4
    group_size: int = 64
    mode: str = "affine"

    @classmethod
    def of(cls, format: Format, **parts: Any) -> "PackedWeight":
        return cls(**parts, bits=format.bits, group_size=format.group_size, mode=format.mode)

    @property
    def format(self) -> Format:
        return Format(self.mode, self.bits, self.group_size, self.scales.dtype)

    @property
    def parts(self) -> dict[str, Any]:
        return {name: part for name, part in zip(PARTS, self, strict=False) if part is not None}

    def with_parts(self, parts: Iterable[Any]) -> "PackedWeight":
        """Returns the same kind of weight, from the first of these."""
        return self.of(self.format, **dict(zip(self.parts, parts, strict=False)))

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the dense weight's."""
        *rows, words = self.packed.shape
        return (*rows, words * 32 // self.bits)

    @property
    def natural_dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.scales.dtype if self.mode == "affine" else torch.float32
        return dtype

    def check(self, label: str, *, batched: bool = False) -> None:
        require_settings(label, self.mode, self.bits, self.group_size)
        shape, dtype = tuple(self.packed.shape), self.packed.dtype
        if dtype not in (torch.int32, torch.uint32) or len(shape) < 2 or shape[2:] * (not batched):
            raise RuntimeError(
                f"{label}: packed must be an int32 or uint32 matrix, "
                f"but is {dtype} of shape {shape}"
            )
        if self.scales.dtype not in (dtypes := MODES[self.mode].scale_dtypes):
            raise RuntimeError(
                f"{label}: scales must be {_either(dtypes)} in mode {self.mode!r}, "
                f"not {self.scales.dtype}"
            )
        format, (*rows, columns) = self.format, self.shape
        if shape[-1] * 32 % (self.bits * format.row_multiple):
            raise RuntimeError(
                f"{label}: a row of {shape[-1]} words does not hold a multiple of "
                f"{format.row_multiple} codes of {self.bits} bits"
            )
        wanted = format.part_shapes(rows, columns)
        for name in PARTS[1:]:
            part = getattr(self, name)
            found = None if part is None else (tuple(part.shape), part.dtype)
            if found != wanted.get(name):
                raise RuntimeError(
                    f"{label}: packed of shape {shape} in {format} needs {name} to be "
                    f"{_described(wanted.get(name))}, but it is {_described(found)}"
                )

    def require_device(self, label: str, **others: Any) -> None:
        for name, tensor in (self.parts | others).items():
            if tensor.device != self.packed.device:
                raise RuntimeError(
                    f"{label}: expected all tensors on the same device, but packed is on "
                    f"{self.packed.device} and {name} is on {tensor.device}"
                )


def _described(part: tuple[tuple[int, ...], torch.dtype] | None) -> str:
    return "None" if part is None else f"{part[1]} of shape {part[0]}"
