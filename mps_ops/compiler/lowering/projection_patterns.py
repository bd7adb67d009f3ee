"""Joins the products that share an input of a few rows, with their norm and their gate.

Decoding is bound by launches as much as by bytes, and this takes a layer from 13 of them to 6.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mps_ops.compiler.ir import layouts, nodes, shaping, traversal
from mps_ops.compiler.ir.matmul import Matmul
from mps_ops.compiler.ir.memory import call_primitive
from mps_ops.compiler.ir.nodes import Input, KernelCall, Node
from mps_ops.compiler.ir.projections import Project
from mps_ops.compiler.ir.quantized import QuantizedMatmul
from mps_ops.compiler.lowering.low_rank_patterns import first_products
from mps_ops.compiler.lowering.origins import FoundNorm, Origins
from mps_ops.families.projections.problem import (
    DENSE_RUN,
    MOST_PRODUCTS,
    MOST_ROWS,
    Operands,
    Product,
    Projections,
)
from mps_ops.families.quantized.formats import Format
from mps_ops.runtime.tensor_meta import dense_strides

_MOST_OUTPUTS_WITH_A_NORM = 2**16  # Each threadgroup repeats the norm, and a head has too many.


class _Linear(NamedTuple):
    call: Node
    input: Node
    format: Format | None
    parts: Sequence[Node]
    bias: Node | None

    def product(self, outputs: int | None = None, skipped_rows: int = 0) -> Product:
        return Product(outputs or self.call.shape[-1], self.bias is not None, skipped_rows)


@dataclass
class _Launch:
    linears: Sequence[_Linear]
    projections: Projections
    replaced: Sequence[Node]  # a node for each result
    norm: FoundNorm | None = None
    results: list[Node] = field(default_factory=list)

    def result(self, index: int, new: dict[Node, Node], own: Node) -> Node:
        if not self.results:
            first, norm = self.linears[0].input, self.norm
            input = shaping.reshape(new[norm.input], first.shape) if norm else new[first]
            gain, shift = (norm.gain, norm.shift or norm.gain) if norm else (input, input)
            biases = [linear.bias or input for linear in self.linears]
            operands = Operands(input, gain, shift, [x.parts for x in self.linears], biases)
            projections = self.projections._replace(norm=norm.norm if norm else None)
            self.results = call_primitive(Project(projections), *operands.flat())
            self.results[0].is_exact = self.replaced[0].is_exact
        return self.results[index]


def join_projections(origins: Origins, roots: Sequence[Node]) -> dict[Node, Node]:
    graph = traversal.ancestry(roots)
    siblings: dict[tuple[Node, Format | None], list[_Linear]] = defaultdict(list)
    inputs: dict[object, Node] = {}  # Each block of a UNet activates the same time embedding.
    for linear in filter(None, map(_as_linear, graph)):
        input = inputs.setdefault(origins.call_behind(linear.input), linear.input)
        siblings[input, linear.format].append(linear._replace(input=input))
    if not siblings:
        return {}
    adapters = first_products(roots)
    runs: list[tuple[Node, Format | None, list[_Linear]]] = []
    for (input, format), own in siblings.items():
        own = [linear for linear in own if linear.call not in adapters]
        runs += (
            (input, format, own[i:][:MOST_PRODUCTS]) for i in range(0, len(own), MOST_PRODUCTS)
        )
    users = traversal.users_in(graph)
    gates = {node: gate for node in graph if (gate := origins.gate_behind(node))}
    written = {target.storage for node in graph for target in node.overwritten}

    new: dict[Node, Node] = {}
    changes: dict[Node, traversal.Rewrite] = {}
    for input, format, linears in runs:
        calls = [linear.call for linear in linears]
        plain = Projections(format, tuple(linear.product() for linear in linears))
        gated = (
            launch
            for launch in _gated(linears, gates)
            if all(
                traversal.leads_only_to(call, launch.replaced[0], users, roots) for call in calls
            )
        )
        launch = next(gated, _Launch(linears, plain, calls))
        normal = input.sources[0] if isinstance(input, nodes.Reshape) else input
        is_private = normal not in roots and all(u is input or u in calls for u in users[normal])
        is_narrow = sum(call.shape[-1] for call in calls) <= _MOST_OUTPUTS_WITH_A_NORM
        if is_private and is_narrow and normal.shape[-1:] == input.shape[-1:]:
            launch.norm = origins.norm_behind(normal)
        # Its reads move, and so must not be of anything that is written.
        reads = [*(launch.norm or ()), *(source for call in calls for source in call.sources)]
        is_stable = not any(isinstance(x, Node) and x.storage in written for x in reads)
        if is_stable and (launch.norm or len(launch.linears) > 1):
            for index, node in enumerate(launch.replaced):
                changes[node] = functools.partial(launch.result, index, new)
    return traversal.rewritten(roots, changes, new)


def _gated(
    linears: Sequence[_Linear], gates: dict[Node, tuple[str, Node, Node]]
) -> Iterator[_Launch]:
    """The two sides are two products, or the two halves of one."""
    by_call = {linear.call: linear for linear in linears}
    for node, (activation, *sides) in gates.items():
        if {side.base for side in sides} != by_call.keys() or node.is_exact:
            continue
        owners = [by_call[side.base] for side in sides]
        is_as_computed = all(
            side.shape == node.shape
            and side.shape[:-1] == side.base.shape[:-1]
            and layouts.same_layout(side.shape, side.strides, side.base.strides)
            and side.dtype == node.dtype
            for side in sides
        )
        if is_as_computed and layouts.same_layout(
            node.shape, node.strides, dense_strides(node.shape)
        ):
            pairs = zip(owners, sides, strict=True)
            products = tuple(own.product(side.shape[-1], side.offset) for own, side in pairs)
            yield _Launch(owners, Projections(owners[0].format, products, activation), [node])


def _as_linear(call: Node) -> _Linear | None:
    """Takes a product of a few rows with a weight that lies in memory as (N, K)."""
    if not isinstance(call, KernelCall) or not 0 < call.numel <= MOST_ROWS * call.shape[-1]:
        return None
    format, primitive = None, call.primitive
    if isinstance(primitive, QuantizedMatmul) and not primitive.transposed:
        weight, (input, *bias) = primitive.split(call.sources)
        format, parts = primitive.format, list(weight.parts.values())
    elif isinstance(primitive, Matmul):
        input, right, *bias = call.sources
        k = input.shape[-1]
        if right.rank != 2 or right.strides != (1, k) or not k or k % DENSE_RUN:
            return None
        parts = [shaping.transpose(right)]
    else:
        return None
    is_given = all(isinstance(node.base, Input) for node in (*parts, *bias))
    if not is_given or any(node.shape != call.shape[-1:] for node in bias):
        return None
    return _Linear(call, input, format, parts, bias[0] if bias else None)
