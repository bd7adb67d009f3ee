"""The primitives for LoRA: addend + scale * input @ down @ up, and its weights' gradients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mps_ops.compiler.ir import autodiff, layouts, nodes, shaping
from mps_ops.compiler.ir.matmul import Matmul
from mps_ops.compiler.ir.memory import call_primitive
from mps_ops.compiler.ir.nodes import KernelCall, Node, Primitive, stored_as
from mps_ops.families.gemm.epilogue_binding import EpilogueBinding
from mps_ops.families.low_rank.update import plan_update
from mps_ops.families.low_rank.weight_grads import plan_weight_grads
from mps_ops.runtime.plan import Plan
from mps_ops.runtime.tensor_meta import TensorMeta, dense_strides

_matmul = Matmul(prefer_aten_until_tuned=False)


@dataclass(frozen=True)
class LowRankUpdate(Primitive):
    """Its second result is input @ down. The operands may differ in dtype, and are read as is."""

    scale: float
    inner: torch.dtype  # of both products' factors
    dtype: torch.dtype
    name: str = "low_rank"
    takes_epilogue = True
    is_always_ours = True

    def meta(self, *operands: TensorMeta) -> list[TensorMeta]:
        input, _, up, *_ = operands
        shapes = ((*input.shape[:-1], width) for width in up.shape[::-1])
        pairs = zip(shapes, (self.dtype, self.inner), strict=True)
        return [input._replace(shape=s, strides=dense_strides(s), dtype=d) for s, d in pairs]

    def reference(self, *operands: Tensor) -> list[Tensor]:
        input, down, up = (operand.to(self.inner) for operand in operands[:3])
        hidden = input @ down
        return [sum(operands[3:], (hidden @ up).float() * self.scale), hidden]

    def plan(
        self,
        plan: Plan,
        operands: Sequence[TensorMeta],
        results: Sequence[TensorMeta],
        epilogue: EpilogueBinding | None,
    ) -> None:
        plan_update(plan, operands, results, self.scale, self.dtype, epilogue)

    def vjp(self, call: KernelCall, *grads: Node) -> Sequence[Node | None]:
        if not autodiff.is_zero(grads[1]):  # in a second derivative
            return autodiff.through(self._written_out, call, grads)
        input, down, up, *addends = call.sources
        grad = stored_as(grads[0], call.dtype, call.strides)
        turned = grad, shaping.transpose(up), shaping.transpose(down)
        of_input, of_hidden = call_primitive(replace(self, dtype=input.dtype), *turned)
        strides = tuple(layouts.strides_in(weight.order, weight.shape) for weight in (down, up))
        of_weights = LowRankWeightGrads(self.scale, down.dtype, strides)
        operands = input, of_hidden, grad, call.outputs[0]
        return [of_input, *call_primitive(of_weights, *operands), *[grad] * len(addends)]

    def _written_out(self, *operands: Node) -> list[Node]:
        input, down, up = (stored_as(operand, self.inner) for operand in operands[:3])
        hidden = _matmul(input, down)
        return [sum(operands[3:], _matmul(hidden, up) * nodes.scalar(self.scale)), hidden]


@dataclass(frozen=True)
class LowRankWeightGrads(Primitive):
    """It takes the input, the gradient of input @ down less the scale, the output's, and that."""

    scale: float
    dtype: torch.dtype
    strides: tuple[tuple[int, ...], ...]
    name: str = "low_rank_weight_grads"

    def meta(self, *operands: TensorMeta) -> list[TensorMeta]:
        k, rank, n, _ = (operand.shape[-1] for operand in operands)
        pairs = zip([(k, rank), (rank, n)], self.strides, strict=True)
        return [operands[0]._replace(shape=s, strides=own, dtype=self.dtype) for s, own in pairs]

    def reference(self, *operands: Tensor) -> list[Tensor]:
        input, of_hidden, grad, hidden = (x.flatten(0, -2).float() for x in operands)
        return [input.T @ of_hidden * self.scale, hidden.T @ grad * self.scale]

    def plan(
        self,
        plan: Plan,
        operands: Sequence[TensorMeta],
        results: Sequence[TensorMeta],
        epilogue: EpilogueBinding | None,
    ) -> None:
        plan_weight_grads(plan, operands, results, self.scale)

    def vjp(self, call: KernelCall, *grads: Node) -> Sequence[Node | None]:
        return autodiff.through(self._written_out, call, grads)

    def _written_out(self, *operands: Node) -> list[Node]:
        input, of_hidden, grad, hidden = (
            shaping.as_rows(stored_as(operand, torch.float32)) for operand in operands
        )
        pairs = (input, of_hidden), (hidden, grad)
        return [_matmul(shaping.transpose(a), b) * nodes.scalar(self.scale) for a, b in pairs]
