"""Turning the simulator on, and its cache of builds."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap

import pytest
import torch
from support import needs_simulator, run_python

import mps_ops
from mps_ops.codegen import assembly
from mps_ops.runtime import kernels
from mps_ops.runtime.device import required_device

pytestmark = needs_simulator

BUILDER = """
    import os, sys, time
    from mps_ops.sim import toolchain

    def build(target):
        target.write_text("half")
        print("building", flush=True)
        time.sleep(float(sys.argv[1]))
        target.write_text("whole")

    print(toolchain.cached("thing", ["key"], build).read_text())
"""


@pytest.fixture
def start_builder(tmp_path, monkeypatch):
    monkeypatch.setenv("MPS_OPS_CACHE", str(tmp_path))
    command = [sys.executable, "-c", textwrap.dedent(BUILDER)]
    return lambda seconds: subprocess.Popen([*command, str(seconds)], stdout=-1, text=True)


def test_rival_processes_build_once(start_builder):
    rivals = [start_builder(1.5) for _ in range(2)]
    assert sorted(each.communicate()[0] for each in rivals) == ["building\nwhole\n", "whole\n"]


def test_a_killed_build_leaves_no_half_file_and_no_lock(start_builder):
    victim = start_builder(100)
    assert victim.stdout.readline() == "building\n"
    victim.send_signal(signal.SIGKILL)
    victim.communicate()
    assert start_builder(0).communicate(timeout=100)[0] == "building\nwhole\n"


def test_a_compile_error_points_into_kernels(tmp_path, monkeypatch):
    from mps_ops.families.loops.copy import CopyKernel

    header = shutil.copytree(assembly.KERNELS, tmp_path / "kernels") / "strided.h"
    lines = header.read_text().splitlines()
    number = lines.index("  uint axis = 0;")
    lines[number] = "  uint axis = mistake;"
    header.write_text("\n".join(lines))
    monkeypatch.setattr(assembly, "KERNELS", header.parent)
    monkeypatch.setattr(assembly, "with_includes", assembly.with_includes.__wrapped__)
    with pytest.raises(RuntimeError, match=f"kernels/strided.h:{number + 1}: error: .*mistake"):
        kernels.compile_kernel(CopyKernel(torch.float32))


def test_chips(simulate):
    assert torch.backends.mps.get_name() == "Apple M1"
    simulate("M3 Max")
    assert (required_device().family, torch.backends.mps.get_name()) == (9, "Apple M3 Max")
    with pytest.raises(ValueError, match=r"unknown chip 'M0'.*M1"):
        mps_ops.sim.enable("M0")


def test_mps_is_the_accelerator_even_in_a_cuda_build():
    assert torch.accelerator.current_accelerator() == torch.device("mps")


def test_enabling_too_late_is_explained():
    code = "torch.backends.mps.is_available(); mps_ops.sim.enable()"
    assert "came too late" in run_python(code, simulated=False, check=False).stderr


def test_on_a_mac_enable_does_nothing(monkeypatch):
    before = required_device()
    monkeypatch.setattr(sys, "platform", "darwin")
    mps_ops.sim.enable("M5")
    assert required_device() == before


@pytest.mark.slow
def test_the_portable_path_that_aarch64_takes():
    run_python(
        """
        import sys
        sys.path.insert(0, "tests")
        from support import DTYPES, check_linear, fenced, weights
        for dtype in DTYPES:
            check_linear(fenced(19, 37, dtype=dtype), weights(21, 37, dtype=dtype))
        """,
        CXX=f"{os.environ.get('CXX', 'c++')} -DMSL_PORTABLE",
    )
