"""Flattens and unflattens the containers in a function's arguments or result, like a pytree."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

from mps_ops.frontend.tracing import allowlist

# A leaf's layout is None. A container's is its type, its keys if any, and its items' layouts.
Layout = tuple[type, tuple[object, ...] | None, tuple["Layout", ...]] | None


def flatten(tree: object) -> tuple[list[object], Layout]:
    """Returns the leaves and the layout. A user's container is a leaf, as we cannot rebuild it."""
    leaves: list[object] = []
    return leaves, _layout_of(tree, leaves)


def _layout_of(tree: Any, leaves: list[object]) -> Layout:
    kind = type(tree)
    if kind in (dict, collections.OrderedDict) and all(map(allowlist.is_immutable, tree)):
        return kind, tuple(tree), tuple([_layout_of(item, leaves) for item in tree.values()])
    if kind is list or allowlist.is_tuple_type(kind):
        return kind, None, tuple([_layout_of(item, leaves) for item in tree])
    leaves.append(tree)
    return None


def mutable_containers(tree: Any) -> Iterator[object]:
    if issubclass(type(tree), dict | list):
        yield tree
    if issubclass(type(tree), dict | list | tuple):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from mutable_containers(item)


def unflatten(leaves: Iterable[object], layout: Layout) -> Any:
    return _filled(layout, iter(leaves))


def _filled(layout: Layout, leaves: Iterator[object]) -> object:
    if layout is None:
        return next(leaves)
    kind, keys, parts = layout
    items = [_filled(part, leaves) for part in parts]
    return sequence_of(kind, items) if keys is None else kind(zip(keys, items, strict=True))


def sequence_of(kind: type, items: list[object]) -> object:
    return kind(*items) if hasattr(kind, "_make") else kind(items)
