"""Specialises, launches and self-tests kernels/low_rank/update.metal."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from mps_ops.codegen import parameters
from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.families.gemm.configs import SIMDGROUP_WIDTH
from mps_ops.families.gemm.epilogue import assemble_with, name_suffix, sample_epilogues
from mps_ops.families.gemm.epilogue_binding import EpilogueBinding, epilogue_self_test
from mps_ops.families.gemm.geometry import Gemm, MatrixStrides, layout_and_pitch
from mps_ops.families.gemm.heuristics import SIMDGROUPS_TO_FILL_A_CORE
from mps_ops.families.gemm.problem import VECTOR_BYTES, Epilogue, OperandLayout
from mps_ops.families.loops.copy import dense_and_aligned
from mps_ops.families.samples import fenced_sample
from mps_ops.runtime.integers import cdiv
from mps_ops.runtime.plan import Kernel, Plan, SelfTest
from mps_ops.runtime.tensor_meta import TensorMeta, dense_strides

_FILE = "low_rank/update.metal"
MOST_RANK, _ROWS, _COLUMNS, _SIMDGROUPS = (
    parameters.constant(_FILE, name) for name in ("MOST_RANK", "ROWS", "COLUMNS", "SIMDGROUPS")
)
_MOST_REPEATS = 16  # of the first product


def has_whole_chunks(rows: TensorMeta) -> bool:
    return rows.shape[-1] * rows.dtype.itemsize % VECTOR_BYTES == 0


def plan_update(
    plan: Plan,
    operands: Sequence[TensorMeta],
    results: Sequence[TensorMeta],
    scale: float,
    dtype: torch.dtype,
    fused: EpilogueBinding | None,
) -> None:
    """Takes the input, `down` as (K, R), `up` as (R, N) and any addend."""
    (input, down, up, *addend), (out, hidden) = operands, results
    input = dense_and_aligned(plan, input, VECTOR_BYTES)
    gemm = _second_product(up, out, dtype, addend, fused)
    (depth, rank), (along_k, along_rank) = down.shape, down.strides
    layout = layout_and_pitch(down, rank, depth, MatrixStrides(along_rank, along_k))[0]
    layout = layout.unpacked()
    dtypes = input.dtype, down.dtype, hidden.dtype, dtype
    kernel = UpdateKernel(*dtypes, has_whole_chunks(input), layout, gemm.problem.epilogue)
    kernel.launch(plan, input, down, hidden, gemm, scale)


def _second_product(
    up: TensorMeta,
    out: TensorMeta,
    dtype: torch.dtype,
    addend: Sequence[TensorMeta],
    fused: EpilogueBinding | None,
) -> Gemm:
    rows = out.shape[:-1]
    counted = out._replace(
        shape=(*rows, up.shape[0]), strides=(*dense_strides(rows), 0), dtype=dtype
    )
    return Gemm.of(counted, up, out, addend[0] if addend else None, fused=fused)


@dataclass(frozen=True)
class UpdateKernel(Kernel):
    input: torch.dtype
    weight: torch.dtype
    inner: torch.dtype
    dtype: torch.dtype
    vectorized: bool
    down: OperandLayout
    epilogue: Epilogue

    @property
    def name(self) -> str:
        types = (METAL_TYPES[x] for x in (self.input, self.weight, self.inner, self.dtype))
        loads = "v" * self.vectorized + "nt"[self.down.k_contiguous] + "v" * self.down.vectorized
        return "_".join(["low_rank_update", *types, loads]) + name_suffix(self.epilogue)

    @property
    def source(self) -> str:
        return assemble_with(
            self.epilogue,
            self.dtype,
            _FILE,
            KERNEL_NAME=self.name,
            INPUT=METAL_TYPES[self.input],
            WEIGHT=METAL_TYPES[self.weight],
            INNER=METAL_TYPES[self.inner],
            WHOLE_CHUNKS=self.vectorized,
            DOWN_K_CONTIGUOUS=self.down.k_contiguous,
            DOWN_VECTORIZED=self.down.vectorized,
        )

    def launch(
        self,
        plan: Plan,
        input: TensorMeta,
        down: TensorMeta,
        hidden: TensorMeta,
        gemm: Gemm,
        scale: float,
    ) -> None:
        matrices, (depth, rank) = gemm.matrices, down.shape
        tiles = cdiv(matrices.m, _ROWS)
        room = SIMDGROUPS_TO_FILL_A_CORE * plan.device.cores // _SIMDGROUPS
        by_width = cdiv(matrices.n, _COLUMNS * _SIMDGROUPS)
        repeats = max(min(room // (tiles * matrices.batch), by_width, _MOST_REPEATS), 1)
        packed = parameters.pack(
            _FILE,
            "UpdateParams",
            gemm=parameters.fill(_FILE, "GemmParams", **matrices.fields()),
            depth=depth,
            down_along_k=down.strides[0],
            down_along_rank=down.strides[1],
            scale_bits=parameters.bits_of(scale),
        )
        plan.launch(
            self,
            [input, down, gemm.b, hidden, *gemm.output_buffers],
            packed,
            groups=(tiles, repeats, matrices.batch),
            group_size=SIMDGROUP_WIDTH * _SIMDGROUPS,
            flops=2 * rank * (input.numel + gemm.out.numel),
        )

    def self_test(self, generator: torch.Generator) -> SelfTest:
        """Its operands are small multiples of 1/4, so that `hidden` needs no rounding."""

        def sample(*shape: int, dtype: torch.dtype, fence: int) -> torch.Tensor:
            values = fenced_sample(shape, dtype, generator, fence=fence, scale=0.6)
            return values.copy_(values.round() / 4)

        m, n, rank = _ROWS + 3, _COLUMNS * _SIMDGROUPS + 38, 24
        k = 64 * _SIMDGROUPS + (8 if self.vectorized or self.down.vectorized else 5)
        input = sample(m, k, dtype=self.input, fence=0)
        shape = (rank, k) if self.down.k_contiguous else (k, rank)
        down = sample(*shape, dtype=self.weight, fence=8 if self.down.vectorized else 1)
        down = down.T if self.down.k_contiguous else down
        up = sample(n, rank, dtype=self.weight, fence=1).T
        sums = input.double() @ down.double() @ up.double() * 1.5

        def launch(
            plan: Plan, metas: Sequence[TensorMeta], out: TensorMeta, fused: EpilogueBinding | None
        ) -> None:
            gemm = _second_product(metas[2], out, self.dtype, (), fused)
            self.launch(plan, metas[0], metas[1], plan.allocate((m, rank), self.inner), gemm, 1.5)

        dtype, program = self.epilogue.result_dtype(self.dtype), self.epilogue.program
        return epilogue_self_test([input, down, up], sums, dtype, program, launch, generator)


def variants(dtype: torch.dtype) -> Iterator[Kernel]:
    """The adapters are float32 as PEFT makes them, the same under autocast, or like the input."""
    adapters = (torch.float32, torch.float32), (torch.float32, dtype), (dtype, dtype)
    layouts = itertools.starmap(OperandLayout, itertools.product((True, False), repeat=2))
    epilogues = sample_epilogues(dtype)
    for down, (weight, inner) in itertools.product(layouts, adapters):
        for epilogue in epilogues[0], *epilogues[-2:]:
            yield UpdateKernel(dtype, weight, inner, dtype, down.vectorized, down, epilogue)
