"""The host's side of kernels/gemm/simdgroup.metal."""

from dataclasses import dataclass

import torch

from mps_ops.codegen.assembly import METAL_TYPES, assemble
from mps_ops.ops.gemm.geometry import Epilogue, Gemm
from mps_ops.ops.gemm.trial import gemm_trial, ragged
from mps_ops.registry.configs import SimdgroupConfig
from mps_ops.registry.problems import GemmProblem, OperandLayout
from mps_ops.runtime.plan import Kernel, Plan, Trial


@dataclass(frozen=True)
class SimdgroupKernel(Kernel):
    config: SimdgroupConfig
    dtype: torch.dtype
    a: OperandLayout
    b: OperandLayout
    epilogue: Epilogue

    @property
    def name(self) -> str:
        config = str(self.config).replace(" ", "_")
        a = ("n" if self.a.k_contiguous else "t") + "v" * self.a.vectorized
        b = ("t" if self.b.k_contiguous else "n") + "v" * self.b.vectorized
        return f"gemm_{METAL_TYPES[self.dtype]}_{config}_{a}{b}{self.epilogue.suffix}"

    @property
    def source(self) -> str:
        return assemble(
            "gemm/simdgroup.metal",
            KERNEL_NAME=self.name,
            ELEMENT=METAL_TYPES[self.dtype],
            TILE_M=self.config.tile_m,
            TILE_N=self.config.tile_n,
            TILE_K=self.config.tile_k,
            SIMDGROUPS_M=self.config.simdgroups_m,
            SIMDGROUPS_N=self.config.simdgroups_n,
            PREFETCH=self.config.prefetch,
            A_K_CONTIGUOUS=self.a.k_contiguous,
            A_VECTORIZED=self.a.vectorized,
            B_K_CONTIGUOUS=self.b.k_contiguous,
            B_VECTORIZED=self.b.vectorized,
            **self.epilogue.macros,
        )

    def launch(self, plan: Plan, gemm: Gemm) -> None:
        across, down, batch = self.config.tiles(gemm.problem)
        swizzle = self.config.swizzle
        plan.launch(
            self,
            [gemm.a, gemm.b, *gemm.epilogue_buffers],
            gemm.pack(swizzle_log=swizzle.bit_length() - 1),
            groups=(across * swizzle, -(-down // swizzle), batch),
            group_size=self.config.threads,
            config=self.config,
            flops=gemm.flops,
        )

    def trial(self, generator: torch.Generator) -> Trial:
        a, b, config = self.a, self.b, self.config
        m = ragged(config.tile_m, in_vectors=a.vectorized and not a.k_contiguous)
        n = ragged(config.tile_n, in_vectors=b.vectorized and not b.k_contiguous)
        k = ragged(
            2 * config.tile_k, in_vectors=any(x.vectorized and x.k_contiguous for x in (a, b))
        )
        problem = GemmProblem(m, n, k, 2, self.dtype, a, b)
        return gemm_trial(problem, self.epilogue, self.launch, generator)
