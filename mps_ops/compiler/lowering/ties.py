"""Says which operand gets the gradient at a tie, which depends on the release of torch."""

import torch

from mps_ops.compiler.ir.nodes import Node, pointwise, where

ARE_SHARED = torch.__version__ >= "2.14"  # in the gradients of clamp, fmax and fmin


def closed_clamp(x: Node, low: Node | None, high: Node | None) -> Node:
    """Gives clamp's gradient before torch 2.14. On a bound x gets it, and at a NaN none does."""
    if low is None:
        assert high is not None
        return where(x <= high, x, where(x > high, high, 0))
    if high is None:
        return where(x >= low, x, where(x < low, low, 0))
    bound = where((x > high) | (high < low), high, where((x < low) & (low < high), low, 0))
    return where((x >= low) & (x <= high), x, bound)


def open_clamp(x: Node, low: Node | None, high: Node | None) -> Node:
    """Gives the gradient of clamp between numbers from torch 2.14, which is 0 on a bound."""
    inside = x if low is None else where(x > low, x, 0)
    return inside if high is None else where(x < high, inside, 0)


def sharing_clamp(x: Node, low: Node | None, high: Node | None) -> Node:
    """Gives clamp's gradient between tensors from torch 2.14, where x shares it with a bound."""
    if low is None or high is None:
        bound = low or high
        assert bound is not None
        return pointwise("maximum" if high is None else "minimum", x, bound)
    on_low, on_high = (pointwise("eq", x, bound) & (low < high) for bound in (low, high))
    return (
        where((x < low) | (x > high), 0, where(on_low | on_high, x * 0.5, x))
        + where((x < low) & (low <= high), low, where(on_low, low * 0.5, 0))
        + where(((x > high) & (low <= high)) | (high < low), high, where(on_high, high * 0.5, 0))
    )
