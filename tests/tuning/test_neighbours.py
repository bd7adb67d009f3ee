"""An unmeasured problem takes what its neighbours agree on, so a short tune settles a Mac."""

import json
from dataclasses import replace

import pytest
import torch
from support import cause_for_aten, run_python

from mps_ops.cli import main
from mps_ops.families.gemm import tiles
from mps_ops.registry import candidates, measurements
from mps_ops.registry.measurements import ATEN, Measurement
from mps_ops.registry.selection import read_problem
from mps_ops.runtime.causes import Cause
from mps_ops.runtime.device import required_device
from mps_ops.sim.chips import CHIPS

MAC = replace(CHIPS["M1"], simulated=False)


def operands(m, k, n, dtype=torch.half):
    return [torch.empty(rows, k, dtype=dtype, device="meta") for rows in (m, n)]


def linear(*sizes, **options):
    return read_problem("linear", *operands(*sizes, **options))


def measured(winner, *shapes, device=MAC):
    best = str(tiles.SMALL) if winner == ATEN else str(winner)
    for shape in shapes:
        measurements.store(linear(*shape), device, Measurement(str(winner), best, str(shape), {}))


LARGE = (1024, 1024, 2048), (2048, 2048, 2048)


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (tiles.SQUARE, tiles.NARROW, None),
        (ATEN, ATEN, Cause.MEASURED_FASTER),
        (tiles.SQUARE, ATEN, Cause.UNTUNED),
        (tiles.SQUARE, None, Cause.UNTUNED),
    ],
    ids=str,
)
def test_a_large_product(first, second, cause, fallbacks_allowed):
    measured(first, LARGE[0])
    measured(second, *LARGE[1:] * bool(second))
    assert cause_for_aten(linear(512, 4096, 14336), MAC) == cause
    assert cause_for_aten(linear(512, 4096, 14336, dtype=torch.float32), MAC) == Cause.UNTUNED


def test_what_is_ours_by_default_listens_only_to_close_neighbours(fallbacks_allowed):
    measured(ATEN, *LARGE)
    assert cause_for_aten(linear(256, 512, 512), MAC) is None
    measured(ATEN, (128, 512, 512), (256, 1024, 512))
    assert cause_for_aten(linear(256, 512, 512), MAC) == Cause.MEASURED_FASTER


def test_a_tile_is_taken_if_all_agree_but_not_a_split_that_does_not_suit():
    device, call = required_device(), operands(256, 64, 512)
    by_rule = candidates("linear", *call)[0]
    measured(replace(tiles.TINY, splits=8), (128, 64, 512), (512, 64, 512), device=device)
    assert candidates("linear", *call)[0] == tiles.TINY != by_rule
    measured(tiles.SMALL, (256, 128, 512), device=device)
    assert candidates("linear", *call)[0] == by_rule


def test_no_measurement_hands_stock_what_it_gets_wrong(fallbacks_allowed):
    measured(ATEN, (64, 30000, 64), (64, 24000, 64), (128, 30000, 64))
    for k in 32768, 40000:
        assert cause_for_aten(linear(64, k, 64), MAC) is None


@pytest.mark.slow
def test_tune_with_no_argument_and_what_doctor_then_says(unchecked, capsys, monkeypatch):
    def tuned():
        assert main(["doctor", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["tuned"]

    monkeypatch.setattr("mps_ops.cli.doctor.KERNEL_SETS", [])
    assert tuned() == []
    assert main(["tune", "--dtype", "float32"]) == 0
    assert "26 of 26 problems have a result" in capsys.readouterr().out
    assert tuned() == ["float32"]


@pytest.mark.slow
def test_the_survey_decides_the_large_products_of_whole_models(tmp_path):
    """In a process of its own, as it plans for another chip."""
    run_python(
        """
        from dataclasses import replace
        from unittest import mock
        from benchmarks import model_costs
        from mps_ops.registry import family, measurements
        from mps_ops.runtime.device import set_device
        from mps_ops.sim.chips import CHIPS
        from mps_ops.tuning import survey

        set_device(mac := replace(CHIPS["M4 Pro"], simulated=False))
        for problem in survey.problems([torch.half], mac):
            best = str(family.family_of(problem).rank(problem, mac).configs[0])
            measurements.store(problem, mac, measurements.Measurement(best, best, "", {}))
        model_costs.measurements = mock.Mock()  # so that it does not hide those results
        for name in "gpt2", "llama-1b", "resnet-50", "sd15-unet":
            tables = model_costs.costs_of(name, ["both"])
            share = model_costs.share_on_stock(tables[model_costs.UNTUNED]["both"])
            assert share < 0.05, (name, share)
        """,
        simulated=False,
        MPS_OPS_CACHE=str(tmp_path),
    )
