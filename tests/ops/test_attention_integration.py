"""Attention's errors and fallbacks, and how it behaves under torch's own tools."""

import pytest
import torch
import torch.nn.functional as F
from attention_support import attend, operands, written_out
from support import assert_matches, exact, fenced
from torch._subclasses.fake_tensor import FakeTensorMode

import mps_ops

operator = torch.ops.mps_ops.scaled_dot_product_attention


def empty(*shape, dtype=torch.float32, device="mps"):
    return torch.empty(shape, dtype=dtype, device=device)


BAD_ARGUMENTS = [
    (lambda: {"key": empty(2, 4, 7, 8)}, r"key of shape \(2, 4, 7, 8\).*head sizes are 16 and 8"),
    (lambda: {"value": empty(2, 4, 6, 16)}, "7 keys and 6 values"),
    (lambda: {"key": empty(3, 4, 7, 16)}, "batch sizes do not broadcast"),
    (lambda: {"key": empty(2, 2, 7, 16)}, "4, 2 and 4 heads, without enable_gqa"),
    (
        lambda: {"key": empty(2, 3, 7, 16), "enable_gqa": True},
        "3 heads do not divide the query's 4",
    ),
    (lambda: {"query": empty(16)}, "at least two axes"),
    (lambda: {"value": empty(2, 4, 7, 16, dtype=torch.half)}, "float16"),
    (lambda: {"attn_mask": empty(7, 5)}, r"attn_mask.*\(7, 5\).*\(2, 4, 5, 7\)"),
    (lambda: {"attn_mask": empty(5, 7, dtype=torch.long)}, "attn_mask must be bool.*int64"),
    (lambda: {"sinks": empty(3)}, r"sinks must be 4 floats.*\(3,\)"),
    (lambda: {"kv_length": empty(2)}, "kv_length must hold integers"),
    (lambda: {"kv_length": empty(3, dtype=torch.long)}, r"kv_length.*\(3,\).*\(2,\)"),
    (lambda: {"kv_length": empty(dtype=torch.long, device="cpu")}, "kv_length is on cpu"),
    (lambda: {"window": 0}, "window must be 1 or more, but is 0"),
    (lambda: {"softcap": -1.0}, "softcap must be positive and finite, but is -1.0"),
    (lambda: {"dropout_p": 1.5}, "dropout_p must be from 0 to 1, but is 1.5"),
]


@pytest.mark.parametrize("function", [attend, operator], ids=["functional", "op"])
@pytest.mark.parametrize(("changes", "message"), BAD_ARGUMENTS)
def test_bad_arguments_are_named(changes, message, function):
    good = {"query": empty(2, 4, 5, 16), "key": empty(2, 4, 7, 16), "value": empty(2, 4, 7, 16)}
    with pytest.raises((RuntimeError, ValueError), match=message):
        function(**{**good, **changes()})


def test_the_operator_takes_the_functions_arguments():
    inputs = operands(5, 7, 16)
    options = {"window": 2, "softcap": 3.0}
    out = operator(*inputs, None, 0.0, True, 0.3, False, **options)
    expected = written_out(*map(exact, inputs), is_causal=True, scale=0.3, **options)
    assert_matches(out, expected)


def test_dropout_is_a_traced_fallback(fallbacks_allowed):
    query, key, value = operands(40, 50, 16)
    with mps_ops.trace() as trace:
        out = attend(query * 0, key, torch.ones_like(value), dropout_p=0.5, window=99)
    assert "dropout" in trace.fallbacks[0].reason
    assert out.transpose(1, 2).is_contiguous()
    assert out.std() > 0.05
    assert out.mean().item() == pytest.approx(1, abs=0.1)


def test_a_head_past_the_limit_is_a_traced_fallback(fallbacks_allowed):
    inputs = operands(3, 5, 520)
    with mps_ops.trace() as trace:
        assert_matches(attend(*inputs), written_out(*map(exact, inputs)))
    assert "520" in trace.fallbacks[0].reason


def test_a_second_derivative_is_a_traced_fallback(fallbacks_allowed):
    def penalty_grads(function, inputs):
        inputs = [x.requires_grad_() for x in inputs]
        out = function(*inputs, is_causal=True)
        (grad,) = torch.autograd.grad(out.square().sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(grad.square().sum() / 64, inputs)

    inputs = operands(5, 7, 16)
    with mps_ops.trace() as trace:
        actual = penalty_grads(attend, inputs)
    assert trace.fallbacks
    for ours, wanted in zip(actual, penalty_grads(written_out, map(exact, inputs)), strict=True):
        assert_matches(ours, wanted)


def test_the_cpu_runs_the_same_function():
    inputs = [exact(x).requires_grad_() for x in operands(3, 6, 4, heads=(2, 1))]
    sinks = torch.randn(2, dtype=torch.double, requires_grad=True)
    options = {"is_causal": True, "window": 3, "softcap": 2.0, "kv_length": torch.tensor(5)}

    def ours(*inputs):
        return attend(*inputs[:3], sinks=inputs[3], enable_gqa=True, **options)

    torch.testing.assert_close(ours(*inputs, sinks), written_out(*inputs, sinks=sinks, **options))
    assert torch.autograd.gradcheck(ours, [*inputs, sinks])


def test_opcheck():
    on_mps = ("test_schema", "test_faketensor", "test_aot_dispatch_dynamic")
    for device, tests in ("mps", on_mps), ("cpu", ("test_autograd_registration",)):
        args = [x.to(device).clone().requires_grad_() for x in operands(5, 7, 16)]
        options = {"is_causal": True, "window": 3}
        results = torch.library.opcheck(operator.default, args, options, test_utils=tests)
        assert set(results.values()) == {"SUCCESS"}


def test_fake_tensors_get_the_real_strides():
    inputs = operands(5, 7, 16, value_size=8)
    real = attend(*inputs)
    with FakeTensorMode() as mode:
        fake = attend(*map(mode.from_tensor, inputs))
    assert (fake.shape, fake.stride(), fake.device) == (real.shape, real.stride(), real.device)


@pytest.mark.parametrize("function", [attend, operator], ids=["functional", "op"])
def test_autocast(function):
    inputs, mask = [x.requires_grad_() for x in operands(21, 37, 16)], fenced(21, 37)
    with torch.autocast("mps", torch.bfloat16):
        out = function(*inputs, mask)
    assert out.dtype == torch.bfloat16
    cast = [exact(x.bfloat16()) for x in (*inputs, mask)]
    assert_matches(out, F.scaled_dot_product_attention(*cast), roundings=2)
    out.sum().backward()
    assert all(x.grad.dtype == torch.float32 for x in inputs)


class Windowed(torch.nn.Module):
    def forward(self, query, key, value):
        return attend(query, key, value, is_causal=True, window=4)


def test_export_keeps_the_public_operator():
    inputs = tuple(x.clone() for x in operands(21, 21, 16))
    exported = torch.export.export(Windowed(), inputs)
    assert operator.default in [node.target for node in exported.graph.nodes]
    assert torch.equal(exported.module()(*inputs).cpu(), Windowed()(*inputs).cpu())


@pytest.mark.parametrize("backend", ["aot_eager", "mps_ops"])
def test_compiled_training_at_changing_lengths(backend):
    torch.compiler.reset()
    compiled = torch.compile(Windowed(), backend=backend, fullgraph=True, dynamic=True)
    for length in 21, 34:
        inputs = [x.clone().requires_grad_() for x in operands(length, length, 16)]
        precise = [exact(x).requires_grad_() for x in inputs]
        with mps_ops.trace() as trace:
            actual = torch.autograd.grad(compiled(*inputs).square().sum(), inputs)
        assert sum("attention" in launch.op for launch in trace.launches) == 3
        expected = written_out(*precise, is_causal=True, window=4).square().sum()
        for ours, wanted in zip(actual, torch.autograd.grad(expected, precise), strict=True):
            assert_matches(ours, wanted)
