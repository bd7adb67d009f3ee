"""Describes a product with a packed weight, as the GEMM that it would be with the dense one."""

import functools
from dataclasses import dataclass, field, replace

from mps_ops.families.gemm.epilogue_binding import EpilogueBinding
from mps_ops.families.gemm.geometry import Gemm
from mps_ops.families.gemm.problem import GemmProblem, OperandLayout
from mps_ops.families.quantized.formats import Format, PackedWeight
from mps_ops.runtime.tensor_meta import TensorMeta


@dataclass(frozen=True)
class QuantizedProblem(GemmProblem):
    format: Format = field(kw_only=True)

    @property
    def transposed(self) -> bool:
        """Returns whether the sum runs over the weight's rows, as in the input's gradient."""
        return not self.b.k_contiguous

    @property
    def weight_shape(self) -> tuple[int, int]:
        return (self.k, self.n) if self.transposed else (self.n, self.k)

    def __str__(self) -> str:
        return f"{super().__str__()} {self.format}"


@dataclass(frozen=True)
class QuantizedGemm(Gemm):
    """Its b has the dense weight's strides. They give the index that a decoder takes."""

    weight: PackedWeight = field(kw_only=True)
    transposed: bool = field(kw_only=True)

    @classmethod
    def with_weight(
        cls,
        input: TensorMeta,
        weight: PackedWeight,
        out: TensorMeta,
        bias: TensorMeta | None = None,
        residual: TensorMeta | None = None,
        activation: str = "none",
        preactivation: TensorMeta | None = None,
        fused: EpilogueBinding | None = None,
        *,
        transposed: bool = False,
    ) -> "QuantizedGemm":
        dense = input._replace(shape=weight.shape, strides=(weight.shape[1], 1))
        b = dense if transposed else dense.transposed()
        gemm = Gemm.of(input, b, out, bias, residual, activation, preactivation, fused)
        return cls(
            gemm.matrices, input, b, out, gemm.epilogue, weight=weight, transposed=transposed
        )

    @property
    def operands(self) -> list[TensorMeta]:
        return [self.a, *self.weight.parts.values()]

    @functools.cached_property
    def problem(self) -> QuantizedProblem:
        layout = OperandLayout(k_contiguous=not self.transposed, vectorized=True)
        dense = replace(super().problem, b=layout)
        return QuantizedProblem(**vars(dense), format=self.weight.format)
