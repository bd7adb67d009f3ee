"""The choice of a config, and every config that it could choose."""

import itertools
import re
from dataclasses import replace

import pytest
import torch
from support import (
    DTYPES,
    check_exactly,
    check_linear,
    fenced,
    needs_simulator,
    planned,
    run_python,
    signs,
    weights,
)

import mps_ops
from mps_ops.families.gemm import tiles
from mps_ops.families.gemm.configs import GemvConfig, MppConfig, SimdgroupConfig, ThinConfig
from mps_ops.registry import candidates, override
from mps_ops.registry.family import family_of
from mps_ops.sim.chips import CHIPS


def depth_of_a_step(tile):
    if isinstance(tile, GemvConfig):
        return 8 * tile.threads // (1 if tile.b_k_contiguous else tile.tile_n // 8)
    return 64 * tile.simdgroups if isinstance(tile, ThinConfig) else getattr(tile, "tile_k", 16)


@pytest.mark.parametrize(
    "tile",
    tiles.TILES,
    ids=lambda tile: str(tile) + "-nn" * (getattr(tile, "b_k_contiguous", 0) is False),
)
def test_every_tile_around_its_size(tile, request):
    if isinstance(tile, MppConfig):
        request.getfixturevalue("with_mpp")
    order = (0, 1) if getattr(tile, "b_k_contiguous", True) else (1, 0)
    sizes = tile.tile_m, tile.tile_n, depth_of_a_step(tile)
    for m, n, k in itertools.product(*((size - 1, size, size + 1) for size in sizes)):
        if m > 0 and n > 1:
            with override(tile):
                assert check_exactly(signs(m, k), signs(n, k, order=order))[0].config == tile


@pytest.mark.parametrize(("m", "k", "n"), [(3, 2100, 9), (130, 9, 70)], ids=["deep", "tall"])
@pytest.mark.slow
def test_every_candidate_gives_the_same_exact_result(m, k, n, with_mpp, simulate):
    simulate("M5", checked=m > 3)
    x, w = signs(m, k), signs(n, k)
    configs = candidates("linear", x, w)
    assert any(config.splits > 1 if m == 3 else config.swizzle > 1 for config in configs)
    for config in configs:
        with override(config):
            assert check_exactly(x, w)[0].config == config


# A chip, then (M, K, N) on each side of a rule's threshold.
THRESHOLDS = [
    ("M1", (1, 8, 520), (2, 8, 520)),
    ("M1", (8, 8, 520), (9, 8, 520)),
    ("M1", (16, 8, 520), (17, 8, 520)),
    ("M1", (24, 8, 520), (25, 8, 520)),
    ("M1", (48, 8, 520), (49, 8, 520)),
    ("M5", (16, 8, 70), (17, 8, 70)),
    ("M5", (100, 8, 256), (100, 8, 257)),
    ("M5", (100, 8, 1024), (100, 8, 1025)),
    ("M5", (48, 8, 1025), (49, 8, 1025)),
]


@needs_simulator
@pytest.mark.parametrize(("chip", "below", "above"), THRESHOLDS, ids=str)
def test_both_sides_of_each_threshold(chip, below, above, simulate):
    simulate(chip)
    chosen = [check_exactly(signs(m, k), signs(n, k))[0].config for m, k, n in (below, above)]
    assert chosen[0] != chosen[1]


@pytest.mark.parametrize(
    ("chip", "m", "kind"),
    [
        ("M1", 1, GemvConfig),
        ("M5", 1, GemvConfig),
        ("M5", 16, ThinConfig),
        ("M4 Max", 512, SimdgroupConfig),
        ("M5", 512, MppConfig),
    ],
)
def test_the_default_family(chip, m, kind):
    assert type(planned(m, 4096, 4096, CHIPS[chip]).launches[0].config) is kind


def test_mpp_is_offered_from_macos_26_2_and_is_the_default_from_m5():
    x = torch.empty(512, 512, device="meta")
    problem = mps_ops.registry.selection.read_problem("linear", x, x)

    def offered(chip, macos):
        ranking = family_of(problem).rank(problem, replace(CHIPS[chip], macos_version=macos))
        mpp = {each.unscheduled() for each in ranking.configs if isinstance(each, MppConfig)}
        return len(mpp), isinstance(ranking.configs[0], MppConfig)

    assert offered("M5", (26, 1)) == (0, False)
    assert offered("M4", (26, 2)) == (11, False)
    assert offered("M5", (26, 2)) == offered("M5", (27, 0)) == (11, True)


def test_a_forced_config_passes_over_operands_that_it_is_not_for():
    with override(tiles.GEMV_DEEP):
        (launch,) = check_linear(fenced(30, 20), weights(40, 20))
    assert launch.config != tiles.GEMV_DEEP


def test_debug_2_explains_the_choice_and_the_rejections():
    code = "mps_ops.functional.linear(*torch.ones(2, 70, 8, device='mps'))"
    printed = run_python(code, MPS_OPS_DEBUG="2").stderr
    assert re.search(r"M=70 N=70 K=8 NT float32: chose \S+ .*: \w", printed)
    assert re.search(r"rejected gemv .*: is for M up to 4", printed)


def test_an_override_reaches_backward_nests_and_ends():
    x, w = fenced(30, 20).requires_grad_(), weights(40, 20)
    first, second, third = candidates("linear", x, w)[:3]
    with mps_ops.trace() as trace:
        with override(second):
            with override(third):
                out = torch.ops.mps_ops.linear(x, w)
            out.backward(fenced(30, 40))
        torch.ops.mps_ops.linear(x, w)
    assert [launch.config for launch in trace.launches] == [third, second, first]


def test_a_config_that_cannot_run_is_refused_with_the_reason():
    with pytest.raises(ValueError, match="power of two; got 1 and 3"):
        replace(tiles.SQUARE, swizzle=3)
    huge = replace(tiles.SQUARE, tile_k=256)
    with override(huge), pytest.raises(ValueError, match="bytes of threadgroup memory, over"):
        torch.ops.mps_ops.linear(fenced(3, 4), weights(5, 4))


def test_bad_questions():
    x = torch.ones(3, 4)
    with pytest.raises(ValueError, match="no operator 'cosine'"):
        candidates("cosine", x)
    with pytest.raises(RuntimeError, match=r"\(3, 4\) and weight of shape \(4, 3\)"):
        candidates("linear", x, x.t())
    with pytest.raises(TypeError, match="not '64x64'"), override("64x64"):
        pass
    assert candidates("linear", x.double(), x.double()) == []


@needs_simulator
def test_the_choice_depends_on_shape_dtype_and_chip(simulate):
    def first_choice(m, dtype=torch.float32):
        x, w = (torch.empty(size, 512, dtype=dtype, device="meta") for size in (m, 512))
        return candidates("linear", x, w.t())[0]

    assert (
        len({first_choice(20), first_choice(40), first_choice(512), first_choice(512, torch.half)})
        == 4
    )
    on_m1 = first_choice(512, torch.half)
    simulate("M1 Max")
    assert first_choice(512, torch.half) != on_m1


def test_a_growing_sequence_compiles_few_kernels():
    x, w = fenced(700, 8, margin=8), weights(72, 8, margin=8)
    names = {launch.kernel for m in range(1, 701) for launch in check_linear(x[:m], w)}
    assert 1 < len(names) <= 16


@pytest.mark.parametrize("chip", ["M1", "M2 Ultra", "M4 Pro", "M5", "M5 Max"])
@pytest.mark.parametrize(("k", "n"), [(768, 768), (4096, 4096), (8192, 256), (2048, 64)])
def test_so_it_does_on_any_chip_and_weight(chip, k, n):
    plans = (planned(m, k, n, CHIPS[chip], DTYPES[k % 3]) for m in range(1, 701))
    names = {launch.kernel.name for plan in plans for launch in plan.launches}
    assert len(names) + chip.startswith("M5") <= 16  # and MPP's probe
