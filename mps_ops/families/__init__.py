"""Each family of kernels has a folder: its configs, heuristics, planner and self-tests."""

from mps_ops.families.conv.family import ConvFamily
from mps_ops.families.gemm.family import GemmFamily
from mps_ops.registry.family import register

register(GemmFamily())
register(ConvFamily())
