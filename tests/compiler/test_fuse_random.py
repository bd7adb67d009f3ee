"""Seeded random expression graphs, on random layouts, against float64."""

import random

import pytest
import torch
import torch.nn.functional as F
from fusion_support import assert_near, check_fused
from support import exact, fenced

import mps_ops
from mps_ops.compiler.ir import matmul
from mps_ops.families.gemm.planner import plan_gemm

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


def random_step(draw, shapes, is_product=False):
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
    return steps[-1] if is_product else draw.choice(steps)


def _broadcasts(shape, other):
    return all(
        1 in pair or pair[0] == pair[1] for pair in zip(shape[::-1], other[::-1], strict=False)
    )


def random_graph(seed, length=8, with_products=False):
    """Returns a function and its inputs. With products, one comes third and one last."""
    draw = random.Random(seed)
    shape = [draw.choice([1, 3, 4, 8, 12]) for _ in range(draw.randint(1 + with_products, 3))]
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
        is_product = with_products and len(steps) in (2, length - 1)
        step = random_step(draw, [tuple(each.shape) for each in values], is_product)
        if (value := step(values)).numel() < 4000:
            steps.append(step)
            values.append(value)
    extra = draw.randrange(len(values))

    def function(*given):
        known = list(given)
        for step in steps:
            known.append(step(known))
        return known[-1] * 1, known[extra] * 1

    return function, inputs


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(i, marks=pytest.mark.slow) for i in range(4, 12))]
)
def test_random_graphs(seed):
    function, inputs = random_graph(seed)
    check_fused(function, *inputs, launches=None, backward=100, roundings=2)


def check_with_fallbacks(function, inputs):
    """Returns the trace. The results are changed in place, which autograd forbids for a view."""
    twins = [exact(tensor.requires_grad_()).requires_grad_() for tensor in inputs]
    with mps_ops.trace() as trace:
        actual = [result.mul_(0.5) for result in mps_ops.fuse(function)(*inputs)]
        seeds = [fenced(*result.shape) for result in actual]
        actual += torch.autograd.grad(actual, inputs, seeds, materialize_grads=True)
    expected = [result * 0.5 for result in function(*twins)]
    expected += torch.autograd.grad(expected, twins, [*map(exact, seeds)], materialize_grads=True)
    for got, wanted in zip(actual, expected, strict=True):
        assert_near(got, wanted, roundings=3)
    return trace


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_random_graphs_with_their_products_on_stock(seed, products_on_stock, monkeypatch):
    monkeypatch.setattr(
        matmul, "plan_gemm", lambda *args, **_: plan_gemm(*args, prefer_aten_until_tuned=True)
    )
    trace = check_with_fallbacks(*random_graph(seed, length=6, with_products=True))
    assert {fallback.op for fallback in trace.fallbacks} == {"matmul"}
    assert {launch.op for launch in trace.launches} == {"fuse"}


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs_wholly_on_stock(seed, no_kernels):
    trace = check_with_fallbacks(*random_graph(seed, with_products=True))
    assert {fallback.reason for fallback in trace.fallbacks} == {"the test has no kernels"}
    assert not trace.launches
