"""Why a call goes to ATen, and that a crash in a rule never passes for a limit."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from support import fenced

import mps_ops
from mps_ops.compiler.lowering.rules import RULES
from mps_ops.runtime import tracing
from mps_ops.runtime.causes import Cause


class Block(torch.nn.Module):
    def forward(self, x):
        return torch.softmax(x, 1) * 2


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="mps_ops")


ENTRIES = {"fuse": mps_ops.fuse, "convert": mps_ops.convert, "backend": compiled}


@pytest.fixture
def planted_crash(monkeypatch):
    crashing = RULES[torch.softmax]._replace(lower=lambda input, dim: {}["planted"])
    monkeypatch.setitem(RULES, torch.softmax, crashing)
    tracing._warn_once.cache_clear()


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_crash_raises_when_strict(entry, planted_crash):
    with pytest.raises(RuntimeError, match=r"MPS_OPS_STRICT.*softmax raised KeyError: 'planted'"):
        ENTRIES[entry](Block())(fenced(3, 4))


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_crash_warns_once_and_leaves_the_call_to_aten(entry, planted_crash, fallbacks_allowed):
    model, x = ENTRIES[entry](Block()), fenced(3, 4)
    with warnings.catch_warnings(record=True) as caught, mps_ops.trace() as trace:
        warnings.simplefilter("always")
        for _ in range(2):
            torch.testing.assert_close(model(x).cpu(), Block()(x.cpu()))
    assert sum("planted" in str(warning.message) for warning in caught) == 1
    assert [fallback.cause for fallback in trace.fallbacks] == [Cause.INTERNAL_ERROR] * 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("entry", ["fuse", "convert"])
def test_bad_arguments_get_atens_error_though_the_rule_crashes(entry, planted_crash):
    with pytest.raises(IndexError, match="Dimension out of range"):
        ENTRIES[entry](Block())(fenced(3))


def test_the_backend_does_not_count_a_call_with_no_rule():
    with mps_ops.trace() as trace:
        compiled(lambda x: x.cumsum(0) * 2)(fenced(3, 4))
    assert (len(trace.launches), trace.fallbacks) == (1, [])


CALLS = {
    "cumsum": (lambda x: x.cumsum(0), Cause.NO_RULE),
    "out": (lambda x: torch.exp(x, out=x), Cause.NO_RULE),
    "decimals": (lambda x: x.round(decimals=1), Cause.UNSUPPORTED),
    "like": (lambda x: torch.zeros_like(x, layout=torch.strided), Cause.UNSUPPORTED),
    "new": (lambda x: x.new_ones(3, requires_grad=False), Cause.UNSUPPORTED),
    "full": (lambda x: torch.full_like(x, 2, pin_memory=False), Cause.UNSUPPORTED),
    "complex": (lambda x: torch.ones_like(x, dtype=torch.complex64), Cause.UNSUPPORTED),
    "python type": (lambda x: x.to(int), Cause.UNSUPPORTED),
    "python dtype": (lambda x: x.sum(dtype=int), Cause.UNSUPPORTED),
    "argmax": (lambda x: x.argmax(dim=None), Cause.UNSUPPORTED),
    "flat roll": (lambda x: x.roll(1, ()), Cause.UNSUPPORTED),
    "no channels": (lambda x: F.conv1d(x[None, :0], x[:2, :0, None]), Cause.UNSUPPORTED),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CALLS)
def test_rules_decline_on_purpose(name, fallbacks_allowed):
    function, cause = CALLS[name]
    with mps_ops.trace() as trace:
        mps_ops.fuse(function)(fenced(3, 4))
    assert [fallback.cause for fallback in trace.fallbacks] == [cause]
