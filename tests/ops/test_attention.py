"""scaled_dot_product_attention against float64, forward and backward."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from attention_support import attend, check_attention, operands
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_matches,
    check_against_stock,
    each_dtype,
    exact,
    fence,
    fenced,
    opinfo_samples,
)

import mps_ops
from mps_ops.families.attention.heuristics import DECODING
from mps_ops.registry import override

SPLIT = replace(DECODING, splits=4)


def on_mps(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device="mps")


def numbered(keys, size=64, dtype=torch.float32, heads=1):
    """Row j holds j."""
    return fence(torch.arange(keys).to(dtype)[:, None].expand(1, heads, keys, size), margin=8)


def zeros(rows, dtype=torch.float32, heads=1):
    return fence(torch.zeros(1, heads, rows, 64, dtype=dtype), margin=8)


def rows_of(out):
    assert torch.equal(out, out[:, :1, :, :1].expand_as(out))
    return out[0, 0, :, 0].tolist()


@each_dtype
def test_grouped_causal_heads_both_ways(dtype):
    inputs = operands(37, 37, dtype=dtype, heads=(4, 2), batch=2)
    check_attention(*inputs, is_causal=True, enable_gqa=True, backward=True)


@pytest.mark.parametrize("size", [8, 40, 72, 80, 96, 160, 256, 512])
def test_head_sizes(size):
    check_attention(*operands(19, 21, size, torch.half, heads=(1, 1)), backward=size in (40, 256))


def test_odd_sizes_and_strided_columns():
    inputs = operands(21, 35, 13, value_size=6, margin=1, order=(3, 0, 2, 1))
    check_attention(*inputs, scale=0.4, backward=True)


@settings(max_examples=25)
@given(st.data())
def test_random_calls(data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    queries, keys = data.draw(st.integers(1, 45)), data.draw(st.integers(1, 80))
    batch, key_heads, group = draw(1, 2), draw(1, 2), draw(1, 3)
    heads = key_heads * group
    query, key, value = operands(queries, keys, 16, heads=(heads, key_heads), batch=batch)
    lengths = data.draw(st.lists(st.integers(0, keys), min_size=batch, max_size=batch))
    mask_shape = draw(1, batch), draw(1, heads), draw(1, queries), keys
    check_attention(
        query,
        key,
        value,
        attn_mask=draw(None, (torch.rand(mask_shape) < 0.7).to("mps")),
        is_causal=draw(False, True),
        enable_gqa=True,
        window=draw(None, 1, 5, 33),
        sinks=draw(None, fenced(heads)),
        kv_length=draw(None, on_mps(lengths), on_mps(lengths[0])),
        backward=True,
    )


@pytest.mark.parametrize("mask_shape", [(1, 2, 21, 37), (37,)])
def test_an_additive_mask_gets_its_gradient_under_a_softcap(mask_shape):
    inputs = operands(21, 37, 16, batch=2)
    check_attention(*inputs, attn_mask=fenced(*mask_shape), softcap=1.5, backward=True)


def test_a_float32_mask_and_sinks_go_with_half_operands():
    inputs = operands(21, 37, 16, torch.bfloat16)
    check_attention(*inputs, attn_mask=fenced(21, 37), sinks=fenced(2), backward=True)


@pytest.mark.parametrize("queries", [1, 20])
def test_the_buffer_past_kv_length_may_hold_anything(queries):
    query, key, value = operands(queries, 70, 16, batch=2)
    for operand in key, value:
        operand[0, :, 33:], operand[1, :, 64:] = math.nan, math.inf
    options = {"kv_length": on_mps([33, 64]), "is_causal": True}
    check_attention(query, key, value, **options, backward=True)


def test_one_batch_entry_of_keys_serves_all_queries():
    query, (_, key, value) = operands(21, 9, 16, batch=3)[0], operands(21, 9, 16, heads=(1, 1))
    check_attention(query, key, value, backward=True)


@pytest.mark.slow
@each_dtype
def test_opinfo_samples(dtype):
    samples = opinfo_samples("nn.functional.scaled_dot_product_attention", dtype)
    samples = [sample for sample in samples if not sample.kwargs.get("dropout_p")]
    assert len(samples) > 4
    for sample in samples:
        options = dict(sample.kwargs)
        mask = options.pop("attn_mask", None)
        inputs = [sample.input, *sample.args] + [mask] * (mask is not None)
        check_against_stock(
            lambda *inputs, options=options: attend(*inputs, **options),
            lambda *inputs, options=options: F.scaled_dot_product_attention(*inputs, **options),
            inputs,
        )


@pytest.mark.parametrize("shape", [(21, 16), (2, 21, 16), (2, 3, 2, 21, 16)])
def test_any_rank(shape):
    inputs = [torch.randn(shape) * 4 for _ in range(3)]
    check_against_stock(attend, F.scaled_dot_product_attention, inputs)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_no_queries_or_no_keys(queries, keys):
    inputs = [x.requires_grad_() for x in operands(queries, keys, 16)]
    out = attend(*inputs)
    assert torch.equal(out.cpu(), torch.zeros(1, 2, queries, 16))
    for grad, input in zip(torch.autograd.grad(out.sum(), inputs), inputs, strict=True):
        assert torch.equal(grad.cpu(), torch.zeros(input.shape))


def test_the_output_is_ready_for_its_projection():
    assert attend(*operands(21, 9, 16, order=None)).transpose(1, 2).is_contiguous()


def test_training_keeps_nothing_quadratic():
    inputs, saved = [x.requires_grad_() for x in operands(100, 100, 16, heads=(1, 1))], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        attend(*inputs, is_causal=True)
    assert sum(each.numel() for each in saved) == 100 * (4 * 16 + 2)


def test_only_the_wanted_gradients_run():
    query, key, value = operands(21, 21, 16)
    out = attend(query.requires_grad_(), key, value)
    with mps_ops.trace() as trace:
        out.backward(torch.ones_like(out))
    assert [x.op for x in trace.launches if "attention" in x.op] == ["attention_query_grad"]


def test_a_row_that_sees_no_key_is_zero_and_so_is_its_gradient():
    query, key, value = (x.requires_grad_() for x in operands(3, 3))
    out = attend(query, key, value, on_mps([[True], [False], [True]]))
    out.sum().backward()
    assert not out[:, :, 1].any()
    assert not query.grad[:, :, 1].any()
    assert all(x.grad.isfinite().all() for x in (query, key, value))


def test_a_row_masked_by_the_lowest_float_attends_evenly_as_in_torch():
    mask = fence(torch.full((3, 5), torch.finfo(torch.float32).min))
    value = numbered(5).requires_grad_()
    out = attend(zeros(3), zeros(5), value, mask)
    out.sum().backward()
    assert rows_of(out) == pytest.approx([2] * 3)
    assert rows_of(value.grad) == pytest.approx([0.6] * 5)


@pytest.mark.parametrize("queries", [2, 8, 9])
def test_few_queries_keep_their_strides(queries):
    check_attention(*operands(queries, 12, heads=(3, 3), batch=2))


def test_scores_do_not_overflow_half():
    large = zeros(4, torch.half) + 40
    assert rows_of(attend(large, large, torch.ones_like(large))) == [1] * 4


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_no_future_key_leaks(dtype):
    out = attend(zeros(21, dtype), zeros(21, dtype), numbered(21, 64, dtype), is_causal=True)
    assert rows_of(out) == [row / 2 for row in range(21)]


@pytest.mark.parametrize("keys", [1023, 1024, 1025, 4097])
def test_split_decoding_sums_in_float32_and_repeats_exactly(keys, unchecked):
    query = zeros(1, torch.bfloat16, heads=6)
    key, value = (zeros(keys, torch.bfloat16, heads=2) for _ in range(2))
    value[:, :, -1] = 1024
    with override(SPLIT), mps_ops.trace() as trace:
        first = attend(query, key, value, enable_gqa=True)
        again = attend(query, key, value, enable_gqa=True)
    assert "split" in str(trace.launches[0].config)
    assert rows_of(first) == [torch.tensor(1024 / keys).bfloat16().item()]
    assert torch.equal(again, first)


def test_splits_with_sinks_and_lengths_that_leave_some_empty():
    inputs = operands(2, 600, 16, torch.half, heads=(2, 1), batch=2)
    options = {"kv_length": on_mps([3, 577]), "sinks": fenced(2), "is_causal": True}
    with override(SPLIT):
        launches = check_attention(*inputs, enable_gqa=True, **options)
    assert "split" in str(launches[0].config)


@pytest.mark.parametrize("size", [24, 96])
def test_the_value_has_its_own_size(size):
    out = attend(zeros(3), zeros(5), numbered(5, size))
    assert out.shape == (1, 1, 3, size)
    assert rows_of(out) == pytest.approx([2] * 3)


def test_no_read_leaves_the_mask():
    out = attend(zeros(11), zeros(70), zeros(70) + 1, fence(torch.zeros(11, 70)))
    assert_matches(out, torch.ones(1, 1, 11, 64).double())


def test_the_causal_corner_is_top_left_without_kv_length():
    inputs = zeros(2), zeros(6), numbered(6)
    assert rows_of(attend(*inputs, is_causal=True)) == [0, 0.5]
    assert rows_of(attend(*inputs, is_causal=True, kv_length=on_mps(6))) == pytest.approx([2, 2.5])


def test_a_window_holds_as_many_keys_as_it_says_in_prefill_and_decoding():
    cache, options = (zeros(9), numbered(9)), {"is_causal": True, "window": 4}
    expected = pytest.approx([0, 0.5, 1, 1.5, 2.5, 3.5, 4.5, 5.5, 6.5])
    assert rows_of(attend(zeros(9), *cache, **options)) == expected
    steps = [attend(zeros(1), *cache, **options, kv_length=on_mps(n + 1)) for n in range(9)]
    assert rows_of(torch.cat(steps, 2)) == expected


def test_a_kv_length_outside_the_buffer_is_clamped():
    query, key, value = operands(1, 9, 16, batch=2)
    out = attend(query, key, value, kv_length=on_mps([2**40, -3]))
    assert_matches(out[:1], F.scaled_dot_product_attention(*map(exact, (query, key, value)))[:1])
    assert not out[1].any()
