"""The matmul primitive, and the sums of products that are matmuls in disguise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.compiler.ir import layouts, shaping
from mps_ops.compiler.ir.memory import call_primitive
from mps_ops.compiler.ir.nodes import (
    KernelCall,
    Node,
    Pointwise,
    Primitive,
    Unfusable,
    pointwise,
    stored_as,
)
from mps_ops.families.gemm.epilogue_binding import EpilogueBinding
from mps_ops.families.gemm.geometry import Gemm
from mps_ops.families.gemm.planner import plan_gemm
from mps_ops.families.gemm.reference import multiply_rows
from mps_ops.runtime.plan import Plan
from mps_ops.runtime.tensor_meta import TensorMeta, dense_strides


@dataclass(frozen=True)
class Matmul(Primitive):
    """This multiplies two operands of two axes or more, and adds a third if there is one."""

    prefer_aten_until_tuned: bool
    name: str = "matmul"
    takes_epilogue = True

    def meta(self, *operands: TensorMeta) -> list[TensorMeta]:
        left, right, *addend = operands
        if left.shape[-1] != right.shape[-2]:
            raise Unfusable(f"the shapes {left.shape} and {right.shape} cannot be multiplied")
        batch = layouts.broadcast_shape(left.shape[:-2], right.shape[:-2])
        shape = (*batch, left.shape[-2], right.shape[-1])
        if addend and layouts.broadcast_shape(addend[0].shape, shape) != shape:
            raise Unfusable(f"a bias of shape {addend[0].shape} does not broadcast to {shape}")
        return [left._replace(shape=shape, strides=dense_strides(shape))]

    def reference(self, *operands: Tensor) -> list[Tensor]:
        left, right, *addend = operands
        if addend and right.dim() == 2 and addend[0].shape == right.shape[1:]:
            return [multiply_rows(left, right, addend[0])]
        return [sum(addend, left @ right)]

    def plan(
        self,
        plan: Plan,
        operands: Sequence[TensorMeta],
        results: Sequence[TensorMeta],
        epilogue: EpilogueBinding | None,
    ) -> None:
        left, right, *addend = operands
        gemm = Gemm.of(left, right, results[0], addend[0] if addend else None, fused=epilogue)
        plan_gemm(plan, gemm, prefer_aten_until_tuned=self.prefer_aten_until_tuned)

    def vjp(self, call: KernelCall, *grads: Node) -> list[Node]:
        left, right, *addends = call.sources
        grad = stored_as(grads[0], call.dtype)
        of_right = replace(self, name="weight_grad") if self.name == "linear" else self
        return [
            self._gradient_of(left, grad, shaping.transpose(right)),
            of_right._gradient_of(right, shaping.transpose(left), grad),
            *(shaping.sum_to(grad, addend.shape) for addend in addends),
        ]

    def _gradient_of(self, operand: Node, first: Node, second: Node) -> Node:
        """Returns first @ second, summed to the operand's shape and in the operand's layout."""
        if operand.rank == 2 and operand.strides[0] < operand.strides[1]:
            turned = map(shaping.transpose, (operand, second, first))
            return shaping.transpose(self._gradient_of(*turned))
        if math.prod(operand.shape[:-2]) == 1 and first.shape[:-2] == second.shape[:-2]:
            # The batch becomes a part of K, and so is summed in float32.
            first, second = (
                shaping.transpose(shaping.as_rows(shaping.transpose(first))),
                shaping.as_rows(second),
            )
            return shaping.reshape(self(first, second), operand.shape)
        return shaping.sum_to(self(first, second), operand.shape)

    def __call__(self, left: Node, right: Node, addend: Node | None = None) -> Node:
        """Follows torch.matmul, so an operand may be a vector."""
        if left.rank > 1 and right.rank > 1:
            return call_primitive(self, *floats_alike(left, right, addend))[0]
        rows = shaping.unsqueeze(left, 0) if left.rank == 1 else left
        columns = shaping.unsqueeze(right, 1) if right.rank == 1 else right
        if addend is not None and right.rank == 1:
            addend = shaping.unsqueeze(addend, -1)
        (result,) = call_primitive(self, *floats_alike(rows, columns, addend))
        added = [result.rank - 2] * (left.rank == 1) + [result.rank - 1] * (right.rank == 1)
        return shaping.without_axes(result, added)


def floats_alike(*operands: Node | None) -> list[Node]:
    """Returns the operands that are present, which must all have one floating dtype."""
    present = [operand for operand in operands if operand is not None]
    dtypes = [operand.dtype for operand in present]
    if len(set(dtypes)) > 1 or dtypes[0] not in METAL_TYPES:
        raise Unfusable(f"we have no product of {' and '.join(map(str, dtypes))}")
    return present


def as_matmul(terms: Node, axes: Sequence[int], matmul: Matmul) -> Node | None:
    """Returns the sum along these axes, which it keeps, if that is a matmul, perhaps scaled."""
    if not isinstance(terms, Pointwise) or terms.numel == 0:
        return None
    if terms.op == "copy":
        return as_matmul(terms.sources[0], axes, matmul)
    if terms.op not in ("mul", "truediv"):
        return None
    left, right = terms.sources[:: -1 if terms.op == "mul" and terms.sources[0].rank == 0 else 1]
    if right.rank == 0:
        unscaled = as_matmul(left, axes, matmul)
        return unscaled and pointwise(terms.op, unscaled, right)
    return _contract(left, right, axes, matmul) if terms.op == "mul" else None


def _contract(left: Node, right: Node, axes: Sequence[int], matmul: Matmul) -> Node | None:
    shape = layouts.broadcast_shape(left.shape, right.shape)
    left, right = _compact(left, len(shape)), _compact(right, len(shape))
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    rows = [axis for axis in kept if right.shape[axis] == 1 != left.shape[axis]]
    columns = [axis for axis in kept if left.shape[axis] == 1 != right.shape[axis]]
    batch = [axis for axis in kept if axis not in (*rows, *columns)]
    is_summed_in_both = all(left.shape[i] == right.shape[i] == shape[i] for i in axes)
    if not (rows and columns and is_summed_in_both and left.kind == right.kind == "float"):
        return None
    dtype = torch.promote_types(left.dtype, right.dtype)

    def as_matrices(operand: Node, *runs: Sequence[int]) -> Node:
        ordered = shaping.permute(stored_as(operand, dtype), [*batch, *runs[0], *runs[1], *runs[2]])
        sides = (math.prod(operand.shape[axis] for axis in run) for run in runs[:2])
        return shaping.reshape(ordered, (*ordered.shape[: len(batch)], *sides))

    matrices = as_matrices(left, rows, axes, columns), as_matrices(right, axes, columns, rows)
    order = [*batch, *rows, *columns, *axes]
    sizes = [1 if axis in axes else max(left.shape[axis], right.shape[axis]) for axis in order]
    result = shaping.reshape(matmul(*matrices), sizes)
    restored = shaping.permute(result, [order.index(axis) for axis in range(len(shape))])
    return shaping.expand(restored, [1 if i in axes else size for i, size in enumerate(shape)])


def _compact(operand: Node, rank: int) -> Node:
    """Returns the operand with size 1 along each axis where it is merely expanded."""
    operand = shaping.reshape(operand, (1,) * (rank - operand.rank) + operand.shape)
    for axis, (size, step) in enumerate(zip(operand.shape, operand.strides, strict=True)):
        if size > 1 and step == 0:
            operand = shaping.narrow(operand, axis, 0, 1)
    return operand
