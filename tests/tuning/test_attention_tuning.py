"""Attention under tune and bench."""

import json
from dataclasses import replace

import pytest
import torch
from attention_support import check_attention, operands

import mps_ops
from mps_ops.cli import main
from mps_ops.families.attention import heuristics
from mps_ops.families.attention.problem import AttentionProblem, Pass, Variant
from mps_ops.registry import measurements
from mps_ops.tuning import timing
from mps_ops.tuning.runner import Runner

UNSTAGED = replace(heuristics.PREFILL, staged=False)


@pytest.fixture(autouse=True)
def _few_tiles(monkeypatch):
    monkeypatch.setattr(heuristics, "TALL_TILES", (heuristics.PREFILL, UNSTAGED))
    monkeypatch.setattr(heuristics, "SHORT_TILES", ())
    yield
    measurements.reload()


@pytest.mark.filterwarnings("error")
def test_tune_checks_and_stores_every_pass_and_the_winner_is_used(monkeypatch):
    def race(contenders, to_the_end):
        for contender in contenders.values():
            contender(1)
        return {name: timing.Timing([1 - 0.5 * (name == str(UNSTAGED))] * 7) for name in contenders}

    monkeypatch.setattr(timing, "race", race)
    inputs, options = operands(21, 37, 16), {"window": 9, "backward": True}
    with mps_ops.tune():
        check_attention(*inputs, **options)
    (entry,) = json.loads(measurements.path().read_text())["machines"]
    assert len(entry["results"]) == 3
    launches = check_attention(*inputs, **options)
    assert [each.config for each in launches if "attention" in each.op] == [UNSTAGED] * 3


@pytest.mark.parametrize("which", Pass, ids=lambda which: which.value)
def test_a_wrong_result_is_noticed(which):
    variant = Variant(which, torch.float32, 16, 16, mask_dtype=torch.float32)
    workload = Runner(AttentionProblem(variant, 2, 2, 2, 21, 37, True, has_length=True))
    result = workload.aten_result().clone()
    assert workload.fault_in(result) is None
    result[-1, -1, -1, -1] += 0.01
    assert "1 of" in workload.fault_in(result)


def test_the_commands(capsys):
    assert main(["tune", "1x2x24x16,kv1,causal", "--dtype", "float32"]) == 0
    assert "attention forward B=1 H=2/1 L=24 S=24" in capsys.readouterr().out
    assert main(["bench", "1x2x24x16,kv1,s30", "--dtype", "float32", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["results"]
    libraries = ["F.scaled_dot_product_attention", "MLX", "mps_ops", "mps_ops"]
    assert [each["library"] for each in rows] == libraries
    assert all(0 < each["error"] < 1e-5 for each in rows)


@pytest.mark.parametrize("bad", ["1x2x24,kv1", "1x3x24x16,kv2"])
def test_bad_attention_is_named(bad, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", bad])
    assert bad in capsys.readouterr().err
