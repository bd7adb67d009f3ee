"""Specialises, launches and self-tests kernels/embedding_grad.metal."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from mps_ops.codegen import parameters
from mps_ops.codegen.assembly import METAL_TYPES, assemble
from mps_ops.codegen.operations import STORED_AS
from mps_ops.families.gemm.configs import SIMDGROUP_WIDTH
from mps_ops.families.samples import fenced_sample
from mps_ops.registry.family import KERNEL_SETS, KernelSet
from mps_ops.runtime.integers import cdiv
from mps_ops.runtime.plan import Kernel, Plan, SelfTest
from mps_ops.runtime.tensor_meta import TensorMeta

_FILE = "embedding_grad.metal"
_SIMDGROUPS, _ROWS, _ITEMS = (
    parameters.constant(_FILE, name) for name in ("SIMDGROUPS", "ROWS", "ITEMS")
)


def reference(grad: Tensor, indices: Tensor, rows: int, padding_row: int | None) -> Tensor:
    """What is dropped goes to a spare row."""
    places = indices.flatten().long()
    is_kept = (
        (places >= 0) & (places < rows) & (places != (rows if padding_row is None else padding_row))
    )
    sums = grad.new_zeros(
        rows + 1, grad.shape[1], dtype=torch.promote_types(grad.dtype, torch.float32)
    )
    return sums.index_add(0, places.where(is_kept, rows), grad.to(sums.dtype))[:rows]


def plan_embedding_grad(
    plan: Plan, out: TensorMeta, grad: TensorMeta, indices: TensorMeta, padding_row: int | None
) -> None:
    """All three tensors are dense."""
    rows, columns = out.shape
    packed = parameters.pack(
        _FILE,
        "EmbeddingGradParams",
        count=indices.numel,
        rows=rows,
        columns=columns,
        padding_row=rows if padding_row is None else padding_row,
    )
    plan.launch(
        EmbeddingGradKernel(grad.dtype, indices.dtype),
        [grad, indices, out],
        packed,
        groups=(cdiv(rows, _ROWS * _SIMDGROUPS), cdiv(columns, SIMDGROUP_WIDTH * _ITEMS), 1),
        group_size=SIMDGROUP_WIDTH * _SIMDGROUPS,
        flops=grad.numel,
    )


@dataclass(frozen=True)
class EmbeddingGradKernel(Kernel):
    dtype: torch.dtype
    index_dtype: torch.dtype

    @property
    def name(self) -> str:
        return f"embedding_grad_{METAL_TYPES[self.dtype]}_by_{STORED_AS[self.index_dtype]}"

    @property
    def source(self) -> str:
        types = {"ELEMENT": METAL_TYPES[self.dtype], "INDEX": STORED_AS[self.index_dtype]}
        return assemble(_FILE, KERNEL_NAME=self.name, **types)

    def self_test(self, generator: torch.Generator) -> SelfTest:
        rows, columns = _ROWS + 9, SIMDGROUP_WIDTH * _ITEMS + 5
        grad = fenced_sample((70, columns), self.dtype, generator, fence=0)
        indices = torch.randint(-2, rows + 2, (70,), generator=generator, dtype=self.index_dtype)
        padding_row = int(indices.clamp(0, rows - 1)[0])

        def plan_self_test(plan: Plan, *metas: TensorMeta) -> list[TensorMeta]:
            out = plan.allocate((rows, columns), self.dtype)
            plan_embedding_grad(plan, out, metas[0], metas[1], padding_row)
            return [out]

        expected = reference(grad.double(), indices, rows, padding_row)
        return SelfTest([grad, indices], plan_self_test, [expected])


def _variants(dtype: torch.dtype) -> Iterator[Kernel]:
    return (EmbeddingGradKernel(dtype, index_dtype) for index_dtype in (torch.int64, torch.int32))


KERNEL_SETS.append(KernelSet("embedding grad", _variants))
