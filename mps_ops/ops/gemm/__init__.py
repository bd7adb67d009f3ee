"""Plans a matrix product with its epilogue, for every operator that is one."""

from mps_ops.ops.gemm.geometry import Gemm
from mps_ops.ops.gemm.simdgroup import SimdgroupKernel
from mps_ops.registry.choice import choose
from mps_ops.runtime.plan import Plan, Unsupported


def plan_gemm(plan: Plan, gemm: Gemm) -> None:
    problem = gemm.problem
    for config in choose(problem, plan.device, plan.variant):
        kernel = SimdgroupKernel(config, problem.dtype, problem.a, problem.b, gemm.epilogue)
        if plan.can_use(kernel):
            kernel.launch(plan, gemm)
            return
    raise Unsupported(f"no kernel is left for {problem}")
