"""Turns in-place updates into new nodes, which later readers of the tensor or of a view get."""

import torch

from mps_ops.compiler.ir import layouts, memory, nodes, shaping, traversal
from mps_ops.compiler.ir.nodes import Input, Node, StridedView, Unfusable, View
from mps_ops.compiler.lowering.promotion import finished_as


class Memory:
    def __init__(self, records: bool) -> None:
        self._records = records
        self._latest: dict[Node, Node] = {}  # by the base that a tensor began as
        self._origins: dict[Node, Node] = {}

    def current(self, node: Node) -> Node:
        latest = self._latest.get(self._origin(node), node.base)
        return node if latest is node.base else shaping.viewed_again(node, latest)

    def as_output(self, node: Node) -> Node:
        """Returns the node's latest value, but an updated input as that input again."""
        origin = self._origin(node)
        if isinstance(origin, Input) and origin in self._latest:
            return shaping.viewed_again(node, origin)
        return self.current(node)

    @property
    def updated_inputs(self) -> dict[Input, Node]:
        return {base: value for base, value in self._latest.items() if isinstance(base, Input)}

    def update(self, target: Node, value: Node) -> None:
        if not torch.can_cast(value.dtype, target.dtype):
            raise Unfusable(f"a result of {value.dtype} cannot be stored as {target.dtype}")
        origin, target = self._origin(target), self.current(target)
        if isinstance(origin, nodes.Scalar) or _overlaps(origin) or _overlaps(target):
            raise Unfusable("it updates a CPU tensor, or one whose elements share memory")
        views = traversal.ancestry([target], lambda node: not isinstance(node, View))
        if any(isinstance(view, StridedView) and view.detaches for view in views):
            raise Unfusable("it updates a tensor behind autograd's back")
        latest = self._new_version(origin, target, value)
        self._latest[origin], self._origins[latest] = latest, origin

    def _new_version(self, origin: Node, target: Node, value: Node) -> Node:
        if isinstance(value.base, nodes.Updated) and value.base.sources[1] is target.base:
            if self._records:
                raise Unfusable("we have no gradient through a kernel that writes to an operand")
            return value.base
        values = shaping.expand(finished_as(value, target.dtype), target.shape)
        # Autograd needs the old values, and a temporary is better never stored at all.
        is_in_an_input = isinstance(target.storage, Input) and not self._records
        if is_in_an_input and 0 < target.numel < origin.numel:
            return memory.slice_store(target, values)
        strides = layouts.strides_in(origin.order, origin.shape)
        return nodes.copy(_merged(target, values), origin.dtype, strides)

    def _origin(self, node: Node) -> Node:
        return self._origins.get(node.base, node.base)


def _overlaps(node: Node) -> bool:
    covered = 1
    for step, size in sorted(zip(node.strides, node.shape, strict=True)):
        if size > 1 and step < covered:
            return node.numel > 0
        covered += step * (size - 1)
    return False


def _merged(view: Node, values: Node) -> Node:
    """Returns the view's base, with these values where the view lies."""
    if not isinstance(view, View):
        return values
    (source,) = view.sources
    if not isinstance(view, StridedView):
        return _merged(source, shaping.reshape(values, source.shape))
    values = shaping.scattered(view, values)
    if view.numel != source.numel:
        inside = shaping.scattered(view, shaping.expand(nodes.literal(1, torch.bool), view.shape))
        values = nodes.where(inside, values, source)
    return _merged(source, values)
