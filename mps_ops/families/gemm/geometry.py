"""Reads tensors of any shape and strides as a batch of matrices, without copying them."""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from mps_ops.codegen import parameters
from mps_ops.families.axes import Axis, merge_axes, require_few_axes
from mps_ops.families.gemm.epilogue_binding import (
    AccessStrides,
    EpilogueBinding,
    bind_epilogue,
    epilogue_buffers,
)
from mps_ops.families.gemm.problem import VECTOR_BYTES, Epilogue, GemmProblem, OperandLayout
from mps_ops.runtime.runtime_values import ProgramParams
from mps_ops.runtime.tensor_meta import TensorMeta

_PARAMS_FILE = "gemm/params.h"
_NEVER = 2**32 - 1


class MatrixStrides(NamedTuple):
    row: int = 0
    column: int = 0
    batch: tuple[int, ...] = ()

    def transposed(self) -> "MatrixStrides":
        return self._replace(row=self.column, column=self.row)


class Matrices(NamedTuple):
    """The struct GemmParams, less its schedule."""

    m: int
    n: int
    k: int
    batch_sizes: tuple[int, ...]
    a: MatrixStrides
    b: MatrixStrides
    out: MatrixStrides
    last_k: int = 0
    last_slice: int = _NEVER
    accesses: tuple[MatrixStrides, ...] = ()  # the epilogue's, which are packed with its program

    @property
    def batch(self) -> int:
        return math.prod(self.batch_sizes)

    @property
    def spare_batch_axes(self) -> int:
        return _batch_axes() - len(self.batch_sizes)

    def fields(self, swizzle: int = 1) -> dict[str, object]:
        derived = {"swizzle_log": swizzle.bit_length() - 1, "batch_axes": len(self.batch_sizes)}
        fields = self._asdict()
        del fields["accesses"]
        return derived | fields

    def pack(self, swizzle: int = 1) -> bytes:
        return parameters.pack(_PARAMS_FILE, "GemmParams", **self.fields(swizzle))


@dataclass(frozen=True)
class Gemm:
    """Describes out = epilogue(a @ b)."""

    matrices: Matrices
    a: TensorMeta
    b: TensorMeta
    out: TensorMeta
    epilogue: EpilogueBinding | None = None

    @classmethod
    def of(
        cls,
        a: TensorMeta,
        b: TensorMeta,
        out: TensorMeta,
        bias: TensorMeta | None = None,
        residual: TensorMeta | None = None,
        activation: str = "none",
        preactivation: TensorMeta | None = None,
        fused: EpilogueBinding | None = None,
    ) -> "Gemm":
        """Every operand broadcasts to `out`, which has two axes or more."""
        epilogue = bind_epilogue(out, bias, residual, activation, fused, preactivation)
        matrices = _read_matrices(a, b, out, *(epilogue.views if epilogue else ()))
        return cls(matrices, a, b, out, epilogue)

    def with_one_row_if_possible(self) -> "Gemm":
        """A matrix times a column is that column, as a row, times the transposed matrix."""
        old = self.matrices
        if old.n > 1 or old.out.row != 1:
            return self
        matrices = old._replace(
            m=1,
            n=old.m,
            a=old.b.transposed(),
            b=old.a.transposed(),
            out=old.out.transposed(),
            accesses=tuple(strides.transposed() for strides in old.accesses),
        )
        return replace(self, matrices=matrices, a=self.b, b=self.a)

    @property
    def operands(self) -> list[TensorMeta]:
        return [self.a, self.b]

    @property
    def output_buffers(self) -> list[TensorMeta | ProgramParams]:
        return epilogue_buffers(self.out, self.epilogue, "gemm/output.h", self.matrices.accesses)

    @functools.cached_property
    def problem(self) -> GemmProblem:
        m, n, k, _, a, b, *_ = self.matrices
        layout_a, pitch_a = layout_and_pitch(self.a, m, k, a)
        layout_b, pitch_b = layout_and_pitch(self.b, n, k, b.transposed())
        batch, dtype = self.matrices.batch, self.a.dtype
        epilogue = Epilogue(widens=self.out.dtype != dtype)
        if self.epilogue:
            strides = [AccessStrides(s.column, [s.row], s.batch) for s in self.matrices.accesses]
            epilogue = self.epilogue.specialised(n, strides, epilogue.widens)
        return GemmProblem(m, n, k, batch, dtype, layout_a, layout_b, epilogue, (pitch_a, pitch_b))


def _batch_axes() -> int:
    return parameters.constant(_PARAMS_FILE, "BATCH_AXES")


def _read_matrices(a: TensorMeta, b: TensorMeta, out: TensorMeta, *views: TensorMeta) -> Matrices:
    *leading, n = out.shape
    k = a.shape[-1]
    *b_batch, b_row, b_column = b.expanded((*leading[:-1], k, n)).strides
    strides = [
        a.expanded((*leading, k)).strides,
        (*b_batch, 0, b_column),
        out.strides,
        *(view.expanded(out.shape).strides for view in views),
    ]
    axes = merge_axes(leading, *(own[:-1] for own in strides))

    # Any axis along which b stays the same can serve as the rows. The rest are the batch.
    rows = Axis(1, (0,) * len(strides))
    if eligible := [axis for axis in axes if axis.strides[1] == 0]:
        rows = max(eligible, key=lambda axis: (axis.strides[0] == 1, axis.size))
        axes.remove(rows)
    require_few_axes(axes, _batch_axes())

    of_a, of_b, of_out, *accesses = (
        MatrixStrides(rows.strides[i], own[-1], tuple(axis.strides[i] for axis in axes))
        for i, own in enumerate(strides)
    )
    sizes = tuple(axis.size for axis in axes)
    operands = of_a, of_b._replace(row=b_row), of_out
    return Matrices(rows.size, n, k, sizes, *operands, accesses=tuple(accesses))


def layout_and_pitch(
    operand: TensorMeta, outer: int, k: int, strides: MatrixStrides
) -> tuple[OperandLayout, int | None]:
    """Returns how an (outer, k) matrix can be loaded, and its pitch if its lines are dense."""
    k_contiguous = outer == 1 or strides.column == 1 or (k > 1 and strides.column < strides.row)
    length, lines = (k, outer) if k_contiguous else (outer, k)
    pitch, step, _ = strides if k_contiguous else strides.transposed()
    width = VECTOR_BYTES // operand.dtype.itemsize
    is_aligned = math.gcd(operand.alignment, length, pitch, *strides.batch) % width == 0
    is_dense = (step == 1 or length == 1) and (pitch >= length or lines == 1)
    is_packed = step == 1 and not is_aligned and length >= width
    layout = OperandLayout(k_contiguous, vectorized=step == 1 and is_aligned, packed=is_packed)
    return layout, pitch if is_dense else None
