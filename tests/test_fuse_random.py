"""Seeded random expression graphs, on random layouts, against float64."""

import random

import pytest
import torch
import torch.nn.functional as F
from fusion_support import check_fused
from support import fenced

# Smooth and tame, so that float32 stays near float64 however they are composed.
UNARY = [
    torch.tanh,
    torch.sin,
    torch.erf,
    F.silu,
    F.gelu,
    F.softplus,
    torch.neg,
    lambda x: x * 0.7 + 1,
]
BINARY = [
    torch.add,
    torch.sub,
    lambda x, y: x * y.tanh(),
    lambda x, y: x / (y * y + 1),
    torch.logaddexp,
]


def random_step(draw, shapes):
    """A function of the values so far."""
    first = draw.choice([len(shapes) - 1, draw.randrange(len(shapes))])
    shape = shapes[first]
    axis = draw.randrange(len(shape))
    size, axes = shape[axis], draw.sample(range(len(shape)), draw.randint(1, len(shape)))
    second = draw.choice([i for i, other in enumerate(shapes) if _broadcasts(shape, other)])
    twin = draw.choice([i for i, other in enumerate(shapes) if other == shape])
    unary, binary, order = (
        draw.choice(UNARY),
        draw.choice(BINARY),
        draw.sample(range(len(shape)), len(shape)),
    )
    start, stride, split = draw.randrange(size), draw.randint(1, 2), draw.choice([1, 2, 4])
    piece = (*[slice(None)] * axis, slice(start, None, stride))

    def assigned(x, y):
        x = x * 1
        x[piece] += y[piece]
        return x

    steps = [
        *[lambda v: unary(v[first])] * 3,
        *[lambda v: binary(v[first], v[second])] * 5,
        lambda v: v[first].permute(order),
        lambda v: v[first][piece],
        lambda v: F.pad(v[first], (start, stride)),
        lambda v: torch.cat([v[first], v[twin]], axis),
        lambda v: v[first].roll(start, axis),
        lambda v: (
            v[first].flatten(axis)
            if size % split or len(shape) > 3
            else v[first].unflatten(axis, (split, -1))
        ),
        lambda v: v[first].mean(axes, keepdim=True),
        lambda v: v[first] - v[first].var(axes, correction=0, keepdim=True).tanh(),
        lambda v: v[first].softmax(axis),
        lambda v: F.layer_norm(v[first], shape[axis:], eps=1.0),
        lambda v: assigned(v[first], v[twin]),
        lambda v: v[first] @ v[twin].mT / shape[-1] if len(shape) > 1 else v[first],
    ]
    return draw.choice(steps)


def _broadcasts(shape, other):
    return all(
        1 in pair or pair[0] == pair[1] for pair in zip(shape[::-1], other[::-1], strict=False)
    )


def check_random_graph(seed, length=8):
    draw = random.Random(seed)
    shape = [draw.choice([1, 3, 4, 8, 12]) for _ in range(draw.randint(1, 3))]
    shapes = [
        shape,
        shape,
        [draw.choice([1, size]) for size in shape[draw.randrange(len(shape)) :]],
    ]
    inputs = [
        fenced(*each, margin=draw.choice([0, 1, 8]), order=draw.sample(range(len(each)), len(each)))
        for each in shapes
    ]
    values, steps = [torch.zeros(each) for each in shapes], []
    while len(steps) < length:
        step = random_step(draw, [tuple(each.shape) for each in values])
        if (value := step(values)).numel() < 4000:
            steps.append(step)
            values.append(value)
    extra = draw.randrange(len(values))

    def function(*given):
        known = list(given)
        for step in steps:
            known.append(step(known))
        return known[-1] * 1, known[extra] * 1

    check_fused(function, *inputs, launches=None, backward=100, roundings=2)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(i, marks=pytest.mark.slow) for i in range(4, 12))]
)
def test_random_graphs(seed):
    check_random_graph(seed)
