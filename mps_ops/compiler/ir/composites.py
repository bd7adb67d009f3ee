"""A composite has a gradient of its own, as a primitive does, but is scheduled as plain nodes."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from typing import TypeGuard

from torch import Tensor

from mps_ops.compiler.ir import aten, nodes, traversal
from mps_ops.compiler.ir.nodes import Input, KernelCall, Node, Primitive


class Composite(Primitive):
    """A result that nothing reads costs nothing."""

    @abstractmethod
    def decomposed(self, *operands: Node) -> Sequence[Node]:
        """Returns each result, in any dtype and layout."""

    def reference(self, *operands: Tensor) -> Sequence[Tensor]:
        known: dict[Node, Tensor] = {Input.like(operand): operand for operand in operands}
        return aten.values_of(self.decomposed(*known), known, (), operands[0].device)

    def plan(self, plan: object, operands: object, results: object, epilogue: object) -> None:
        raise AssertionError(f"{self.name} was not decomposed")


def is_call(node: Node) -> TypeGuard[KernelCall]:
    return isinstance(node, KernelCall) and isinstance(node.primitive, Composite)


def decomposed(roots: Sequence[Node]) -> dict[Node, Node]:
    """Maps each node to one that needs no composite. If there is none, it maps none."""
    results: dict[Node, Sequence[Node]] = {}

    def result(call: KernelCall, index: int, own: Node) -> Node:
        if isinstance(own, KernelCall) and isinstance(own.primitive, Composite):
            results[call] = own.primitive.decomposed(*own.sources)
        found = nodes.stored_as(results[call][index], own.dtype, own.strides)
        return found if found is found.base else nodes.copy(found, strides=own.strides)

    changes = {
        node: functools.partial(result, call, index)
        for call in traversal.ancestry(roots)
        if is_call(call)
        for index, node in enumerate([call, *call.outputs])
    }
    return traversal.rewritten(roots, changes)
