"""Launches and self-tests the kernels that pack a weight and unpack its rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from mps_ops.codegen import parameters
from mps_ops.codegen.assembly import METAL_TYPES, assemble
from mps_ops.codegen.operations import STORED_AS
from mps_ops.families.axes import strided_axes
from mps_ops.families.checks import require_metal_type
from mps_ops.families.quantized import reference
from mps_ops.families.quantized.binding import decoder_macros, name_of, readable, require_decodable
from mps_ops.families.quantized.formats import Format, PackedWeight
from mps_ops.families.quantized.samples import sample_weight
from mps_ops.families.samples import fenced_sample
from mps_ops.runtime.integers import cdiv
from mps_ops.runtime.plan import Kernel, Plan, SelfTest
from mps_ops.runtime.tensor_meta import TensorMeta

_DEQUANTIZE_FILE = "quantized/dequantize.metal"
_QUANTIZE_FILE = "quantized/quantize.metal"
_THREADS = 256


@dataclass(frozen=True)
class DequantizeKernel(Kernel):
    format: Format
    dtype: torch.dtype
    index_dtype: torch.dtype | None = None

    @property
    def name(self) -> str:
        indices = f"_by_{STORED_AS[self.index_dtype]}" if self.index_dtype else ""
        return f"dequantize_{name_of(self.format)}_{METAL_TYPES[self.dtype]}{indices}"

    @property
    def source(self) -> str:
        return assemble(
            _DEQUANTIZE_FILE,
            KERNEL_NAME=self.name,
            THREADS=_THREADS,
            ELEMENT=METAL_TYPES[self.dtype],
            HAS_INDICES=self.index_dtype is not None,
            INDEX=STORED_AS[self.index_dtype or torch.int64],
            **decoder_macros(self.format),
        )

    def self_test(self, generator: torch.Generator) -> SelfTest:
        weight = sample_weight(self.format, 23, 3 * self.format.row_multiple, generator)
        indices = []
        if self.index_dtype:
            indices = [torch.randint(23, (9, 3), generator=generator, dtype=self.index_dtype).T]
        expected = reference.dequantize(weight, torch.float64, *indices)

        def plan_self_test(plan: Plan, *metas: TensorMeta) -> list[TensorMeta]:
            out = plan.allocate(expected.shape, self.dtype)
            plan_dequantize(plan, out, weight.with_parts(metas), *metas[len(weight.parts) :])
            return [out]

        return SelfTest([*weight.parts.values(), *indices], plan_self_test, [expected])


def plan_dequantize(
    plan: Plan, out: TensorMeta, weight: PackedWeight, indices: TensorMeta | None = None
) -> None:
    require_metal_type(out.dtype)
    require_decodable(weight)
    run, (*rows, columns) = parameters.constant(_DEQUANTIZE_FILE, "RUN"), weight.shape
    packed = parameters.pack(
        _DEQUANTIZE_FILE,
        "DequantizeParams",
        runs=out.numel // run,
        rows=math.prod(rows),
        runs_in_a_row=parameters.divisor(columns // run),
        indices=strided_axes(indices.shape, indices.strides) if indices else (),
    )
    plan.launch(
        DequantizeKernel(weight.format, out.dtype, indices.dtype if indices else None),
        [*readable(plan, weight).parts.values(), *filter(None, [indices]), out],
        packed,
        groups=(cdiv(out.numel // run, _THREADS), 1, 1),
        group_size=_THREADS,
    )


@dataclass(frozen=True)
class QuantizeKernel(Kernel):
    format: Format

    @property
    def name(self) -> str:
        return f"quantize_{name_of(self.format)}"

    @property
    def source(self) -> str:
        return assemble(
            _QUANTIZE_FILE,
            KERNEL_NAME=self.name,
            THREADS=_THREADS,
            ELEMENT=METAL_TYPES[self.format.scale_dtype],
            BITS=self.format.bits,
            GROUP_SIZE=self.format.group_size,
        )

    def self_test(self, generator: torch.Generator) -> SelfTest:
        _, bits, group_size, dtype = self.format
        weight = fenced_sample((3 * group_size, 23), dtype, generator).T
        expected = reference.quantize(weight, bits, group_size)

        def plan_self_test(plan: Plan, weight: TensorMeta) -> list[TensorMeta]:
            parts = [plan.allocate(part.shape, part.dtype) for part in expected]
            plan_quantize(plan, parts, weight, bits, group_size)
            return parts

        return SelfTest([weight], plan_self_test, [part.double() for part in expected])


def plan_quantize(
    plan: Plan, parts: Sequence[TensorMeta], weight: TensorMeta, bits: int, group_size: int
) -> None:
    run = parameters.constant(_QUANTIZE_FILE, "RUN")
    packed = parameters.pack(
        _QUANTIZE_FILE,
        "QuantizeParams",
        runs=weight.numel // run,
        column_stride=weight.strides[-1],
        runs_in_a_row=parameters.divisor(weight.shape[-1] // run),
        rows=strided_axes(weight.shape[:-1], weight.strides[:-1]),
    )
    plan.launch(
        QuantizeKernel(Format("affine", bits, group_size, weight.dtype)),
        [weight, *parts],
        packed,
        groups=(cdiv(weight.numel // run, _THREADS), 1, 1),
        group_size=_THREADS,
    )
