"""Plans convolutions with one channel and one filter in each group."""

import functools
from dataclasses import dataclass

import torch

from mps_ops.codegen import parameters
from mps_ops.families.conv.geometry import Conv, as_if_copied, image_strides, lies_in_vectors
from mps_ops.families.conv.kernel import ConvKernel, Macros
from mps_ops.families.conv.problem import ConvPass, ConvProblem, ConvShape, WindowAxis
from mps_ops.families.conv.self_test import Sample
from mps_ops.families.conv.sweeps import PARAMS_FILE, Sweeps, sweeps_of
from mps_ops.families.gemm.configs import SIMDGROUP_WIDTH, GemmConfig
from mps_ops.families.gemm.heuristics import SIMDGROUPS_TO_FILL_A_CORE
from mps_ops.families.gemm.problem import Epilogue
from mps_ops.families.gemm.split_k import max_splits
from mps_ops.families.loops.copy import dense_copy
from mps_ops.families.loops.sum import sum_slices
from mps_ops.runtime.device import Device
from mps_ops.runtime.integers import cdiv
from mps_ops.runtime.plan import Plan, SelfTest

CHANNELS = 32  # of a threadgroup, as in kernels/conv/depthwise_line.h
_VEC4S = CHANNELS // 4
_MIN_BLOCKS_PER_SLICE = 16


@dataclass(frozen=True)
class DepthwiseKernel(ConvKernel):
    tile: GemmConfig
    down: WindowAxis  # of the largest phase, with no size or padding
    across: WindowAxis
    source_in_vec4: bool
    rest_in_vec4: bool  # the output; or for a weight's gradient, the other operand

    def _specialisation(self) -> tuple[str, str, Macros]:
        down, across = self.down, self.across
        window = f"k{down.taps}x{across.taps} s{down.stride}x{across.stride} d{across.dilation}"
        vec4s = "".join("v" if flag else "s" for flag in (self.source_in_vec4, self.rest_in_vec4))
        is_grad = self.role is ConvPass.WEIGHT_GRAD
        macros: Macros = {
            "BLOCK_DOWN": self.tile.tile_m,
            "BLOCK_ACROSS": self.tile.tile_n,
            "TAPS_DOWN": down.taps,
            "TAPS_ACROSS": across.taps,
            "STRIDE_DOWN": down.stride,
            "STRIDE_ACROSS": across.stride,
            "DILATION_ACROSS": across.dilation,
            "A_VECTORIZED": self.source_in_vec4,
            "B_VECTORIZED" if is_grad else "OUT_IN_VEC4": self.rest_in_vec4,
        }
        return "depthwise" + "_weight_grad" * is_grad, f"{self.tile} {window} {vec4s}", macros

    def launch(self, plan: Plan, conv: Conv) -> None:
        channel_blocks = cdiv(conv.shape.groups, CHANNELS)
        for index, sweeps in enumerate(sweeps_of(conv.role, conv.shape)):
            fields, blocks = self._fields(conv, sweeps)
            fields["channel_blocks"] = parameters.divisor(channel_blocks)
            shares = cdiv(blocks, self.tile.threads // _VEC4S)
            plan.launch(
                self,
                [conv.source, conv.other, *conv.output_buffers],
                parameters.pack(PARAMS_FILE, "ConvParams", **fields),
                groups=(channel_blocks * shares, sweeps.phases, 1),
                group_size=self.tile.threads,
                config=self.tile,
                flops=0 if index else conv.shape.flops,
            )

    def launch_slices(self, plan: Plan, conv: Conv, count: int) -> None:
        """Computes a weight's gradient as `count` partial sums. `conv.out` is the first."""
        (sweeps,) = sweeps_of(conv.role, conv.shape)
        fields, blocks = self._fields(conv, sweeps)
        fields.update(slices=count, slice_depth=cdiv(blocks, count), slice_stride=conv.out.numel)
        simdgroups = self.tile.threads // SIMDGROUP_WIDTH
        plan.launch(
            self,
            [conv.source, conv.other, conv.out],
            parameters.pack(PARAMS_FILE, "ConvParams", **fields),
            groups=(cdiv(conv.shape.groups, CHANNELS), self.down.taps, cdiv(count, simdgroups)),
            group_size=self.tile.threads,
            config=self.tile,
            flops=conv.shape.flops,
        )

    def _fields(self, conv: Conv, sweeps: Sweeps) -> tuple[dict[str, object], int]:
        """Returns the fields of ConvParams, and the number of blocks."""
        down = cdiv(sweeps.down.most_outputs, self.tile.tile_m)
        across = cdiv(sweeps.across.most_outputs, self.tile.tile_n)
        fields = conv.fields(sweeps) | {
            "columns": conv.shape.groups,
            "other": image_strides(conv.other, 1),
            "blocks_down": parameters.divisor(down),
            "blocks_across": parameters.divisor(across),
        }
        return fields, conv.shape.images * down * across

    def self_test(self, generator: torch.Generator) -> SelfTest:
        def fitted(window: WindowAxis, block: int) -> WindowAxis:
            if self.role is ConvPass.TRANSPOSED and window.dilation % 2:
                window = window._replace(taps=2 * window.taps - 1, stride=2)  # unequal phases
            size = window.reach + (2 * block - 1) * window.stride
            return window._replace(size=size, before=1, after=1)

        is_whole = self.source_in_vec4 or self.rest_in_vec4 or self.epilogue.paired_loads
        channels = CHANNELS + (4 if is_whole else 3)
        window_axes = fitted(self.down, self.tile.tile_m), fitted(self.across, self.tile.tile_n)
        shape = ConvShape(2, channels, channels, channels, *window_axes)
        sample = Sample(self.role, shape, self.dtype, self.epilogue, generator)
        if self.role is ConvPass.WEIGHT_GRAD:
            return sample.self_test(functools.partial(self.launch_slices, count=1))
        return sample.self_test(self.launch)


def try_depthwise(plan: Plan, conv: Conv, problem: ConvProblem, config: GemmConfig) -> bool:
    """Adds the config's launches, or returns False if its kernel is disabled."""
    is_grad = conv.role is ConvPass.WEIGHT_GRAD
    planned = conv.with_channels_adjacent(as_if_copied)
    down, across = (axis._replace(size=0, before=0, after=0) for axis in problem.window_axes)
    kernel = DepthwiseKernel(
        conv.role,
        problem.dtype,
        Epilogue(widens=True) if is_grad else problem.epilogue,
        config.unscheduled(),
        down._replace(dilation=1),  # the real dilation is read at run time
        across,
        source_in_vec4=lies_in_vectors(planned.source, 4),
        rest_in_vec4=lies_in_vectors(planned.other if is_grad else conv.out, 4),
    )
    if not plan.can_use(kernel):
        return False
    conv = conv.with_channels_adjacent(functools.partial(dense_copy, plan))
    if not is_grad:
        kernel.launch(plan, conv)
        return True
    partial, slices = conv.into_slices(plan, slice_count(problem, config, plan.device))
    kernel.launch_slices(plan, partial, slices.shape[0])
    sum_slices(plan, conv.out, slices)
    return True


def slice_count(problem: ConvProblem, config: GemmConfig, device: Device) -> int:
    simdgroups_per_slice = cdiv(problem.shape.groups, CHANNELS) * problem.shape.down.taps
    to_fill = 2 * SIMDGROUPS_TO_FILL_A_CORE * device.cores // simdgroups_per_slice
    by_depth = problem.k // (config.tile_n * _MIN_BLOCKS_PER_SLICE)
    return max(min(to_fill, by_depth, max_splits(problem)), 1)
