"""Plans a GEMM with its epilogue."""

import functools
from collections.abc import Sequence

import torch

from mps_ops.families.gemm import split_k, tiles
from mps_ops.families.gemm.configs import GemmConfig, MppConfig
from mps_ops.families.gemm.geometry import Gemm
from mps_ops.families.gemm.kernels import GemmKernel
from mps_ops.families.gemm.problem import Epilogue, OperandLayout
from mps_ops.registry.selection import plan_with_best_config
from mps_ops.runtime.plan import Kernel, Plan


def plan_gemm(plan: Plan, gemm: Gemm, *, prefer_aten_until_tuned: bool = False) -> None:
    """Adds the best config's launches, or raises Unsupported to leave the GEMM to ATen."""
    gemm = gemm.with_one_row_if_possible()
    attempt = functools.partial(try_config, plan, gemm)
    plan_with_best_config(
        plan, gemm.problem, attempt, prefer_aten_until_tuned=prefer_aten_until_tuned
    )


def try_config(
    plan: Plan, gemm: Gemm, config: GemmConfig, kernel_type: type[GemmKernel] = GemmKernel
) -> bool:
    """Adds the config's launches, or returns False if one of its kernels is disabled."""
    problem = gemm.problem
    if isinstance(config, MppConfig) and not plan.can_use(mpp_probe(problem.dtype)):
        return False
    if gemm.matrices.spare_batch_axes and (depth := split_k.split_k_length(problem, config)):
        kernels: Sequence[Kernel] = split_k.split_kernels(problem, config, kernel_type)
        if usable := all(map(plan.can_use, kernels)):
            split_k.launch_split(plan, gemm, config, depth, kernel_type)
        return usable
    kernel = kernel_type.for_problem(config, problem)
    if usable := plan.can_use(kernel):
        kernel.launch(plan, gemm, config, problem.flops)
    return usable


def mpp_probe(dtype: torch.dtype) -> GemmKernel:
    """Returns the kernel that must pass before any MPP tile is tried. macOS has broken MPP."""
    layout = OperandLayout(k_contiguous=True, vectorized=False)
    return GemmKernel(tiles.MPP_SMALL, dtype, layout, layout, Epilogue())
