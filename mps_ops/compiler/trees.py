"""Walks the tuples, lists, dictionaries and slices in a call's arguments, like a pytree."""

from collections.abc import Callable
from typing import Any

import torch

from mps_ops.runtime.runtime_values import CallInt


def mapped(kind: Any, change: Callable[[Any], Any], tree: Any) -> Any:
    """Returns the tree with `change` applied to every instance of `kind`."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, tuple | list) and not isinstance(tree, CallInt):
        items = [mapped(kind, change, item) for item in tree]
        is_size = type(tree) is torch.Size and all(type(item) is int for item in items)
        if is_size or hasattr(tree, "n_fields"):  # Only torch.return_types have n_fields.
            return type(tree)(items)
        return items if isinstance(tree, list) else tuple(items)
    if isinstance(tree, dict):
        return {name: mapped(kind, change, item) for name, item in tree.items()}
    if isinstance(tree, slice):
        return slice(*mapped(kind, change, (tree.start, tree.stop, tree.step)))
    return tree


def leaves(kind: Any, tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(kind, found.append, tree)
    return found
