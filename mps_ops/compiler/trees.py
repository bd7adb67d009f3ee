"""Goes through the tuples, lists, dictionaries and slices of a call's arguments."""

from collections.abc import Callable
from typing import Any

import torch


def mapped(kind: Any, change: Callable[[Any], Any], tree: Any) -> Any:
    """With each leaf of this type changed."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, tuple | list):
        items = [mapped(kind, change, each) for each in tree]
        is_size = type(tree) is torch.Size and all(type(item) is int for item in items)
        if is_size or hasattr(tree, "n_fields"):  # the latter is one of torch.return_types
            return type(tree)(items)
        return items if isinstance(tree, list) else tuple(items)
    if isinstance(tree, dict):
        return {name: mapped(kind, change, each) for name, each in tree.items()}
    if isinstance(tree, slice):
        return slice(*mapped(kind, change, (tree.start, tree.stop, tree.step)))
    return tree


def leaves(kind: Any, tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(kind, found.append, tree)
    return found
