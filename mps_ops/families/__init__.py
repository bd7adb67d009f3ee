"""Each family of kernels has a folder: its configs, heuristics, planner and self-tests."""

from mps_ops.families.attention.family import AttentionFamily
from mps_ops.families.conv.family import ConvFamily
from mps_ops.families.gemm.configs import GemmConfig
from mps_ops.families.gemm.family import GemmFamily
from mps_ops.families.low_rank import update, weight_grads
from mps_ops.families.pool import kernels as pool
from mps_ops.families.projections.family import ProjectionFamily
from mps_ops.families.quantized.family import QuantizedFamily
from mps_ops.registry.family import KERNEL_SETS, KernelSet, register

register(GemmFamily())
register(ConvFamily())
register(AttentionFamily())
register(QuantizedFamily())
register(ProjectionFamily())

# These have one config each, and so nothing to tune.
KERNEL_SETS += [
    KernelSet("low-rank update", update.variants, GemmConfig.unsupported_reason),
    KernelSet("low-rank weight grads", weight_grads.variants, GemmConfig.unsupported_reason),
    KernelSet("pooling", pool.variants, typical=2),
]
