"""Slice stores and gathers. Nothing lowers to a gather or a moving store yet, so we build those."""

import pytest
import torch
from fusion_support import assert_near
from support import exact, fence, fenced

import mps_ops
from mps_ops.compiler.compiled import Compiled
from mps_ops.compiler.ir import autodiff, memory, shaping
from mps_ops.compiler.ir.nodes import Input, Unfusable, pointwise
from mps_ops.runtime.runtime_values import CallInt


@pytest.fixture(params=["kernels", "aten"])
def launches(request):
    """Runs a test on our kernels, and then on the fallback. Counts only for the former."""
    if request.param == "aten":
        request.getfixturevalue("no_kernels")
    return lambda trace, count: len(trace.launches) == count * (request.param == "kernels")


def append(cache, new):
    cache[:, 5:7] = new * 2


def read_after(cache, new):
    cache[:, 5:7] = new * 2
    return cache * 2


def read_before(cache, new):
    old = cache * 2
    cache[:, 5:7] = new * 2
    return old + cache


def overlapping(cache, new):
    cache[:, 1:] = cache[:, :-1] * 2


def swap(cache, new):
    first = cache[:, :2] * 2
    cache[:, :2] = cache[:, 2:4] * 2
    cache[:, 2:4] = first


def in_turn_with_whole_updates(cache, new):
    cache[:, :2] = new * 2
    before = cache * 2
    cache *= 2
    cache[:, 1:3] = new
    return before


def strided(cache, new):
    cache.transpose(0, 1)[1:9:4, :, ::2].mul_(2)


def then_a_matmul(cache, new):
    cache[:, 5:7] = new * 2
    return new @ cache[:, :7].mT


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (append, 1),
        (read_after, 2),
        (read_before, 3),
        (overlapping, 2),
        (swap, 3),
        (in_turn_with_whole_updates, 2),
        (strided, 1),
        (then_a_matmul, 2),
    ],
)
def test_slice_updates(function, count, launches):
    cache, new = fenced(3, 11, 5), fenced(3, 2, 5)
    precise, version = exact(cache), cache._version
    with mps_ops.trace() as trace:
        actual = mps_ops.fuse(function)(cache, new)
    expected = function(precise, exact(new))
    assert_near(cache, precise)
    if expected is not None:
        assert_near(actual, expected)
    assert cache._version > version
    assert launches(trace, count), trace


def test_a_slice_update_touches_only_its_slice():
    cache, new = fenced(3, 1000, 5), fenced(3, 2, 5)
    with mps_ops.trace() as trace:
        mps_ops.fuse(append)(cache, new)
    assert [launch.bytes for launch in trace.launches] == [2 * new.nbytes]


def run(build, *tensors):
    inputs = [Input.like(tensor) for tensor in tensors]
    outputs, updates = build(*inputs)
    return Compiled(inputs, outputs, updates)(tensors)


@pytest.mark.parametrize("width", [5, 8])
@pytest.mark.parametrize("places", [(3, 4), (10, 0), (10, 11), (2**40, 9), (-1, 0)])
def test_a_store_at_indices_stays_in_its_tensor(places, width):
    def build(cache, new, indices):
        updated = memory.index_store(cache, new * 2, 1, indices)
        return [updated * 2], {cache: updated}

    whole, new = fenced(3, 19, width, margin=0), fenced(3, 2, width, margin=0)
    expected = exact(whole)
    for row, place in enumerate(places):
        if 0 <= place < 11:
            expected[:, 4 + place] = exact(new)[:, row] * 2
    with mps_ops.trace() as trace:
        (doubled,) = run(build, whole[:, 4:15], new, torch.tensor(places, device="mps"))
    assert_near(whole, expected)
    assert_near(doubled, expected[:, 4:15] * 2)
    assert len(trace.launches) == 2


def test_an_embedding_fuses_and_clamps_its_indices(launches):
    def build(table, tokens):
        return [pointwise("tanh", memory.gather(table, shaping.unsqueeze(tokens, 1), 0))], {}

    table, tokens = fenced(13, 7, order=(1, 0)), torch.tensor([3, 0, 12, 13, -1, 2**40, 3])
    with mps_ops.trace() as trace:
        (actual,) = run(build, table, tokens.to("mps"))
    assert_near(actual, exact(table)[tokens.clamp(0, 12)].tanh())
    assert launches(trace, 1)


def test_a_gather_of_one_element_for_each_row_fuses_with_a_reduction(launches):
    def build(logits, targets):
        return [shaping.reduce("max", logits, [1]) - memory.gather(logits, targets, 1)], {}

    logits, targets = fence(torch.randn(5, 37)), torch.tensor([[3], [0], [36], [99], [7]])
    with mps_ops.trace() as trace:
        (actual,) = run(build, logits, targets.int().to("mps"))
    precise = exact(logits)
    assert_near(actual, precise.amax(1, True) - precise.gather(1, targets.clamp(max=36)))
    assert launches(trace, 1)


def test_a_gather_from_the_tensor_that_it_updates_reads_the_old_values():
    def build(rows, order):
        return [], {rows: pointwise("neg", memory.gather(rows, order, 0))}

    rows, order = fenced(300, 7), torch.randperm(300)[:, None]
    expected = -exact(rows)[order[:, 0]]
    run(build, rows, order.to("mps"))
    assert_near(rows, expected)


def test_a_gather_of_single_elements_has_no_gradient():
    table, indices = Input.like(torch.empty(3, 2)), Input.like(torch.zeros(4, 2).long())
    rows = memory.gather(table, indices, 0)
    with pytest.raises(Unfusable, match="only for a gather of whole rows"):
        autodiff.gradients({rows: Input.like(rows)}, [table])


@pytest.mark.parametrize("width", [5, 8])
def test_a_store_at_a_runtime_int(width, launches):
    cache, new = fenced(3, 11, width, margin=0), fenced(3, 2, width, margin=0)
    inputs, expected = [Input.like(cache), Input.like(new)], exact(cache)
    updated = memory.slice_store(inputs[0], inputs[1] * 2, axis=1, start=CallInt(0))
    compiled = Compiled(inputs, [], {inputs[0]: updated})
    with mps_ops.trace() as trace:
        for start in 0, 3, 9:
            compiled([cache, new], (), [start])
            expected[:, start : start + 2] = exact(new) * 2
    assert_near(cache, expected)
    assert launches(trace, 3)
    for start in (-1, 10) if trace.launches else ():
        with pytest.raises(RuntimeError, match="start of a slice must be from 0 to 9"):
            compiled([cache, new], (), [start])
        assert_near(cache, expected)
