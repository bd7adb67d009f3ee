"""trace(stock=True)."""

import torch
import torch.nn.functional as F
from model_support import compiled
from support import assert_matches, exact, fenced, weights
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import mps_ops


def listed(trace):
    return [(kernel.op, kernel.cause) for kernel in trace.stock]


def test_it_lists_kernels_on_mps_and_no_view_or_allocation():
    x, w = fenced(4, 8), weights(8, 8)
    with mps_ops.trace(stock=True) as trace:
        torch.ones(3).exp()
        torch.empty_like(x).view(-1)[1:].unsqueeze_(0)
        mps_ops.functional.linear(x.sin(), w).cumsum(0).sin()
    assert listed(trace) == [(op, "outside our graphs") for op in ("sin", "cumsum", "sin")]
    assert str(trace).splitlines()[-2:] == [
        "ours: 1 of 4 kernels (25%)",
        "stock, outside our graphs: 3 (sin x2, cumsum x1)",
    ]


def test_without_the_argument_nothing_is_listed():
    with mps_ops.trace() as trace:
        fenced(4).sin()
    assert not trace.stock
    assert str(trace).endswith("launches: 0, fallbacks: 0")


def test_a_compiled_graph_stays_compiled_and_backward_keeps_the_cause():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("mps_ops")
    function = torch.compile(lambda x: (x * 2).cumsum(0).tanh(), backend=counter)
    x, seed = fenced(4, 8).requires_grad_(), fenced(4, 8)
    with mps_ops.trace() as plain:
        torch.autograd.grad(function(x).sin(), x, seed)
    with mps_ops.trace(stock=True) as trace:
        torch.autograd.grad(function(x).sin(), x, seed)
    assert trace.launches == plain.launches != []
    assert counter.frame_count == 1
    assert [cause for op, cause in listed(trace) if op == "cumsum"] == ["no kernel of ours"] * 2
    assert {cause for op, cause in listed(trace) if op in ("sin", "cos")} == {"outside our graphs"}


def test_it_sees_into_a_plan(products_on_stock):
    layer, x = mps_ops.nn.Linear(8, 8, device="mps"), fenced(40, 8, margin=0)
    for function in layer, compiled(lambda x: F.linear(x, layer.weight, layer.bias).tanh()):
        with torch.no_grad(), mps_ops.trace(stock=True) as trace:
            function(x).sin()
        assert listed(trace) == [("addmm", "not tuned yet"), ("sin", "outside our graphs")]


def test_training_on_an_untuned_mac(products_on_stock):
    layer, x = mps_ops.nn.Linear(32, 32, False, "mps"), fenced(40, 32, margin=0).requires_grad_()
    seed = fenced(40, 32)
    with mps_ops.trace(stock=True) as trace:
        torch.autograd.grad(layer(x), [x, layer.weight], seed)
    assert [kernel.cause for kernel in trace.stock] == ["not tuned yet"] * 3


def test_a_fused_functions_fallback(fallbacks_allowed):
    fused, x = mps_ops.fuse(lambda x: x.cumsum(0).tanh()), fenced(4)
    fused(x)
    with mps_ops.trace(stock=True) as trace:
        fused(x)
    assert listed(trace) == [("cumsum", "no kernel of ours")]


def test_nested_traces_each_get_a_kernel_once():
    x = fenced(4)
    with mps_ops.trace(stock=True) as outer:
        with mps_ops.trace(stock=True) as inner:
            x.sin()
        x.cos()
    assert [kernel.op for kernel in inner.stock] == ["sin"]
    assert [kernel.op for kernel in outer.stock] == ["sin", "cos"]


def test_higher_order_operators_and_outer_modes_are_undisturbed():
    def square(x):
        with mps_ops.trace(stock=True):
            return mps_ops.functional.matmul(x, x)

    x, other = fenced(4, 4, margin=0), fenced(4, 4, margin=0)
    assert_matches(make_fx(square)(x)(other), exact(other) @ exact(other))
    with mps_ops.trace(stock=True):
        result = torch.cond(x.abs().sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,))
    assert_matches(result, exact(x) + 1)
