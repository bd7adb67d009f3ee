"""Every family of kernels, for the checks that must reach them all."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.families.activations import ACTIVATIONS
from mps_ops.families.conv import implicit
from mps_ops.families.conv import variants as conv_variants
from mps_ops.families.conv.problem import ConvPass
from mps_ops.families.gemm import tiles
from mps_ops.families.gemm.configs import Config, GemvConfig, MppConfig
from mps_ops.families.gemm.epilogue import EPILOGUES, FULL_EPILOGUE
from mps_ops.families.gemm.kernels import GemmKernel
from mps_ops.families.gemm.problem import Epilogue, GemmProblem, OperandLayout
from mps_ops.families.gemm.split_k import SplitKReduceKernel
from mps_ops.families.loops.copy import CopyKernel, TransposeKernel
from mps_ops.ops import sample_programs
from mps_ops.ops.activation_grad import ActivationGradKernel
from mps_ops.ops.sum import SumKernel
from mps_ops.runtime.device import Device
from mps_ops.runtime.plan import Kernel

_LAYOUTS = [OperandLayout(*flags) for flags in itertools.product((True, False), repeat=2)]


class Family(NamedTuple):
    name: str
    variants: Callable[[torch.dtype], Iterator[Kernel]]  # typical ones first
    unsupported_reason: Callable[[Device], str | None] = lambda device: None
    typical: int = 1  # how many, in each dtype

    def samples(self) -> list[Kernel]:
        firsts = (itertools.islice(self.variants(dtype), self.typical) for dtype in METAL_TYPES)
        return list(itertools.chain(*firsts))

    def all_variants(self) -> list[Kernel]:
        return list(dict.fromkeys(itertools.chain(*map(self.variants, METAL_TYPES))))

    def spread(self, for_each_tile: int) -> list[Kernel]:
        """The samples, and a seeded draw that reaches every tile."""
        by_tile: dict[object, list[Kernel]] = {}
        for kernel in self.all_variants():
            by_tile.setdefault(
                getattr(kernel, "tile", getattr(kernel, "walk", type(kernel))), []
            ).append(kernel)
        draw = random.Random(0).sample
        drawn = (draw(each, min(for_each_tile, len(each))) for each in by_tile.values())
        return list(dict.fromkeys(itertools.chain(self.samples(), *drawn)))


def _gemm_family(name: str, family_tiles: Sequence[Config]) -> Family:
    def variants(dtype: torch.dtype) -> Iterator[Kernel]:
        """Loaders and epilogue share no code, so each varies while the other stays put."""
        usual = _LAYOUTS[0]
        for epilogue in FULL_EPILOGUE, Epilogue(is_partial=True), *EPILOGUES:
            problem = GemmProblem(1, 1, 1, 1, dtype, usual, usual, epilogue)
            yield GemmKernel.for_problem(family_tiles[0], problem)
        for tile, a, b, side in itertools.product(family_tiles, _LAYOUTS, _LAYOUTS, (1, 256)):
            problem = GemmProblem(side, side, 1, 1, dtype, a, b)
            is_turned = isinstance(tile, GemvConfig) and tile.b_k_contiguous != b.k_contiguous
            if not is_turned and tile.threadgroup_bytes(problem) <= Device.max_threadgroup_bytes:
                yield GemmKernel.for_problem(tile, problem)

    return Family(name, variants, family_tiles[0].unsupported_reason)


def _split_k_reduces(dtype: torch.dtype) -> Iterator[Kernel]:
    for epilogue in FULL_EPILOGUE, *EPILOGUES:
        join = SplitKReduceKernel.of(dtype, epilogue)
        yield join
        if epilogue.bias_is_row == epilogue.has_bias:
            yield implicit.SplitKReduceKernel(ConvPass.FORWARD, dtype, join.epilogue)
    yield implicit.SplitKReduceKernel(
        ConvPass.TRANSPOSED, dtype, Epilogue(has_bias=True, bias_is_row=True)
    )


def _activation_grads(dtype: torch.dtype) -> Iterator[Kernel]:
    names = sorted(set(ACTIVATIONS) - {"none"})
    return (ActivationGradKernel(dtype, name, order) for name in names for order in (1, 2))


def _sums(dtype: torch.dtype) -> Iterator[Kernel]:
    pairs = ((dtype, dtype), (dtype, torch.float32), (torch.float32, dtype))
    return (kernel for pair in pairs for kernel in (SumKernel(*pair), SumKernel(*pair, lanes=1)))


FAMILIES = (
    _gemm_family("simdgroup GEMM", tiles.SIMDGROUP_TILES),
    _gemm_family("MPP GEMM", tiles.MPP_TILES),
    _gemm_family("GEMV", tiles.GEMV_TILES),
    _gemm_family("thin GEMM", tiles.THIN_TILES),
    Family(
        "implicit GEMM", conv_variants.implicit(tiles.IMPLICIT_TILES), Config.unsupported_reason, 3
    ),
    Family(
        "MPP implicit GEMM",
        conv_variants.implicit(tiles.IMPLICIT_MPP_TILES),
        MppConfig.unsupported_reason,
        3,
    ),
    Family("depthwise", conv_variants.depthwise, typical=3),
    Family("Winograd", conv_variants.winograd, typical=3),
    Family("split-K", _split_k_reduces, typical=2),
    Family("fused loop", sample_programs.kernels_of(sample_programs.LOOPS), typical=3),
    Family(
        "fused epilogue",
        sample_programs.kernels_of(sample_programs.EPILOGUES),
        Config.unsupported_reason,
    ),
    Family("activation gradient", _activation_grads),
    Family("sum", _sums),
    Family("copy", lambda dtype: iter([CopyKernel(dtype), TransposeKernel(dtype)]), typical=2),
)
