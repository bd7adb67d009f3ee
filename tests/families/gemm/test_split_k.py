"""Deep, narrow problems."""

from dataclasses import replace

import pytest
import torch
from support import assert_matches, check_linear, each_dtype, exact, fenced, planned, weights

import mps_ops
from mps_ops.families.gemm import tiles
from mps_ops.registry import override
from mps_ops.sim.chips import CHIPS


@each_dtype
@pytest.mark.parametrize(
    "tile", [tiles.SMALL, tiles.THIN_8, tiles.GEMV_SHALLOW, tiles.MPP_SMALL], ids=str
)
def test_every_family_splits_and_keeps_the_epilogue(tile, dtype, request):
    if tile == tiles.MPP_SMALL:
        request.getfixturevalue("with_mpp")
    x, w = fenced(3, 328, dtype=dtype, margin=8), weights(37, 328, dtype=dtype, margin=8)
    with override(replace(tile, splits=3)):
        launches = check_linear(x, w, fenced(37, dtype=dtype), fenced(3, 37, dtype=dtype), "gelu")
    assert [each.kernel.endswith("wide") for each in launches] == [True, False]
    assert sum(each.flops for each in launches) == 2 * 3 * 328 * 37
    assert not any("atomic" in each.source for each in launches)


@pytest.mark.parametrize("k", [0, 1, 64, 65, 127, 128, 129, 257])
def test_any_depth_takes_a_forced_split(k):
    with override(replace(tiles.TINY, splits=4)):
        assert len(check_linear(fenced(5, k), weights(7, k))) == 1 + (k > 64)


def test_a_batch_and_a_preactivation():
    x, w = fenced(2, 3, 5, 200, order=(2, 0, 1, 3)).requires_grad_(), weights(7, 200)
    other = fenced(2, 1, 200, 7, scale=0.07)
    with override(replace(tiles.TINY, splits=2)), mps_ops.trace() as trace:
        assert_matches(torch.ops.mps_ops.matmul(x, other), exact(x) @ exact(other))
        torch.ops.mps_ops.linear(x, w, activation="tanh").sum().backward()
    assert sum("split_k_reduce" in each.kernel for each in trace.launches) == 2
    assert_matches(x.grad, (1 - (exact(x) @ exact(w).t()).tanh() ** 2) @ exact(w))


def test_a_weight_gradient_splits_by_rule_and_gives_the_same_bits():
    x, upstream = (
        fenced(4100, 24, dtype=torch.half),
        fenced(4100, 20, dtype=torch.half, scale=1 / 64),
    )
    w = weights(20, 24, dtype=torch.half).requires_grad_()
    out = torch.ops.mps_ops.linear(x, w)
    with mps_ops.trace() as trace:
        first, second = (torch.autograd.grad(out, w, upstream, retain_graph=True)[0] for _ in "12")
    assert all(each.op == "weight_grad" and each.config.splits > 1 for each in trace.launches)
    assert torch.equal(first.cpu(), second.cpu())
    assert_matches(first, exact(upstream).t() @ exact(x))


@pytest.mark.parametrize(("side", "slices"), [(512, 32), (1024, 15), (2828, 2), (2829, 0)])
def test_scratch_stays_under_64_mb(side, slices):
    plan = planned(side, 64 * 480, side, CHIPS["M1"], config=replace(tiles.SQUARE, splits=32))
    scratch = sum(each.nbytes for each in plan.allocations[1:])
    assert scratch == 4 * slices * side * side <= 64e6
