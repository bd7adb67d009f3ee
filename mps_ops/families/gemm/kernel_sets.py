"""Lists every variant of the GEMM kernels, for the checks that must cover them all."""

import itertools
from collections.abc import Iterator, Sequence

import torch

from mps_ops.families.gemm import tiles
from mps_ops.families.gemm.configs import GemmConfig, GemvConfig
from mps_ops.families.gemm.epilogue import sample_epilogues
from mps_ops.families.gemm.kernels import GemmKernel
from mps_ops.families.gemm.problem import GemmProblem, OperandLayout
from mps_ops.families.gemm.split_k import SplitKReduceKernel
from mps_ops.registry.family import KernelSet
from mps_ops.runtime.device import Device
from mps_ops.runtime.plan import Kernel

_LAYOUTS = [
    OperandLayout(k_contiguous, *loads)
    for k_contiguous in (True, False)
    for loads in ((True, False), (False, True), (False, False))
]


def _multiplying(name: str, own_tiles: Sequence[GemmConfig]) -> KernelSet:
    def variants(dtype: torch.dtype) -> Iterator[Kernel]:
        """Varies the loaders and the epilogue one at a time, since they share no code."""
        usual = _LAYOUTS[0]
        for epilogue in sample_epilogues(dtype):
            problem = GemmProblem(1, 1, 1, 1, dtype, usual, usual, epilogue)
            yield GemmKernel.for_problem(own_tiles[0], problem)
        for tile, a, b, side in itertools.product(own_tiles, _LAYOUTS, _LAYOUTS, (1, 256)):
            problem = GemmProblem(side, side, 1, 1, dtype, a, b)
            is_mismatched = isinstance(tile, GemvConfig) and tile.b_k_contiguous != b.k_contiguous
            if (
                not is_mismatched
                and tile.threadgroup_bytes(problem) <= Device.max_threadgroup_bytes
            ):
                yield GemmKernel.for_problem(tile, problem)

    return KernelSet(name, variants, own_tiles[0].unsupported_reason)


def _reducing(dtype: torch.dtype) -> Iterator[Kernel]:
    return (SplitKReduceKernel.of(dtype, epilogue) for epilogue in sample_epilogues(dtype))


KERNEL_SETS = (
    _multiplying("simdgroup GEMM", tiles.SIMDGROUP_TILES),
    _multiplying("MPP GEMM", tiles.MPP_TILES),
    _multiplying("GEMV", tiles.GEMV_TILES),
    _multiplying("thin GEMM", tiles.THIN_TILES),
    KernelSet("split-K", _reducing),
)
