"""A LoRA layer adds one launch to its base, and two to its base's backward."""

import pytest
import torch
import torch.nn.functional as F
from fusion_support import assert_near, check_fused
from support import each_dtype, exact, fenced, weights

import mps_ops


def lora(x, base, down, up):
    """As PEFT writes it."""
    result = F.linear(x, base)
    return (result + F.linear(F.linear(x.to(down.dtype), down), up) * 0.5).to(result.dtype)


def operands_of(rows, k, n, rank, dtype=torch.float32, adapter=torch.float32, margin=1):
    x, base = fenced(*rows, k, dtype=dtype, margin=0), weights(n, k, dtype=dtype)
    down = weights(rank, k, dtype=adapter, margin=margin)
    return x, base, down, weights(n, rank, dtype=adapter, margin=margin)


def check_training(layer, x, base, down, up, dtype=None):
    """Returns the operators of forward and of backward, and the tensors that were saved."""
    trained, saved = [own.requires_grad_() for own in (x, down, up)], []
    precise = [exact(own).requires_grad_() for own in trained]
    expected = lora(precise[0], exact(base), *precise[1:])
    upstream = fenced(*expected.shape, dtype=x.dtype, scale=0.25, margin=0)
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda own: saved.append(own) or own, lambda own: own
    )
    with mps_ops.trace() as forward, hooks:
        actual = layer(x, base, down, up)
    with mps_ops.trace() as backward:
        grads = torch.autograd.grad(actual, trained, upstream)
    wanted = torch.autograd.grad(expected, precise, exact(upstream))
    for own, other in zip([actual, *grads], [expected, *wanted], strict=True):
        assert_near(own.to(dtype or own.dtype), other, 3)
    return *([launch.op for launch in own.launches] for own in (forward, backward)), saved


@each_dtype
def test_launches_and_saved_tensors(dtype):
    torch.compiler.reset()
    operands = operands_of((2, 11), 72, 41, 8, dtype, margin=0)
    forward, backward, saved = check_training(torch.compile(lora, backend="mps_ops"), *operands)
    # Eager code saves a float32 copy of a 16-bit input, so the caller may go on to change its own.
    assert forward == ["linear", "low_rank", *["fuse"] * (dtype != torch.float32)]
    assert sorted(backward) == ["linear", "low_rank", "low_rank_weight_grads"]
    assert [own.dtype for own in saved if own.numel() == operands[0].numel()] == [dtype]


def test_autocast_casts_no_adapter():
    def layer(*operands):
        with torch.autocast("mps", torch.bfloat16):
            return mps_ops.fuse(lora)(*operands)

    operands = operands_of((19,), 72, 40, 8, torch.bfloat16, margin=0)
    assert check_training(layer, *operands, dtype=torch.bfloat16)[0] == ["linear", "low_rank"]


def test_an_untuned_mac_adds_one_launch_too(products_on_stock):
    torch.compiler.reset()
    layer = torch.compile(lora, backend="mps_ops")
    forward, backward, _ = check_training(layer, *operands_of((2, 11), 72, 41, 8, margin=0))
    assert (forward, sorted(backward)) == (["low_rank"], ["low_rank", "low_rank_weight_grads"])


@pytest.mark.parametrize(
    ("rows", "k", "n", "rank"),
    [
        ((1,), 37, 600, 3),
        ((3, 7), 301, 35, 21),
        pytest.param((270,), 130, 129, 128, marks=pytest.mark.slow),
    ],
)
def test_ragged_shapes(rows, k, n, rank):
    assert check_training(mps_ops.fuse(lora), *operands_of(rows, k, n, rank))[0][-1] == "low_rank"


def test_an_epilogue_that_broadcasts_over_the_batch():
    def layer(x, base, down, up, position):
        return F.silu(lora(x, base, down, up)) + position

    check_fused(layer, *operands_of((3, 5), 24, 20, 4), fenced(5, 20), launches=2, backward=12)


def test_a_hidden_that_goes_elsewhere_is_left_alone():
    def layer(x, base, down, up):
        hidden = F.linear(x, down)
        return F.linear(x, base) + F.linear(hidden, up), hidden

    assert "low_rank" not in [
        x.op for x in check_fused(layer, *operands_of((9,), 24, 20, 4), launches=3)
    ]


@pytest.mark.slow
def test_second_derivatives():
    def penalty(layer, *operands):
        operands = [own.requires_grad_() for own in operands]
        grads = torch.autograd.grad(layer(*operands).sin().mean(), operands, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), operands)

    torch.compiler.reset()
    operands = operands_of((9,), 24, 20, 4)
    actual = penalty(torch.compile(lora, backend="mps_ops"), *operands)
    for grad, other in zip(actual, penalty(lora, *map(exact, operands)), strict=True):
        assert_near(grad, other)


def test_without_our_kernels(no_kernels):
    check_training(mps_ops.fuse(lora), *operands_of((9,), 24, 20, 4, torch.half), dtype=torch.half)
