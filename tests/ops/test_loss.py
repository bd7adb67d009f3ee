"""linear_cross_entropy and cross_entropy, against float64."""

import math

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from fusion_support import assert_near, check_fused
from hypothesis import strategies as st
from quantized_support import FORMATS, packed
from support import each_dtype, exact, fenced, weights

import mps_ops
from mps_ops.compiler.ir import cross_entropy
from mps_ops.functional import linear_cross_entropy
from mps_ops.ops import loss as loss_op

REDUCTIONS = "mean", "sum", "none"


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(cross_entropy, "_LEAST_ROWS", 8)
    loss_op._compiled.clear()


def written_out(input, linear_weight, target, linear_bias=None, softcap=None, **options):
    logits = F.linear(input, linear_weight, linear_bias)
    logits = logits if softcap is None else torch.tanh(logits / softcap) * softcap
    losses = F.cross_entropy(logits.reshape(-1, logits.shape[-1]), target.reshape(-1), **options)
    return losses.view(target.shape) if losses.dim() else losses


def targets(*shape, classes=37):
    target = torch.randint(classes, shape)
    target.view(-1)[1::5] = -100
    return target.to("mps")


def check(function, input, linear_weight, target, roundings=2, **options):
    """Returns the trace of forward and backward."""
    named = {"input": input, "linear_weight": linear_weight} | options
    on_cpu = {name: exact(x) if torch.is_tensor(x) else x for name, x in named.items()}
    trained = [name for name in ("input", "linear_weight", "linear_bias") if name in named]
    expected = written_out(
        **on_cpu | {name: on_cpu[name].requires_grad_() for name in trained}, target=target.cpu()
    )
    upstream = fenced(*expected.shape, dtype=input.dtype, scale=0.5)
    with mps_ops.trace() as trace:
        actual = function(**named | {x: named[x].requires_grad_() for x in trained}, target=target)
        grads = torch.autograd.grad(actual, [named[name] for name in trained], upstream)
    assert (actual.dtype, actual.shape) == (input.dtype, expected.shape)
    assert_near(actual, expected, roundings)
    wanted = torch.autograd.grad(expected, [on_cpu[name] for name in trained], exact(upstream))
    for grad, other in zip(grads, wanted, strict=True):
        assert_near(grad, other, 2 * roundings)
    return trace


@each_dtype
def test_chunks_of_ragged_operands(dtype):
    check(
        linear_cross_entropy, fenced(21, 13, dtype=dtype), weights(37, 13, dtype=dtype), targets(21)
    )


@pytest.mark.parametrize("reduction", ["mean", pytest.param("sum", marks=pytest.mark.slow), "none"])
def test_every_option_at_once(reduction):
    options = {"linear_bias": fenced(37), "weight": fenced(37).abs(), "label_smoothing": 0.2}
    options |= {"softcap": 1.5, "reduction": reduction}
    check(linear_cross_entropy, fenced(2, 7, 13), weights(37, 13), targets(2, 7), **options)


@pytest.mark.slow
@hypothesis.settings(
    max_examples=25, suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture]
)
@hypothesis.given(
    st.lists(st.integers(1, 6), max_size=3),
    st.integers(2, 70),
    st.fixed_dictionaries(
        {"reduction": st.sampled_from(REDUCTIONS)},
        optional={
            "softcap": st.just(2.0),
            "label_smoothing": st.just(0.3),
            "ignore_index": st.just(1),
        },
    ),
    st.booleans(),
)
def test_random_calls(shape, classes, options, has_weight):
    target = torch.randint(classes, shape)
    target.view(-1)[0] = 0
    options |= {"weight": fenced(classes).abs()} if has_weight else {}
    check(linear_cross_entropy, fenced(*shape, 9), weights(classes, 9), target.to("mps"), **options)


def test_each_token_has_its_own_upstream_gradient():
    x, w = torch.ones(3, 2, device="mps"), torch.zeros(4, 2, device="mps", requires_grad=True)
    loss = linear_cross_entropy(x, w, torch.tensor([-100, 1, 2], device="mps"), reduction="none")
    loss.backward(torch.tensor([0.0, 1, 3], device="mps"))
    assert loss.tolist() == pytest.approx([0, math.log(4), math.log(4)])
    assert w.grad[:, 0].tolist() == pytest.approx([1, 0, -2, 1], abs=1e-6)


def test_only_the_products_that_are_needed_run_and_each_once():
    x, w, target = fenced(21, 13), weights(37, 13), targets(21)

    def flops(*trained):
        operands = [own.detach().requires_grad_(any(own is t for t in trained)) for own in (x, w)]
        with mps_ops.trace() as trace:
            loss = linear_cross_entropy(*operands, target)
            loss.backward() if trained else None
        products = [launch.flops for launch in trace.launches if "gemm" in launch.kernel]
        assert max(products) <= 2 * 8 * 13 * 37
        return sum(products) / (2 * 21 * 13 * 37)

    assert [flops(), flops(x), flops(x, w)] == [1, 2, 3]


def test_the_weights_gradient_is_summed_in_float32(unchecked, monkeypatch):
    """In bfloat16, 256 + 1 is 256."""
    monkeypatch.setattr(cross_entropy, "_LEAST_CHUNKS", 5)
    x = torch.tensor([[64.0]] * 8 + [[0.25]] * 32).bfloat16().to("mps")
    w = torch.zeros(2, 1, dtype=torch.bfloat16, device="mps", requires_grad=True)
    linear_cross_entropy(
        x, w, torch.zeros(40, dtype=torch.long, device="mps"), reduction="sum"
    ).backward()
    assert w.grad.flatten().tolist() == [-260, 260]


@pytest.mark.parametrize("bad", [-1, 37, 2**40, -(2**62)])
def test_a_target_out_of_range_gives_nan(bad):
    target = targets(21)
    target[20] = bad
    options = {"reduction": "none", "weight": fenced(37).abs()}
    losses = linear_cross_entropy(fenced(21, 13), weights(37, 13), target, **options)
    assert losses.isnan().tolist() == [False] * 20 + [True]


def test_when_every_target_is_ignored():
    x, target = fenced(3, 13).requires_grad_(), torch.full((3,), -100, device="mps")
    loss = linear_cross_entropy(x, weights(37, 13), target)
    loss.backward()
    assert loss.isnan()  # as in torch
    assert not x.grad.any()


def test_bad_arguments_are_named():
    x, w, target = fenced(3, 13), weights(37, 13), targets(3)
    for operands, options, words in [
        ((x, w[:, 1:], target), {}, r"\(3, 13\).*\(37, 12\)"),
        ((x, w, target[1:]), {}, r"\(3,\), not \(2,\)"),
        ((x, w, target), {"reduction": "max"}, "'max'"),
        ((x, w, target), {"label_smoothing": 1.5}, "1.5"),
        ((x, w, target), {"softcap": 0.0}, "not 0.0"),
    ]:
        with pytest.raises(ValueError, match=words):
            linear_cross_entropy(*operands, **options)


def test_probabilities_are_a_fallback(fallbacks_allowed):
    operands = fenced(3, 13), weights(37, 13), fenced(3, 37).softmax(-1)
    with mps_ops.trace() as trace:
        loss = linear_cross_entropy(*operands)
    assert [fallback.op for fallback in trace.fallbacks] == ["linear_cross_entropy"]
    assert_near(loss, F.cross_entropy(F.linear(*map(exact, operands[:2])), exact(operands[2])))


def test_on_an_untuned_mac(products_on_stock):
    trace = check(linear_cross_entropy, fenced(21, 13), weights(37, 13), targets(21))
    assert {launch.op for launch in trace.launches} == {"fuse"}


def test_without_our_kernels(no_kernels):
    check(
        linear_cross_entropy, fenced(21, 13), weights(37, 13), targets(21), linear_bias=fenced(37)
    )


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_second_derivatives(reduction):
    def penalty(function, x, w, target):
        operands = x.requires_grad_(), w.requires_grad_()
        loss = function(x, w, target, reduction=reduction).square().sum()
        grads = torch.autograd.grad(loss, operands, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), operands)

    x, w, target = fenced(11, 5), weights(37, 5), targets(11)
    expected = penalty(written_out, exact(x), exact(w), target.cpu())
    for grad, other in zip(penalty(linear_cross_entropy, x, w, target), expected, strict=True):
        assert_near(grad, other, 8)


def test_autocast_and_the_cpu():
    x, w, target = fenced(21, 13), weights(37, 13), targets(21)
    with torch.autocast("mps", torch.bfloat16):
        loss = linear_cross_entropy(x, w, target)
    on_cpu = linear_cross_entropy(exact(x), exact(w), target.cpu())
    assert on_cpu == written_out(exact(x), exact(w), target.cpu())
    assert loss.dtype == torch.float32
    assert_near(loss.bfloat16(), on_cpu)


def shifted_loss(x, w, target):
    logits = torch.tanh(F.linear(x, w) / 3.0) * 3.0
    return F.cross_entropy(logits.float()[:, :-1].transpose(1, 2), target[:, 1:])


def test_the_backend_finds_the_pattern():
    operands = fenced(3, 8, 13), weights(37, 13), targets(3, 8)
    compiled = torch.compile(shifted_loss, backend="mps_ops")
    launches = check_fused(shifted_loss, *operands, launches=None, backward=3, fused=compiled)
    assert max(launch.flops for launch in launches if "gemm" in launch.kernel) == 2 * 8 * 13 * 37


@pytest.mark.slow
def test_the_operator_compiles_and_exports():
    class Head(torch.nn.Module):
        def forward(self, input, linear_weight, target):
            return linear_cross_entropy(input, linear_weight, target)

    operands = fenced(21, 13), weights(37, 13), targets(21)
    checks = "test_schema", "test_faketensor"
    torch.library.opcheck(
        torch.ops.mps_ops.linear_cross_entropy.default, operands, test_utils=checks
    )
    exported = torch.export.export(Head(), operands).module()
    for function in torch.compile(Head(), backend="mps_ops", fullgraph=True), exported:
        assert check(lambda **named: function(*named.values()), *operands).launches  # noqa: B023


def test_logits_that_go_elsewhere_are_stored():
    def both(x, w, target):
        logits = F.linear(x, w)
        return F.cross_entropy(logits, target), logits

    check_fused(both, fenced(21, 13), weights(37, 13), targets(21), launches=3, backward=5)


def test_a_packed_head():
    (weight, dense), target = packed(FORMATS[0], 37, 64), targets(21)

    def loss(x, target, *parts):
        return F.cross_entropy(mps_ops.functional.quantized_linear(x, *parts), target)

    x = fenced(21, 64).requires_grad_()
    on_cpu = exact(x).requires_grad_()
    with mps_ops.trace() as trace:
        actual = mps_ops.fuse(loss)(x, target, *weight[:3])
    expected = written_out(on_cpu, dense, target.cpu())
    assert [launch.op for launch in trace.launches].count("quantized_linear") == 3
    assert_near(actual, expected, 2)
    assert_near(*(torch.autograd.grad(*pair)[0] for pair in ((actual, x), (expected, on_cpu))), 2)


@pytest.mark.parametrize(
    ("reduction", "shape"), list(zip(REDUCTIONS, [(5, 37), (37,), (2, 37, 3)], strict=True))
)
def test_cross_entropy_of_stored_logits(reduction, shape):
    target, weight = targets(*shape[:1] * (len(shape) > 1), *shape[2:]), torch.rand(37)

    def loss(logits, target):
        own = weight.to(logits) if not logits.is_mps else on_mps
        return F.cross_entropy(logits, target, own, reduction=reduction, label_smoothing=0.1)

    on_mps = weight.to("mps")
    launches = check_fused(loss, fenced(*shape), target, launches=None, backward=2)
    assert len(launches) <= 2
