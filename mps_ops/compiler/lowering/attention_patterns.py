"""Two rewrites that need the whole graph, as they depend on who else reads a value."""

import functools
import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from mps_ops.compiler.ir import layouts, nodes, shaping, traversal
from mps_ops.compiler.ir.attention import AttentionPass, attention
from mps_ops.compiler.ir.matmul import Matmul
from mps_ops.compiler.ir.memory import call_primitive
from mps_ops.compiler.ir.nodes import KernelCall, Node, Pointwise, Scalar
from mps_ops.compiler.lowering import attention as rules
from mps_ops.compiler.lowering.context import Context
from mps_ops.families.attention.args import AttentionArgs

_CASTS = {"copy", "to_float32", "to_float16", "to_bfloat16"}
_MOST_AXES_TO_REORDER = 5

Users = Mapping[Node, Sequence[Node]]


def fuse_written_out(context: Context, roots: Sequence[Node]) -> dict[Node, Node]:
    """Replaces softmax(query @ key.mT * scale + mask) @ value, if its weights go nowhere else."""
    graph = traversal.ancestry(roots)
    users = traversal.users_in(graph)

    def is_attention(product: Node) -> bool:
        if not (steps := _steps_to_scores(product)):
            return False
        is_private = all(node not in roots and _only_feed(node, steps, users) for node in steps[1:])
        between = (node for node in graph if steps[-1].serial < node.serial < product.serial)
        is_stable = not any(node.overwritten for node in between)
        return is_private and is_stable and _args_of(product) is not None

    def fused(product: Node) -> Node:
        args = _args_of(product)
        assert args is not None
        prefers_aten = context.options.prefer_aten_until_tuned
        return attention(args, is_training=context.records, prefer_aten_until_tuned=prefers_aten)

    found = filter(is_attention, filter(_is_matmul, graph))
    return traversal.rewritten(roots, dict.fromkeys(found, fused))


def _is_matmul(node: Node) -> bool:
    primitive = node.primitive if isinstance(node, KernelCall) else None
    return isinstance(primitive, Matmul) and primitive.name == "matmul" and len(node.sources) == 2


def _is(node: Node, op: str) -> bool:
    return isinstance(node, Pointwise | nodes.Reduce) and node.op == op


def _uncast(node: Node) -> Node:
    while isinstance(node, Pointwise) and node.op in _CASTS and node.sources[0].kind == "float":
        node = node.sources[0]
    return node


def _softmax_terms(weights: Node) -> Node | None:
    """Returns x, if the weights are softmax(x, -1) as reductions.py lowers it."""
    weights = _uncast(weights)
    if not (_is(weights, "mul") and _is(weights.sources[0], "decay")):
        return None
    terms, peak = weights.sources[0].sources[0].sources
    return terms if isinstance(peak, nodes.Reduce) and peak.axes == (terms.rank - 1,) else None


def _path_from(terms: Node) -> list[Node]:
    """Follows the operands of a full size down to a matmul. Returns nothing if there is none."""
    terms = _uncast(terms)
    if _is_matmul(terms):
        return [terms]
    is_known = isinstance(terms, Pointwise) and terms.op in "add mul truediv tanh where".split()
    for source in terms.sources if is_known else ():
        if source.shape == terms.shape and (path := _path_from(source)):
            return [terms, *path]
    return []


def _steps_to_scores(product: Node) -> list[Node]:
    """Returns every node between the two matmuls, the later one first and the earlier one last."""
    terms = _softmax_terms(product.sources[0])
    if not (path := _path_from(terms) if terms else []):
        return []
    inside = [path[-1]]
    for node in traversal.ancestry(
        product.sources[:1], lambda node: node.serial <= path[-1].serial
    ):
        if any(source in inside for source in node.sources):
            inside.append(node)
    return [product, *reversed(inside)]


def _only_feed(node: Node, steps: Container[Node], users: Users) -> bool:
    return all(user in steps for user in users[node])


def _args_of(product: Node) -> AttentionArgs | None:
    terms = _softmax_terms(product.sources[0])
    assert terms is not None
    path = _path_from(terms)
    scores = path[-1]
    masks: list[Node] = []
    factors: list[list[tuple[str, Scalar]]] = [[]]  # outside a tanh, and then inside
    for node, inner in itertools.pairwise(path):
        assert isinstance(node, Pointwise)
        others = [_uncast(source) for source in node.sources if _uncast(source) is not inner]
        if len(others) != len(node.sources) - 1:
            return None
        if node.op == "tanh":
            factors.append([])
        elif node.op in ("mul", "truediv"):
            is_divisor = node.op == "truediv" and _uncast(node.sources[1]) is inner
            if is_divisor or not isinstance(others[0], Scalar):
                return None
            factors[-1].append((node.op, others[0]))
        elif factors != [[]] or not (mask := _mask_of(node, inner)):
            return None
        else:
            masks.append(mask)

    query, value = scores.sources[0], product.sources[1]
    key = _transposed(scores.sources[1])
    is_alike = query.dtype == value.dtype and query.shape[:-3] == key.shape[:-3]
    depends_on_scores = scores in traversal.ancestry(
        [value, *masks], lambda x: x.serial < scores.serial
    )
    if not (is_alike and rules.has_supported_heads(query, value)) or depends_on_scores:
        return None
    args = AttentionArgs(query, key, value, _joined(masks, query.dtype))
    if args.scores_shape != scores.shape or not (scaled := _with_factors(args, factors)):
        return None
    return rules.without_repeated_heads(scaled)


def _mask_of(node: Pointwise, scores: Node) -> Node | None:
    """Takes an addend, or a fill with minus infinity."""
    if node.op == "add":
        (addend,) = (source for source in node.sources if _uncast(source) is not scores)
        return None if isinstance(addend.base, Scalar | nodes.Literal) else addend
    condition, if_true, if_false = node.sources
    filling = _uncast(if_false if _uncast(if_true) is scores else if_true)
    is_fixed = isinstance(filling, Scalar) and filling.position is None
    if not (is_fixed and getattr(filling, "value", 0) == -torch.inf):
        return None
    return condition if _uncast(if_true) is scores else nodes.pointwise("not", condition)


def _joined(masks: Sequence[Node], dtype: torch.dtype) -> Node | None:
    if len(masks) > 1:
        first, *others = (nodes.where(x, 0, -torch.inf) if x.kind == "bool" else x for x in masks)
        return sum(others, first)
    if masks and masks[0].dtype not in (torch.bool, dtype):
        return nodes.stored_as(masks[0], torch.float32)
    return masks[0] if masks else None


def _with_factors(
    args: AttentionArgs, factors: Sequence[Sequence[tuple[str, Scalar]]]
) -> AttentionArgs | None:
    """A factor that changes from call to call can be the scale only as it is."""
    every = list(itertools.chain(*factors))
    if any(scalar.position is not None for _, scalar in every):
        is_scale = len(factors) == len(every) == 1 and every[0][0] == "mul"
        return args._replace(scale=rules.as_number(every[0][1])) if is_scale else None
    if len(factors) > 2 or not all(0 < scalar.value < torch.inf for _, scalar in every):
        return None
    products = [1.0] * len(factors)
    for index, own in enumerate(factors):
        for op, scalar in own:
            products[index] *= scalar.value if op == "mul" else 1 / scalar.value
    softcap = products[0] if len(factors) == 2 else None
    return args._replace(scale=products[-1] * (softcap or 1), softcap=softcap)


def _transposed(node: Node) -> Node:
    """Returns what a transpose was made of, so that repeated heads can be seen."""
    turned = shaping.transpose(node)
    if isinstance(node, nodes.StridedView) and not node.detaches:
        (source,) = node.sources
        maps = getattr(shaping.transpose(source), "axis_maps", None)
        if source.shape == turned.shape and node.axis_maps == maps:
            return source
    return turned


def elide_copies(roots: Sequence[Node], stay_stored: Container[Node]) -> dict[Node, Node]:
    """Has attention write its output in the layout of a copy that is its only reader."""
    graph = traversal.ancestry(roots)
    users = traversal.users_in(graph)
    changes: dict[Node, traversal.Rewrite] = {}
    for call in graph:
        if isinstance(call, KernelCall) and isinstance(call.primitive, AttentionPass):
            node: Node = call
            while node.base is call and node not in roots and len(users[node]) == 1:
                (node,) = users[node]
            is_written = any(isinstance(user, nodes.Updated) for user in users[node])
            if nodes.is_plain_copy(node) and node not in stay_stored and not is_written:
                changes.update(_relaid(call, node))
    return traversal.rewritten(roots, changes)


def _relaid(call: KernelCall, copy: Node) -> Iterator[tuple[Node, traversal.Rewrite]]:
    assert isinstance(call.primitive, AttentionPass)
    last = call.rank - 1
    for outer in itertools.permutations(range(last)) if call.rank <= _MOST_AXES_TO_REORDER else ():
        primitive = replace(call.primitive, order=(last, *outer))
        trial = shaping.viewed_again(copy.sources[0], call_primitive(primitive, *call.sources)[0])
        is_whole = isinstance(trial.base, KernelCall) and trial.numel == call.numel
        if is_whole and layouts.same_layout(copy.shape, copy.strides, trial.strides):
            yield call, functools.partial(_called_again, primitive)
            yield copy, lambda new: shaping.viewed_again(new.sources[0], new.sources[0].base)
            return


def _called_again(primitive: AttentionPass, call: Node) -> Node:
    return call_primitive(primitive, *call.sources)[0]
