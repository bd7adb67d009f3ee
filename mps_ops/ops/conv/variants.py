"""The convolution kernels' part of the catalogue. Each family starts with three typical ones."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from mps_ops.ops.conv.depthwise import DepthwiseKernel
from mps_ops.ops.conv.implicit import ImplicitKernel
from mps_ops.ops.conv.winograd import SourceTransform, SumsTransform, WeightTransform
from mps_ops.ops.gemm.epilogue import EPILOGUES, FULL_EPILOGUE
from mps_ops.registry import tiles
from mps_ops.registry.configs import Config
from mps_ops.registry.conv_problems import Role, Slide
from mps_ops.registry.problems import Epilogue, GemmProblem, OperandLayout
from mps_ops.runtime.device import Device
from mps_ops.runtime.plan import Kernel

_FLAGS = (True, False)
_PARTIAL = Epilogue(is_partial=True)
_EPILOGUES = [each for each in EPILOGUES if each.bias_is_row == each.has_bias]
_USUAL_EPILOGUES = {
    Role.FORWARD: FULL_EPILOGUE,
    Role.TRANSPOSED: Epilogue(has_bias=True, bias_is_row=True),
    Role.WEIGHT_GRAD: _PARTIAL,
}
_WINDOWS = (Slide(0, 3), Slide(0, 3, 2), Slide(0, 5, 2), Slide(0, 7), Slide(0, 3, 1, 2))


def implicit(family_tiles: Sequence[Config]) -> Callable[[torch.dtype], Iterator[Kernel]]:
    def variants(dtype: torch.dtype) -> Iterator[Kernel]:
        for tile, in_vectors, role in itertools.product(
            family_tiles, itertools.product(_FLAGS, _FLAGS), Role
        ):
            # Single elements may also be gathered the other way round.
            a = OperandLayout(role is not Role.WEIGHT_GRAD or not any(in_vectors), in_vectors[0])
            b = OperandLayout((role is Role.FORWARD) == any(in_vectors), in_vectors[1])
            problem = _Gathered(1, 1, 1, 1, dtype, a, b)
            fits = tile.threadgroup_bytes(problem) <= Device.max_threadgroup_bytes
            if fits and not tile.mismatch(problem):
                is_typical = tile == family_tiles[0] and all(in_vectors)
                epilogue = _USUAL_EPILOGUES[role] if is_typical else Epilogue()
                yield ImplicitKernel(role, dtype, epilogue, tile, a, b)
        usual = OperandLayout(True, True)
        for epilogue in _PARTIAL, *_EPILOGUES:
            yield ImplicitKernel(Role.FORWARD, dtype, epilogue, family_tiles[0], usual, usual)

    return variants


class _Gathered(GemmProblem):
    """All that a tile needs to know of a convolution."""

    gathers = True


def depthwise(dtype: torch.dtype) -> Iterator[Kernel]:
    for window, in_quads, tile in itertools.product(_WINDOWS, _FLAGS, tiles.DEPTHWISE_TILES):
        for role, epilogue in _USUAL_EPILOGUES.items():
            is_strided = role is Role.TRANSPOSED and window.stride > 1  # its phases never are
            block = replace(tile, tile_m=1) if role is Role.WEIGHT_GRAD else tile
            down = window._replace(dilation=1)
            if not is_strided:
                yield DepthwiseKernel(
                    role, dtype, epilogue, block, down, window, in_quads, in_quads
                )


def winograd(dtype: torch.dtype) -> Iterator[Kernel]:
    for flag in _FLAGS if dtype != torch.bfloat16 else ():
        yield WeightTransform(Role.FORWARD, dtype, Epilogue(), flag)
        yield SourceTransform(Role.FORWARD, dtype, Epilogue(), flag)
        yield SumsTransform(Role.FORWARD, dtype, FULL_EPILOGUE, flag)
        yield SumsTransform(Role.FORWARD, dtype, Epilogue(), flag)
        yield WeightTransform(Role.TRANSPOSED, dtype, Epilogue(), flag)
