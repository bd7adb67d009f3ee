"""Specialises and self-tests the kernels that multiply by a packed weight."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.families.gemm.configs import GemmConfig, SimdgroupConfig, ThinConfig
from mps_ops.families.gemm.epilogue import assemble_with, name_suffix
from mps_ops.families.gemm.epilogue_binding import EpilogueBinding, epilogue_self_test
from mps_ops.families.gemm.kernels import GemmKernel, tile_macros
from mps_ops.families.gemm.problem import GemmProblem
from mps_ops.families.gemm.self_test import ragged, sample_operand
from mps_ops.families.quantized import reference
from mps_ops.families.quantized.binding import decoder_macros, name_of
from mps_ops.families.quantized.formats import RUN, Format
from mps_ops.families.quantized.geometry import QuantizedGemm, QuantizedProblem
from mps_ops.families.quantized.samples import sample_weight
from mps_ops.families.quantized.tiles import PackedGemvConfig, StagedMppConfig
from mps_ops.runtime.integers import round_up
from mps_ops.runtime.plan import Plan, SelfTest
from mps_ops.runtime.tensor_meta import TensorMeta

_FILES = {
    PackedGemvConfig: "quantized/gemv.metal",
    ThinConfig: "quantized/thin.metal",
    SimdgroupConfig: "quantized/simdgroup.metal",
    StagedMppConfig: "quantized/mpp.metal",
}


@dataclass(frozen=True)
class QuantizedKernel(GemmKernel):
    format: Format = field(kw_only=True)

    @classmethod
    def for_problem(cls, config: GemmConfig, problem: GemmProblem) -> "QuantizedKernel":
        assert isinstance(problem, QuantizedProblem)
        epilogue = GemmKernel.for_problem(config, problem).epilogue
        layouts = problem.a.unpacked(), problem.b
        return cls(config.unscheduled(), problem.dtype, *layouts, epilogue, format=problem.format)

    @property
    def name(self) -> str:
        tile = str(self.tile).replace(" ", "_")
        layouts, _ = tile_macros(self.tile, self.a, self.b)
        operands = f"{name_of(self.format)}_{METAL_TYPES[self.dtype]}"
        return f"quantized_{operands}_{tile}_{layouts}{name_suffix(self.epilogue)}"

    @property
    def source(self) -> str:
        macros = tile_macros(self.tile, self.a, self.b)[1] | decoder_macros(self.format)
        if isinstance(self.tile, StagedMppConfig):
            macros["TILE_K"] = self.tile.staged_depth
        file = _FILES[type(self.tile)]
        return assemble_with(self.epilogue, self.dtype, file, KERNEL_NAME=self.name, **macros)

    def self_test(self, generator: torch.Generator) -> SelfTest:
        """Covers whole and ragged tiles, and both the main loop over K and its tail."""
        a, tile, transposed = self.a, self.tile, not self.b.k_contiguous
        m = ragged(tile.tile_m, in_vectors=a.vectorized and not a.k_contiguous)
        n = ragged(tile.tile_n, in_vectors=bool(self.epilogue.paired_loads))
        k = ragged(_depth(tile), in_vectors=a.vectorized and a.k_contiguous)
        if transposed:
            n = round_up(n, self.format.row_multiple)
        else:
            k = round_up(k, self.format.row_multiple)
        input = sample_operand((2, m, k), self.dtype, a, generator)
        shape = (k, n) if transposed else (n, k)
        weight = sample_weight(self.format, *shape, generator, k**-0.5)
        # The matrix units take weights of the input's type.
        exact = torch.float64 if isinstance(tile, PackedGemvConfig) else self.dtype
        dense = reference.dequantize(weight, exact).double()
        sums = input.double() @ (dense if transposed else dense.T)

        def launch(
            plan: Plan, metas: Sequence[TensorMeta], out: TensorMeta, fused: EpilogueBinding | None
        ) -> None:
            planned = weight.with_parts(metas[1:])
            gemm = QuantizedGemm.with_weight(
                metas[0], planned, out, fused=fused, transposed=transposed
            )
            self.launch(plan, gemm, tile)

        operands, dtype = [input, *weight.parts.values()], self.epilogue.result_dtype(self.dtype)
        return epilogue_self_test(operands, sums, dtype, self.epilogue.program, launch, generator)


def _depth(tile: GemmConfig) -> int:
    if isinstance(tile, PackedGemvConfig):
        return tile.step
    if isinstance(tile, ThinConfig):
        return 4 * RUN * tile.simdgroups
    if isinstance(tile, SimdgroupConfig):
        return tile.steps_to_loop * tile.tile_k
    return StagedMppConfig.staged_depth
