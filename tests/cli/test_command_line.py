import argparse
import importlib.util
import json
import platform
import subprocess
import sys
from dataclasses import replace

import pytest
from support import needs_simulator, run_python

from mps_ops.cli import bench, main, tune
from mps_ops.families.gemm import tiles
from mps_ops.runtime import device


def test_demo():
    finished = subprocess.run(
        [sys.executable, "-m", "mps_ops", "demo"], capture_output=True, text=True, check=True
    )
    assert ("real GPU" if sys.platform == "darwin" else "simulated") in finished.stdout
    assert "launches: 7, fallbacks: 0" in finished.stdout
    assert float(finished.stdout.split()[-1]) < 1e-5


@pytest.mark.slow
def test_doctor(capsys):
    assert main(["doctor"]) == 0
    printed = capsys.readouterr()
    assert device.required_device().name in printed.out
    assert "checking" not in printed.err  # it is no terminal
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["ok"]
    assert {"torch", "mps_ops", "python", "system"} == set(report["versions"])
    more_than_three = {
        **dict.fromkeys(("implicit GEMM", "MPP implicit GEMM", "depthwise", "fused loop"), 9),
        **dict.fromkeys(("Winograd", "copy", "attention backward", "pooling"), 6),
    }
    for family in report["families"]:
        assert family["name"] in printed.out
        expected = 0 if family["unavailable"] else more_than_three.get(family["name"], 3)
        assert len(family["checks"]) == expected


@pytest.mark.slow
@needs_simulator
def test_doctor_names_a_failing_kernel(capsys, untried_kernels):
    from mps_ops.sim import executor

    with executor.planted_fault("dispatch", "", kernel="copy_half"):
        assert main(["doctor"]) == 1
        assert "copy_half: 665 of 665 values are off" in capsys.readouterr().out
        assert main(["doctor", "--json"]) == 1
    assert not json.loads(capsys.readouterr().out)["ok"]


@pytest.mark.slow
def test_bench_a_model(capsys):
    assert main(["bench", "--model", "gpt2", "--dtype", "float32", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["results"]
    assert [row["way"] for row in rows] == ["stock", "converted", "compiled", "both"]
    assert all(row["rate"] > 0 and 0 < row["error"] < 1e-4 for row in rows[1:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "ways"), [("llama-1b", "mps_ops stock mps_ops"), ("resnet-50", "mps_ops stock")]
)
def test_bench_a_training_step(model, ways, capsys):
    assert main(["bench", "--model", model, "--train", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["training"]
    assert [row["way"] for row in rows] == ways.split()
    assert rows[0]["loss"] == pytest.approx(rows[1]["loss"], rel=2**-5)
    assert main(["bench", "--train"]) == 1
    assert capsys.readouterr().err == "--train needs --model.\n"


def test_bench_names_a_missing_model_library(capsys, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert main(["bench", "--model", "sd15-unet"]) == 1
    assert "pip install diffusers" in capsys.readouterr().err


def test_an_intel_mac(capsys, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    assert main(["doctor"]) == 1
    assert capsys.readouterr().err.endswith("but this one is for Intel.\n")
    assert main(["doctor", "--json"]) == 1
    assert "Intel" in json.loads(capsys.readouterr().out)["problem"]


def test_an_old_macos(capsys, monkeypatch):
    monkeypatch.setattr(device, "_current", replace(device.current_device(), macos_version=(13, 6)))
    assert main(["doctor"]) == 1
    assert capsys.readouterr().err == "mps_ops needs macOS 14 or newer, but this is macOS 13.\n"


def test_an_old_torch():
    code = """if True:
        import sys, torch
        torch.__version__ = type(torch.__version__)("2.10.0")
        sys.argv = ["mps-ops", "doctor"]
        import mps_ops.cli"""
    finished = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert finished.returncode == 1
    assert finished.stderr == "mps_ops needs torch 2.11 or newer, but this is 2.10.0.\n"


@needs_simulator
def test_a_missing_compiler():
    code = "from mps_ops.cli import main; raise SystemExit(main(['doctor']))"
    finished = run_python(code, simulated=False, check=False, CXX="no-such-compiler")
    assert finished.returncode == 1
    (sentence,) = finished.stderr.splitlines()
    assert "no C++ compiler" in sentence


def test_no_command_shows_the_usage(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "demo" in capsys.readouterr().err


def test_tune(capsys, monkeypatch):
    monkeypatch.setattr(tiles, "TILES", (tiles.SMALL, tiles.TINY))
    for extra, measures in ([], True), ([], False), (["--again"], True):
        assert main(["tune", "20x16x24", "--dtype", "float16", *extra]) == 0
        printed = capsys.readouterr().out
        assert ("M=20 N=24 K=16 NT float16: chose" in printed) == measures
        assert "1 of 1 problems have a result" in printed


def options_of(command, *arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return parser.parse_args(arguments)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--dtype=fp16", "--dtype=float16"),
        ("--dtype=half", "--dtype=float16"),
        ("--dtype=BF16", "--dtype=bfloat16"),
        ("--dtype=torch.float32", "--dtype=float32"),
        ("64X32X16", "64x32x16"),
        ("64 \N{MULTIPLICATION SIGN} 32 * 16", "64x32x16"),
        ("1X8X6X6, O8, K3", "1x8x6x6,o8,k3"),
        ("Linear", "linear"),
        ("--model=resnet50", "--model=resnet-50"),
        ("--model=GPT-2", "--model=gpt2"),
        ("--model=mobilenet_v2", "--model=mobilenet-v2"),
    ],
)
def test_other_spellings(typed, meant):
    assert options_of(bench, typed) == options_of(bench, meant)


@pytest.mark.parametrize("name", ["resnet50", "ResNet-50"])
def test_a_models_name_stands_for_its_reference_layers(name):
    (layers,) = options_of(tune, name).shapes
    (convolutions,) = options_of(tune, "conv").shapes
    assert layers == [layer for layer in convolutions if layer[0].startswith("resnet50 ")]
    assert layers


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.parametrize(("command", "word"), [("tune", "tuning"), ("bench", "timing")])
def test_progress_shows_only_on_a_terminal(command, word, is_terminal, capsys, monkeypatch):
    monkeypatch.setattr(tiles, "TILES", (tiles.TINY,))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    assert main([command, "20x16x24", "--dtype", "fp16"]) == 0
    assert (word in capsys.readouterr().err) == is_terminal


def test_bench(capsys, tmp_path):
    arguments = ["bench", "20x16x24", "1x64x32", "--dtype", "float32", "--configs", "2"]
    assert main([*arguments, "--json", "--chart", str(tmp_path / "chart.svg")]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["device"]["simulated"] == (sys.platform != "darwin")
    libraries = [row["library"] for row in report["results"]]
    assert libraries == ["F.linear", "MLX", "mps_ops", "mps_ops"] * 2
    stock, *_, ours = report["results"][:4]
    assert ours["gflops"] == pytest.approx(2 * 20 * 16 * 24 / ours["microseconds"] / 1e3)
    assert ours["gbps"] == pytest.approx(4 * (320 + 384 + 480) / ours["microseconds"] / 1e3)
    assert ours["ratio"] == pytest.approx(stock["microseconds"] / ours["microseconds"])
    assert all(0 < row["error"] < 1e-5 for row in report["results"])
    assert "1x64x32" in (tmp_path / "chart.svg").read_text()


def test_bench_prints_a_table_and_does_without_mlx(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx.core", None)
    assert main(["bench", "1x64x32", "--dtype", "bfloat16", "--configs", "1"]) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("GFLOP/s", "GB/s", "F.linear", "gemv"))
    assert "MLX" not in printed


@pytest.mark.parametrize("bad", ["12x3", "0x4x4", "4x4x-1", "--dtype=int8", "--configs=0"])
def test_bad_arguments_are_named(bad, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", bad])
    assert bad.rpartition("=")[2] in capsys.readouterr().err


@pytest.mark.parametrize("bad", ["99999x99999x1", "--chart=nowhere/a.png", "--chart=a.doc"])
def test_what_cannot_work_is_refused_before_any_timing(bad, capsys):
    assert main(["bench", bad]) == 1
    assert bad.rpartition("=")[2] in capsys.readouterr().err
