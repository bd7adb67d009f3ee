"""Runs a function fused on mps, and plainly on the CPU in float64."""

import torch
from support import TOLERANCE, exact, fence
from torch.utils._pytree import tree_leaves

import mps_ops


def precise(value):
    if not isinstance(value, torch.Tensor):
        return value
    return exact(value) if value.is_floating_point() else value.cpu()


def assert_near(actual, expected, roundings=1):
    """Relative to each value, and to the result's typical size if that is over 1."""
    assert actual.is_mps
    if not actual.is_floating_point():
        assert torch.equal(actual.cpu(), expected)
        return
    expected = expected.detach().double()
    finite = expected[expected.isfinite()]
    typical = max(float(finite.abs().median()), 1) if finite.numel() else 1
    tolerance = roundings * TOLERANCE[actual.dtype]
    torch.testing.assert_close(
        exact(actual), expected, rtol=tolerance, atol=tolerance * typical, equal_nan=True
    )


def check_fused(function, *args, launches=1, backward=None, roundings=1, fused=None):
    """`backward` is the launches that the gradients may take. Returns the forward ones."""
    fused = fused or mps_ops.fuse(function)
    on_cpu = list(map(precise, args))
    pairs = [
        (ours.requires_grad_(), theirs.requires_grad_())
        for ours, theirs in zip(args, on_cpu, strict=True)
        if backward is not None and isinstance(ours, torch.Tensor) and ours.is_floating_point()
    ]
    with mps_ops.trace() as trace:
        actual = tree_leaves(fused(*args))
    assert not trace.fallbacks
    assert launches is None or len(trace.launches) == launches, trace
    expected = tree_leaves(function(*on_cpu))
    on_meta = [each.to("meta") if isinstance(each, torch.Tensor) else each for each in args]
    for got, wanted, model in zip(actual, expected, tree_leaves(function(*on_meta)), strict=True):
        assert (got.dtype, got.requires_grad) == (model.dtype, wanted.requires_grad)
        assert_near(got, wanted, roundings)
    if pairs and any(each.requires_grad for each in expected):
        _check_gradients(actual, expected, pairs, backward, roundings)
    return trace.launches


def _check_gradients(actual, expected, pairs, most_launches, roundings):
    actual, expected = ([each for each in all if each.requires_grad] for all in (actual, expected))
    seeds = [fence(torch.randn(each.shape).to(each.dtype), margin=8) for each in actual]
    ours, theirs = zip(*pairs, strict=True)
    with mps_ops.trace() as trace:
        got = torch.autograd.grad(actual, ours, seeds, materialize_grads=True)
    wanted = torch.autograd.grad(expected, theirs, list(map(exact, seeds)), materialize_grads=True)
    assert not trace.fallbacks
    assert len(trace.launches) <= most_launches, trace
    for each, other in zip(got, wanted, strict=True):
        assert_near(each, other, roundings + 1)
