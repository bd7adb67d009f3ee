"""Specialises, launches and self-tests the kernels in kernels/pool/."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from mps_ops.codegen import parameters
from mps_ops.codegen.assembly import METAL_TYPES, assemble
from mps_ops.families.pool.problem import Axis, Pooling
from mps_ops.families.samples import fenced_sample
from mps_ops.runtime.integers import cdiv
from mps_ops.runtime.plan import Kernel, Plan, SelfTest
from mps_ops.runtime.tensor_meta import TensorMeta, dense_strides

_FILE = "pool/window.h"
_THREADS = parameters.constant(_FILE, "THREADS")
_VEC4 = 4


def plan_pooling(
    plan: Plan,
    pooling: Pooling,
    is_backward: bool,
    operands: Sequence[TensorMeta],
    results: Sequence[TensorMeta],
) -> None:
    """The results are dense, in either layout. Max pooling's taps follow `out` or `grad`."""
    out = results[0]
    channels_last = out.strides[1] == 1 and out.shape[1] > 1

    def has_vec4s(tensor: TensorMeta) -> bool:
        image, channel, *pixel = tensor.strides
        return channel == 1 and math.gcd(tensor.alignment, out.shape[1], image, *pixel) % _VEC4 == 0

    width = _VEC4 if channels_last and all(map(has_vec4s, operands)) else 1
    kernel = PoolKernel(out.dtype, pooling.is_max, is_backward, channels_last, width)
    kernel.launch(plan, pooling, operands, results)


@dataclass(frozen=True)
class PoolKernel(Kernel):
    dtype: torch.dtype
    is_max: bool
    is_backward: bool
    channels_last: bool
    width: int

    @property
    def _pass(self) -> str:
        return "backward" if self.is_backward else "forward"

    @property
    def name(self) -> str:
        layout = f"bhwc{self.width}" if self.channels_last else "nchw"
        kind = "max" if self.is_max else "average"
        return f"pool_{kind}_{self._pass}_{METAL_TYPES[self.dtype]}_{layout}"

    @property
    def source(self) -> str:
        return assemble(
            f"pool/{self._pass}.metal",
            KERNEL_NAME=self.name,
            ELEMENT=METAL_TYPES[self.dtype],
            IS_MAX=self.is_max,
            CHANNELS_LAST=self.channels_last,
            WIDTH=self.width,
        )

    def launch(
        self,
        plan: Plan,
        pooling: Pooling,
        operands: Sequence[TensorMeta],
        results: Sequence[TensorMeta],
    ) -> None:
        def fields_of(axis: Axis) -> tuple[object, ...]:
            steps = map(parameters.divisor, (axis.stride, axis.dilation))
            return axis.size, axis.pooled, axis.window, axis.padding, *steps

        (_, channels, rows, columns), threads = results[0].shape, results[0].numel // self.width
        packed = parameters.pack(
            _FILE,
            "PoolParams",
            threads=threads,
            counts_padding=pooling.counts_padding,
            divisor_bits=parameters.bits_of(pooling.divisor or 0),
            channels=parameters.divisor(channels // self.width),
            rows=parameters.divisor(rows),
            columns=parameters.divisor(columns),
            down=fields_of(pooling.down),
            across=fields_of(pooling.across),
            source=operands[0].strides,
            taps=operands[-1].strides,
        )
        groups = cdiv(threads, _THREADS), 1, 1
        plan.launch(self, [*operands, *results], packed, groups=groups, group_size=_THREADS)

    def self_test(self, generator: torch.Generator) -> SelfTest:
        def sample(rows: int, columns: int) -> torch.Tensor:
            shape = (2, rows, columns, 12) if self.channels_last else (2, 12, rows, columns)
            values = fenced_sample(shape, self.dtype, generator, fence=self.width)
            return values.permute(0, 3, 1, 2) if self.channels_last else values

        axes = Axis(8, 3, 2, 1, ceil_mode=True), Axis(7, 2, 1, 1, dilation=1 + self.is_max)
        pooling = Pooling(*axes, self.is_max, counts_padding=False)
        operands = [sample(*(axis.size for axis in axes))]
        expected = pooling.forward(operands[0].double())
        if self.is_backward:
            strides = dense_strides(expected[0].shape, self.channels_last)
            taps = [x.new_empty_strided(x.shape, strides).copy_(x) for x in expected[1:]]
            operands = [sample(*(axis.pooled for axis in axes)), *taps]
            expected = [pooling.backward(operands[0].double(), *taps)]

        def plan_self_test(plan: Plan, *metas: TensorMeta) -> list[TensorMeta]:
            shape, dtypes = expected[0].shape, (self.dtype, torch.uint8)[: len(expected)]
            strides = dense_strides(shape, self.channels_last)
            results = [plan.allocate(shape, dtype, strides) for dtype in dtypes]
            self.launch(plan, pooling, metas, results)
            return results

        return SelfTest(operands, plan_self_test, [own.double() for own in expected])


def variants(dtype: torch.dtype) -> Iterator[Kernel]:
    layouts, either = [(True, _VEC4), (True, 1), (False, 1)], (True, False)
    for layout, is_max, is_backward in itertools.product(layouts, either, either):
        yield PoolKernel(dtype, is_max, is_backward, *layout)
