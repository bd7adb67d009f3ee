"""Dense copies, for the few layouts that a kernel cannot read in place."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mps_ops.codegen import parameters
from mps_ops.codegen.assembly import assemble
from mps_ops.codegen.operations import STORED_AS
from mps_ops.families.axes import Axis, merge_axes, strided_axes
from mps_ops.families.samples import fenced_sample
from mps_ops.registry.family import KERNEL_SETS, KernelSet
from mps_ops.runtime.integers import cdiv
from mps_ops.runtime.plan import Kernel, Plan, SelfTest
from mps_ops.runtime.tensor_meta import TensorMeta

_THREADS = 256
_TILE_SIDE = 32
_MIN_SIDE_TO_TILE = 16


@dataclass(frozen=True)
class CopyKernel(Kernel):
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return f"copy_{STORED_AS[self.dtype]}"

    @property
    def source(self) -> str:
        element = STORED_AS[self.dtype]
        return assemble("copy.metal", KERNEL_NAME=self.name, ELEMENT=element, THREADS=_THREADS)

    def self_test(self, generator: torch.Generator) -> SelfTest:
        source = _sample((5, 7, 19), self.dtype, generator).transpose(0, 1)
        return _self_test(source)


@dataclass(frozen=True)
class TransposeKernel(Kernel):
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return f"transpose_{STORED_AS[self.dtype]}"

    @property
    def source(self) -> str:
        element = STORED_AS[self.dtype]
        return assemble(
            "transpose.metal",
            KERNEL_NAME=self.name,
            ELEMENT=element,
            THREADS=_THREADS,
            SIDE=_TILE_SIDE,
        )

    def self_test(self, generator: torch.Generator) -> SelfTest:
        return _self_test(_sample((2, 37, 45), self.dtype, generator).mT)


def _sample(shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    if dtype.is_floating_point:
        return fenced_sample(shape, dtype, generator)
    return torch.randint(100, shape, generator=generator, dtype=dtype)


def _self_test(source: Tensor) -> SelfTest:
    return SelfTest([source], lambda plan, source: [dense_copy(plan, source)], [source.double()])


def dense_copy(plan: Plan, source: TensorMeta) -> TensorMeta:
    out = plan.allocate(source.shape, source.dtype)
    if out.numel and not try_transpose(plan, out, source):
        _launch_copy(plan, out, source)
    return out


def dense_and_aligned(plan: Plan, source: TensorMeta, alignment_bytes: int = 1) -> TensorMeta:
    """Returns the source itself if it is so, and otherwise a copy."""
    is_dense = [axis.strides for axis in merge_axes(source.shape, source.strides)] in ([], [(1,)])
    is_aligned = source.alignment_bytes % alignment_bytes == 0
    return source if is_dense and is_aligned else dense_copy(plan, source)


def try_transpose(plan: Plan, out: TensorMeta, source: TensorMeta) -> bool:
    """Copies through threadgroup memory, if the innermost axis changes and both sides are long."""
    axes = merge_axes(source.shape, source.strides)
    sides = [axis.size for axis in axes[:2]]
    if suits := len(axes) > 1 and axes[1].strides == (1,) and min(sides) >= _MIN_SIDE_TO_TILE:
        _launch_transpose(plan, out, source, *axes)
    return suits


def _launch_copy(plan: Plan, out: TensorMeta, source: TensorMeta) -> None:
    strided = strided_axes(source.shape, source.strides)
    packed = parameters.pack("copy.metal", "CopyParams", count=out.numel, source=strided)
    groups = (cdiv(out.numel, _THREADS), 1, 1)
    plan.launch(CopyKernel(out.dtype), [source, out], packed, groups=groups, group_size=_THREADS)


def _launch_transpose(
    plan: Plan, out: TensorMeta, source: TensorMeta, columns: Axis, rows: Axis, *batch: Axis
) -> None:
    across, down = (cdiv(axis.size, _TILE_SIDE) for axis in (columns, rows))
    sizes = [axis.size for axis in reversed(batch)]
    packed = parameters.pack(
        "transpose.metal",
        "TransposeParams",
        rows=rows.size,
        columns=columns.size,
        column_stride=columns.strides[0],
        tiles_across=parameters.divisor(across),
        tiles_down=parameters.divisor(down),
        batch=strided_axes(sizes, [axis.strides[0] for axis in reversed(batch)]),
    )
    groups = (across * down * math.prod(sizes), 1, 1)
    plan.launch(
        TransposeKernel(out.dtype), [source, out], packed, groups=groups, group_size=_THREADS
    )


KERNEL_SETS.append(
    KernelSet("copy", lambda dtype: iter([CopyKernel(dtype), TransposeKernel(dtype)]), typical=2)
)
