"""Packed weights under tune and bench."""

import json

import pytest
from quantized_support import affine, check_input_grad, check_product, multiply, packed
from support import assert_matches, exact, fenced

import mps_ops
from mps_ops.cli import main
from mps_ops.families.gemm.tiles import SMALL, SQUARE
from mps_ops.families.quantized import tiles
from mps_ops.registry import measurements
from mps_ops.tuning import timing


@pytest.fixture(autouse=True)
def _few_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "TILED", (SMALL, SQUARE))
    monkeypatch.setattr(tiles, "TILES", (tiles.GEMV_SHALLOW, SMALL, SQUARE))
    yield
    measurements.reload()


def let_win(winner, monkeypatch):
    def race(contenders, to_the_end):
        for contender in contenders.values():
            contender(1)
        return {name: timing.Timing([1 - 0.5 * (name == winner)] * 7) for name in contenders}

    monkeypatch.setattr(timing, "race", race)


@pytest.mark.filterwarnings("error")
def test_tune_checks_and_stores_both_directions_and_the_winner_is_used(monkeypatch):
    let_win(str(SQUARE), monkeypatch)
    weights = packed(affine(), 40, 64)

    def step():
        forward = check_product(fenced(20, 64, margin=8), weights, fenced(40))
        return forward + check_input_grad(fenced(20, 40, margin=8), weights)

    with mps_ops.tune():
        step()
    (entry,) = json.loads(measurements.path().read_text())["machines"]
    assert [key.count("affine4 g64") for key in entry["results"]] == [1, 1]
    assert [launch.config for launch in step()] == [SQUARE] * 2


def test_stocks_gemm_on_scratch_may_win(monkeypatch, untuned_mac):
    let_win(measurements.ATEN, monkeypatch)
    (weight, dense), x = packed(affine(), 40, 64), fenced(20, 64, margin=8)
    with mps_ops.tune():
        multiply(x, weight)
    with mps_ops.trace() as trace:
        out = multiply(x, weight)
    assert [launch.op for launch in trace.launches] == ["dequantize"]
    assert [fallback.reason for fallback in trace.fallbacks] == ["it measured faster here"]
    assert_matches(out, exact(x) @ dense.T)


def test_the_commands(capsys):
    assert main(["tune", "1x256x8,q6_k", "--dtype", "float32"]) == 0
    assert "M=1 N=8 K=256 NT float32 q6_k" in capsys.readouterr().out
    assert main(["bench", "1x64x8,q8,g32", "--dtype", "float32", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["results"]
    assert [row["library"] for row in rows][:3] == ["dequantize + F.linear", "MLX", "mps_ops"]
    assert all(0 < row["error"] < 1e-5 for row in rows)


@pytest.mark.parametrize("bad", ["1x64,q4", "1x96x8,q4", "1x64x8,q3", "1x256x8,q5_k"])
def test_a_bad_layer_is_named(bad, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", bad])
    assert bad in capsys.readouterr().err
