"""The primitive that sums a tensor in memory over some axes, for the gradient of a broadcast."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from mps_ops.compiler.ir import shaping
from mps_ops.compiler.ir.memory import call_primitive
from mps_ops.compiler.ir.nodes import KernelCall, Node, Primitive, Reduce
from mps_ops.families.gemm.epilogue_binding import EpilogueBinding
from mps_ops.families.loops.sum import plan_sum, summed_shape
from mps_ops.runtime.plan import Plan
from mps_ops.runtime.tensor_meta import TensorMeta, dense_strides


@dataclass(frozen=True)
class Sum(Primitive):
    """This takes one launch for up to 1023 terms, where a fused sum over rows takes two."""

    axes: tuple[int, ...]
    name = "sum"

    def meta(self, *operands: TensorMeta) -> list[TensorMeta]:
        shape = summed_shape(operands[0], self.axes)
        return [operands[0]._replace(shape=shape, strides=dense_strides(shape))]

    def reference(self, *operands: Tensor) -> list[Tensor]:
        return [operands[0].sum(self.axes, keepdim=True)]

    def plan(
        self,
        plan: Plan,
        operands: Sequence[TensorMeta],
        results: Sequence[TensorMeta],
        epilogue: EpilogueBinding | None,
    ) -> None:
        plan_sum(plan, results[0], operands[0], self.axes)

    def vjp(self, call: KernelCall, *grads: Node) -> list[Node]:
        return [shaping.expand(grads[0], call.sources[0].shape)]


def with_sum_kernel(grad: Node) -> Node:
    """Returns the gradient, with a Sum in place of the reduction that shaping.sum_to ends in."""
    if not isinstance(total := grad.base, Reduce):
        return grad
    return shaping.viewed_again(grad, call_primitive(Sum(total.axes), total.sources[0])[0])
