"""Bad input, and input past our limits."""

import pytest
import torch
from support import assert_matches, check_linear, exact, fenced, weights

import mps_ops
from mps_ops.ops.operator import OPERATORS
from mps_ops.runtime.device import required_device
from mps_ops.runtime.plan import Plan, Unsupported
from mps_ops.runtime.tensor_meta import TensorMeta

linear = torch.ops.mps_ops.linear


def ones(*shape, dtype=torch.float32, device="mps"):
    return torch.ones(shape, dtype=dtype, device=device)


BAD_CALLS = {
    r"shape \(4, 8\) and weight of shape \(5, 7\)": lambda: (ones(4, 8), ones(5, 7)),
    r"input of shape \(\)": lambda: (ones(), ones(5, 1)),
    r"weight of shape \(2, 5, 8\)": lambda: (ones(4, 8), ones(2, 5, 8)),
    r"bias of shape \(4,\) .* \(4, 5\)": lambda: (ones(4, 8), ones(5, 8), ones(4)),
    r"residual of shape \(2, 4, 5\) .* \(4, 5\)": lambda: (
        ones(4, 8),
        ones(5, 8),
        None,
        ones(2, 4, 5),
    ),
    "input is on mps.* weight is on cpu": lambda: (ones(4, 8), ones(5, 8, device="cpu")),
    "input is on cpu and weight is on mps": lambda: (ones(4, 8, device="cpu"), ones(5, 8)),
    "bias is on cpu": lambda: (ones(4, 8), ones(5, 8), ones(5, device="cpu")),
    "input is torch.float32 and weight is torch.int8": lambda: (ones(4, 8), ones(5, 8).char()),
    "residual is torch.float16": lambda: (ones(4, 8), ones(5, 8), None, ones(5).half()),
    "but got torch.int64": lambda: (ones(4, 8).long(), ones(5, 8).long()),
    "but got torch.bool": lambda: (ones(4, 8).bool(), ones(5, 8).bool()),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("message", BAD_CALLS)
def test_an_error_names_the_values_and_the_next_call_works(message, training):
    x, *rest = BAD_CALLS[message]()
    with pytest.raises(RuntimeError, match=message):
        linear(x.requires_grad_(training and x.is_floating_point()), *rest)
    check_linear(fenced(4, 8), weights(5, 8))


@pytest.mark.parametrize("device", ["mps", "cpu", "meta"])
@pytest.mark.parametrize("name", ["swish", "", "GELU", "relu\n#define x", "gélu"])
def test_unknown_activation(name, device):
    with pytest.raises(
        ValueError, match=r"unknown activation .* expected one of none, relu"
    ) as error:
        linear(ones(4, 8, device=device), ones(5, 8, device=device), activation=name)
    assert repr(name) in str(error.value)


def scattered():
    """Eight leading axes, of which no two merge."""
    return fenced(*[2] * 8, 3).permute(*range(7, -1, -1), 8)


def test_too_many_axes_are_a_traced_fallback(fallbacks_allowed):
    x, w = scattered(), weights(5, 3)
    with mps_ops.trace() as trace:
        out = linear(x, w, None, None, "relu")
    assert_matches(out, (exact(x) @ exact(w).t()).relu())
    assert out.is_contiguous()
    assert not trace.launches
    assert [fallback.op for fallback in trace.fallbacks] == ["linear"]
    assert "7 separate axes" in trace.fallbacks[0].reason
    assert "FALLBACK" in str(trace)


def test_strict_refuses_a_fallback_even_from_the_cache(monkeypatch):
    x, w = scattered(), weights(5, 3)
    monkeypatch.setenv("MPS_OPS_STRICT", "0")
    linear(x, w)
    monkeypatch.setenv("MPS_OPS_STRICT", "1")
    with pytest.raises(RuntimeError, match=r"MPS_OPS_STRICT .* 7 separate axes"):
        linear(x, w)


def test_complex_numbers_are_a_traced_fallback(fallbacks_allowed):
    x, w = (torch.randn(shape, dtype=torch.complex64) for shape in ((3, 4), (5, 4)))
    with mps_ops.trace() as trace:
        out = linear(x.to("mps"), w.to("mps"))
    torch.testing.assert_close(out.cpu(), x @ w.t())
    assert "complex64" in trace.fallbacks[0].reason


def test_an_output_past_2_to_the_31_is_refused_before_it_is_allocated():
    x, w = ones(1, 1).expand(2**16, 1), ones(1, 1).expand(2**15, 1)
    with pytest.raises(RuntimeError, match=r"\(65536, 32768\) spans 2\^31"):
        linear(x, w)


@pytest.mark.parametrize(("stride", "fits"), [(2**31 - 9, True), (2**31 - 8, False)])
def test_the_limit_counts_the_span_of_a_view(stride, fits):
    x = TensorMeta(0, torch.device("mps"), torch.float16, (2, 8), (stride, 1))
    w = TensorMeta(1, torch.device("mps"), torch.float16, (4, 8), (8, 1))
    plan = Plan(required_device(), next_slot=2)
    if fits:
        OPERATORS["linear"].plan(plan, x, w, None, None, "none")
        assert len(plan.launches) == 1
    else:
        with pytest.raises(Unsupported, match="2\\^31"):
            OPERATORS["linear"].plan(plan, x, w, None, None, "none")
