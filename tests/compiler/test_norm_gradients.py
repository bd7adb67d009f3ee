"""A norm's backward reads its operands once, and training BatchNorm takes few launches."""

import pytest
import torch
import torch.nn.functional as F
from fusion_support import assert_near, check_fused
from support import each_dtype, exact, fenced

import mps_ops

BHWC = 0, 2, 3, 1


def written_out(x, weight, bias):
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)) + bias


NORMS = {
    "layer_norm": lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
    "written out": written_out,
}


@pytest.mark.parametrize(
    "norm", ["layer_norm", pytest.param("written out", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    ("shape", "margin"),
    [((3, 11, 20), 4), ((19, 531), 1), ((17, 1028), 4), ((17, 2051), 1)],
    ids=["short rows", "ragged", "a threadgroup's", "several rounds"],
)
def test_one_pass(norm, shape, margin):
    operands = fenced(*shape, margin=margin), *(fenced(shape[-1], margin=margin) for _ in range(2))
    check_fused(NORMS[norm], *operands, backward=2)


@each_dtype
def test_the_operator_reads_its_operands_once(dtype):
    x, weight = (fenced(*shape, dtype=dtype, margin=8) for shape in ((160, 64), (64,)))
    out = mps_ops.functional.rms_norm(x.requires_grad_(), [64], weight.requires_grad_())
    upstream = fenced(160, 64, dtype=dtype, margin=8, scale=0.1)
    with mps_ops.trace() as trace:
        grads = torch.autograd.grad(out, [x, weight], upstream)
    assert sum(launch.bytes for launch in trace.launches) < 4 * x.nbytes
    precise = [exact(own).requires_grad_() for own in (x, weight)]
    expected = F.rms_norm(precise[0], [64], precise[1])
    for grad, other in zip(
        grads, torch.autograd.grad(expected, precise, exact(upstream)), strict=True
    ):
        assert_near(grad, other)


@pytest.mark.parametrize("order", [None, BHWC], ids=["NCHW", "BHWC"])
@pytest.mark.parametrize("is_large", [False, True])
def test_training_batch_norm(is_large, order, request):
    def norm(x, weight, bias, mean, variance):
        return F.batch_norm(x, mean, variance, weight, bias, training=True).relu()

    request.getfixturevalue("as_if_large") if is_large else None
    trained = [fenced(5, 12, 3, 7, order=order).requires_grad_(), fenced(12), fenced(12)]
    operands = [*(own.requires_grad_() for own in trained), fenced(12), fenced(12).abs()]
    precise = [exact(own).requires_grad_(own.requires_grad) for own in operands]
    upstream = fenced(5, 12, 3, 7, order=order)
    torch.compiler.reset()
    with mps_ops.trace() as forward:
        out = torch.compile(norm, backend="mps_ops")(*operands)
    with mps_ops.trace() as backward:
        grads = torch.autograd.grad(out, trained, upstream)
    expected = norm(*precise)
    wanted = torch.autograd.grad(expected, precise[:3], exact(upstream))
    for own, other in zip(
        [out, *grads, *operands[3:]], [expected, *wanted, *precise[3:]], strict=True
    ):
        assert_near(own, other)
    assert max(len(forward.launches), len(backward.launches)) <= (3 if is_large else 2)


def test_an_oihw_weight_is_copied_once_a_step():
    x, weight = fenced(2, 8, 5, 5, order=BHWC, margin=0), fenced(16, 8, 3, 3, margin=0)
    torch.compiler.reset()
    step = torch.compile(lambda x, weight: F.conv2d(x * 2, weight).sum(), backend="mps_ops")
    with mps_ops.trace() as trace:
        step(x.requires_grad_(), weight.requires_grad_()).backward()
    moves = [x for x in trace.launches if "conv" not in x.kernel and x.bytes == 2 * weight.nbytes]
    assert len(moves) == 1, trace
