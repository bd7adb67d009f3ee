"""Training works under convert, fuse and the backend wherever it does in eager code."""

import copy

import pytest
import torch
from fusion_support import assert_near
from model_support import compiled
from support import exact, fenced
from torch import nn
from torch.utils.checkpoint import checkpoint

import mps_ops


class Tanh(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.table = nn.Linear(8, 8), None

    def forward(self, x):
        return torch.tanh(self.linear(x))


class Noting(Tanh):
    def forward(self, x):
        self.rows = x.shape[0]
        return super().forward(x)


class Caching(Tanh):
    def forward(self, x):
        if self.table is None:
            self.table = 1.0
        return super().forward(x)


def assert_trains_alike(step, stock, transform=mps_ops.convert):
    """`step` takes a model and its input, and calls backward."""
    model, x = transform(copy.deepcopy(stock).to("mps")), fenced(8, 8, margin=0).requires_grad_()
    precise = exact(x).requires_grad_()
    with mps_ops.trace() as trace:
        step(model, x)
    step(stock.double(), precise)
    pairs = zip((x, *model.parameters()), (precise, *stock.parameters()), strict=True)
    for ours, theirs in pairs:
        assert_near(ours.grad, theirs.grad, 2)
    return trace.launches


each_transform = pytest.mark.parametrize("transform", [mps_ops.convert, mps_ops.fuse])


@each_transform
@pytest.mark.parametrize("kind", [Noting, Caching])
def test_a_checkpoint_of_a_forward_that_stores(kind, transform, fallbacks_allowed):
    def step(model, x):
        for _ in range(2):
            checkpoint(lambda x: model(model(x)), x, use_reentrant=False).sum().backward()

    assert_trains_alike(step, kind(), transform)


@each_transform
@pytest.mark.parametrize("comes", [False, True])
def test_a_hook_comes_or_goes_before_backward(comes, transform, fallbacks_allowed):
    def step(model, x):
        def hook():
            return model.linear.register_forward_hook(lambda *_: None)

        handle = None if comes else hook()
        loss = checkpoint(model, x, use_reentrant=False).sum()
        hook() if comes else handle.remove()
        loss.backward(retain_graph=True)
        loss.backward()

    assert_trains_alike(step, Tanh(), transform)


def test_a_table_grows_between_a_checkpoint_and_its_backward():
    class Growing(Tanh):
        def forward(self, x):
            if len(x) > len(self.table):
                self.table = x.new_ones(len(x), 8)
            return super().forward(x) * self.table[: len(x)]

    def step(model, x):
        model.table = x.new_ones(4, 8)
        losses = [checkpoint(model, part, use_reentrant=False).sum() for part in (x[:4], x)]
        sum(losses).backward()

    assert_trains_alike(step, Growing())


def test_nested_checkpoints_stay_fused():
    def step(model, x):
        def outer(x):
            return model(checkpoint(model, x, use_reentrant=False))

        checkpoint(outer, x, use_reentrant=False).sum().backward()

    launches = assert_trains_alike(step, Tanh())
    assert sum("tanh" in launch.kernel for launch in launches) >= 4


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(8))

    def forward(self, x):
        return torch.sigmoid(x * 3 + self.bias) + 1


@pytest.mark.parametrize("transform", [mps_ops.convert, compiled])
@pytest.mark.parametrize("view", [lambda h: h, lambda h: h[:, :1].expand(8, 8)], ids=["h", "view"])
def test_what_eager_does_not_save_may_change(transform, view):
    def step(model, x):
        hidden = x * 1
        hidden += model(view(hidden))
        with torch.no_grad():
            model.bias += 1
        hidden.square().sum().backward()

    assert_trains_alike(step, Gate(), transform)


def test_double_backward_passes_through_the_copy():
    def step(model, x):
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()

    assert_trains_alike(step, Gate())


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(8, 8))

    def forward(self, x):
        y = torch.sigmoid(x + self.average)
        self.average.mul_(0.5).add_(x.detach())
        return y


@pytest.mark.parametrize("transform", [mps_ops.convert, compiled])
def test_a_module_updates_its_buffer_twice_before_backward(transform):
    assert assert_trains_alike(lambda m, x: m(m(x)).sum().backward(), Averaging(), transform)


def test_a_result_may_change_where_eager_does_not_save_it():
    class Forked(Tanh):
        def forward(self, x):
            hidden = self.linear(x)
            return hidden, hidden.sigmoid()

    def step(model, x):
        hidden, gate = model(x)
        hidden += 1
        (hidden * gate).sum().backward()

    assert_trains_alike(step, Forked(), compiled)


def saved_by(model, x):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model(x)
    return saved


def test_what_eager_saves_is_not_copied():
    model = mps_ops.convert(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)).to("mps"))
    x = fenced(8, 8, margin=0).requires_grad_()
    saved = saved_by(model, x)
    assert all(any(each is t for t in saved) for each in (x, model[0].weight, model[1].weight))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_a_small_module_keeps_its_input_alone(reentrant):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(*(Tanh() for _ in range(4)))

        def forward(self, x):
            return checkpoint(self.layers, x, use_reentrant=reentrant)

    stock, x = Checkpointed().to("mps"), fenced(8, 8, margin=0).requires_grad_()
    expected = sum(tensor.numel() for tensor in saved_by(stock, x))
    assert sum(tensor.numel() for tensor in saved_by(mps_ops.convert(stock), x)) == expected
