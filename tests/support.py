"""Operands that are hard to get right, and the float64 reference."""

import gc
import math
import os
import subprocess
import sys
import textwrap

import pytest
import torch
import torch.nn.functional as F

import mps_ops
from mps_ops.ops.operator import OPERATORS
from mps_ops.registry.overrides import override_id_of
from mps_ops.registry.selection import plan_with_best_config
from mps_ops.runtime.plan import Plan, Unsupported
from mps_ops.runtime.tensor_meta import TensorMeta

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# For results of order 1: one unit in the last place, or what float32 sums lose.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": F.relu,
    "relu6": F.relu6,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])
needs_simulator = pytest.mark.skipif(sys.platform == "darwin", reason="tests the simulator itself")


def fence(values, margin=1, order=None):
    """`values` on mps, inside NaNs. `order` lists its axes in memory, outermost first."""
    order = list(range(values.dim()) if order is None else order)
    stored = values.permute(order).contiguous()
    if values.dim() == 0:
        return torch.stack([values * math.nan, values, values * math.nan]).to("mps")[1]
    whole = F.pad(stored, (margin, margin), value=math.nan).to("mps")
    inner = whole.narrow(-1, margin, stored.shape[-1])
    return inner.permute([order.index(axis) for axis in range(values.dim())])


def fenced(*shape, dtype=torch.float32, scale=1.0, margin=1, order=None):
    """Normal values. A margin of 8 keeps rows aligned for vector loads, if their length does."""
    return fence((torch.randn(shape) * scale).to(dtype), margin, order)


def weights(n, k, **options):
    """Scaled so that results are of order 1."""
    return fenced(n, k, scale=max(k, 1) ** -0.5, **options)


def exact(tensor):
    return None if tensor is None else tensor.detach().cpu().double()


def reference_linear(input, weight, bias=None, residual=None, activation="none"):
    summed = input @ weight.t()
    for addend in bias, residual:
        summed = summed if addend is None else summed + addend
    return ACTIVATIONS[activation](summed)


def assert_matches(actual, expected, roundings=1):
    """`roundings` counts the times that a value was stored in the dtype on its way."""
    tolerance = roundings * TOLERANCE[actual.dtype]
    assert actual.is_mps
    torch.testing.assert_close(
        exact(actual), expected, rtol=tolerance, atol=tolerance, equal_nan=True
    )


def check_linear(input, weight, bias=None, residual=None, activation="none"):
    """Returns the launches."""
    with mps_ops.trace() as trace:
        actual = torch.ops.mps_ops.linear(input, weight, bias, residual, activation)
    assert not trace.fallbacks
    assert actual.is_contiguous()
    assert actual.dtype == input.dtype
    assert_matches(
        actual, reference_linear(*map(exact, (input, weight, bias, residual)), activation)
    )
    return trace.launches


def opinfo_samples(name, dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = [each for each in op_db if each.name == name]
    return list(info.sample_inputs("cpu", dtype, requires_grad=False))


def check_against_stock(ours, stock, operands):
    """Forward and backward. The operands are scaled to keep results of order 1."""
    on_mps = [(each / 8).to("mps").requires_grad_() for each in operands]
    precise = [exact(each).requires_grad_() for each in on_mps]
    actual, expected = ours(*on_mps), stock(*precise)
    assert_matches(actual, expected.detach())
    upstream = fenced(*actual.shape, dtype=actual.dtype, scale=0.25)
    actual.backward(upstream)
    expected.backward(exact(upstream))
    for got, wanted in zip(on_mps, precise, strict=True):
        assert_matches(got.grad, wanted.grad)


def signs(*shape, margin=1, order=None):
    """In bfloat16, whose small sums of these are exact."""
    return fence(torch.randint(-1, 2, shape).bfloat16(), margin, order)


def check_exactly(x, w):
    """Returns the launches."""
    with mps_ops.trace() as trace:
        out = torch.ops.mps_ops.linear(x, w)
    assert torch.equal(exact(out), (exact(x) @ exact(w).t()).bfloat16().double())
    return trace.launches


def planned(m, k, n, device, dtype=torch.float16, config=None, transposed=False):
    """The plan for a linear layer of any size, without running it."""
    x, w = (torch.empty(rows, k, dtype=dtype, device="meta") for rows in (m, n))
    w = w.t().contiguous().t() if transposed else w
    plan = Plan(device, 2, override_id_of(config))
    OPERATORS["linear"].plan(plan, TensorMeta.of(x, 0), TensorMeta.of(w, 1), None, None, "none")
    return plan


def cause_for_aten(problem, device, until_tuned=True):
    """Why the registry leaves the problem to ATen, if it does."""
    try:
        plan_with_best_config(Plan(device, 0), problem, bool, prefer_aten_until_tuned=until_tuned)
    except Unsupported as reason:
        return reason.cause
    return None


def python_calls(step):
    events = []
    gc.disable()  # a collection may run finalizers
    with torch.autograd.set_multithreading_enabled(False):
        sys.setprofile(lambda frame, event, _: events.append(event))
        try:
            step()
        finally:
            sys.setprofile(None)
            gc.enable()
    return events.count("call")


def run_python(code, *, simulated=True, check=True, **environment):
    """In a fresh process, with torch and mps_ops imported."""
    start = "import torch, mps_ops\n" + "mps_ops.sim.enable(checked=True)\n" * simulated
    finished = subprocess.run(
        [sys.executable, "-c", start + textwrap.dedent(code)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert not check or finished.returncode == 0, finished.stderr
    return finished


def run_peer(*launches):
    from mps_ops.sim.compile_shader import ShaderLibrary

    def buffer(argument):
        if isinstance(argument, bytes):
            return torch.frombuffer(bytearray(argument), dtype=torch.uint8).to("mps")
        return fenced(16, margin=0) if argument is None else argument

    for source, constants, arguments, groups, group_size in launches:
        groups, group_size = ([*sizes, 1, 1][:3] for sizes in (groups, group_size))
        threads = [count * size for count, size in zip(groups, group_size, strict=True)]
        kernel = ShaderLibrary(source, constants).peer
        kernel(*map(buffer, arguments), threads=threads, group_size=group_size)
