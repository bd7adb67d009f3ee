"""OpInfo, opcheck, autocast, fake tensors and torch.compile."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_matches,
    check_against_stock,
    each_dtype,
    exact,
    fenced,
    opinfo_samples,
    reference_linear,
    weights,
)
from torch._subclasses.fake_tensor import FakeTensorMode

import mps_ops

linear = torch.ops.mps_ops.linear


@each_dtype
def test_pytorchs_samples_for_linear(dtype):
    samples = opinfo_samples("nn.functional.linear", dtype)
    assert len(samples) >= 16
    for sample in samples:
        check_against_stock(linear, F.linear, [sample.input, *sample.args])


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 1, 0)])
@pytest.mark.parametrize("activation", ["none", "gelu"])
def test_opcheck(activation, order):
    operands = (
        fenced(2, 3, 4, margin=0, order=order),
        weights(5, 4, margin=0),
        fenced(5),
        fenced(3, 1),
    )
    # Its autograd test takes no mps tensors, so that one runs on the CPU.
    on_mps = ("test_schema", "test_faketensor", "test_aot_dispatch_dynamic")
    for device, tests in ("mps", on_mps), ("cpu", ("test_autograd_registration",)):
        args = [each.to(device).clone().requires_grad_() for each in operands]
        results = torch.library.opcheck(linear, (*args, activation), test_utils=tests)
        assert set(results.values()) == {"SUCCESS"}


def test_fake_tensors_get_the_real_strides_and_the_real_errors():
    x, w = fenced(2, 3, 4, order=(2, 1, 0)), weights(5, 4)
    real = linear(x, w)
    with FakeTensorMode() as mode, mps_ops.trace() as trace:
        fake_x, fake_w = mode.from_tensor(x), mode.from_tensor(w)
        fake = linear(fake_x, fake_w)
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            linear(fake_x, fake_w.t())
    assert (fake.shape, fake.stride(), fake.device) == (real.shape, real.stride(), real.device)
    assert not trace.launches


@pytest.mark.parametrize("function", [linear, mps_ops.functional.linear], ids=["op", "functional"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(dtype, function):
    x, w, b = fenced(3, 4), weights(5, 4).requires_grad_(), fenced(5)
    with torch.autocast("mps", dtype):
        out = function(x, w, b, activation="silu")
        with torch.no_grad():
            w.data.zero_()  # a cached cast would miss this
            assert not function(x, w).any()
    assert out.dtype == dtype
    out.sum().backward()
    assert w.grad.dtype == torch.float32


def test_autocast_gives_the_values_of_the_cast_operands():
    operands = fenced(3, 4), weights(5, 4), fenced(5, dtype=torch.float16), fenced(3, 5)
    with torch.autocast("mps", torch.float16):
        out = linear(*operands)
    assert_matches(out, reference_linear(*(exact(each.half()) for each in operands)))


def test_autocast_on_the_cpu():
    x, w = torch.randn(3, 4), torch.randn(5, 4, requires_grad=True)
    with torch.autocast("cpu"):
        ours, stock = linear(x, w), F.linear(x, w)
    assert torch.equal(ours, stock)
    torch.testing.assert_close(
        torch.autograd.grad(ours.sum(), w), torch.autograd.grad(stock.sum(), w)
    )


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile_keeps_our_kernels_in_one_graph(backend, mode):
    torch.compiler.reset()
    layer = mps_ops.nn.Linear(8, 6, device="mps")

    def model(x):
        return layer(mps_ops.functional.linear(x, layer.weight.t(), activation="gelu")) * 2

    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for rows in 3, 7:
        x = fenced(rows, 6, margin=0)
        w, b = (exact(each).requires_grad_() for each in layer.parameters())
        expected = 2 * F.linear(F.gelu(exact(x) @ w), w, b)
        with mode(), mps_ops.trace() as trace:
            out = compiled(x)
        assert_matches(out, expected.detach())
        assert [launch.op for launch in trace.launches] == ["linear", "linear"]
        if mode is torch.enable_grad:
            with mps_ops.trace() as trace:
                (grad,) = torch.autograd.grad(out.sum(), layer.weight)
            assert_matches(grad, torch.autograd.grad(expected.sum(), w)[0])
            assert {"weight_grad", "fuse"} <= {each.op for each in trace.launches}


def test_export_keeps_the_operator():
    layer = mps_ops.nn.Linear(4, 5, device="mps")
    x = fenced(3, 4, margin=0)
    exported = torch.export.export(layer, (x,))
    assert linear.default in [node.target for node in exported.graph.nodes]
    assert torch.equal(exported.module()(x).cpu(), layer(x).cpu())


def test_a_list_of_sizes_may_change_before_backward():
    x, sizes, seed = fenced(4, 4).requires_grad_(), [4], fenced(4, 4)
    out = mps_ops.functional.layer_norm(x, sizes)
    sizes.insert(0, 4)
    precise = exact(x).requires_grad_()
    (expected,) = torch.autograd.grad(F.layer_norm(precise, [4]), precise, exact(seed))
    assert_matches(torch.autograd.grad(out, x, seed)[0], expected)


@pytest.mark.parametrize("fused", [False, True])
def test_a_tensor_that_has_outlived_a_transform_keeps_its_history(fused):
    function = mps_ops.fuse(lambda x, y: x @ y) if fused else mps_ops.functional.matmul
    w, v = (fenced(4, 4, margin=0).clone().requires_grad_() for _ in range(2))
    function(w * 1, v)
    kept = []
    torch.func.vjp(lambda x: kept.append(x * w) or kept[0].sum(), torch.ones_like(w))
    function(kept[0], v).sum().backward()
    assert_matches(w.grad, exact(v).sum(1).expand(4, 4))


def test_nothing_is_recorded_below_autograd():
    x, w = fenced(3, 4), weights(5, 4).requires_grad_()
    with torch._C._AutoDispatchBelowAutograd():
        assert not mps_ops.functional.linear(x, w).requires_grad
