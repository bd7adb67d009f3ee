"""A convolution's tensors as the kernels see them: in four axes, in BHWC order, of any strides."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from mps_ops.codegen import parameters
from mps_ops.families.axes import merged
from mps_ops.families.conv.args import ConvArgs
from mps_ops.families.conv.problem import ConvPass, ConvShape, WindowAxis
from mps_ops.families.conv.sweeps import Sweeps
from mps_ops.families.gemm.epilogue_binding import (
    AccessStrides,
    EpilogueBinding,
    bind_epilogue,
    epilogue_buffers,
)
from mps_ops.families.gemm.geometry import MatrixStrides, layout_and_pitch
from mps_ops.families.gemm.problem import VECTOR_BYTES, Epilogue, OperandLayout
from mps_ops.runtime.plan import Plan
from mps_ops.runtime.runtime_values import ProgramParams
from mps_ops.runtime.tensor_meta import LARGEST_ALIGNMENT_BYTES, TensorMeta, dense_strides

FEW_CHANNELS = 4  # so few are gathered one by one in any layout

Copy = Callable[[TensorMeta], TensorMeta]


class OperandStrides(NamedTuple):
    group: int
    channel: int
    x: int
    y: int
    outer: int


@dataclass(frozen=True)
class Conv:
    """Describes out = epilogue(source * other), in the terms of kernels/conv/params.h."""

    role: ConvPass
    shape: ConvShape
    source: TensorMeta
    other: TensorMeta
    out: TensorMeta
    epilogue: EpilogueBinding | None = None

    @classmethod
    def of(
        cls,
        call: ConvArgs,
        out: TensorMeta,
        preactivation: TensorMeta | None = None,
        fused: EpilogueBinding | None = None,
    ) -> "Conv":
        def in_bhwc(tensor: TensorMeta) -> TensorMeta:
            tensor = tensor.unsqueezed(-2) if call.spatial_axes == 1 else tensor
            tensor = tensor.unsqueezed(0) if len(tensor.shape) == 3 else tensor
            return tensor.expanded(tensor.shape).permuted(0, 2, 3, 1)

        source, other, result = map(in_bhwc, (call.source, call.other, out))
        bias = call.bias
        for _ in range(call.spatial_axes if bias else 0):
            bias = bias.unsqueezed(-1)
        epilogue = bind_epilogue(out, bias, call.residual, call.activation, fused, preactivation)
        epilogue = epilogue and epilogue.rearranged(in_bhwc)
        return cls(call.role, call.conv_shape(), source, other, result, epilogue)

    @property
    def channels(self) -> int:
        """Returns the source's channels in one group."""
        return self.source.shape[3] // self.shape.groups

    @property
    def columns(self) -> int:
        """Returns the columns of one group's GEMM."""
        total = self.shape.channels if self.role is ConvPass.TRANSPOSED else self.shape.filters
        return total // self.shape.groups

    @property
    def output_buffers(self) -> list[TensorMeta | ProgramParams]:
        strides = map(self._output_strides, self.epilogue.views if self.epilogue else ())
        return epilogue_buffers(self.out, self.epilogue, "conv/output.h", strides)

    def specialised_epilogue(self) -> Epilogue:
        if self.epilogue is None:
            return Epilogue()
        strides = [AccessStrides(view.strides[3], view.strides[:3]) for view in self.epilogue.views]
        widens = self.out.dtype != self.source.dtype
        return self.epilogue.specialised(self.out.shape[3], strides, widens)

    def into_slices(self, plan: Plan, count: int) -> tuple["Conv", TensorMeta]:
        """The same sums with no epilogue, as the first of `count` float32 slices; and those."""
        slices = plan.allocate((count, self.out.numel), torch.float32)
        out = self.out._replace(slot=slices.slot, dtype=slices.dtype)
        return Conv(self.role, self.shape, self.source, self.other, out), slices

    def with_channels_adjacent(self, copy: Copy) -> "Conv":
        """Copies the source to BHWC if it is not, and so too a gradient that is an operand."""

        def adjacent(image: TensorMeta) -> TensorMeta:
            return copy(image) if image.shape[3] > FEW_CHANNELS and image.strides[3] != 1 else image

        other = adjacent(self.other) if self.role is ConvPass.WEIGHT_GRAD else self.other
        return replace(self, source=adjacent(self.source), other=other)

    def for_implicit_gemm(self, copy: Copy) -> "Conv":
        conv = self.with_channels_adjacent(copy)
        if self.role is ConvPass.TRANSPOSED:
            is_readable = self.columns == 1 or conv.other.strides[3] == 1
        else:
            is_readable = conv._depth_stride() is not None
        return (conv if is_readable else replace(conv, other=copy(conv.other)))._with_taps_folded()

    def _depth_stride(self) -> int | None:
        """Returns the other operand's stride along K, if its summed axes can be read as one."""
        first = 0 if self.role is ConvPass.WEIGHT_GRAD else 1
        matrix = merged(self.other, first, first + 3)
        return None if matrix is None else matrix.strides[first]

    def _with_taps_folded(self) -> "Conv":
        """A patch embedding's few channels become many, as the taps across are adjacent too."""
        across, (images, height, _, channels) = self.shape.across, self.source.shape
        image, y, x, channel = self.source.strides
        stays_inside = across.before == 0 and across.after <= 0 and across.dilation == 1
        is_foldable = self.role is ConvPass.FORWARD and self.shape.groups == 1 and stays_inside
        if not (is_foldable and channels <= FEW_CHANNELS and (x, channel) == (channels, 1)):
            return self
        channels *= across.taps
        source = self.source._replace(
            shape=(images, height, across.outputs, channels),
            strides=(image, y, x * across.stride, 1),
        )
        shape = self.shape._replace(channels=channels, across=WindowAxis(across.outputs, 1))
        return replace(self, shape=shape, source=source)

    def layouts(self) -> tuple[OperandLayout, OperandLayout]:
        """Returns the operands' layouts, as the implicit GEMM's loaders see them."""
        width = VECTOR_BYTES // self.source.dtype.itemsize
        vectorized = lies_in_vectors(self.source, width) and self.channels % width == 0
        has_few_channels = not vectorized and self.channels <= FEW_CHANNELS
        a = OperandLayout(self.role is not ConvPass.WEIGHT_GRAD or has_few_channels, vectorized)
        if self.role is ConvPass.TRANSPOSED:
            vectorized = lies_in_vectors(self.other, width)
            return a, OperandLayout(not vectorized and self.columns <= FEW_CHANNELS, vectorized)
        group, depth, _, _, outer = self.other_strides()
        strides = MatrixStrides(outer, depth, (group,) * (self.shape.groups > 1))
        k = self.other.numel // self.shape.filters
        b, _ = layout_and_pitch(self.other, self.columns, k, strides)
        # A self-test has vectors only along the channels, and others are too rare to matter.
        runs_along_channels = b.k_contiguous == (self.role is ConvPass.FORWARD)
        return a, OperandLayout(b.k_contiguous, b.vectorized and runs_along_channels)

    def other_strides(self) -> OperandStrides:
        outer, y, x, inner = self.other.strides
        if self.role is ConvPass.TRANSPOSED:
            return OperandStrides(self.channels * outer, outer, x, y, inner)
        depth = self._depth_stride()
        if self.role is ConvPass.FORWARD:
            return OperandStrides(
                self.columns * outer, inner if depth is None else depth, x, y, outer
            )
        return OperandStrides(self.columns * inner, depth or 0, 0, 0, inner)

    def fields(self, sweeps: Sweeps) -> dict[str, Any]:
        """The struct ConvParams, less the division of work."""
        return {
            "images": self.shape.images,
            "channels": parameters.divisor(self.channels),
            "columns": self.columns,
            "across": sweeps.across.fields(),
            "down": sweeps.down.fields(),
            "source": image_strides(self.source, self.channels),
            "other": self.other_strides(),
            "out": self._output_strides(self.out),
        }

    def _output_strides(self, tensor: TensorMeta) -> tuple[int, ...]:
        outer, y, x, inner = tensor.strides
        if self.role is ConvPass.WEIGHT_GRAD:
            return self.columns * outer, outer, inner, x, y, 0, 0
        down, across = (
            axis.stride if self.role is ConvPass.TRANSPOSED else 1
            for axis in self.shape.window_axes
        )
        return self.columns * inner, inner, x * across, y * down, outer, x, y


def image_strides(image: TensorMeta, channels_in_group: int) -> OperandStrides:
    outer, y, x, channel = image.strides
    return OperandStrides(channels_in_group * channel, channel, x, y, outer)


def lies_in_vectors(tensor: TensorMeta, width: int) -> bool:
    """Says whether its last axis can be read in whole, aligned vectors."""
    *outer, inner = tensor.strides
    return inner == 1 and math.gcd(tensor.alignment, tensor.shape[-1], *outer) % width == 0


def as_if_copied(tensor: TensorMeta) -> TensorMeta:
    return tensor._replace(
        strides=dense_strides(tensor.shape), alignment_bytes=LARGEST_ALIGNMENT_BYTES
    )
