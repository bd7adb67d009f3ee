import os
from dataclasses import replace

import hypothesis
import pytest
import torch

import mps_ops
from mps_ops.compiler.ir import split_reductions
from mps_ops.compiler.scheduling.groups import Group
from mps_ops.families.conv import heuristics as conv_heuristics
from mps_ops.families.gemm import heuristics
from mps_ops.families.gemm.configs import MppConfig
from mps_ops.ops import operator
from mps_ops.registry import measurements
from mps_ops.runtime.device import required_device, set_device
from mps_ops.runtime.plan import Unsupported

os.environ["MPS_OPS_STRICT"] = "1"  # a test that passes through a fallback proves nothing
mps_ops.sim.enable(checked=True)
torch.set_num_threads(1)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def fallbacks_allowed(monkeypatch):
    monkeypatch.setenv("MPS_OPS_STRICT", "0")


@pytest.fixture
def simulate():
    """Changes the simulator's chip or checks, for one test."""
    yield lambda chip="M1", checked=True: mps_ops.sim.enable(chip, checked)
    mps_ops.sim.enable(checked=True)


@pytest.fixture
def unchecked(simulate):
    simulate(checked=False)


@pytest.fixture
def untuned_mac(fallbacks_allowed):
    """Layers leave large products to stock, as on a real GPU. Ask for it after `simulate`."""
    device = required_device()
    set_device(replace(device, simulated=False))
    measurements.reload()
    yield
    set_device(device)
    measurements.reload()


@pytest.fixture
def products_on_stock(untuned_mac, monkeypatch):
    """An untuned Mac on which the smallest product counts as large."""
    monkeypatch.setattr(heuristics, "LEAST_SIDE_FOR_ATEN", 1)
    monkeypatch.setattr(heuristics, "LEAST_FLOPS_FOR_ATEN", 1)
    monkeypatch.setattr(conv_heuristics, "aten_may_be_faster", lambda problem, device: True)


@pytest.fixture
def as_if_large(monkeypatch):
    """No tensor is so small that its statistics across rows are taken in one kernel."""
    monkeypatch.setattr(split_reductions, "_FEW_TERMS", 0)


@pytest.fixture
def no_kernels(untuned_mac, monkeypatch):
    """Every operator and group falls back, as if all our kernels had been disabled."""

    def refuse(*args):
        raise Unsupported("the test has no kernels")

    monkeypatch.setattr(operator, "require_metal_type", refuse)
    monkeypatch.setattr(Group, "plan", refuse)


@pytest.fixture
def with_mpp(simulate):
    simulate("M5")
    if unsupported_reason := MppConfig.unsupported_reason(required_device()):
        pytest.skip(f"MPP {unsupported_reason}")


@pytest.fixture(autouse=True)
def _untuned(monkeypatch, tmp_path):
    """No test sees this machine's own tuning results."""
    monkeypatch.setattr(measurements, "path", lambda: tmp_path / "tuning.json")
    yield
    if measurements.path().exists():
        measurements.reload()


@pytest.fixture
def untried_kernels(monkeypatch, tmp_path):
    """As in a first run on a new machine. The simulator's builds stay where they are."""
    from mps_ops.runtime import kernels

    monkeypatch.setenv("MPS_OPS_CACHE", str(tmp_path))
    kernels.forget_all()
    yield tmp_path
    kernels.forget_all()
