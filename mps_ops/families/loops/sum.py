"""Sums over some axes of a tensor."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from mps_ops.codegen import parameters
from mps_ops.codegen.assembly import METAL_TYPES, assemble
from mps_ops.families.axes import strided_axes
from mps_ops.families.samples import fenced_sample
from mps_ops.registry.family import KERNEL_SETS, KernelSet
from mps_ops.runtime.integers import cdiv
from mps_ops.runtime.plan import Kernel, Plan, SelfTest
from mps_ops.runtime.tensor_meta import TensorMeta

_FILE = "sum.metal"
_THREADS = 256
_LANES = 8  # for each output, so that a simdgroup still reads 32 neighbouring columns
_OUTPUTS_TO_FILL_A_GPU = 2**15  # with one lane each
_TERMS_PER_SLICE = 512  # more go in slices, to keep the cores busy and the chains of sums short
_MAX_SLICES = 512


@dataclass(frozen=True)
class SumKernel(Kernel):
    dtype: torch.dtype
    result_dtype: torch.dtype
    lanes: int = _LANES

    @property
    def name(self) -> str:
        return (
            f"sum_{METAL_TYPES[self.dtype]}_to_{METAL_TYPES[self.result_dtype]}_lanes{self.lanes}"
        )

    @property
    def source(self) -> str:
        return assemble(
            _FILE,
            KERNEL_NAME=self.name,
            ELEMENT=METAL_TYPES[self.dtype],
            RESULT=METAL_TYPES[self.result_dtype],
            OUTPUTS=_THREADS // self.lanes,
            LANES=self.lanes,
        )

    def self_test(self, generator: torch.Generator) -> SelfTest:
        source = fenced_sample((2, 21, 37), self.dtype, generator, scale=0.25)

        def plan_self_test(plan: Plan, source: TensorMeta) -> list[TensorMeta]:
            out = plan.allocate((2, 37), self.result_dtype)
            _launch(plan, out, source, [0, 1], slices=2, lanes=self.lanes)
            return [out]

        return SelfTest([source], plan_self_test, [source.double().sum(1)])


def summed_shape(source: TensorMeta, axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(1 if axis in axes else size for axis, size in enumerate(source.shape))


def plan_sum(plan: Plan, out: TensorMeta, source: TensorMeta, axes: Sequence[int]) -> None:
    slices = min(source.numel // out.numel // _TERMS_PER_SLICE, _MAX_SLICES)
    if slices > 1:
        partial_sums = plan.allocate((slices, out.numel), torch.float32)
        _launch(plan, partial_sums, source, axes, slices)
        source, axes = partial_sums, [0]
    _launch(plan, out, source, axes, slices=1)


def sum_slices(plan: Plan, out: TensorMeta, slices: TensorMeta) -> None:
    """Sums the rows of `slices`, each of which lies in memory as `out` does."""
    _launch(plan, out, slices, [0], slices=1)


def _launch(
    plan: Plan,
    out: TensorMeta,
    source: TensorMeta,
    axes: Sequence[int],
    slices: int,
    lanes: int | None = None,
) -> None:
    kept_shape = summed_shape(source, axes)
    terms_shape = [size if axis in axes else 1 for axis, size in enumerate(source.shape)]
    outputs = math.prod(kept_shape)
    terms = math.prod(terms_shape)
    lanes = lanes or (1 if outputs >= _OUTPUTS_TO_FILL_A_GPU else _LANES)
    packed = parameters.pack(
        _FILE,
        "SumParams",
        outputs=outputs,
        terms=terms,
        terms_per_slice=cdiv(terms, slices),
        kept=strided_axes(kept_shape, source.strides),
        summed=strided_axes(terms_shape, source.strides),
    )
    plan.launch(
        SumKernel(source.dtype, out.dtype, lanes),
        [source, out],
        packed,
        groups=(cdiv(outputs * lanes, _THREADS), slices, 1),
        group_size=_THREADS,
        flops=source.numel,
    )


def _variants(dtype: torch.dtype) -> Iterator[Kernel]:
    pairs = ((dtype, dtype), (dtype, torch.float32), (torch.float32, dtype))
    return (kernel for pair in pairs for kernel in (SumKernel(*pair), SumKernel(*pair, lanes=1)))


KERNEL_SETS.append(KernelSet("sum", _variants))
