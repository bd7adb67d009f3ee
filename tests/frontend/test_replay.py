"""What a compiled graph costs the host, counted in Python calls and in plans."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from fusion_support import assert_near
from model_support import compiled
from support import exact, fenced, needs_simulator, python_calls
from torch import nn

import mps_ops
from mps_ops import _C
from mps_ops.compiler.lowering.rules import RULES
from mps_ops.runtime import tracing


class Layer(nn.Module):
    def __init__(self, attends=True):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)
        self.attends = attends

    def forward(self, x, past=None):
        q, k, v = self.qkv(self.norm(x)).unsqueeze(1).chunk(3, -1)
        if past is not None:
            k, v = (torch.cat([past, new], -2) for new in (k, v))
        mixed = F.scaled_dot_product_attention(q, k, v) if self.attends else q * k + v
        return x + self.out(mixed.squeeze(1))


class Model(nn.Module):
    def __init__(self, depth, attends=True):
        super().__init__()
        self.layers = nn.ModuleList(Layer(attends) for _ in range(depth))

    def forward(self, x, past=None):
        for layer in self.layers:
            x = layer(x, past)
        return x


def calls_for_each_layer(step, attends=True):
    """`step` takes the model and the number of the call."""
    counts = []
    for depth in 3, 5:
        model = compiled(Model(depth, attends).to("mps"))
        gc.collect()  # or the first model's regions would already be lowered for the second
        for number in range(3):
            step(model, number)
        counts.append(python_calls(lambda model=model: step(model, 3)))
        del model
    return (counts[1] - counts[0]) / 2


def misses():
    return _C.plan_cache_statistics()["misses"]


def tokens(length):
    return torch.randn(1, length, 8).to("mps")


@torch.no_grad()
def test_a_layer_enters_no_python_in_inference():
    assert calls_for_each_layer(lambda model, _: model(tokens(4))) == 0


def test_a_layer_enters_little_python_in_training(monkeypatch):
    def step(model, _):
        model(tokens(4)).sum().backward()

    assert calls_for_each_layer(step) == 0
    monkeypatch.delitem(RULES, F.scaled_dot_product_attention)  # so each layer has a stock call
    assert 0 < calls_for_each_layer(step) <= 8


@torch.no_grad()
@pytest.mark.parametrize("attends", [True, False])
def test_a_new_length_is_planned_once_for_all_equal_layers(attends):
    assert 0 < calls_for_each_layer(lambda model, n: model(tokens(4 + n)), attends) <= 200


@torch.no_grad()
def test_a_growing_cache_plans_nothing():
    stock = Model(2)
    model = compiled(copy.deepcopy(stock).to("mps"))
    for length in range(2, 9):
        x, past, before = tokens(1), tokens(length)[None], misses()
        with mps_ops.trace(stock=True) as trace:
            actual = model(x, past)
        assert_near(actual, stock.double()(exact(x), exact(past)))
        assert length < 4 or misses() == before
    assert [launch.op for launch in trace.launches] == ["projections", "linear"] * 2
    assert {kernel.cause for kernel in trace.stock if kernel.op == "cat"} == {
        "its size keeps changing"
    }
    assert not trace.fallbacks


@torch.no_grad()
def test_without_weights_a_changing_size_is_still_fused():
    function = compiled(lambda x: (x * 2).softmax(-1))
    for length in 3, 4, 5:
        x = fenced(length, 8, margin=0)
        with mps_ops.trace(stock=True) as trace:
            function(x)
        assert (len(trace.launches), trace.stock) == (1, [])


def test_weights_are_read_at_each_call_and_results_are_fresh():
    stock, x = Model(2), tokens(4)
    model = copy.deepcopy(stock).to("mps")
    run, earlier = compiled(model), []
    stock.double()
    for _ in range(3):
        for each in model, stock:
            weight = each.layers[0].out.weight
            weight.data = weight.data * 0.5
            each.layers[1].qkv.bias.data.add_(0.25)
        earlier.append((run(x), stock(exact(x)).detach()))
    for actual, expected in earlier:
        assert_near(actual, expected)


def test_a_result_of_aten_in_another_layout_is_lowered_again():
    is_turned = [False]

    @torch.compiler.allow_in_graph
    def changeable(x):
        return x.mT.contiguous().mT if is_turned[0] else x.clone()

    function = compiled(lambda x, w: F.linear(changeable(x), w).tanh())
    x, w = fenced(4, 8), fenced(8, 8, scale=0.3)
    for is_turned[0] in False, True, False:
        assert_near(function(x, w), F.linear(exact(x), exact(w)).tanh())


def test_a_write_that_overlaps_only_in_a_later_call(fallbacks_allowed):
    @mps_ops.fuse
    def add_to(x, y):
        return x.add_(y.flip(0))

    for shares in False, True, False:
        x = torch.arange(8.0).to("mps")
        y = x.view(8) if shares else x.clone()
        assert add_to(x, y).tolist() == [7.0] * 8


@torch.no_grad()
def test_what_aten_has_made_is_freed_after_its_last_use():
    made, alive = [], []

    @torch.compiler.allow_in_graph
    def probe(x):
        alive.append([ref() is not None for ref in made])
        result = x.clone()
        made.append(weakref.ref(result))
        return result

    function = compiled(lambda x: probe(probe(probe(x).tanh()).tanh()))
    function(fenced(4))
    made.clear()
    function(fenced(4))
    assert alive[-1] == [False, False]


def test_four_threads_share_one_compiled_model():
    stock = Model(2)
    model = compiled(copy.deepcopy(stock).to("mps"))
    inputs = [tokens(length) for length in (4, 5, 6, 7)]
    with torch.no_grad():
        for x in inputs:
            model(x)
    run = torch.no_grad()(lambda x: [model(x) for _ in range(10)])
    with ThreadPoolExecutor(4) as pool:
        for x, results in zip(inputs, pool.map(run, inputs), strict=True):
            expected = stock.double()(exact(x)).detach()
            for actual in results:
                assert_near(actual, expected)


@torch.no_grad()
@needs_simulator
def test_the_next_call_works_after_an_error_or_ctrl_c(monkeypatch):
    from mps_ops.sim import executor

    stock, x = Model(2), tokens(4)
    model = compiled(copy.deepcopy(stock).to("mps"))
    model(x)
    with executor.planted_fault("dispatch", "lost", kernel="gemm"), pytest.raises(RuntimeError):
        model(x)

    def interrupt(*args):
        if len(trace.launches) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, mps_ops.trace() as trace:
        patch.setattr(tracing.settings, "debug", interrupt)
        with pytest.raises(KeyboardInterrupt):
            model(x)
    assert_near(model(x), stock.double()(exact(x)))
