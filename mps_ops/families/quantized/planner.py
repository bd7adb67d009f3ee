"""Plans a product with a packed weight, and its epilogue."""

import functools
from dataclasses import replace

from mps_ops.families.gemm.planner import try_config
from mps_ops.families.quantized.binding import readable, require_decodable
from mps_ops.families.quantized.geometry import QuantizedGemm
from mps_ops.families.quantized.kernels import QuantizedKernel
from mps_ops.registry.selection import plan_with_best_config
from mps_ops.runtime.plan import Plan


def plan_quantized(plan: Plan, gemm: QuantizedGemm) -> None:
    """Adds the best config's launches, or raises Unsupported to leave the GEMM to ATen."""
    require_decodable(gemm.weight)
    gemm = replace(gemm, weight=readable(plan, gemm.weight))
    attempt = functools.partial(try_config, plan, gemm, kernel_type=QuantizedKernel)
    plan_with_best_config(plan, gemm.problem, attempt)
