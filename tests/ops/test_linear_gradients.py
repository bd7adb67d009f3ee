import pytest
import torch
import torch.utils.checkpoint
from support import (
    ACTIVATIONS,
    assert_matches,
    each_dtype,
    exact,
    fence,
    fenced,
    reference_linear,
    weights,
)
from torch.autograd import forward_ad

import mps_ops

linear = torch.ops.mps_ops.linear


def check_gradients(operands, activation="none", upstream=None, roundings=1):
    """Returns the launches of the forward pass, and of the backward."""
    ours = [each.detach().requires_grad_() for each in operands]
    theirs = [exact(each).requires_grad_() for each in operands]
    with mps_ops.trace() as forward:
        out = linear(*ours, activation=activation)
    if upstream is None:
        upstream = fenced(*out.shape, dtype=out.dtype, scale=max(out.numel(), 1) ** -0.25)
    with mps_ops.trace() as backward:
        actual = torch.autograd.grad(out, ours, upstream)
    expected = torch.autograd.grad(
        reference_linear(*theirs, activation=activation), theirs, exact(upstream)
    )
    for got, wanted in zip(actual, expected, strict=True):
        assert_matches(got, wanted, roundings)
    return forward.launches, backward.launches


@each_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(activation, dtype):
    # On a grid that every dtype holds, so that none rounds across one of ReLU's corners.
    x, w, bias, residual = (
        fence(torch.randint(-4, 5, shape).div(4).to(dtype))
        for shape in ((2, 9, 21), (35, 21), (35,), (9, 1))
    )
    forward, _ = check_gradients([x, w, bias, residual], activation, roundings=2)
    assert len(forward) == 1


@pytest.mark.parametrize("x_order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("w_order", [(0, 1), (1, 0)])
def test_both_gradients_copy_nothing(x_order, w_order):
    x, w = fenced(24, 40, margin=0, order=x_order), weights(32, 40, margin=0, order=w_order)
    _, backward = check_gradients([x, w])
    assert sorted(launch.op for launch in backward) == ["linear", "weight_grad"]
    (grad,) = torch.autograd.grad(linear(x, w.requires_grad_()), w, fenced(24, 32))
    assert grad.stride() == w.stride()


def test_a_permuted_gradient_is_copied_in_plain_sight():
    upstream = fenced(2, 5, 7, order=(0, 2, 1))
    _, backward = check_gradients([fenced(2, 5, 3), weights(7, 3)], upstream=upstream)
    (copy,) = [launch for launch in backward if "gemm" not in launch.kernel]
    assert copy.bytes == 2 * upstream.nbytes


@pytest.mark.parametrize("activation", ["gelu", "silu"])
def test_activation_with_a_permuted_gradient(activation):
    upstream = fenced(2, 5, 7, order=(0, 2, 1))
    check_gradients([fenced(2, 5, 3, order=(0, 2, 1)), weights(7, 3)], activation, upstream)


@pytest.mark.parametrize(
    "shapes",
    [
        [(6, 5), (5,)],
        [(5,), (5,), ()],
        [(5,), (4, 5), (4,)],
        [(0, 8), (6, 8), (6,)],
        [(2, 0), (6, 0), (6,)],
        [(3, 8), (0, 8), (0,)],
        [(2, 3, 4), (5, 4), (1,), (2, 1, 5)],
        [(2, 3, 4), (5, 4), (3, 5), (2, 3, 5)],
    ],
    ids=str,
)
def test_unusual_shapes(shapes):
    check_gradients([fenced(*shape) for shape in shapes], "tanh")


@each_dtype
def test_a_tall_bias_gradient_is_summed_in_slices(dtype):
    operands = [fenced(*shape, dtype=dtype) for shape in ((1500, 2), (3, 2), (3,))]
    _, backward = check_gradients(operands)
    assert [launch.op for launch in backward].count("sum") == 2


def test_the_input_gradient_of_a_language_model_head(simulate):
    simulate(checked=False)
    x = fenced(17, 19).requires_grad_()
    linear(x, fence(torch.ones(50257, 19))).sum().backward()
    assert torch.equal(x.grad.cpu(), torch.full((17, 19), 50257.0))


@pytest.mark.parametrize(("activation", "kept"), [("relu", False), ("none", False), ("gelu", True)])
def test_the_preactivation_is_written_only_when_needed(activation, kept):
    x, w = fenced(3, 4).requires_grad_(), weights(5, 4)
    with mps_ops.trace() as trace:
        linear(x, w, activation=activation)
        with torch.no_grad():
            linear(x, w, activation=activation)
    training, inference = trace.launches
    assert training.bytes - inference.bytes == kept * 3 * 5 * 4


def test_only_wanted_gradients_are_computed():
    with mps_ops.trace() as trace:
        linear(fenced(3, 4), weights(5, 4).requires_grad_(), fenced(5)).sum().backward()
    assert [launch.op for launch in trace.launches] == ["linear", "weight_grad"]


def gradient_penalty(function, operands):
    first = torch.autograd.grad(function(*operands).square().mean(), operands, create_graph=True)
    return torch.autograd.grad(sum(each.square().sum() for each in first), operands)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_double_backward(activation):
    ours = [
        each.requires_grad_() for each in (fenced(2, 3, 4), weights(5, 4), fenced(5), fenced(3, 5))
    ]
    actual = gradient_penalty(lambda *args: linear(*args, activation), ours)
    theirs = [exact(each).requires_grad_() for each in ours]
    expected = gradient_penalty(lambda *args: reference_linear(*args, activation), theirs)
    for got, wanted in zip(actual, expected, strict=True):
        assert wanted.abs().max() > 1e-4
        assert_matches(got, wanted)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_formulas_pass_gradcheck_on_the_cpu(activation):
    operands = [
        torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ((2, 3), (4, 3), (4,))
    ]
    assert torch.autograd.gradcheck(lambda *args: linear(*args, None, activation), operands)
    assert torch.autograd.gradgradcheck(lambda *args: linear(*args, None, activation), operands)


def nth_derivative(function, x, order):
    x = x.clone().requires_grad_()
    value = function(x)
    for _ in range(order):
        (value,) = torch.autograd.grad(value.square().sum(), x, create_graph=True)
    return value


def test_a_third_derivative_runs_on_our_kernels():
    operands = fenced(3, 4), weights(5, 4), fenced(5)

    def third(function, x, w, b):
        return nth_derivative(lambda v: function(v, w, b, activation="tanh").square().mean(), x, 3)

    assert_matches(
        third(linear, *operands), third(reference_linear, *map(exact, operands)).detach()
    )


def saved_by(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        return function(), saved


@pytest.mark.parametrize("activation", ["none", "relu", "gelu"])
@pytest.mark.parametrize("wanted", range(4))
def test_backward_saves_only_what_it_needs(activation, wanted):
    operands = [fenced(3, 4), weights(5, 4), fenced(5), fenced(3, 5)]
    operands[wanted].requires_grad_()
    out, saved = saved_by(lambda: linear(*operands, activation))
    expected = [(3, 5)] * (activation != "none") + [[(5, 4)], [(3, 4)], [], []][wanted]
    assert [tensor.shape for tensor in saved] == expected
    assert any(tensor.data_ptr() == out.data_ptr() for tensor in saved) == (activation == "relu")


def dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


def jvp(function, x):
    return torch.func.jvp(function, (x,), (torch.ones_like(x),))[1]


TRANSFORMS = {
    "grad": lambda f, x: torch.func.grad(f)(x),
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, 2 * x])),
    "vmap of grad": lambda f, x: torch.vmap(torch.func.grad(f))(torch.stack([x, 2 * x])),
    "hessian": lambda f, x: torch.func.hessian(f)(x),
    "jvp": jvp,
    "dual": dual,
    "jvp under no_grad": torch.no_grad()(jvp),
    "dual under no_grad": torch.no_grad()(dual),
    "vmap under inference_mode": torch.inference_mode()(lambda f, x: torch.vmap(f)(x[None])),
}


def transformed(name, function, x, w, b):
    return TRANSFORMS[name](lambda v: function(v, w, b, activation="tanh").square().mean(), x)


@pytest.mark.parametrize("function", [linear, mps_ops.functional.linear], ids=["op", "functional"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_are_right_and_show_as_fallbacks(name, function, fallbacks_allowed):
    operands = torch.randn(3, 4).to("mps"), weights(5, 4), fenced(5)
    with mps_ops.trace() as trace:
        actual = transformed(name, function, *operands)
    assert_matches(actual, transformed(name, reference_linear, *map(exact, operands)).detach())
    assert trace.fallbacks


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    x, w = fenced(3, 4).requires_grad_(), weights(5, 4)
    out = torch.utils.checkpoint.checkpoint(
        linear, x, w, None, None, "gelu", use_reentrant=reentrant
    )
    out.sum().backward()
    precise = exact(x).requires_grad_()
    reference_linear(precise, exact(w), activation="gelu").sum().backward()
    assert_matches(x.grad, precise.grad)


@pytest.mark.parametrize("shape", [(1, 5), (5,)])
def test_a_shared_gradient_is_not_overwritten(shape):
    x, residual = fenced(1, 4).requires_grad_(), fenced(*shape, margin=0).requires_grad_()
    upstream = torch.randn(1, 5)
    on_mps = upstream.to("mps")
    for _ in range(2):
        linear(x, weights(5, 4), None, residual).backward(on_mps)
    assert torch.equal(on_mps.cpu(), upstream)
    assert torch.equal(residual.grad.cpu(), 2 * upstream.view(shape))


@pytest.mark.parametrize(("columns", "lanes"), [(2**15 - 1, 8), (2**15 + 1, 1)])
def test_a_wide_bias_gradient_on_both_sides_of_the_sums_threshold(columns, lanes):
    bias, upstream = fenced(columns).requires_grad_(), fenced(3, columns)
    out = torch.ops.mps_ops.linear(fenced(3, 2), weights(columns, 2), bias)
    with mps_ops.trace() as trace:
        out.backward(upstream)
    assert [each.kernel for each in trace.launches] == [f"sum_float_to_float_lanes{lanes}"]
    assert_matches(bias.grad, exact(upstream).sum(0))
