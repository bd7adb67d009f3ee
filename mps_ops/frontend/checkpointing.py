"""Makes a checkpoint's recomputation take the path that its forward pass took.

torch.utils.checkpoint pairs the tensors that the two passes save by their order alone. A fused call
saves other tensors than the plain function does, so a cache that has filled in between, or a hook
that has come or gone, must not change which of the two runs.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from mps_ops.runtime import private_torch

# This holds each call's choice in order, by checkpoint and then by function.
_choices: WeakKeyDictionary[object, dict[object, list[object]]] = WeakKeyDictionary()
# This holds the choices that a recomputation has yet to repeat, by its pack hook.
_remaining: WeakKeyDictionary[object, dict[object, Iterator[object]]] = WeakKeyDictionary()


def earlier_choice(pack_hook: object, function: object) -> Any:
    """Returns what this call chose in the forward pass, or None outside a recomputation."""
    frame, is_recomputing = private_torch.checkpoint_frame(pack_hook)
    if not is_recomputing:
        return None
    choices = _choices.get(frame, {}).get(function, ())
    return next(_remaining.setdefault(pack_hook, {}).setdefault(function, iter(choices)), None)


def note_choice(pack_hook: object, function: object, choice: object) -> None:
    frame, is_recomputing = private_torch.checkpoint_frame(pack_hook)
    if frame is not None and not is_recomputing:
        _choices.setdefault(frame, defaultdict(list))[function].append(choice)
