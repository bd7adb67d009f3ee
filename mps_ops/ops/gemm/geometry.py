"""Reads tensors of any shape and strides as a batch of matrices, without copying them."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from mps_ops.codegen import parameters
from mps_ops.ops.activations import ACTIVATIONS
from mps_ops.ops.axes import Axis, merge_axes, require_few_axes
from mps_ops.registry.problems import GemmProblem, OperandLayout
from mps_ops.runtime.spec import Spec

_PARAMS_FILE = "gemm/params.h"
VECTOR_BYTES = 16


class MatrixStrides(NamedTuple):
    row: int
    column: int
    batch: tuple[int, ...]


class Epilogue(NamedTuple):
    """What kernels/gemm/epilogue.h is specialised on."""

    activation: str = "none"
    has_bias: bool = False
    bias_is_row: bool = False
    has_residual: bool = False
    keeps_preactivation: bool = False

    @property
    def suffix(self) -> str:
        parts = {
            "bias" if self.bias_is_row else "matrixbias": self.has_bias,
            "residual": self.has_residual,
            self.activation: self.activation != "none",
            "training": self.keeps_preactivation,
        }
        return "".join(f"_{name}" for name, present in parts.items() if present)

    @property
    def macros(self) -> dict[str, str | int]:
        return {
            "ACTIVATION": ACTIVATIONS[self.activation].metal_name,
            "HAS_BIAS": self.has_bias,
            "BIAS_IS_ROW": self.bias_is_row,
            "HAS_RESIDUAL": self.has_residual,
            "KEEPS_PREACTIVATION": self.keeps_preactivation,
        }


@dataclass(frozen=True)
class Gemm:
    """out = activation(a @ b + bias + residual). All broadcast to out, of two axes or more."""

    a: Spec
    b: Spec
    out: Spec
    bias: Spec | None = None
    residual: Spec | None = None
    activation: str = "none"
    preactivation: Spec | None = None

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(
            self.activation,
            has_bias=self.bias is not None,
            bias_is_row=self.bias is not None and math.prod(self.bias.shape[:-1]) == 1,
            has_residual=self.residual is not None,
            keeps_preactivation=self.preactivation is not None,
        )

    @property
    def epilogue_buffers(self) -> list[Spec]:
        """In the order of EPILOGUE_BUFFERS."""
        operands = (self.out, self.preactivation, self.bias, self.residual)
        return [operand for operand in operands if operand is not None]

    @functools.cached_property
    def problem(self) -> GemmProblem:
        m, batch_sizes, (a, b, *_) = self._matrices
        n = self.out.shape[-1]
        k = self.a.shape[-1]
        return GemmProblem(
            m,
            n,
            k,
            math.prod(batch_sizes),
            self.a.dtype,
            _layout(self.a, Axis(m, (a.row,)), Axis(k, (a.column,)), a.batch),
            _layout(self.b, Axis(n, (b.column,)), Axis(k, (b.row,)), b.batch),
        )

    @property
    def flops(self) -> int:
        return 2 * self.out.numel * self.a.shape[-1]

    def pack(self, **schedule: int) -> bytes:
        _, batch_sizes, (a, b, out, bias, residual) = self._matrices
        padding = (1,) * (parameters.constant(_PARAMS_FILE, "BATCH_AXES") - len(batch_sizes))
        return parameters.pack(
            _PARAMS_FILE,
            "GemmParams",
            m=self.problem.m,
            n=self.problem.n,
            k=self.problem.k,
            batch_sizes=batch_sizes + padding,
            a=a,
            b=b,
            out=out,
            bias=bias,
            residual=residual,
            **schedule,
        )

    @functools.cached_property
    def _matrices(self) -> tuple[int, tuple[int, ...], list[MatrixStrides]]:
        """m, the batch's sizes, and the strides of a, b, out, bias and residual."""
        *leading, _ = self.out.shape
        a = self.a.expanded((*leading, self.a.shape[-1])).strides
        *b_batch, b_row, b_column = self.b.expanded((*leading[:-1], *self.b.shape[-2:])).strides
        b = (*b_batch, 0, b_column)
        absent = (0,) * len(self.out.shape)
        addends = [
            absent if each is None else each.expanded(self.out.shape).strides
            for each in (self.bias, self.residual)
        ]
        strides = [a, b, self.out.strides, *addends]
        axes = merge_axes(leading, *(each[:-1] for each in strides))

        # Any axis along which b stays the same can serve as the rows. The rest are the batch.
        rows = Axis(1, (0,) * len(strides))
        if eligible := [axis for axis in axes if axis.strides[1] == 0]:
            rows = max(eligible, key=lambda axis: (axis.strides[0] == 1, axis.size))
            axes.remove(rows)
        require_few_axes(axes, parameters.constant(_PARAMS_FILE, "BATCH_AXES"))

        matrices = [
            MatrixStrides(rows.strides[i], each[-1], tuple(axis.strides[i] for axis in axes))
            for i, each in enumerate(strides)
        ]
        matrices[1] = matrices[1]._replace(row=b_row)
        return rows.size, tuple(axis.size for axis in axes), matrices


def _layout(operand: Spec, outer: Axis, k: Axis, batch_strides: tuple[int, ...]) -> OperandLayout:
    k_contiguous = (
        outer.size == 1 or k.strides == (1,) or (k.size > 1 and k.strides < outer.strides)
    )
    near, far = (k, outer) if k_contiguous else (outer, k)
    width = VECTOR_BYTES // operand.dtype.itemsize
    whole_vectors = (
        math.gcd(operand.alignment, near.size, *far.strides, *batch_strides) % width == 0
    )
    return OperandLayout(k_contiguous, vectorized=near.strides == (1,) and whole_vectors)
