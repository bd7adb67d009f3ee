"""Lists every variant of the convolution kernels, the typical ones first."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from mps_ops.families.conv import tiles
from mps_ops.families.conv.depthwise import DepthwiseKernel
from mps_ops.families.conv.implicit import ImplicitKernel, SplitKReduceKernel
from mps_ops.families.conv.problem import ConvPass, WindowAxis
from mps_ops.families.conv.winograd import SourceTransform, SumsTransform, WeightTransform
from mps_ops.families.gemm.configs import GemmConfig, MppConfig
from mps_ops.families.gemm.epilogue import sample_epilogues
from mps_ops.families.gemm.problem import Epilogue, GemmProblem, OperandLayout
from mps_ops.registry.family import KernelSet
from mps_ops.runtime.device import Device
from mps_ops.runtime.plan import Kernel

_FLAGS = (True, False)
_WINDOWS = (
    WindowAxis(0, 3),
    WindowAxis(0, 3, 2),
    WindowAxis(0, 5, 2),
    WindowAxis(0, 7),
    WindowAxis(0, 3, 1, 2),
)


def _usual_epilogue(role: ConvPass, dtype: torch.dtype) -> Epilogue:
    return Epilogue(widens=True) if role is ConvPass.WEIGHT_GRAD else sample_epilogues(dtype)[0]


def _implicit(own_tiles: Sequence[GemmConfig]) -> Callable[[torch.dtype], Iterator[Kernel]]:
    def variants(dtype: torch.dtype) -> Iterator[Kernel]:
        for tile, in_vectors, role in itertools.product(
            own_tiles, itertools.product(_FLAGS, _FLAGS), ConvPass
        ):
            # Single elements may also be gathered the other way round.
            a = OperandLayout(
                role is not ConvPass.WEIGHT_GRAD or not any(in_vectors), in_vectors[0]
            )
            b = OperandLayout((role is ConvPass.FORWARD) == any(in_vectors), in_vectors[1])
            problem = _Gathered(1, 1, 1, 1, dtype, a, b)
            fits = tile.threadgroup_bytes(problem) <= Device.max_threadgroup_bytes
            if fits and not tile.mismatch(problem):
                is_typical = tile == own_tiles[0] and all(in_vectors)
                epilogue = _usual_epilogue(role, dtype) if is_typical else Epilogue()
                yield ImplicitKernel(role, dtype, epilogue, tile, a, b)
        usual = OperandLayout(True, True)
        for epilogue in sample_epilogues(dtype):
            yield ImplicitKernel(ConvPass.FORWARD, dtype, epilogue, own_tiles[0], usual, usual)

    return variants


class _Gathered(GemmProblem):
    """This is all that a tile needs to know of a convolution."""

    gathers = True


def _depthwise(dtype: torch.dtype) -> Iterator[Kernel]:
    for window, in_vec4, tile in itertools.product(_WINDOWS, _FLAGS, tiles.DEPTHWISE_TILES):
        for role in ConvPass:
            epilogue = _usual_epilogue(role, dtype)
            is_strided = role is ConvPass.TRANSPOSED and window.stride > 1  # its phases never are
            block = replace(tile, tile_m=1) if role is ConvPass.WEIGHT_GRAD else tile
            down = window._replace(dilation=1)
            if not is_strided:
                yield DepthwiseKernel(role, dtype, epilogue, block, down, window, in_vec4, in_vec4)


def _winograd(dtype: torch.dtype) -> Iterator[Kernel]:
    for flag in _FLAGS if dtype != torch.bfloat16 else ():
        yield WeightTransform(ConvPass.FORWARD, dtype, Epilogue(), flag)
        yield SourceTransform(ConvPass.FORWARD, dtype, Epilogue(), flag)
        yield SumsTransform(ConvPass.FORWARD, dtype, sample_epilogues(dtype)[0], flag)
        yield SumsTransform(ConvPass.FORWARD, dtype, Epilogue(), flag)
        yield WeightTransform(ConvPass.TRANSPOSED, dtype, Epilogue(), flag)


def _reducing(dtype: torch.dtype) -> Iterator[Kernel]:
    for epilogue in sample_epilogues(dtype):
        for role in ConvPass.FORWARD, ConvPass.TRANSPOSED:
            yield SplitKReduceKernel(role, dtype, epilogue._replace(paired_loads=0))


KERNEL_SETS = (
    KernelSet("implicit GEMM", _implicit(tiles.IMPLICIT_TILES), GemmConfig.unsupported_reason, 3),
    KernelSet(
        "MPP implicit GEMM", _implicit(tiles.IMPLICIT_MPP_TILES), MppConfig.unsupported_reason, 3
    ),
    KernelSet("depthwise", _depthwise, typical=3),
    KernelSet("Winograd", _winograd, typical=3),
    KernelSet("implicit split-K", _reducing),
)
