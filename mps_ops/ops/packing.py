"""The operators quantize, dequantize and quantized_embedding."""

from typing import Any, NamedTuple

import torch

from mps_ops.compiler.ir.memory import call_primitive
from mps_ops.compiler.ir.nodes import Node
from mps_ops.compiler.ir.quantized import Dequantize
from mps_ops.compiler.lowering.rules import operator_checks
from mps_ops.families.checks import Operand
from mps_ops.families.quantized import reference
from mps_ops.families.quantized.formats import Format, PackedWeight, require_settings
from mps_ops.families.quantized.packing import plan_dequantize, plan_quantize
from mps_ops.ops.operator import Operator
from mps_ops.runtime import private_torch

_WEIGHT = (
    "Tensor packed, Tensor scales, Tensor? offsets, int bits=4, int group_size=64, "
    'str mode="affine", Tensor? block_scales=None, Tensor? table=None, str? dtype=None'
)
_DTYPES = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16", "float64")}


def _quantized_shapes(weight: Operand, bits: int, group_size: int) -> list[tuple[int, ...]]:
    require_settings("quantize", "affine", bits, group_size)
    shape = tuple(weight.shape)
    if weight.dtype not in _DTYPES.values() or len(shape) < 2 or shape[-1] % group_size:
        raise RuntimeError(
            f"quantize: expected a floating matrix whose rows hold whole groups of {group_size}, "
            f"but got {weight.dtype} of shape {shape}"
        )
    parts = Format("affine", bits, group_size, weight.dtype).part_shapes(shape[:-1], shape[-1])
    return [shape for shape, _ in parts.values()]


quantize = Operator(
    schema="quantize(Tensor weight, int bits=4, int group_size=64) -> (Tensor, Tensor, Tensor)",
    label="quantize",
    shapes=_quantized_shapes,
    dtypes=lambda weight, *_: [torch.int32, weight.dtype, weight.dtype],
    reference=reference.quantize,
    planner=lambda plan, *values: plan_quantize(plan, values[:3], *values[3:]),
).register()


class _Args(NamedTuple):
    indices: Any  # None for all of the rows
    packed: Any
    scales: Any
    offsets: Any
    bits: int = 4
    group_size: int = 64
    mode: str = "affine"
    block_scales: Any = None
    table: Any = None
    dtype: str | None = None

    @property
    def weight(self) -> PackedWeight:
        return PackedWeight(*(getattr(self, name) for name in PackedWeight._fields))

    @property
    def out_dtype(self) -> torch.dtype:
        return self.weight.natural_dtype if self.dtype is None else _DTYPES[self.dtype]

    def out_shape(self, label: str) -> tuple[int, ...]:
        self.weight.check(label, batched=self.indices is None)
        if self.dtype is not None and self.dtype not in _DTYPES:
            raise ValueError(f"{label}: dtype must be one of {list(_DTYPES)}, not {self.dtype!r}")
        if self.indices is None:
            return self.weight.shape
        if self.indices.dtype not in (torch.int64, torch.int32):
            raise RuntimeError(f"{label}: indices must be int64 or int32, not {self.indices.dtype}")
        return (*self.indices.shape, self.weight.shape[-1])


def _register(label: str, *, has_indices: bool) -> private_torch.OpOverload:
    def args_of(*values: Any, **named: Any) -> _Args:
        return _Args(*values, **named) if has_indices else _Args(None, *values, **named)

    def shapes(*values: Any) -> list[tuple[int, ...]]:
        args = args_of(*values)
        args.weight.require_device(label, **{"indices": args.indices} if has_indices else {})
        return [args.out_shape(label)]

    def lower(context: object, *values: Any, **named: Any) -> Node:
        args = args_of(*values, **named)
        with operator_checks():
            args.out_shape(label)
        operands = *args.weight.parts.values(), *[args.indices] * has_indices
        return call_primitive(Dequantize(args.weight.format, args.out_dtype, label), *operands)[0]

    def on_aten(*values: Any) -> torch.Tensor:
        args = args_of(*values)
        return reference.dequantize(args.weight, args.out_dtype, args.indices)

    return Operator(
        schema=f"{label}({'Tensor indices, ' * has_indices}{_WEIGHT}) -> Tensor",
        label=label,
        shapes=shapes,
        dtypes=lambda *values: [args_of(*values).out_dtype],
        input_dtypes={"packed": (torch.int32, torch.uint32)},
        reference=on_aten,
        planner=lambda plan, out, *values: plan_dequantize(
            plan, out, (args := args_of(*values)).weight, args.indices
        ),
        lower=lower,
    ).register()


dequantize = _register("dequantize", has_indices=False)
quantized_embedding = _register("quantized_embedding", has_indices=True)
