"""The plugin with which GitHub's virtual GPUs run the tests that they can."""

from dataclasses import replace

import pytest
import torch
from support import assert_matches, exact, fenced, needs_simulator, planned, run_python, weights

import mps_ops
from mps_ops.registry import measurements
from mps_ops.registry.family import KERNEL_SETS
from mps_ops.runtime import device, kernels
from mps_ops.sim.chips import CHIPS
from tools.macos.skip_simdgroup import skipping

pytestmark = needs_simulator

GEMM = next(each for each in KERNEL_SETS if each.name == "simdgroup GEMM").samples()[0]
NEEDS = {
    "linear": lambda: mps_ops.functional.linear(fenced(3, 4), weights(5, 4)),
    "conv2d": lambda: mps_ops.functional.conv2d(fenced(1, 2, 4, 4), fenced(2, 2, 3, 3)),
    "candidates": lambda: mps_ops.registry.candidates("linear", fenced(3, 4), weights(5, 4)),
    "self-test": lambda: kernels.run_self_test(GEMM),
    "shader": lambda: torch.mps.compile_shader(GEMM.source),
    "process": lambda: run_python("pass"),
}


@pytest.fixture
def virtual_gpu(monkeypatch):
    gpu = replace(device.required_device(), family=5)
    monkeypatch.setattr(device, "_current", gpu)
    measurements.reload()
    yield gpu
    measurements.reload()


@pytest.mark.parametrize("need", NEEDS)
def test_what_needs_simdgroup_matrices_is_skipped(need, virtual_gpu):
    with skipping(virtual_gpu) as requests, pytest.raises(pytest.skip.Exception):
        NEEDS[need]()
    assert len(requests) == 1


def test_the_rest_runs(virtual_gpu):
    x = fenced(3, 32)
    with skipping(virtual_gpu):
        try:
            normed = mps_ops.functional.layer_norm(x, [32])
            plan = planned(64, 64, 64, CHIPS["M1"])
        except pytest.skip.Exception:
            pytest.fail("it was skipped")
    assert_matches(normed, torch.nn.functional.layer_norm(exact(x), [32]))
    assert plan.launches
