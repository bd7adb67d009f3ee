import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_matches, check_against_stock, each_dtype, exact, fenced, opinfo_samples

import mps_ops

matmul = torch.ops.mps_ops.matmul


def check_matmul(a, b):
    with mps_ops.trace() as trace:
        out = matmul(a, b)
    assert out.is_contiguous()
    assert_matches(out, exact(a) @ exact(b))
    return trace.launches


@each_dtype
def test_pytorchs_samples(dtype):
    samples = opinfo_samples("matmul", dtype)
    assert len(samples) >= 14
    for sample in samples:
        check_against_stock(matmul, torch.matmul, [sample.input, *sample.args])


@settings(max_examples=80)
@given(st.data())
def test_any_batching_and_layout_is_one_launch_and_has_gradients(data):
    batch = data.draw(st.lists(st.integers(0, 3), max_size=3))
    m, k, n = (data.draw(st.sampled_from([0, 1, 2, 9, 17])) for _ in range(3))

    def operand(*matrix):
        own = [data.draw(st.sampled_from([size, 1])) for size in batch]
        shape = [*own[data.draw(st.integers(0, len(own))) :], *matrix]
        shape = [k] if data.draw(st.integers(0, 5)) == 0 else shape
        return fenced(*shape, scale=0.5, order=data.draw(st.permutations(range(len(shape)))))

    a, b = operand(m, k), operand(k, n)
    assert len(check_matmul(a, b)) == ((exact(a) @ exact(b)).numel() > 0)
    check_against_stock(matmul, torch.matmul, [a.cpu(), b.cpu()])


def test_a_broadcast_operand_is_read_in_place():
    a, b = fenced(4, 1, 20, 8), fenced(5, 8, 30)
    (launch,) = check_matmul(a, b)
    assert launch.bytes == 4 * (a.numel() + b.numel() + 4 * 5 * 20 * 30)


def test_attention_scores_on_mpp(with_mpp):
    query, key = (fenced(2, 40, 3, 16, scale=0.5).transpose(1, 2) for _ in range(2))
    with mps_ops.registry.override(mps_ops.families.gemm.tiles.MPP_SMALL):
        (launch,) = check_matmul(query, key.mT)
    assert "mpp" in launch.kernel


def test_double_backward():
    results = []
    operands = fenced(2, 1, 3, 4, scale=0.5), fenced(3, 4, 5, scale=0.5)
    for function, convert in (matmul, torch.Tensor.detach), (torch.matmul, exact):
        leaves = [convert(each).requires_grad_() for each in operands]
        grads = torch.autograd.grad(function(*leaves).square().mean(), leaves, create_graph=True)
        results.append(torch.autograd.grad(sum(each.square().sum() for each in grads), leaves))
    for actual, expected in zip(*results, strict=True):
        assert_matches(actual, expected)


def test_opcheck_autocast_and_compile():
    a, b = fenced(2, 1, 3, 4, margin=0).requires_grad_(), fenced(3, 4, 5, margin=0).requires_grad_()
    tests = ("test_schema", "test_faketensor", "test_aot_dispatch_dynamic")
    assert set(torch.library.opcheck(matmul, (a, b), test_utils=tests).values()) == {"SUCCESS"}
    with torch.autocast("mps", torch.bfloat16):
        assert_matches(matmul(a, b), exact(a.bfloat16()) @ exact(b.bfloat16()))
    compiled = torch.compile(mps_ops.functional.matmul, backend="aot_eager", fullgraph=True)
    assert_matches(compiled(a, b), exact(a) @ exact(b))


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ((2, 3), (4, 5), r"\(2, 3\) and other of shape \(4, 5\).*3 and 4"),
        ((3,), (4,), "3 and 4"),
        ((2, 3, 4), (5, 4, 6), "2 and 5 do not broadcast"),
        ((), (3,), "at least one axis"),
    ],
)
def test_bad_shapes(a, b, message):
    with pytest.raises(RuntimeError, match=message):
        matmul(fenced(*a), fenced(*b))


def test_mixed_operands():
    a = fenced(3, 3)
    with pytest.raises(RuntimeError, match=r"input is on mps.* and other is on cpu"):
        matmul(a, a.cpu())
    with pytest.raises(RuntimeError, match=r"input is torch\.float32 and other is torch\.float16"):
        matmul(a, a.half())


def test_too_many_separate_batch_axes_are_a_traced_fallback(fallbacks_allowed):
    a, b = fenced(*(2, 1) * 4, 2, 3), fenced(*(1, 2) * 4, 3, 2)
    with mps_ops.trace() as trace:
        assert_matches(matmul(a, b), exact(a) @ exact(b))
    assert "separate axes" in trace.fallbacks[0].reason
