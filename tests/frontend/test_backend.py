"""torch.compile(backend="mps_ops")."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fusion_support import assert_near
from model_support import compiled
from support import exact, fenced
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import mps_ops
from mps_ops.runtime import kernels


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        hidden = F.gelu(self.up(self.norm(x))).view(-1, 16)
        return x + self.down(hidden).view(x.size(0), x.size(1), -1) / x.size(1)


def convolutions():
    def block():
        return nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)

    return nn.Sequential(*block(), nn.MaxPool2d(2), *block())


def test_it_is_found_without_importing_us():
    assert "mps_ops" in torch.compiler.list_backends()


@pytest.mark.parametrize("converted", [False, True])
def test_it_fuses_across_modules_for_any_size(converted, monkeypatch):
    stock = nn.Sequential(Block(), Block())
    model = copy.deepcopy(stock).to("mps")
    counter = CompileCounterWithBackend("mps_ops")
    torch.compiler.reset()
    model = torch.compile(
        mps_ops.convert(model) if converted else model, backend=counter, dynamic=True
    )
    for length in 20, 21, 23:
        x = fenced(2, length, 8, margin=0)
        with torch.no_grad(), mps_ops.trace() as trace:
            assert_near(model(x), stock.double()(exact(x)))
        assert len(trace.launches) == 2 * 3
        monkeypatch.setattr(kernels, "compile_kernel", None)
    assert counter.frame_count == 1


@pytest.mark.parametrize(("build", "shape"), [(Block, (2, 5, 8)), (convolutions, (2, 8, 6, 6))])
@pytest.mark.slow
def test_training(build, shape):
    stock, x = build(), fenced(*shape, margin=0)
    model = copy.deepcopy(stock).to("mps")
    compiled(model)(x).square().mean().backward()
    stock.double()(exact(x)).square().mean().backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad)
    for ours, theirs in zip(model.buffers(), stock.buffers(), strict=True):
        assert_near(ours, theirs)


def test_convolutions_stay_in_bhwc_and_the_caller_never_knows():
    stock, x = convolutions().eval(), fenced(2, 8, 6, 6, margin=0)
    model = copy.deepcopy(stock).to("mps")
    with torch.no_grad(), mps_ops.trace() as trace:
        actual = compiled(model)(x)
    assert_near(actual, stock.double()(exact(x)))
    assert actual.is_contiguous()
    assert model[0].weight.is_contiguous()
    assert not any(each.kernel.startswith(("copy", "transpose")) for each in trace.launches)


def updated_through_a_view(y):
    y.view(2, -1).chunk(2, 1)[0].mul_(3)
    return y


def returned_twice(y):
    whole, flat = y, y.flatten(1)
    torch._dynamo.graph_break()
    flat.zero_()
    return whole


def viewed_by_stock(y):
    return (
        checkpoint(lambda y: y.view(-1, 4).tanh(), y, use_reentrant=False)
        + y.view(torch.int32).sum() * 0
    )


@pytest.mark.parametrize("rest", [updated_through_a_view, returned_twice, viewed_by_stock])
def test_what_could_tell_bhwc_does_not_get_it(rest):
    def function(x, weight):
        return rest(F.conv2d(x, weight))

    x, weight = fenced(2, 8, 4, 4, margin=0), fenced(8, 8, 1, 1, scale=0.3, margin=0)
    torch.testing.assert_close(compiled(function)(x, weight), function(x, weight))


@pytest.mark.parametrize(
    "draw",
    [
        F.dropout,
        lambda y: F.dropout(y, inplace=True),
        lambda y: F.rrelu(y, training=True),
        lambda y: y + torch.randn_like(y),
        lambda y: torch.bernoulli(y.sigmoid()),
        lambda y: F.gumbel_softmax(y, dim=1),
    ],
)
def test_seeded_draws_after_a_convolution_are_eagers(draw):
    def function(x, weight):
        return F.conv2d(draw(F.conv2d(x, weight)), weight)

    x, weight = fenced(2, 8, 4, 4, margin=0), fenced(8, 8, 1, 1, scale=0.3, margin=0)
    results = []
    for each in compiled(function), function:
        torch.manual_seed(1)
        results.append(each(x, weight))
    torch.testing.assert_close(*results)


def test_a_checkpointed_block_is_fused_too():
    stock, x = Block(), fenced(2, 5, 8, margin=0)
    model = copy.deepcopy(stock).to("mps")
    with mps_ops.trace() as trace:
        loss = compiled(lambda x: checkpoint(model, x, use_reentrant=False))(x).sum()
    assert sum(each.op == "linear" for each in trace.launches) == 2
    loss.backward()
    stock.double()(exact(x)).sum().backward()
    assert_near(model.norm.weight.grad, stock.norm.weight.grad)


def test_the_rest_runs_eagerly_and_in_order():
    def function(x, y):
        before = x * 2
        x.cumsum_(0)
        with torch.no_grad():
            y.add_(x)
        if before.sum() > 0:  # a graph break
            before = -before
        return F.scaled_dot_product_attention(before, x, y).tanh(), torch.arange(3, device=x.device)

    x, y = fenced(4, 8), fenced(4, 8)
    precise = exact(x), exact(y)
    with mps_ops.trace() as trace:
        actual = compiled(function)(x, y)
    for ours, theirs in zip((*actual, x, y), (*function(*precise), *precise), strict=True):
        assert_near(ours, theirs)
    assert trace.launches
    assert not trace.fallbacks


def test_autocast_inside_the_graph():
    def function(x, weight):
        with torch.autocast("mps", torch.bfloat16):
            hidden = F.linear(F.linear(x, weight).relu(), weight)
        return hidden, F.linear(x, weight)

    x, weight = fenced(4, 8), fenced(8, 8, scale=0.3)
    with mps_ops.trace() as trace:
        actual = compiled(function)(x, weight)
    torch.testing.assert_close(actual, function(x, weight), rtol=2**-6, atol=2**-6)
    assert sum(each.op == "linear" for each in trace.launches) == 3


def test_a_transform_inside_the_graph_is_no_fallback():
    from torch._higher_order_ops.associative_scan import associative_scan

    def function(x):
        return associative_scan(torch.add, x.tanh(), 0, combine_mode="generic").tanh()

    x = fenced(5, 4)
    with mps_ops.trace() as trace:
        assert_near(compiled(function)(x), exact(x).tanh().cumsum(0).tanh())
    assert trace.launches
    assert not trace.fallbacks


def test_unknown_options_are_named():
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="no options, and ignores 'max_autotune'"):
        torch.compile(lambda x: x + 1, backend="mps_ops", options={"max_autotune": True})(fenced(3))


def test_a_shape_stays_a_size():
    torch.compiler.reset()
    function = torch.compile(lambda x: (x * 2, x.tanh().shape), backend="mps_ops", dynamic=True)
    shape = function(fenced(3, 5))[1]
    assert (type(shape), shape) == (torch.Size, (3, 5))


def test_on_the_cpu_nothing_changes():
    stock, x = Block(), torch.randn(2, 5, 8)
    assert torch.equal(compiled(stock)(x), stock(x))
