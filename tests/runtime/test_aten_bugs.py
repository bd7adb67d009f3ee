"""Calls that fail on a Mac: the simulator refuses them, and we keep clear of them."""

import pytest
import torch
import torch.nn.functional as F
from fusion_support import assert_near
from model_support import compiled, each_way, on_mps
from support import exact, fenced, needs_simulator, run_python
from torch import nn

from mps_ops.families.conv.args import ConvArgs
from mps_ops.families.conv.problem import ConvPass
from mps_ops.families.conv.reference import convolve
from mps_ops.runtime import aten_bugs


@pytest.fixture(params=["2.13.0", "2.14.0", "2.15.0"])
def release(request, monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(request.param))
    return request.param


@needs_simulator
def test_a_linear_that_would_abort_raises_only_when_checked(release, simulate):
    x, w = (fenced(*shape, dtype=torch.bfloat16, margin=0) for shape in ((2, 3, 8), (8, 4)))
    expected = exact(x) @ exact(w)
    assert_near(F.linear(x[0], w.t()), expected[0])
    assert_near(F.linear(x, w.t().contiguous()), expected)
    if release == "2.13.0":
        for mode in torch.enable_grad, torch.inference_mode:
            with mode(), pytest.raises(RuntimeError, match="pytorch#197796"):
                F.linear(x, w.t())
        simulate(checked=False)
    assert_near(F.linear(x, w.t()), expected)


@needs_simulator
def test_a_slow_convolution_raises_only_if_it_is_ours(release, monkeypatch):
    x, weight = fenced(2, 8, 4, 4, margin=0, order=(0, 2, 3, 1)), fenced(8, 8, 1, 1, margin=0)
    shape = ConvArgs(ConvPass.FORWARD, x, weight).conv_shape()
    out = F.conv_transpose2d(x, weight.requires_grad_())
    expected = out, *torch.autograd.grad(out, weight, x)
    calls = (ConvPass.TRANSPOSED, shape, x, weight), (ConvPass.WEIGHT_GRAD, shape, x, x)
    for call, wanted in zip(calls, expected, strict=True):
        assert_near(convolve(*call), exact(wanted))

    monkeypatch.setattr(aten_bugs, "channels_first", lambda tensor: tensor)
    for call, wanted in zip(calls, expected, strict=True):
        if release == "2.15.0":
            assert_near(convolve(*call), exact(wanted))
        else:
            with pytest.raises(RuntimeError, match="pytorch#193349"):
                convolve(*call)


@needs_simulator
@pytest.mark.slow
def test_the_guard_comes_with_our_first_channels_last_result():
    """In a process of its own, as the guard then stays. An unpickled model must bring it too."""
    run_python(
        """
        import pickle, pytest, warnings
        from mps_ops.runtime.aten_bugs import CHANNELS_LAST_BACKWARD
        from torch import nn

        x = torch.randn(2, 8, 4, 4, device="mps").to(memory_format=torch.channels_last)
        layers = {
            "avg_pool2d_backward": nn.AvgPool2d(2),
            "_adaptive_avg_pool2d_backward": nn.AdaptiveAvgPool2d(2),
            "native_batch_norm_backward": nn.BatchNorm2d(8, device="mps"),
        }

        def gradient(layer):
            return torch.autograd.grad(layer(x.requires_grad_()), x, layer(x).detach() ** 2)[0]

        for name, layer in layers.items():
            if CHANNELS_LAST_BACKWARD[name].is_present:
                with pytest.raises(RuntimeError, match=f"stock's {name} "):
                    gradient(layer)
        mps_ops.sim.enable(checked=False)
        expected = [gradient(layer) for layer in layers.values()]
        mps_ops.sim.enable(checked=True)

        conv = mps_ops.convert(nn.Conv2d(8, 8, 3, device="mps"), channels_last=True)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            pickle.loads(pickle.dumps(conv))(x.contiguous())
        for layer, wanted in zip(layers.values(), expected):
            torch.testing.assert_close(gradient(layer), wanted, check_stride=True)
        """
    )


class Pooled(nn.Module):
    """It hands a convolution's result to each of the operators, by module and by function."""

    def __init__(self):
        super().__init__()
        self.conv, self.pool = nn.Conv2d(8, 8, 3, padding=1), nn.AvgPool2d(2, ceil_mode=True)
        self.norm = nn.BatchNorm2d(8)

    def forward(self, x):
        y = self.conv(x)
        frozen = y.detach()
        return (
            self.pool(y),
            F.avg_pool2d(y, 3, 1, 1, count_include_pad=False),
            F.avg_pool1d(y.flatten(2), 2),
            F.adaptive_avg_pool2d(y, 2),
            F.adaptive_avg_pool2d(y, 3),
            F.max_pool2d(y, 2),
            self.norm(y),
            torch.batch_norm(y, None, None, None, None, True, 0.1, 1e-5, False),
            torch.batch_norm(frozen, *self.norm.parameters(), None, None, True, 0.1, 1e-5, False),
        )


@pytest.fixture
def macs_max_pool():
    """A Mac has a kernel for max_pool2d itself, which makes autograd take another backward."""
    library = torch.library.Library("aten", "IMPL")
    if not torch.ops.aten.max_pool2d.default.has_kernel_for_dispatch_key(torch.DispatchKey.MPS):
        with_indices = torch.ops.aten.max_pool2d_with_indices
        library.impl("max_pool2d", lambda *args: with_indices(*args)[0], "MPS")
    yield
    library._destroy()


@each_way
def test_gradients_through_pooling_and_batch_norm(way, products_on_stock, macs_max_pool):
    stock, x = Pooled(), fenced(2, 8, 4, 4, margin=0)
    model = on_mps(stock, way)
    actual, expected = model(x), stock.double()(exact(x))
    seeds = [fenced(*result.shape, scale=0.25, margin=0) for result in actual]
    torch.autograd.backward(actual, seeds)
    torch.autograd.backward(expected, list(map(exact, seeds)))
    for got, wanted in zip(model.parameters(), stock.parameters(), strict=True):
        assert_near(got.grad, wanted.grad, roundings=2)


@pytest.mark.parametrize("is_sliced", [False, True])
def test_the_backend_never_pools_a_slice_in_bhwc(is_sliced, products_on_stock):
    seen = []

    def function(x, weight):
        y = F.conv2d(x, weight)
        return F.adaptive_avg_pool2d(y.chunk(2, 1)[1] if is_sliced else y, 3)  # which is stock's

    def watch(kernel, input, *args):
        seen.append(input.stride(1) == 1)
        return kernel(input, *args)

    x, weight = fenced(2, 8, 4, 4, margin=0), fenced(8, 8, 1, 1, scale=0.3, margin=0)
    library = torch.library.Library("aten", "IMPL")
    aten_bugs.wrap_mps_kernel(library, "_adaptive_avg_pool2d", watch)
    try:
        assert_near(compiled(function)(x, weight), function(exact(x), exact(weight)))
    finally:
        library._destroy()
    assert seen == [not is_sliced]
