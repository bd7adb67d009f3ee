"""Decides which reductions take two kernels, and rewrites those."""

import math
from collections.abc import Iterable, Sequence

import torch

from mps_ops.compiler.ir import layouts, shaping
from mps_ops.compiler.ir.layouts import Sizes
from mps_ops.compiler.ir.nodes import Node, Partial, Pointwise, Position, Reduce, scalar, where

_LONGEST_ROW = 2**20  # for one threadgroup, unless there are enough rows to fill the GPU
_LONGEST_SUMMED_ROW = 2**13  # whose threads can hold a sum for each column
_ROWS_TO_FILL_A_GPU = 64
_LONG_RUN = 128  # of neighbouring terms: a row's threads then read whole cache lines
_SHORT_RUN = 8  # they share lines with other rows, which will do while the cache holds them all
_CACHED_TERMS = 2**23
_RESULTS_TO_FILL_A_CORE = 4096  # four for each thread
_LEAST_TERMS_IN_A_SLICE = 8
_MOST_SLICES = 2**15
_FEW_TERMS = 2**17  # which take less time to read badly than two more launches do

_Form = tuple[Sizes, tuple[int, ...]]  # the shape of a reduction's terms, and its axes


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


def _across_rows_of(node: Node) -> _Form | None:
    """For a reduction along rows, returns its terms' shape and the axes that count the rows."""
    if (
        not isinstance(node, Reduce)
        or _inner_and_outer(node)[1]
        or node.extent > _LONGEST_SUMMED_ROW
    ):
        return None
    return node.sources[0].shape, tuple(axis for axis, size in enumerate(node.shape) if size > 1)


def _small_and_spread_again(graph: Sequence[Node]) -> set[_Form]:
    """Finds the reductions of few terms whose results meet those terms again, as in BatchNorm."""
    behind: dict[Node, set[_Form]] = {}
    found: set[_Form] = set()
    for node in graph:
        forms = set().union(*(behind.get(source, ()) for source in node.sources))
        found |= {form for form in forms if form[0] == node.shape}
        if isinstance(node, Reduce) and node.sources[0].numel <= _FEW_TERMS:
            forms.add((node.sources[0].shape, node.axes))
        behind[node] = {form for form in forms if node.numel < math.prod(form[0])}
    return found


def _sliced_in(graph: Sequence[Node]) -> list[Reduce]:
    return [node for node in graph if isinstance(node, Reduce) and _sliced_axes(node)]


def statistics_to_keep(graph: Sequence[Node], trained: Iterable[Node]) -> list[Node]:
    """Returns the reductions that backward should not repeat.

    One in slices would cost two kernels. A norm's would hold up each row of a kernel that takes its
    rows in turn, to sum the weight's gradient.
    """
    sliced = _sliced_in(graph)
    whole = _small_and_spread_again(graph if sliced else ())
    kept: list[Node] = [x for x in sliced if (x.sources[0].shape, x.axes) not in whole]
    lines = {node.numel for node in trained if node.rank == 1}
    sums = (x for x in graph if isinstance(x, Reduce) and x.op in ("sum", "offset", "deviation"))
    return kept + [node for node in sums if node.extent in lines and _across_rows_of(node)]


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


def _slice_lengths(terms: int, slices: int) -> Node:
    is_longer = Position((slices,), torch.float32, (1,), ()) < scalar(terms % slices)
    return where(is_longer, scalar(terms // slices + 1), scalar(terms // slices))


class ReductionSplitter:
    """Rewrites each Reduce that it is called on. Sums of the same terms share their Partials."""

    def __init__(self, cores: int, graph: Sequence[Node]) -> None:
        self._cores = cores
        graph = graph if _sliced_in(graph) else ()
        self._across_rows = {form for node in graph if (form := _across_rows_of(node))}
        self._whole = _small_and_spread_again(graph)
        self._partials: dict[tuple[str, Node, tuple[int, ...]], Node] = {}

    def __call__(self, node: Node) -> Node:
        if not isinstance(node, Reduce) or not (axes := tuple(sorted(_sliced_axes(node)))):
            return node
        terms, *centre = node.sources
        if (terms.shape, node.axes) in self._whole:
            return node
        parts = self._partial(node.op, terms, axes)
        if centre:
            counts = _slice_lengths(shaping.count_along(terms, axes), parts.shape[-1])
            gap = self._partial("offset", terms, axes) - shaping.unsqueeze(centre[0], -1)
            parts = counts * gap if node.op == "offset" else parts + counts * gap * gap
        joined = shaping.reduce("sum" if centre else node.op, parts, [*node.axes, node.rank])
        result = shaping.without_axes(joined, [node.rank])
        # Views of the node have its strides, and count on it to be a base.
        return Pointwise(node.shape, node.dtype, node.strides, (result,), "copy")

    def _partial(self, op: str, terms: Node, axes: tuple[int, ...]) -> Node:
        if (op, terms, axes) not in self._partials:
            kept = [1 if axis in axes else size for axis, size in enumerate(terms.shape)]
            may_join_rows = op == "sum" and (terms.shape, axes) in self._across_rows
            # A thread of a row takes twice as many columns.
            to_fill = (1 + may_join_rows) * _RESULTS_TO_FILL_A_CORE * self._cores // math.prod(kept)
            by_depth = shaping.count_along(terms, axes) // _LEAST_TERMS_IN_A_SLICE
            shape = (*kept, max(min(to_fill, by_depth, _MOST_SLICES), 2))
            strides = layouts.strides_in([*terms.order, terms.rank], shape)
            partial = Partial(
                shape, torch.float32, strides, (terms,), op, axes, terms.order, may_join_rows
            )
            self._partials[op, terms, axes] = partial
        return self._partials[op, terms, axes]
