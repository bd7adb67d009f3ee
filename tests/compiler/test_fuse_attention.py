"""fuse and the backend find attention, however it is written."""

import math

import pytest
import torch
import torch.nn.functional as F
from attention_support import operands
from fusion_support import assert_near, check_fused, precise
from support import fence, fenced

import mps_ops


def ops_of(launches):
    return [launch.op for launch in launches]


def repeat_kv(x, group):
    batch, heads, rows, columns = x.shape
    spread = x[:, :, None].expand(batch, heads, group, rows, columns)
    return spread.reshape(batch, heads * group, rows, columns)


@pytest.mark.parametrize("repeat", [repeat_kv, lambda x, group: x.repeat_interleave(group, 1)])
def test_repeated_heads_and_the_usual_reshape_cost_nothing(repeat):
    def block(query, key, value):
        out = F.scaled_dot_product_attention(query, repeat(key, 2), repeat(value, 2), None, 0, True)
        return out.transpose(1, 2).contiguous().flatten(2)

    assert ops_of(check_fused(block, *operands(21, 21, 16, heads=(4, 2)))) == ["attention"]


def test_torchs_function_trains():
    def block(query, key, value, mask):
        return F.scaled_dot_product_attention(query * 2, key * 2, value * 2, mask) * 2

    check_fused(block, *operands(21, 37, 16), fenced(21, 37), launches=None, backward=12)


WRITTEN_OUT = {
    "scaled": lambda q, k, v, m: torch.softmax(q @ k.mT * 0.25 + m, -1) @ v,
    "divided": lambda q, k, v, m: (q @ k.transpose(-2, -1) / math.sqrt(16)).softmax(-1) @ v,
    "in float32": lambda q, k, v, m: F.softmax(q @ k.mT + m, -1, dtype=torch.float32).to(v) @ v,
    "filled": lambda q, k, v, m: (q @ k.mT).masked_fill(m > 1, -math.inf).softmax(-1) @ v,
    "capped": lambda q, k, v, m: (torch.tanh(q @ k.mT * 0.25 / 3) * 3 + m).softmax(-1) @ v,
}


@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_written_out_attention(name):
    launches = check_fused(WRITTEN_OUT[name], *operands(21, 37, 16), fenced(21, 37), launches=None)
    assert [op for op in ops_of(launches) if op != "fuse"] == ["attention"]


def test_written_out_attention_trains():
    arguments = *operands(21, 37, 16), fenced(21, 37)
    launches = check_fused(WRITTEN_OUT["scaled"], *arguments, launches=None, backward=8)
    assert "attention" in ops_of(launches)


NOT_ATTENTION = {
    "weights returned": lambda q, k, v: (w := (q @ k.mT).softmax(-1), w @ v),
    "scores returned": lambda q, k, v: (s := q @ k.mT, s.softmax(-1) @ v),
    "another axis": lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    "a negative scale": lambda q, k, v: (q @ k.mT * -0.25).softmax(-1) @ v,
    "scores in the mask": lambda q, k, v: ((s := q @ k.mT / 4) + s.relu()).softmax(-1) @ v,
    "a scaled mask": lambda q, k, v: ((q @ k.mT + k[..., 0, :1, None]) * 0.25).softmax(-1) @ v,
}


@pytest.mark.parametrize("name", NOT_ATTENTION)
def test_what_only_looks_like_attention_keeps_its_meaning(name):
    launches = check_fused(NOT_ATTENTION[name], *operands(9, 11, 16), launches=None, roundings=2)
    assert "attention" not in ops_of(launches)


def test_an_operand_changed_between_the_two_products_keeps_its_old_value():
    def block(query, key, value):
        query = query * 0.25
        weights = (query @ key.mT).softmax(-1)
        query.mul_(2)
        return weights @ value, query

    check_fused(block, *operands(9, 11, 16), launches=None)


def by_slice(cache, new, positions):
    cache[:, :, 5:7] = new


def by_index(cache, new, positions):
    cache.index_copy_(2, positions, new)


@pytest.mark.parametrize("write", [by_slice, by_index])
def test_a_cache_is_written_by_the_kernel_that_made_the_values(write):
    def step(query, key, cache, positions):
        write(cache, key.tanh(), positions)
        return F.scaled_dot_product_attention(query, cache, cache)

    query, key, _ = operands(2, 2, 16)
    arguments = query, key, fenced(1, 2, 40, 16, margin=8), torch.tensor([5, 6], device="mps")
    on_cpu = list(map(precise, arguments))
    with mps_ops.trace(stock=True) as trace:
        out = torch.compile(step, backend="mps_ops", fullgraph=True)(*arguments)
    assert ops_of(trace.launches) == ["fuse", "attention"]
    assert not trace.stock
    assert_near(out, step(*on_cpu))
    assert_near(arguments[2], on_cpu[2])


def test_an_index_outside_the_cache_writes_nothing():
    cache = fence(torch.zeros(3, 4))
    write = mps_ops.fuse(lambda cache, at, new: cache.index_copy_(0, at, new + 1))
    write(cache, torch.tensor([3, 1, -1], device="mps"), torch.zeros(3, 4, device="mps"))
    assert cache.sum(1).tolist() == [0, 4, 0]
