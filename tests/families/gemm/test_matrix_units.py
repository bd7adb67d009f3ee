"""On an M5 without MPP, layers leave to stock what it runs on the matrix units."""

from dataclasses import replace

import pytest
import torch
from support import assert_matches, exact, fenced, needs_simulator

import mps_ops
from mps_ops.families.conv.args import ConvArgs
from mps_ops.families.conv.planner import plan_conv
from mps_ops.families.conv.problem import ConvPass
from mps_ops.families.conv.shapes import parse_conv
from mps_ops.families.gemm import tiles
from mps_ops.families.gemm.configs import MppConfig
from mps_ops.ops.operator import OPERATORS
from mps_ops.registry import measurements, selection
from mps_ops.registry.measurements import Measurement
from mps_ops.registry.overrides import override_id_of
from mps_ops.runtime import device, settings
from mps_ops.runtime.plan import Plan, Unsupported
from mps_ops.runtime.tensor_meta import TensorMeta
from mps_ops.sim.chips import CHIPS

pytestmark = pytest.mark.usefixtures("fallbacks_allowed")

M5 = replace(CHIPS["M5"], simulated=False)
M5_ON_26_1 = replace(M5, macos_version=(26, 1))


def blank(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def ask_for_metal(monkeypatch, version, release="2.16.0"):
    monkeypatch.setattr(settings, "shader_options", settings.shader_options.__wrapped__)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(release))
    monkeypatch.setenv("PYTORCH_MPS_METAL_VERSION", version)


@pytest.fixture(params=["macOS 26.1", "Metal 3.2", "a failed probe"])
def plan(request, monkeypatch):
    """An empty plan for an M5 that lacks MPP."""
    if request.param == "Metal 3.2":
        ask_for_metal(monkeypatch, "3.2")
    if request.param == "a failed probe":
        return Plan(M5, 2, can_use=lambda kernel: "mpp" not in kernel.name)
    return Plan(M5_ON_26_1 if request.param == "macOS 26.1" else M5, 2)


def is_ours(work):
    try:
        work()
    except Unsupported as reason:
        if "matrix units" not in str(reason):
            raise
        return False
    return True


def takes_linear(plan, m=256, k=768, n=768, dtype=torch.float16, op="_cautious_linear"):
    x, w = TensorMeta.of(blank(m, k, dtype=dtype), 0), TensorMeta.of(blank(n, k, dtype=dtype), 1)
    return is_ours(lambda: OPERATORS[op].plan(plan, x, w, None, None, "none"))


def takes_conv(plan, text):
    shape = parse_conv(text)
    x, w = (TensorMeta.of(blank(*shape.of(name))) for name in ("input", "weight"))
    call = ConvArgs.on(ConvPass.FORWARD, shape, x, w._replace(slot=1))._replace(
        prefer_aten_until_tuned=True
    )
    out = plan.allocate(shape.of("output"), torch.float16)
    return is_ours(lambda: plan_conv(plan, call, out))


def test_what_arithmetic_bounds_goes_to_stock(plan):
    assert not takes_linear(plan)
    assert not takes_linear(plan, m=64, k=4096, n=4096, dtype=torch.bfloat16)
    assert not takes_linear(plan, m=8192, k=128, n=128)
    assert not takes_conv(plan, "1x256x14x14,o256,k3,p1")
    assert not takes_conv(plan, "1x256x28x28,o256,k1")


def test_the_rest_stays_with_us(plan):
    assert takes_linear(plan, m=32, k=4096, n=4096)
    assert takes_linear(plan, m=128, k=128, n=128)
    assert takes_linear(plan, dtype=torch.float32)
    assert takes_linear(plan, op="linear")
    assert takes_conv(plan, "32x96x56x56,o96,k7,p3,g96")
    assert takes_conv(plan, "32x16x56x56,o24,k1")


def test_so_does_everything_with_mpp_or_without_the_units():
    for gpu in M5, replace(CHIPS["M4"], simulated=False):
        assert takes_linear(Plan(gpu, 2))
        assert takes_conv(Plan(gpu, 2), "1x256x14x14,o256,k3,p1")


def test_an_override_and_strict_mode_outrank_the_rule(plan, monkeypatch):
    assert takes_linear(replace(plan, override_id=override_id_of(tiles.SMALL)))
    monkeypatch.setenv("MPS_OPS_STRICT", "1")
    assert takes_linear(plan)


@pytest.mark.parametrize(("winner", "is_kept"), [(tiles.SMALL, True), (tiles.MPP_SMALL, False)])
def test_so_does_a_measured_winner_that_can_still_run(winner, is_kept, plan):
    problem = selection.read_problem("linear", blank(256, 768), blank(768, 768))
    measurements.store(problem, plan.device, Measurement(str(winner), str(winner), "", {}))
    assert takes_linear(plan) == is_kept


@pytest.mark.parametrize(
    ("version", "release", "has_mpp"),
    [
        ("3.1", "2.15.0", False),
        ("4.0", "2.16.0", True),
        ("3.2", "2.14.1", True),
        ("3", "2.16", True),
    ],
)
def test_mpp_needs_torch_to_compile_metal_4(version, release, has_mpp, monkeypatch):
    ask_for_metal(monkeypatch, version, release)
    assert (MppConfig.unsupported_reason(M5) is None) == has_mpp


@needs_simulator
def test_a_narrow_layer_is_left_to_stock_too(monkeypatch):
    monkeypatch.setattr(device, "_current", M5_ON_26_1)
    measurements.reload()
    layer = mps_ops.nn.Linear(128, 128, bias=False, device="mps", dtype=torch.bfloat16)
    x = fenced(2048, 128, dtype=torch.bfloat16)
    with mps_ops.trace() as trace:
        out = layer(x)
    measurements.reload()
    assert ["matrix units" in fallback.reason for fallback in trace.fallbacks] == [True]
    assert_matches(out, exact(x) @ exact(layer.weight).t())
