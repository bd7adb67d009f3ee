"""The primitive for pooling, and for its gradient."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mps_ops.compiler.ir.memory import call_primitive
from mps_ops.compiler.ir.nodes import KernelCall, Node, Primitive, stored_as
from mps_ops.families.pool.kernels import plan_pooling
from mps_ops.families.pool.problem import Pooling
from mps_ops.runtime.plan import Plan
from mps_ops.runtime.tensor_meta import TensorMeta, dense_strides


@dataclass(frozen=True)
class Pool(Primitive):
    """Max pooling also returns each window's winning tap, and its gradient takes that."""

    pooling: Pooling
    channels_last: bool
    is_backward: bool = False

    @property
    def name(self) -> str:
        return f"{'max' if self.pooling.is_max else 'avg'}_pool{'_grad' * self.is_backward}"

    @property
    def saves_results(self) -> bool:
        return self.pooling.is_max

    def meta(self, *operands: TensorMeta) -> list[TensorMeta]:
        sides = (axis.size if self.is_backward else axis.pooled for axis in self.pooling[:2])
        shape = (*operands[0].shape[:2], *sides)
        out = operands[0]._replace(shape=shape, strides=dense_strides(shape, self.channels_last))
        has_taps = self.pooling.is_max and not self.is_backward
        return [out, *[out._replace(dtype=torch.uint8)] * has_taps]

    def reference(self, *operands: Tensor) -> list[Tensor]:
        if self.is_backward:
            return [self.pooling.backward(*operands)]
        return self.pooling.forward(*operands)

    def plan(
        self,
        plan: Plan,
        operands: Sequence[TensorMeta],
        results: Sequence[TensorMeta],
        epilogue: object,
    ) -> None:
        plan_pooling(plan, self.pooling, self.is_backward, operands, results)

    def vjp(self, call: KernelCall, *grads: Node) -> Sequence[Node | None]:
        if self.is_backward and self.pooling.is_max:
            return super().vjp(call, *grads)
        other = replace(self, is_backward=not self.is_backward)
        return call_primitive(other, stored_as(grads[0], call.dtype), *call.outputs)
