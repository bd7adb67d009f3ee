"""An exception that is raised under the executor reaches the caller as it is."""

import gc
import weakref

import pytest
import torch
from support import assert_matches, exact, fenced, weights

from mps_ops.ops.operator import Operator
from mps_ops.runtime import self_tests
from mps_ops.runtime.keys import DTYPE_CODES
from mps_ops.runtime.native import NativeAllocate, NativeLayout, NativePlan

pytestmark = pytest.mark.usefixtures("fallbacks_allowed")


class UsersError(Exception):
    pass


def left_to_stock():
    """We have no complex kernels, so the executor hands this call to stock."""
    x = torch.ones(2, 3, dtype=torch.complex64, device="mps")
    return lambda: torch.ops.mps_ops.linear(x, x)


def make_stock_raise(monkeypatch, make_error):
    def fail(*_):
        raise make_error()

    monkeypatch.setattr(Operator, "_check_bounds", fail)


@pytest.mark.parametrize(
    "kind", [KeyboardInterrupt, torch.OutOfMemoryError, NotImplementedError, UsersError]
)
def test_stock_raises_its_own_exception(kind, monkeypatch):
    call = left_to_stock()
    call()  # the plan is cached, so only stock's side meets the patch
    error = kind("from stock")
    with monkeypatch.context() as patch:
        make_stock_raise(patch, lambda: error)
        with pytest.raises(kind) as caught:
            call()
    assert caught.value is error
    assert call().tolist() == [[3, 3], [3, 3]]


def test_a_handled_error_is_freed_at_once(monkeypatch):
    """Its traceback holds the call's tensors, whose memory a retry may need."""
    call = left_to_stock()
    call()
    make_stock_raise(monkeypatch, UsersError)
    gc.disable()
    try:
        call()
    except UsersError as error:
        reference = weakref.ref(error)
    finally:
        gc.enable()
    assert reference() is None


def test_an_allocation_raises_what_torchs_own_would(monkeypatch):
    slot = fenced(1)
    plan = NativePlan(
        [NativeAllocate(1, NativeLayout([2**50], [1], DTYPE_CODES[torch.float32]))], slot_count=2
    )
    with pytest.raises(RuntimeError) as expected:
        torch.empty(2**50, device="mps")
    with pytest.raises(RuntimeError) as actual:
        self_tests.replay(plan, [slot])
    assert (actual.type, str(actual.value)) == (expected.type, str(expected.value))

    def out_of_memory(*args, **kwargs):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty_strided", out_of_memory)
        with pytest.raises(torch.OutOfMemoryError):
            self_tests.replay(plan, [slot])
    x, w = fenced(3, 4), weights(5, 4)
    assert_matches(torch.ops.mps_ops.linear(x, w), exact(x) @ exact(w).t())
