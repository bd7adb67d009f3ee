"""In-place updates, as new nodes. Later readers of the tensor, or of a view, get those."""

import torch

from mps_ops.compiler.ir import autodiff, layouts, nodes, shaping
from mps_ops.compiler.ir.nodes import AxisMap, Input, Node, StridedView, Unfusable, View
from mps_ops.compiler.lowering.promotion import finished_as


class Memory:
    def __init__(self) -> None:
        self._latest: dict[Node, Node] = {}  # by the base that a tensor began as
        self._origins: dict[Node, Node] = {}

    def current(self, node: Node) -> Node:
        latest = self._latest.get(self._origin(node), node.base)
        return node if latest is node.base else shaping.viewed_again(node, latest)

    def as_output(self, node: Node) -> Node:
        """What has updated an input is that input again, or a view of it."""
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
        whole = _merged(target, shaping.expand(finished_as(value, target.dtype), target.shape))
        latest = nodes.copy(whole, origin.dtype, layouts.strides_in(origin.order, origin.shape))
        self._latest[origin], self._origins[latest] = latest, origin

    def _origin(self, node: Node) -> Node:
        return self._origins.get(node.base, node.base)


def _overlaps(node: Node) -> bool:
    covered = 1
    for step, size in sorted(
        each for each in zip(node.strides, node.shape, strict=True) if each[1] > 1
    ):
        if step < covered:
            return node.numel > 0
        covered += step * (size - 1)
    return False


def _merged(view: Node, values: Node) -> Node:
    """The view's base, with these values where the view lies."""
    if not isinstance(view, View):
        return values
    (source,) = view.sources
    if not isinstance(view, StridedView):
        return _merged(source, shaping.reshape(values, source.shape))
    if view.detaches:
        raise Unfusable("it updates a tensor behind autograd's back")
    picked = [axis_map.axis for axis_map in view.axis_maps]
    shape = [1 if axis is None else view.shape[axis] for axis in picked]
    values = shaping.strided_view(
        values, shape, [AxisMap(picked.index(i) if i in picked else None) for i in range(view.rank)]
    )
    if values.shape != source.shape:
        inside = shaping.expand(nodes.literal(1, torch.bool), shape)
        for axis, (axis_map, size) in enumerate(zip(view.axis_maps, source.shape, strict=True)):
            values, inside = (
                autodiff.scattered(each, axis, axis_map, size) for each in (values, inside)
            )
        values = nodes.where(inside, values, source)
    return _merged(source, values)
