"""Specialises, launches and self-tests kernels/low_rank/weight_grads.metal."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from mps_ops.codegen import parameters
from mps_ops.codegen.assembly import METAL_TYPES, assemble
from mps_ops.families.gemm.configs import SIMDGROUP_WIDTH
from mps_ops.families.gemm.problem import VECTOR_BYTES
from mps_ops.families.loops.copy import dense_and_aligned
from mps_ops.families.low_rank.update import has_whole_chunks
from mps_ops.families.samples import fenced_sample
from mps_ops.runtime.integers import cdiv
from mps_ops.runtime.plan import Kernel, Plan, SelfTest
from mps_ops.runtime.tensor_meta import TensorMeta

_FILE = "low_rank/weight_grads.metal"
_ROWS, _COLUMNS, _SIMDGROUPS = (
    parameters.constant(_FILE, name) for name in ("ROWS", "COLUMNS", "SIMDGROUPS")
)


def plan_weight_grads(
    plan: Plan, operands: Sequence[TensorMeta], results: Sequence[TensorMeta], scale: float
) -> None:
    """Takes the input, the gradient of `hidden`, that of the output, and `hidden`."""
    operands = [dense_and_aligned(plan, operand, VECTOR_BYTES) for operand in operands]
    input, _, grad, hidden = operands
    vectorized = has_whole_chunks(input) and has_whole_chunks(grad)
    kernel = WeightGradKernel(input.dtype, grad.dtype, results[0].dtype, hidden.dtype, vectorized)
    kernel.launch(plan, operands, results, scale)


@dataclass(frozen=True)
class WeightGradKernel(Kernel):
    input: torch.dtype
    grad: torch.dtype
    weight: torch.dtype
    inner: torch.dtype
    vectorized: bool

    @property
    def _types(self) -> dict[str, str]:
        names = "input", "grad", "weight", "inner"
        return {name.upper(): METAL_TYPES[getattr(self, name)] for name in names}

    @property
    def name(self) -> str:
        return "_".join(["low_rank_weight_grads", *self._types.values(), *"v" * self.vectorized])

    @property
    def source(self) -> str:
        return assemble(_FILE, KERNEL_NAME=self.name, WHOLE_CHUNKS=self.vectorized, **self._types)

    def launch(
        self,
        plan: Plan,
        operands: Sequence[TensorMeta],
        results: Sequence[TensorMeta],
        scale: float,
    ) -> None:
        """The results are (K, R) and (R, N), with any strides."""
        down, up = results[0].transposed(), results[1]
        rank, widths = up.shape[0], (down.shape[1], up.shape[1])
        rows = operands[1].numel // rank
        packed = parameters.pack(
            _FILE,
            "WeightGradParams",
            rows=rows,
            rank=rank,
            scale_bits=parameters.bits_of(scale),
            down=(widths[0], *down.strides),
            up=(widths[1], *up.strides),
        )
        plan.launch(
            self,
            [*operands, *results],
            packed,
            groups=(sum(cdiv(width, _COLUMNS) for width in widths), cdiv(rank, _ROWS), 1),
            group_size=SIMDGROUP_WIDTH * _SIMDGROUPS,
            flops=2 * rows * rank * sum(widths),
        )

    def self_test(self, generator: torch.Generator) -> SelfTest:
        rows, rank, spare = 32 * _SIMDGROUPS + 5, _ROWS + 3, 8 if self.vectorized else 3
        widths = _COLUMNS + spare, rank, 2 * _COLUMNS + spare, rank
        dtypes = self.input, self.inner, self.grad, self.inner
        operands = [
            fenced_sample((rows, width), self.inner, generator, scale=0.25, fence=0).to(dtype)
            for width, dtype in zip(widths, dtypes, strict=True)
        ]
        input, hidden_grad, grad, hidden = (x.to(self.inner).double() for x in operands)
        expected = [1.5 * input.T @ hidden_grad, 1.5 * hidden.T @ grad]

        def plan_self_test(plan: Plan, *metas: TensorMeta) -> list[TensorMeta]:
            results = [plan.allocate(own.shape, self.weight) for own in expected]
            self.launch(plan, metas, results, 1.5)
            return results

        return SelfTest(operands, plan_self_test, expected)


def variants(dtype: torch.dtype) -> Iterator[Kernel]:
    wide_or_not = dict.fromkeys((torch.float32, dtype))
    for vectorized, weight, inner in itertools.product((True, False), wide_or_not, wide_or_not):
        yield WeightGradKernel(dtype, dtype, weight, inner, vectorized)
