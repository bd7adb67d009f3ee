"""Plans a matrix product with its epilogue, for every operator that is one."""

from collections.abc import Sequence

import torch

from mps_ops.ops.gemm import split
from mps_ops.ops.gemm.geometry import Gemm
from mps_ops.ops.gemm.kernels import GemmKernel
from mps_ops.registry import tiles
from mps_ops.registry.choice import choose
from mps_ops.registry.configs import Config, MppConfig
from mps_ops.registry.matrix_units import require_no_idle_units
from mps_ops.registry.problems import Epilogue, OperandLayout
from mps_ops.runtime.plan import Kernel, Plan, Unsupported


def plan_gemm(plan: Plan, gemm: Gemm, *, cautious: bool = False) -> None:
    """Layers are `cautious`: they leave large problems to stock until those are measured."""
    gemm = gemm.with_one_row_if_possible()
    for config in choose(gemm.problem, plan.device, plan.variant, cautious=cautious):
        if cautious:
            require_no_idle_units(plan, gemm.problem, config)
        if try_config(plan, gemm, config):
            return
    raise Unsupported(f"no kernel is left for {gemm.problem}")


def try_config(plan: Plan, gemm: Gemm, config: Config) -> bool:
    """Adds its launches, unless one of its kernels has been set aside."""
    problem = gemm.problem
    if isinstance(config, MppConfig) and not plan.can_use(mpp_probe(problem.dtype)):
        return False
    if gemm.matrices.spare_batch_axes and (depth := split.depth_of_slices(problem, config)):
        kernels: Sequence[Kernel] = split.split_kernels(problem, config)
        if usable := all(map(plan.can_use, kernels)):
            split.launch_split(plan, gemm, config, depth)
        return usable
    kernel = GemmKernel.for_problem(config, problem)
    if usable := plan.can_use(kernel):
        kernel.launch(plan, gemm, config, problem.flops)
    return usable


def mpp_probe(dtype: torch.dtype) -> GemmKernel:
    """MPP's headers come with macOS, and can break. If this fails, we try no other tile."""
    layout = OperandLayout(k_contiguous=True, vectorized=False)
    return GemmKernel(tiles.MPP_SMALL, dtype, layout, layout, Epilogue())
