"""Plans Winograd's F(2x2, 3x3). See kernels/conv/winograd.h."""

import functools
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from mps_ops.codegen import parameters
from mps_ops.families.conv.configs import WINOGRAD_PLANES, WINOGRAD_SCRATCH_LIMIT, WinogradConfig
from mps_ops.families.conv.geometry import Conv, as_if_copied, lies_in_vectors
from mps_ops.families.conv.kernel import ConvKernel, Macros
from mps_ops.families.conv.problem import ConvPass, ConvProblem, ConvShape, WindowAxis
from mps_ops.families.conv.self_test import Sample
from mps_ops.families.conv.sweeps import sweeps_of
from mps_ops.families.gemm.configs import GemmConfig
from mps_ops.families.gemm.geometry import Gemm
from mps_ops.families.gemm.kernels import GemmKernel
from mps_ops.families.gemm.problem import Epilogue, OperandLayout
from mps_ops.families.loops.copy import dense_copy
from mps_ops.runtime.integers import cdiv, round_up
from mps_ops.runtime.plan import Plan, SelfTest
from mps_ops.runtime.runtime_values import ProgramParams
from mps_ops.runtime.tensor_meta import TensorMeta

_THREADS = 128
_ROW_MULTIPLE = 8  # elements, so that the GEMMs load whole vectors

# For the self-tests: Lavin and Gray's G, B^T and A^T. The last two include sqrt(HEADROOM).
_OF_WEIGHT: list[list[float]] = [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]]
_OF_SOURCE = [[0.5, 0, -0.5, 0], [0, 0.5, 0.5, 0], [0, -0.5, 0.5, 0], [0, 0.5, 0, -0.5]]
_OF_SUMS = [[2, 2, 2, 0], [0, 2, -2, -2]]


@dataclass(frozen=True)
class _Transform(ConvKernel):
    file: ClassVar[str]
    macro: ClassVar[str]  # what `flag` sets
    flag: bool

    def _specialisation(self) -> tuple[str, str, Macros]:
        name = f"{self.file} {self.macro.lower()}" if self.flag else self.file
        return self.file, name, {"THREADS": _THREADS, self.macro: self.flag}

    @abstractmethod
    def _buffers(self, conv: Conv, planes: TensorMeta) -> list[TensorMeta | ProgramParams]: ...

    def launch(
        self,
        plan: Plan,
        conv: Conv,
        planes: TensorMeta,
        first_row: int = 0,
        config: GemmConfig | None = None,
    ) -> None:
        (sweeps,) = sweeps_of(conv.role, conv.shape)
        down, across = map(parameters.divisor, _blocks(conv))
        fields = conv.fields(sweeps) | {"blocks_down": down, "blocks_across": across}
        _, rows, length = planes.shape
        packed = parameters.pack(
            "conv/winograd.h",
            "WinogradParams",
            conv=parameters.fill("conv/winograd.h", "ConvParams", **fields),
            vec4s=parameters.divisor(length // 4),
            first_row=first_row,
            rows=rows,
            plane_stride=planes.strides[0],
        )
        groups = (cdiv(rows * length, 4 * _THREADS), 1, 1)
        buffers = self._buffers(conv, planes)
        plan.launch(self, buffers, packed, groups=groups, group_size=_THREADS, config=config)

    def _sample(self, generator: torch.Generator, channels: int) -> Sample:
        window_axis = WindowAxis(7, 3, before=1, after=1)
        shape = ConvShape(2, channels, channels, 1, window_axis, window_axis._replace(size=9))
        return Sample(self.role, shape, self.dtype, self.epilogue, generator)

    def _self_test_of_planes(self, sample: Sample, operand: str, planes: Tensor) -> SelfTest:
        def plan_self_test(plan: Plan, meta: TensorMeta) -> list[TensorMeta]:
            out = plan.allocate(planes.shape, self.dtype)
            # It stands in for the operands that this kernel does not bind.
            self.launch(plan, sample.conv([meta, meta], out=meta), out)
            return [out]

        return SelfTest([sample.operands[operand]], plan_self_test, [planes])


@dataclass(frozen=True)
class WeightTransform(_Transform):
    file = "winograd_weight"
    macro = "ALONG_K"

    def _buffers(self, conv: Conv, planes: TensorMeta) -> list[TensorMeta | ProgramParams]:
        return [conv.other, planes]

    def self_test(self, generator: torch.Generator) -> SelfTest:
        sample = self._sample(generator, 13)
        weight = sample.operands["other"].double().permute(0, 3, 1, 2)
        if self.role is ConvPass.TRANSPOSED:
            weight = weight.flip(2, 3).transpose(0, 1)
        planes = _on_both_sides(_OF_WEIGHT, weight).flatten(2).permute(2, 0, 1)
        return self._self_test_of_planes(
            sample, "other", F.pad(planes if self.flag else planes.mT, (0, 3, 0, 3))
        )


@dataclass(frozen=True)
class SourceTransform(_Transform):
    file = "winograd_source"
    macro = "A_VECTORIZED"

    def _buffers(self, conv: Conv, planes: TensorMeta) -> list[TensorMeta | ProgramParams]:
        return [conv.source, planes]

    def self_test(self, generator: torch.Generator) -> SelfTest:
        sample = self._sample(generator, 12 if self.flag else 13)
        padded = F.pad(sample.operands["source"].double(), (0, 0, 1, 2, 1, 2))
        blocks = _on_both_sides(_OF_SOURCE, padded.unfold(1, 4, 2).unfold(2, 4, 2))
        planes = blocks.flatten(0, 2).flatten(2).permute(2, 0, 1)
        return self._self_test_of_planes(sample, "source", F.pad(planes, (0, 16 - planes.shape[2])))


@dataclass(frozen=True)
class SumsTransform(_Transform):
    file = "winograd_sums"
    macro = "OUT_IN_VEC4"

    def _buffers(self, conv: Conv, planes: TensorMeta) -> list[TensorMeta | ProgramParams]:
        return [planes, *conv.output_buffers]

    def self_test(self, generator: torch.Generator) -> SelfTest:
        channels = 12 if self.flag or self.epilogue.paired_loads else 13
        planes = torch.randn(WINOGRAD_PLANES, 40, 16, generator=generator, dtype=torch.float32) / 12
        blocks = _on_both_sides(_OF_SUMS, planes.double().permute(1, 2, 0).view(2, 4, 5, 16, 4, 4))
        sums = blocks.permute(0, 1, 4, 2, 5, 3).reshape(2, 8, 10, 16)[:, :7, :9, :channels]
        return self._sample(generator, channels).self_test(self.launch, planes, sums=sums)


def _on_both_sides(rows: Sequence[Sequence[float]], blocks: Tensor) -> Tensor:
    matrix = torch.tensor(rows, dtype=torch.float64)
    return matrix @ blocks @ matrix.T


def _blocks(conv: Conv) -> tuple[int, int]:
    _, _, height, width = conv.shape.of(conv.role.result)
    return cdiv(height, 2), cdiv(width, 2)


def try_winograd(plan: Plan, conv: Conv, problem: ConvProblem, config: WinogradConfig) -> bool:
    """Adds the config's launches, or returns False if one of its kernels is disabled."""
    role, dtype, strides = conv.role, problem.dtype, conv.other_strides()
    source = conv.with_channels_adjacent(as_if_copied).source
    along_k = strides.channel <= strides.outer
    of_weight = WeightTransform(role, dtype, Epilogue(), along_k)
    of_source = SourceTransform(ConvPass.FORWARD, dtype, Epilogue(), lies_in_vectors(source, 4))
    of_sums = SumsTransform(ConvPass.FORWARD, dtype, problem.epilogue, lies_in_vectors(conv.out, 4))
    layouts = OperandLayout(True, True), OperandLayout(along_k, True)
    multiply = GemmKernel(config.multiplier, dtype, *layouts, Epilogue(widens=True))
    if not all(map(plan.can_use, (of_weight, of_source, multiply, of_sums))):
        return False

    conv = conv.with_channels_adjacent(functools.partial(dense_copy, plan))
    k, n = (round_up(size, _ROW_MULTIPLE) for size in (conv.channels, conv.columns))
    weights = plan.allocate((WINOGRAD_PLANES, n, k) if along_k else (WINOGRAD_PLANES, k, n), dtype)
    of_weight.launch(plan, conv, weights, config=config)

    # The blocks go in equal rounds, which reuse the scratch.
    blocks = conv.shape.images * math.prod(_blocks(conv))
    bytes_for_a_row = WINOGRAD_PLANES * (k * dtype.itemsize + n * 4)
    rounds = cdiv(blocks, (WINOGRAD_SCRATCH_LIMIT - weights.nbytes) // bytes_for_a_row)
    most = cdiv(blocks, rounds)
    all_sources = plan.allocate((WINOGRAD_PLANES, most, k), dtype)
    all_sums = plan.allocate((WINOGRAD_PLANES, most, n), torch.float32)
    for first in range(0, blocks, most):
        sources, sums = (
            scratch._replace(shape=(WINOGRAD_PLANES, min(most, blocks - first), scratch.shape[2]))
            for scratch in (all_sources, all_sums)
        )
        gemm = Gemm.of(sources, weights.transposed() if along_k else weights, sums)
        of_source.launch(plan, conv, sources, first, config)
        multiply.launch(plan, gemm, config, gemm.problem.flops)
        of_sums.launch(plan, conv, sums, first, config)
    return True
