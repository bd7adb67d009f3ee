"""What is launched at real sizes, forward and backward. Nothing is compiled or executed.

After a change that is meant to alter a plan: RECORD_GOLDEN=1 pytest tests/golden
"""

import hashlib
import os
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import needs_simulator

import mps_ops
from benchmarks.fusion_cases import CASES
from mps_ops import _C
from mps_ops import functional as ops
from mps_ops.families.conv.shapes import REFERENCE_CONVS, parse_conv
from mps_ops.families.gemm.shapes import REFERENCE_SHAPES
from mps_ops.runtime import kernels
from mps_ops.runtime.plan import Launch, Plan


def blank(*shape, channels_last=False):
    layout = torch.channels_last if channels_last else torch.contiguous_format
    tensor = torch.empty(shape, dtype=torch.float16, device="mps", memory_format=layout)
    return tensor.requires_grad_()


def gemm_cases():
    for label, m, k, n in REFERENCE_SHAPES:
        yield label, ops.linear, [blank(m, k), blank(n, k), blank(n)]
    for activation in "none", "relu", "gelu":

        def linear(x, weight, bias, residual, activation=activation):
            return ops.linear(x, weight, bias, residual=residual, activation=activation)

        operands = blank(4, 128, 768), blank(512, 768), blank(512), blank(4, 128, 512)
        yield f"residual and {activation}", linear, operands
    yield "split-K", ops.linear, [blank(32, 8192), blank(64, 8192)]
    yield "batched", ops.matmul, [blank(8, 12, 128, 64), blank(8, 12, 64, 128)]
    yield "broadcast", ops.matmul, [blank(8, 1, 128, 64), blank(12, 64, 128)]
    gated = mps_ops.fuse(lambda x, weight, up: F.silu(F.linear(x, weight)) * up)
    yield "gated", gated, [blank(512, 768), blank(1024, 768), blank(512, 1024)]


def conv_cases():
    for _, text in REFERENCE_CONVS:
        shape = parse_conv(text)
        _, _, stride, dilation, padding, _ = zip(shape.down, shape.across, strict=True)

        def conv(*operands, window=(stride, padding, dilation, shape.groups)):
            return ops.conv2d(*operands, *window)

        images = [blank(*shape.of(name), channels_last=True) for name in ("input", "weight")]
        yield text, conv, [*images, blank(shape.filters)]
    operands = blank(2, 64, 28, 28), blank(64, 64, 3, 3), blank(64)
    yield "NCHW and silu", lambda *tensors: ops.conv2d(*tensors, activation="silu"), operands
    yield "transposed", lambda *tensors: ops.conv_transpose2d(*tensors, 2), operands


def loop_cases():
    for name, case in CASES.items():
        first, *others = case.shapes
        operands = [blank(*first, channels_last=case.channels_last), *(blank(*s) for s in others)]
        yield name, mps_ops.fuse(case.function), operands
    operands = blank(512, 768), blank(768), blank(768)
    yield "layer_norm", lambda x, *affine: ops.layer_norm(x, [768], *affine), operands


def described(launch):
    """A generated kernel's name ends in a digest of its program's repr, which is left out."""
    name = re.sub(r"_[0-9a-f]{8}$", "", launch.kernel.name)
    digest = hashlib.sha256(launch.parameters + launch.program_params.packed).hexdigest()[:8]
    grid = "x".join(map(str, launch.groups))
    return f"  {name} {grid} of {launch.group_size}, {len(launch.buffers)} buffers, {digest}"


@pytest.fixture
def lines(monkeypatch):
    """Gets a line for each launch that is planned."""
    found, launch, steps_with_frees = [], Plan.launch, Plan.steps_with_frees

    def without_launches(plan, results):
        return [step for step in steps_with_frees(plan, results) if not isinstance(step, Launch)]

    def noted(plan, *args, **kwargs):
        launch(plan, *args, **kwargs)
        found.append(described(plan.launches[-1]))

    monkeypatch.setattr(Plan, "launch", noted)
    monkeypatch.setattr(kernels, "is_usable", lambda kernel: True)
    monkeypatch.setattr(Plan, "steps_with_frees", without_launches)
    yield found
    _C.clear_plan_cache()


@needs_simulator
@pytest.mark.parametrize(
    ("chip", "cases"),
    [
        ("M1", gemm_cases),
        ("M5 Pro", gemm_cases),
        ("M4 Pro", conv_cases),
        ("M5", conv_cases),
        ("M4 Pro", loop_cases),
    ],
)
def test_plans_are_as_recorded(chip, cases, simulate, lines):
    simulate(chip, checked=False)
    for label, function, operands in cases():
        _C.clear_plan_cache()
        lines.append(f"{label}, forward")
        with torch.no_grad():
            function(*operands)
        _C.clear_plan_cache()
        lines.append(f"{label}, training")
        result = function(*operands)
        result = result[0] if isinstance(result, tuple) else result
        torch.autograd.grad(result, operands, torch.empty_like(result))

    file = Path(__file__).with_name(f"{cases.__name__[:-6]}_{chip.replace(' ', '_')}.txt")
    if os.environ.get("RECORD_GOLDEN"):
        file.write_text("\n".join([*lines, ""]))
    assert lines == file.read_text().splitlines()
