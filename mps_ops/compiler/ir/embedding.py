"""The gradient of a gather of whole rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mps_ops.compiler.ir import nodes, shaping
from mps_ops.compiler.ir.memory import call_primitive, gather
from mps_ops.compiler.ir.nodes import Gather, KernelCall, Node, Primitive, pointwise, where
from mps_ops.families.loops import embedding_grad
from mps_ops.runtime.plan import Plan
from mps_ops.runtime.tensor_meta import TensorMeta, dense_strides

_FEW_ROWS = 8  # So few rows each have many terms, which one simdgroup would sum alone.


def rows_of(table: Node, indices: Node, padding_row: int | None, outside: float) -> Node:
    """Takes indices of shape (N, 1). One that is out of range gives a row of `outside`."""
    rows, index = gather(table, indices, 0, padding_row), _as_float(indices)
    return where((index >= 0) & (index < nodes.scalar(table.shape[0])), rows, outside)


def gradient_of(node: Gather, grad: Node) -> Node:
    table, indices = node.sources
    if node.axis or table.rank != 2 or indices.shape[1] != 1:
        raise nodes.Unfusable("we have a gradient only for a gather of whole rows")
    count, padding = table.shape[0], node.padding_row
    if count > _FEW_ROWS:
        operands = (grad, table.dtype), (indices, indices.dtype)
        dense = (nodes.stored_as(x, dtype, dense_strides(x.shape)) for x, dtype in operands)
        return call_primitive(EmbeddingGrad(count, padding), *dense)[0]
    row = shaping.reshape(nodes.Position((count,), torch.float32, (1,), ()), (count, 1, 1))
    counts = pointwise("eq", row, _as_float(indices)) & _is_trained(row, padding)
    return shaping.reshape(shaping.reduce("sum", where(counts, grad, 0), [1]), table.shape)


def _as_float(indices: Node) -> Node:
    return pointwise("to_float32", indices, dtype=torch.float32)


def _is_trained(row: Node, padding_row: int | None) -> Node:
    return pointwise("ne", row, nodes.scalar(-1 if padding_row is None else padding_row))


@dataclass(frozen=True)
class EmbeddingGrad(Primitive):
    """It takes the gradient of the rows, and their indices."""

    rows: int
    padding_row: int | None
    name: str = "embedding_grad"

    def meta(self, *operands: TensorMeta) -> list[TensorMeta]:
        shape = self.rows, operands[0].shape[1]
        return [operands[0]._replace(shape=shape, strides=dense_strides(shape))]

    def reference(self, *operands: Tensor) -> list[Tensor]:
        return [embedding_grad.reference(operands[0], operands[1], self.rows, self.padding_row)]

    def plan(
        self,
        plan: Plan,
        operands: Sequence[TensorMeta],
        results: Sequence[TensorMeta],
        epilogue: object,
    ) -> None:
        grad, indices = operands
        embedding_grad.plan_embedding_grad(plan, results[0], grad, indices, self.padding_row)

    def vjp(self, call: KernelCall, *grads: Node) -> list[Node]:
        indices = call.sources[1]
        rows = rows_of(nodes.stored_as(grads[0], call.dtype), indices, None, 0)
        return [where(_is_trained(_as_float(indices), self.padding_row), rows, 0)]
