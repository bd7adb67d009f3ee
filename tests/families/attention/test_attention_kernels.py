"""Attention's tiles, its rules, and its results beside MLX's kernels."""

import itertools
from dataclasses import replace

import pytest
import torch
from attention_support import attend, check_attention, operands
from support import assert_matches, cause_for_aten, exact, fenced, needs_simulator, run_peer

import mps_ops
from mps_ops.families.attention import heuristics
from mps_ops.families.attention.problem import AttentionProblem, Pass, Variant
from mps_ops.registry import candidates, override, selection
from mps_ops.runtime.causes import Cause
from mps_ops.runtime.device import required_device
from tools import mlx_attention


def problem(queries=512, size=64, dtype=torch.half, which=Pass.FORWARD, **options):
    return AttentionProblem(Variant(which, dtype, size, size), 1, 8, 4, queries, 512, **options)


@pytest.mark.slow
@pytest.mark.parametrize("tile", [*heuristics.TALL_TILES, *heuristics.SHORT_TILES], ids=str)
def test_every_tile_in_every_pass(tile):
    inputs = operands(tile.tile + 3, 2 * tile.step + 5, 24, torch.half, heads=(2, 1))
    with override(tile):
        launches = check_attention(*inputs, enable_gqa=True, window=tile.step + 9, backward=True)
    assert [each.config for each in launches if "attention" in each.op] == [tile] * 3


@pytest.mark.parametrize("splits", [2, 7])
def test_any_number_of_splits_serves_prefill_and_training_too(splits):
    inputs = operands(21, 300, 16)
    with override(replace(heuristics.PREFILL, splits=splits)):
        launches = check_attention(*inputs, backward=True)
    assert "merge" in launches[1].kernel


def test_candidates_start_with_the_tile_that_runs():
    inputs = operands(21, 37, 16)
    configs = candidates("scaled_dot_product_attention", *inputs)
    assert len(set(configs)) == len(configs) > 4
    assert check_attention(*inputs)[0].config == configs[0]


def test_the_rules_have_a_tile_for_every_head_size():
    device = required_device()
    for size, which, queries, dtype in itertools.product(
        range(1, 513, 7), Pass, (1, 4, 512), (torch.half, torch.float32)
    ):
        own = problem(queries, size, dtype, which)
        tile = heuristics.preferred_tile(own, device)[0]
        assert tile.rejection(own.variant, device) is None
        assert tile.resident_registers(own.variant) <= 64


@pytest.mark.parametrize(
    ("own", "is_ours"),
    [
        (problem(), torch.__version__ < "2.13"),
        (problem(is_causal=True), torch.__version__ < "2.13"),
        (problem(queries=8), True),
        (problem(size=40), True),
        (problem(window=64), True),
        (problem(has_length=True), True),
        (problem(has_sinks=True), True),
        (problem(is_training=True), True),
    ],
    ids=str,
)
def test_an_untuned_mac_leaves_only_plain_prefill_to_stock(own, is_ours, untuned_mac):
    device = required_device()
    assert cause_for_aten(own, device) == (None if is_ours else Cause.UNTUNED)
    assert cause_for_aten(own, device, until_tuned=False) is None


@pytest.mark.skipif(torch.__version__ < "2.13", reason="stock fuses prefill from 2.13")
def test_the_backend_is_cautious_and_a_direct_call_is_not(untuned_mac):
    inputs = operands(37, 37)
    function = torch.nn.functional.scaled_dot_product_attention
    compiled = torch.compile(lambda *inputs: function(*inputs) * 2, backend="mps_ops")
    with mps_ops.trace(stock=True) as trace:
        out = compiled(*inputs)
    assert {each.cause for each in trace.stock} == {"not tuned yet"}
    assert_matches(out, 2 * function(*map(exact, inputs)))
    assert check_attention(*inputs)[0].op == "attention"


def test_a_new_kv_length_plans_nothing(monkeypatch):
    inputs = operands(1, 70, 16)
    check_attention(*inputs, kv_length=torch.tensor(3, device="mps"))
    monkeypatch.delitem(selection.PLANNERS, "_attention")
    monkeypatch.setattr(heuristics, "preferred_tile", None)
    check_attention(*inputs, kv_length=torch.tensor(61, device="mps"))


def test_the_count_of_visible_scores():
    for queries, keys, is_causal, window, has_length in itertools.product(
        (1, 5, 9), (1, 7), (False, True), (None, 1, 3), (False, True)
    ):
        own = replace(problem(queries), keys=keys, is_causal=is_causal, window=window)
        behind = torch.arange(queries)[:, None] + (keys - queries) * has_length - torch.arange(keys)
        hidden = (behind < 0) & is_causal | (behind.abs() >= (window or 99))
        assert replace(own, has_length=has_length).visible_pairs == (~hidden).sum()


@needs_simulator
def test_mlxs_steel_attention_agrees(unchecked):
    inputs = operands(37, 70, heads=(4, 2), margin=0, order=None)
    theirs, sinks = torch.full_like(inputs[0], torch.nan), fenced(4, margin=0)
    run_peer(mlx_attention.steel(*inputs, theirs, is_causal=True, window=20, sinks=sinks))
    options = {"window": 20, "sinks": sinks, "kv_length": torch.tensor(70, device="mps")}
    assert_matches(attend(*inputs, is_causal=True, enable_gqa=True, **options), exact(theirs))


@needs_simulator
@pytest.mark.parametrize("blocks", [0, 32])
def test_mlxs_vector_attention_agrees(blocks, unchecked):
    inputs = operands(1, 300, heads=(4, 2), margin=0, order=None)
    theirs = torch.full_like(inputs[0], torch.nan)
    run_peer(*mlx_attention.vector(*inputs, theirs, blocks))
    assert_matches(attend(*inputs, enable_gqa=True), exact(theirs))
