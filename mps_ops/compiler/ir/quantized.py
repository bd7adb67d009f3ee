"""The primitives on packed weights: a product, and the lookup of rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mps_ops.compiler.ir import shaping
from mps_ops.compiler.ir.memory import call_primitive
from mps_ops.compiler.ir.nodes import KernelCall, Node, Primitive, stored_as
from mps_ops.families.gemm.epilogue_binding import EpilogueBinding
from mps_ops.families.quantized import reference
from mps_ops.families.quantized.formats import Format, PackedWeight
from mps_ops.families.quantized.geometry import QuantizedGemm
from mps_ops.families.quantized.packing import plan_dequantize
from mps_ops.families.quantized.planner import plan_quantized
from mps_ops.runtime.plan import Plan
from mps_ops.runtime.tensor_meta import TensorMeta, dense_strides


@dataclass(frozen=True)
class _OnPackedWeight(Primitive):
    """Its first operands are the weight's parts."""

    format: Format

    def split(self, operands: Sequence[Any]) -> tuple[PackedWeight, Sequence[Any]]:
        names = self.format.part_shapes([0], 0)
        parts = dict(zip(names, operands, strict=False))
        return PackedWeight.of(self.format, **parts), operands[len(names) :]


@dataclass(frozen=True)
class QuantizedMatmul(_OnPackedWeight):
    """The input follows the weight, and then a bias if there is one."""

    transposed: bool = False
    takes_epilogue = True

    @property
    def name(self) -> str:
        return "quantized_input_grad" if self.transposed else "quantized_linear"

    def meta(self, *operands: TensorMeta) -> list[TensorMeta]:
        weight, (input, *_) = self.split(operands)
        shape = (*input.shape[:-1], weight.shape[self.transposed])
        return [input._replace(shape=shape, strides=dense_strides(shape))]

    def reference(self, *operands: Tensor) -> list[Tensor]:
        weight, (input, *bias) = self.split(operands)
        return [sum(bias, reference.multiply(input, weight, transposed=self.transposed))]

    def plan(
        self,
        plan: Plan,
        operands: Sequence[TensorMeta],
        results: Sequence[TensorMeta],
        epilogue: EpilogueBinding | None,
    ) -> None:
        weight, (input, *bias) = self.split(operands)
        addend = bias[0] if bias else None
        gemm = QuantizedGemm.with_weight(
            input, weight, results[0], addend, fused=epilogue, transposed=self.transposed
        )
        plan_quantized(plan, gemm)

    def frozen(self, call: KernelCall) -> list[Node]:
        return list(self.split(call.sources)[0].parts.values())

    def vjp(self, call: KernelCall, *grads: Node) -> list[Node | None]:
        weight, (_, *bias) = self.split(call.sources)
        grad = stored_as(grads[0], call.dtype)
        of_input = replace(self, transposed=not self.transposed)(weight, grad)
        of_bias = (shaping.sum_to(grad, addend.shape) for addend in bias)
        return [*[None] * len(weight.parts), of_input, *of_bias]

    def __call__(self, weight: PackedWeight, input: Node, *bias: Node) -> Node:
        if input.rank == 1:
            return shaping.without_axes(self(weight, shaping.unsqueeze(input, 0), *bias), [0])
        return call_primitive(self, *weight.parts.values(), input, *bias)[0]


@dataclass(frozen=True)
class Dequantize(_OnPackedWeight):
    """Gives the dense weight. If indices follow the weight, it gives the rows that they name."""

    dtype: torch.dtype
    name: str = "dequantize"

    def meta(self, *operands: TensorMeta) -> list[TensorMeta]:
        weight, indices = self.split(operands)
        shape = (*indices[0].shape, weight.shape[-1]) if indices else weight.shape
        return [operands[0]._replace(dtype=self.dtype, shape=shape, strides=dense_strides(shape))]

    def reference(self, *operands: Tensor) -> list[Tensor]:
        weight, indices = self.split(operands)
        return [reference.dequantize(weight, self.dtype, *indices)]

    def plan(
        self,
        plan: Plan,
        operands: Sequence[TensorMeta],
        results: Sequence[TensorMeta],
        epilogue: EpilogueBinding | None,
    ) -> None:
        weight, indices = self.split(operands)
        plan_dequantize(plan, results[0], weight, *indices)
