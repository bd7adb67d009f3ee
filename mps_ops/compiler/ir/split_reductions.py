"""Decides which reductions take two kernels, and rewrites those."""

import math

import torch

from mps_ops.compiler.ir import layouts, shaping
from mps_ops.compiler.ir.nodes import Node, Partial, Pointwise, Reduce, literal

_LONGEST_ROW = 2**20  # for one threadgroup, unless there are enough rows to fill the GPU
_ROWS_TO_FILL_A_GPU = 64
_LONG_RUN = 128  # of neighbouring terms: a row's threads then read whole cache lines
_SHORT_RUN = 8  # they share lines with other rows, which will do while the cache holds them all
_CACHED_TERMS = 2**23
_RESULTS_TO_FILL_A_CORE = 4096  # four for each thread
_LEAST_TERMS_IN_A_SLICE = 8
_MOST_SLICES = 2**15


def _inner_and_outer(node: Reduce) -> tuple[list[int], list[int]]:
    """Returns the reduced axes that lie innermost in memory, and the others."""
    terms = node.sources[0]
    order = [axis for axis in terms.order if terms.shape[axis] > 1]
    count = next((i for i, axis in enumerate(order) if axis not in node.axes), len(order))
    return order[:count], [axis for axis in order[count:] if axis in node.axes]


def _sliced_axes(node: Reduce) -> list[int]:
    """Returns the axes to reduce in slices; empty if one kernel suffices."""
    terms = node.sources[0]
    if terms.numel == 0:
        return []
    inner, outer = _inner_and_outer(node)
    is_trailing = all(size == 1 for size in node.shape[min(node.axes, default=0) :])
    run = shaping.count_along(terms, inner)
    reads_well = run >= _LONG_RUN or (run >= _SHORT_RUN and terms.numel <= _CACHED_TERMS)
    if outer and not is_trailing and not reads_well:
        return outer
    return (
        [*inner, *outer] if node.extent > _LONGEST_ROW and node.numel < _ROWS_TO_FILL_A_GPU else []
    )


def spread_for(node: Node, value: Node) -> Node:
    """Prepares a value that has a reduction's shape for a broadcast over the terms again.

    A group of channels in BHWC is a short run. With a copy for each channel, loads stay whole.
    """
    if not isinstance(node, Reduce):
        return value
    inner, outer = _inner_and_outer(node)
    if not inner or not outer or _sliced_axes(node) != outer:
        return value
    terms = node.sources[0]
    shape = tuple(terms.shape[i] if i in inner else size for i, size in enumerate(node.shape))
    strides = layouts.strides_in(terms.order, shape)
    return Pointwise(shape, torch.float32, strides, (shaping.expand(value, shape),), "keep")


class ReductionSplitter:
    """Rewrites each Reduce that it is called on. Sums of the same terms share their Partials."""

    def __init__(self, cores: int) -> None:
        self._cores = cores
        self._ones: dict[Node, Node] = {}
        self._partials: dict[tuple[str, Node, tuple[int, ...]], Node] = {}

    def __call__(self, node: Node) -> Node:
        if not isinstance(node, Reduce) or not (axes := tuple(sorted(_sliced_axes(node)))):
            return node
        terms, *centre = node.sources
        parts = self._partial(node.op, terms, axes, terms)
        if centre:
            ones = self._ones.setdefault(terms, shaping.expand(literal(1), terms.shape))
            counts = self._partial("sum", ones, axes, terms)
            gap = self._partial("offset", terms, axes, terms) - shaping.unsqueeze(centre[0], -1)
            parts = counts * gap if node.op == "offset" else parts + counts * gap * gap
        joined = shaping.reduce("sum" if centre else node.op, parts, [*node.axes, node.rank])
        result = shaping.without_axes(joined, [node.rank])
        # Views of the node have its strides, and count on it to be a base.
        return Pointwise(node.shape, node.dtype, node.strides, (result,), "copy")

    def _partial(self, op: str, terms: Node, axes: tuple[int, ...], model: Node) -> Node:
        if (op, terms, axes) not in self._partials:
            kept = [1 if axis in axes else size for axis, size in enumerate(terms.shape)]
            to_fill = _RESULTS_TO_FILL_A_CORE * self._cores // math.prod(kept)
            by_depth = shaping.count_along(terms, axes) // _LEAST_TERMS_IN_A_SLICE
            shape = (*kept, max(min(to_fill, by_depth, _MOST_SLICES), 2))
            strides = layouts.strides_in([*model.order, terms.rank], shape)
            partial = Partial(shape, torch.float32, strides, (terms,), op, axes, model.order)
            self._partials[op, terms, axes] = partial
        return self._partials[op, terms, axes]
