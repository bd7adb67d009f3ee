"""The cost model, with Apple's figures. Its accuracy is a matter for benchmarks/nvidia/rules.py."""

import math
import random
from dataclasses import replace

import pytest
import torch
from conv_support import planned_conv
from support import planned

from mps_ops.families.gemm import heuristics, tiles
from mps_ops.families.gemm.problem import Epilogue, GemmProblem, OperandLayout
from mps_ops.registry.cost import Work
from mps_ops.registry.family import OnDemand, family_of
from mps_ops.registry.selection import read_problem
from mps_ops.sim.chips import CHIPS, H100, H200

ALIGNED = OperandLayout(True, True)


def problem(m, k, n, dtype=torch.half, b=ALIGNED):
    return GemmProblem(m, n, k, 1, dtype, ALIGNED, b, Epilogue(), (k, k))


def ranking(own, device):
    return family_of(own).rank(own, device)


def seconds(own, tile, device):
    return sum(work.seconds(device) for work in family_of(own).work(own, tile, device))


def test_it_agrees_with_published_figures():
    """metal-benchmarks has GEMM at about 80% of an M1's 2.6 TFLOP/s, and Apple its 67 GB/s."""
    large, row = problem(4096, 1024, 1024, torch.float32), problem(1, 4096, 16384)
    assert 0.7 < large.flops / seconds(large, tiles.SQUARE, CHIPS["M1"]) / 2.6e12 < 0.9
    assert 0.7 < 2 * row.n * row.k / seconds(row, tiles.GEMV_DEEP, CHIPS["M1"]) / 67e9 < 1.2


def test_waves_and_registers_cost_time():
    work, device = Work(8, 4, 64, 0, steps=1000, product_cycles=100), CHIPS["M1"]
    assert work._replace(threadgroups=1).seconds(device) == work.seconds(device)
    assert work._replace(threadgroups=9).seconds(device) > work.seconds(device)
    full = work._replace(threadgroups=800)
    assert full._replace(registers=128).seconds(device) > 1.1 * full.seconds(device)
    assert full._replace(threadgroup_bytes=32768).seconds(device) > 1.1 * full.seconds(device)


def test_a_weight_that_the_cache_cannot_hold_is_read_again_for_each_row_of_tiles():
    own, device = problem(48, 4096, 16384), CHIPS["M1"]
    assert seconds(own, tiles.SHORT_16, device) > 3 * 2 * own.n * own.k / 80e9
    assert ranking(own, device).configs[0].tile_m > 16


@pytest.mark.parametrize("chip", CHIPS)
def test_a_large_product_keeps_the_peers_tile(chip):
    for dtype in torch.half, torch.float32:
        own = problem(2048, 4096, 4096, dtype)
        rule = next(heuristics.preferred_tiles(own, CHIPS[chip]))
        assert (ranking(own, CHIPS[chip]).configs[0], ranking(own, CHIPS[chip]).reason) == rule


def test_any_other_choice_names_the_peers_tile_and_why_it_lost():
    draw, others = random.Random(0), 0
    for _ in range(300):
        device = CHIPS[draw.choice(list(CHIPS))]
        own = problem(*(round(2 ** draw.uniform(0, 13)) for _ in range(3)))
        (rule, reason), ranked = next(heuristics.preferred_tiles(own, device)), ranking(own, device)
        assert ranked.configs[0].unscheduled() in tiles.UNTUNED_TILES
        assert type(ranked.configs[0]) is type(rule)
        if ranked.configs[0] != rule:
            others += 1
            assert ranked.reason.startswith(f"{rule} ({reason}) would ")
    assert 30 < others < 200


@pytest.mark.parametrize("chip", ["M1 Max", "M2 Ultra", "M4 Pro", "M5 Max"])
@pytest.mark.parametrize("text", ["1x512x7x7,o512,k3,p1", "2x1280x8x8,o1280,k3,p1"])
def test_a_small_deep_convolution_fills_the_cores(text, chip):
    launch = planned_conv(text, CHIPS[chip]).launches[0]
    assert math.prod(launch.groups) >= 1.5 * CHIPS[chip].cores


@pytest.mark.parametrize("chip", CHIPS)
def test_most_cores_get_a_tile(chip):
    launch = planned(197, 768, 195, CHIPS[chip], torch.float32).launches[0]
    assert math.prod(launch.groups) >= 0.6 * CHIPS[chip].cores


def test_only_m1_and_m2_pass_over_a_tile_that_spills():
    x, w = (torch.empty(1024, 1024, dtype=torch.half, device="meta") for _ in range(2))
    plain, fused = (read_problem("linear", x, w.t(), activation=name) for name in ("none", "gelu"))
    assert ranking(plain, CHIPS["M2"]).configs[0] == tiles.SQUARE_TWO_SIMDGROUPS
    assert ranking(fused, CHIPS["M3"]).configs[0] == tiles.SQUARE_TWO_SIMDGROUPS
    assert ranking(fused, CHIPS["M2"]).reason.endswith("would spill registers")


def test_another_makers_gpu_gets_its_own_tiles():
    device = replace(CHIPS["M4"], cores=132, foreign_rates=H100)
    assert ranking(problem(2048, 4096, 4096), device).configs[0] not in tiles.UNTUNED_TILES


def test_a_short_prefill_is_not_split_for_a_merge_that_costs_more():
    device = replace(CHIPS["M4"], cores=132, foreign_rates=H200)
    query, key = (torch.empty(1, n, 395, 128, dtype=torch.half, device="meta") for n in (16, 2))
    own = read_problem("_attention", query, key, key, None, None, None, True, *[None] * 3, True)
    assert ranking(own, device).configs[0].splits == 1


@pytest.mark.parametrize("sizes", [(0, 5, 7), (5, 0, 7), (5, 7, 0), (1, 1, 1), (1, 2**30, 1)])
def test_extreme_sizes(sizes):
    for device in CHIPS["M1"], CHIPS["M5 Max"]:
        configs = list(ranking(problem(*sizes), device).configs)
        assert len(set(configs)) == len(configs) > 20


def test_configs_are_worked_out_on_demand():
    asked = []
    configs = OnDemand(asked.append(tile) or tile for tile in [*tiles.TILES[:2], *tiles.TILES])
    assert (bool(configs), configs[0], len(asked)) == (True, tiles.TILES[0], 1)
    assert list(configs) == configs[:] == list(tiles.TILES)
    assert configs[-1] == tiles.TILES[-1]
    assert not OnDemand([])
