"""Convolutions under tune, bench and the cautious rule."""

import json
from dataclasses import replace

import pytest
import torch
from conv_support import BCHW, BHWC, check_conv, image, kernel
from support import cause_for_aten, fenced

import mps_ops
from mps_ops.cli import main
from mps_ops.families.conv import tiles as conv_tiles
from mps_ops.families.conv.args import ConvArgs
from mps_ops.families.conv.problem import ConvPass
from mps_ops.families.conv.shapes import parse_conv
from mps_ops.families.gemm import tiles
from mps_ops.registry import measurements, selection
from mps_ops.runtime import device
from mps_ops.tuning import timing
from mps_ops.tuning.runner import Runner

FEW_TILES = (
    conv_tiles.COLUMNS_8,
    tiles.SMALL,
    tiles.TINY,
    conv_tiles.DEFAULT_DEPTHWISE[-1],
    conv_tiles.WINOGRAD,
)


@pytest.fixture(autouse=True)
def _few_tiles(monkeypatch):
    monkeypatch.setattr(conv_tiles, "TILES", FEW_TILES)
    monkeypatch.setattr(tiles, "TILES", (tiles.TINY,))
    yield
    measurements.reload()


def problem(text, role=ConvPass.FORWARD):
    shape = parse_conv(text)
    operands = (torch.empty(shape.of(name), device="meta") for name in role.operands)
    return selection.read_problem(f"_conv_{role}", *ConvArgs.on(role, shape, *operands)[1:])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", [BHWC, BCHW])
def test_tune_checks_and_stores_every_role_and_the_winner_is_used(layout, monkeypatch):
    def race(contenders, to_the_end):
        for contender in contenders.values():
            contender(1)
        return {name: timing.Timing([1 - 0.5 * ("winograd" in name)] * 7) for name in contenders}

    monkeypatch.setattr(timing, "race", race)
    x, w = image(2, 8, 6, 5, layout=layout, margin=0), kernel(8, 8, 3, 3, layout=layout)
    with mps_ops.tune():
        check_conv("conv2d", x, w, fenced(8, margin=0), activation="relu")
        check_conv("conv2d", x, kernel(8, 1, 3, 3, layout=layout), stride=2, groups=8)
        check_conv("conv2d", x, kernel(8, 8, 1, 1, layout=layout))
    (entry,) = json.loads(measurements.path().read_text())["machines"]
    assert len(entry["results"]) == 9
    assert all("stock" in each["microseconds"] for each in entry["results"].values())
    ahead, _ = check_conv("conv2d", x, w, fenced(8, margin=0), activation="relu")
    assert ahead[-1].config == conv_tiles.WINOGRAD


@pytest.mark.parametrize("role", ConvPass, ids=str)
def test_a_wrong_result_is_noticed(role):
    workload = Runner(problem("9x20x5x6,o24,k2x3,s2,p1,g2", role))
    result = workload.aten_result().clone()
    assert workload.fault_in(result) is None
    result[-1, -1, -1, -1] += 0.01
    assert "1 of" in workload.fault_in(result)


def test_the_commands(capsys):
    assert main(["tune", "1x8x6x6,o8,k3,p1", "--dtype", "float32"]) == 0
    assert "1x8x6x6 to 8 conv forward 3x3" in capsys.readouterr().out
    assert main(["bench", "1x8x6x6,o8,k1x3,s2,p0x1,d2", "--dtype", "float32", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["results"]
    assert [each["library"] for each in rows] == ["F.conv2d", "MLX", *["mps_ops"] * 3]
    assert all(0 < each["error"] < 1e-5 for each in rows)


@pytest.mark.parametrize("bad", ["1x8x6x6,k3", "1x8x2x2,o8,k3", "1x8x6x6,o8,k3,g3"])
def test_a_bad_convolution_is_named(bad, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", bad])
    assert bad in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "is_left"),
    [
        ("32x256x14x14,o256,k3,p1", True),
        ("1x128x56x56,o128,k3,p1,g32", True),
        ("1x8x1x500,o8,k1x128,g8", True),
        ("1x256x14x14,o256,k3,p1", False),
        ("32x3x224x224,o64,k7,s2,p3", False),
        ("32x96x56x56,o96,k7,p3,g96", False),
        ("1x8x31x31,o8,k31,g8", True),
    ],
)
def test_what_a_layer_leaves_to_stock_until_it_is_measured(text, is_left, fallbacks_allowed):
    real = replace(device.current_device(), simulated=False)
    assert bool(cause_for_aten(problem(text), real, until_tuned=True)) == is_left
    assert not cause_for_aten(problem(text), real, until_tuned=False)


def test_a_layer_is_cautious_in_both_directions(monkeypatch, fallbacks_allowed):
    monkeypatch.setattr(device, "_current", replace(device.current_device(), simulated=False))
    measurements.reload()
    layer = mps_ops.nn.Conv2d(4, 4, 2, groups=2, padding="same", bias=False, device="mps")
    with mps_ops.trace() as trace:
        layer(image(1, 4, 5, 5).requires_grad_()).sum().backward()
    assert [each.op for each in trace.fallbacks] == [
        "conv2d",
        "conv_transpose2d",
        "conv2d_weight_grad",
    ]
