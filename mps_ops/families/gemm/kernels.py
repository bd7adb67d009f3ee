"""Specialises, launches and self-tests the GEMM kernels in kernels/gemm/."""

from dataclasses import asdict, dataclass, replace

import torch

from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.families.gemm.configs import (
    GemmConfig,
    GemvConfig,
    MppConfig,
    SimdgroupConfig,
    ThinConfig,
)
from mps_ops.families.gemm.epilogue import assemble_with, name_suffix
from mps_ops.families.gemm.geometry import Gemm
from mps_ops.families.gemm.problem import Epilogue, GemmProblem, OperandLayout
from mps_ops.families.gemm.self_test import gemm_self_test, ragged
from mps_ops.runtime.integers import cdiv
from mps_ops.runtime.plan import Kernel, Plan, SelfTest

_FILES = {
    SimdgroupConfig: "gemm/simdgroup.metal",
    MppConfig: "gemm/mpp.metal",
    ThinConfig: "gemm/thin.metal",
    GemvConfig: "gemm/gemv.metal",
}


@dataclass(frozen=True)
class GemmKernel(Kernel):
    tile: GemmConfig  # without swizzle or split-K
    dtype: torch.dtype
    a: OperandLayout
    b: OperandLayout
    epilogue: Epilogue
    aligned: bool = False  # whether the tiles divide M and N; only MPP is specialised on it

    @classmethod
    def for_problem(cls, config: GemmConfig, problem: GemmProblem) -> "GemmKernel":
        epilogue = problem.epilogue
        if not isinstance(config, SimdgroupConfig):
            epilogue = epilogue._replace(paired_loads=0)
        kernel = cls(config.unscheduled(), problem.dtype, problem.a, problem.b, epilogue)
        if not isinstance(config, MppConfig):
            return kernel
        return replace(
            kernel,
            a=OperandLayout(problem.a.k_contiguous, False),  # MPP does its own loading
            b=OperandLayout(problem.b.k_contiguous, False),
            aligned=problem.m % config.tile_m == 0 and problem.n % config.tile_n == 0,
        )

    @property
    def name(self) -> str:
        tile = str(self.tile).replace(" ", "_") + "_aligned" * self.aligned
        layouts, _ = tile_macros(self.tile, self.a, self.b)
        return f"gemm_{METAL_TYPES[self.dtype]}_{tile}_{layouts}{name_suffix(self.epilogue)}"

    @property
    def source(self) -> str:
        _, macros = tile_macros(self.tile, self.a, self.b)
        file = _FILES[type(self.tile)]
        return assemble_with(
            self.epilogue, self.dtype, file, KERNEL_NAME=self.name, ALIGNED=self.aligned, **macros
        )

    def launch(self, plan: Plan, gemm: Gemm, config: GemmConfig, flops: int = 0) -> None:
        matrices = gemm.matrices
        across, down = cdiv(matrices.n, config.tile_n), cdiv(matrices.m, config.tile_m)
        swizzle = config.swizzle if config.can_swizzle else 1
        plan.launch(
            self,
            [*gemm.operands, *gemm.output_buffers],
            matrices.pack(swizzle),
            groups=(across * swizzle, cdiv(down, swizzle), matrices.batch),
            group_size=config.threads,
            config=config,
            flops=flops,
        )

    def self_test(self, generator: torch.Generator) -> SelfTest:
        """Covers whole and ragged tiles, and both the main loop over K and its tail."""
        a, b, tile = self.a, self.b, self.tile
        m, n = 2 * tile.tile_m, 2 * tile.tile_n
        if not self.aligned:
            rows = tile.tile_m if a.k_contiguous else max(tile.tile_m, 8)  # for a whole chunk
            m = ragged(rows, in_vectors=a.vectorized and not a.k_contiguous)
            b_in_vectors = b.vectorized and not b.k_contiguous
            n = ragged(tile.tile_n, in_vectors=b_in_vectors or bool(self.epilogue.paired_loads))
        k = ragged(_depth(tile), in_vectors=any(x.vectorized and x.k_contiguous for x in (a, b)))
        problem = GemmProblem(m, n, k, 2, self.dtype, a, b, self.epilogue)
        return gemm_self_test(problem, lambda plan, gemm: self.launch(plan, gemm, tile), generator)


def tile_macros(
    tile: GemmConfig, a: OperandLayout, b: OperandLayout
) -> tuple[str, dict[str, str | int]]:
    """Returns the kernel name's layout suffix, and the tile's macros."""
    macros = {name.upper(): value for name, value in asdict(tile).items()}
    del macros["SWIZZLE"], macros["SPLITS"]
    macros.update(
        A_K_CONTIGUOUS=a.k_contiguous,
        A_VECTORIZED=a.vectorized,
        A_PACKED=a.packed,
        B_K_CONTIGUOUS=b.k_contiguous,
        B_VECTORIZED=b.vectorized,
        B_PACKED=b.packed,
    )
    of_a = ("n" if a.k_contiguous else "t") + "v" * a.vectorized + "p" * a.packed
    of_b = ("t" if b.k_contiguous else "n") + "v" * b.vectorized + "p" * b.packed
    return of_a + of_b, macros


def _depth(tile: GemmConfig) -> int:
    if isinstance(tile, GemvConfig):
        return 8 * tile.threads // (1 if tile.b_k_contiguous else tile.tile_n // 8)
    if isinstance(tile, ThinConfig):
        return 64 * tile.simdgroups
    return tile.steps_to_loop * tile.tile_k if isinstance(tile, SimdgroupConfig) else 32
