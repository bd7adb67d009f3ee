"""Reverse-mode differentiation. A gradient is a graph like any other, so it is fused like one."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from mps_ops.compiler.ir import embedding, nodes, shaping
from mps_ops.compiler.ir.derivatives import DERIVATIVES
from mps_ops.compiler.ir.nodes import (
    KernelCall,
    Node,
    Pointwise,
    Reduce,
    StridedView,
    pointwise,
    where,
)
from mps_ops.compiler.ir.split_reductions import spread_for
from mps_ops.compiler.ir.traversal import ancestry


def dependents(wanted: Iterable[Node], roots: Iterable[Node]) -> set[Node]:
    """Returns the nodes that autograd would say require a gradient."""
    found = set(wanted)
    for node in ancestry(roots):
        is_cut = node.kind != "float" or (isinstance(node, StridedView) and node.detaches)
        inputs = node.sources[0].sources if isinstance(node, nodes.Output) else node.sources
        if not is_cut and not found.isdisjoint(inputs):
            found.add(node)
    return found


def gradients(seeds: Mapping[Node, Node], wanted: Sequence[Node]) -> list[Node | None]:
    """Returns the gradient of each wanted node, given those of the keys of `seeds`."""
    live = dependents(wanted, seeds)
    grads = {node: grad for node, grad in seeds.items() if node in live}
    of_results: dict[Node, dict[int, Node]] = {}  # for each KernelCall, by the result's index
    for node in reversed(ancestry(seeds)):
        found: Sequence[Node | None] = ()
        if isinstance(node, KernelCall) and (node in grads or node in of_results):
            found = _of_call(node, {0: grads.get(node), **of_results.get(node, {})})
            if not live.isdisjoint(node.primitive.frozen(node)):
                raise nodes.Unfusable(f"{node.primitive.name} has no gradient for its weight")
        elif isinstance(node, nodes.Output) and node in grads:
            of_results.setdefault(node.sources[0], {})[node.index] = grads[node]
        elif node in grads and node.sources:
            found = _of_sources(node, _in_dtype_of(node, grads[node]))
        for source, grad in zip(node.sources, found, strict=False):
            if grad is not None and source in live:
                grads[source] = grads[source] + grad if source in grads else grad
    return [grads.get(node) for node in wanted]


def through(
    written_out: Callable[..., Sequence[Node]], call: KernelCall, grads: Sequence[Node]
) -> list[Node | None]:
    """Serves as the vjp of a primitive that can be written out in other nodes."""
    operands = [shaping.reshape(source, source.shape) for source in call.sources]  # all distinct
    pairs = zip(written_out(*operands), grads, strict=True)
    return gradients({result: grad for result, grad in pairs if not is_zero(grad)}, operands)


def is_zero(grad: Node) -> bool:
    """Returns whether a vjp was given this in place of a gradient that is absent."""
    return isinstance(grad.base, nodes.Literal) and grad.base.value == 0


def _of_call(call: KernelCall, grads: Mapping[int, Node | None]) -> Sequence[Node | None]:
    """Applies the primitive's vjp, with zeros for the results that have no gradient."""
    shapes = [call.shape, *(result.shape for result in call.further_results)]
    zeros = (shaping.expand(nodes.literal(0), shape) for shape in shapes)
    return call.primitive.vjp(call, *(grads.get(i) or zero for i, zero in enumerate(zeros)))


def _in_dtype_of(node: Node, grad: Node) -> Node:
    """Should the gradient of a 16-bit value be stored, it then takes 16 bits, as in eager code."""
    is_wider = isinstance(grad, Pointwise) and grad.dtype.itemsize > node.dtype.itemsize
    return nodes.copy(grad, node.dtype) if is_wider and isinstance(node, Pointwise) else grad


def _of_sources(node: Node, grad: Node) -> Sequence[Node | None]:
    if isinstance(node, Pointwise):
        return _of_pointwise(node, grad)
    if isinstance(node, Reduce):
        return [_of_reduce(node, grad)]
    if isinstance(node, StridedView):
        return [_of_strided_view(node, grad)]
    if isinstance(node, nodes.Reshape):
        return [shaping.reshape(grad, node.sources[0].shape)]
    if isinstance(node, nodes.Cat):
        sizes = [part.shape[node.axis] for part in node.sources]
        return [shaping.narrow(grad, node.axis, sum(sizes[:i]), n) for i, n in enumerate(sizes)]
    if isinstance(node, nodes.Gather):
        return [embedding.gradient_of(node, grad)]
    raise nodes.Unfusable("we have no gradient for a write in place")


def _of_pointwise(node: Pointwise, grad: Node) -> list[Node | None]:
    found = DERIVATIVES[node.op](grad, node, *node.sources)
    pairs = zip([found] if isinstance(found, Node) else found, node.sources, strict=True)
    return [partial and shaping.sum_to(partial, source.shape) for partial, source in pairs]


def _of_reduce(node: Reduce, grad: Node) -> Node:
    terms = node.sources[0]
    if node.op in ("sum", "offset"):  # whose centre is detached
        return shaping.expand(spread_for(node, grad), terms.shape)
    if node.op == "deviation":  # about the mean, whose own part is always zero
        return (terms - spread_for(node, node.sources[1])) * spread_for(node, grad * 2)
    ties = where(pointwise("eq", terms, node), 1, 0)
    return ties * (grad / shaping.reduce("sum", ties, node.axes))


def _of_strided_view(node: StridedView, grad: Node) -> Node:
    picked = [axis_map.axis for axis_map in node.axis_maps]
    expanded = [axis for axis in range(node.rank) if axis not in picked and node.shape[axis] != 1]
    return shaping.scattered(node, shaping.reduce("sum", grad, expanded) if expanded else grad)
