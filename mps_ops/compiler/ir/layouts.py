"""The strides that PyTorch would give a result."""

import math
from collections.abc import Iterator, Sequence

Sizes = tuple[int, ...]


def strides_in(order: Sequence[int], shape: Sequence[int]) -> Sizes:
    """Dense. `order` lists the axes, innermost first."""
    strides, step = [0] * len(shape), 1
    for axis in order:
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def memory_order(shape: Sizes, *operands: Sizes) -> list[int]:
    """Innermost first, as in TensorIterator: the first operand to tell two axes apart wins."""

    def compare(inner: int, outer: int) -> int:
        for strides in operands:
            if strides[inner] and strides[outer]:
                if strides[inner] != strides[outer]:
                    return strides[inner] - strides[outer]
                if shape[inner] > shape[outer]:
                    return 1
        return 0

    order = list(reversed(range(len(shape))))
    for first in range(1, len(order)):
        moving = first
        for other in reversed(range(first)):
            verdict = compare(order[other], order[moving])
            if verdict < 0:
                break
            if verdict > 0:
                order[other], order[moving] = order[moving], order[other]
                moving = other
    return order


def broadcast_strides(own: Sizes, strides: Sizes, shape: Sizes) -> Sizes:
    added = len(shape) - len(own)
    pairs = zip(own, strides, shape[added:], strict=True)
    return (0,) * added + tuple(step if size == goal else 0 for size, step, goal in pairs)


def broadcast_shape(*shapes: Sizes) -> Sizes:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1 and result[axis] not in (1, size):
                raise ValueError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
            result[axis] = result[axis] if size == 1 else size
    return tuple(result)


def same_layout(shape: Sizes, strides: Sizes, others: Sizes) -> bool:
    return 0 in shape or all(
        n == 1 or a == b for n, a, b in zip(shape, strides, others, strict=True)
    )


def runs(old: Sizes, new: Sizes) -> Iterator[tuple[list[int], list[int]]]:
    """Pairs the axes of two shapes, in runs of equally many elements. Skips those of size 1."""
    left, right = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new))
    while left:
        old_run, new_run = [left.pop()], [right.pop()]
        while gap := math.prod(old[i] for i in old_run) - math.prod(new[i] for i in new_run):
            if gap < 0:
                old_run.append(left.pop())
            else:
                new_run.append(right.pop())
        yield old_run, new_run  # innermost first


def view_strides(old: Sizes, strides: Sizes, new: Sizes) -> Sizes | None:
    """Returns the strides of a view with the new shape, or None if there is no such view."""
    if 0 in old:
        return strides_in(range(len(new))[::-1], new)
    found: dict[int, int] = {}
    for old_run, new_run in runs(old, new):
        step = strides[old_run[0]]
        for axis in old_run:
            if strides[axis] != step:
                return None
            step *= old[axis]
        step = strides[old_run[0]]
        for axis in new_run:
            found[axis] = step
            step *= new[axis]
    covered = 1
    for axis in reversed(range(len(new))):
        covered = found.setdefault(axis, covered) * new[axis]
    return tuple(found[axis] for axis in range(len(new)))
