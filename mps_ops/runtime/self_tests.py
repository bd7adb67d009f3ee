"""The first-use check: runs a kernel's self-test on the GPU and compares it with the CPU."""

import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

import torch

from mps_ops import _C
from mps_ops.runtime.device import required_device
from mps_ops.runtime.keys import KeyReader
from mps_ops.runtime.native import NativePlan, native_launches
from mps_ops.runtime.plan import Kernel, Plan, SelfTest
from mps_ops.runtime.tensor_meta import TensorMeta

# Results are of order 1, and rounded once. This tells a broken kernel from a sound one.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2}

_tickets = itertools.count()
_waiting_plans: dict[int, NativePlan] = {}

# Self-tests need the executor on tensors of their own, outputs included.
_C.define_operator("_replay(int ticket, Tensor(a!)[] slots) -> ()")
_C.implement_operator("_replay", ["i", "[T"], lambda key: _waiting_plans[KeyReader(key).read("i")])


class KernelError(RuntimeError):
    """A kernel could not be compiled, tried or launched, through no fault of the caller."""


@contextlib.contextmanager
def blamed_on_kernel() -> Iterator[None]:
    """Turns the block's errors into KernelError, unless memory or the stack has run out."""
    try:
        yield
    except (torch.OutOfMemoryError, RecursionError):
        raise
    except RuntimeError as error:
        # The MPS and CPU allocators may raise a plain RuntimeError.
        if "out of memory" in str(error) or "can't allocate memory" in str(error):
            raise
        raise KernelError(str(error)) from error


def find_fault(kernel: Kernel, handle: int) -> str | None:
    """What is wrong with the kernel's results, if anything."""
    outcome: Future[str | None] = Future()

    def work() -> None:
        try:
            outcome.set_result(_run_self_test(kernel, handle))
        except BaseException as error:
            outcome.set_exception(error)

    # A new thread has none of the caller's modes: autocast, a default device, a profiler.
    thread = threading.Thread(target=work, name="mps_ops trial")
    thread.start()
    thread.join()
    return outcome.result()


def _run_self_test(kernel: Kernel, handle: int) -> str | None:
    with blamed_on_kernel():
        self_test = kernel.self_test(torch.Generator().manual_seed(0))
        plan = Plan(required_device(), next_slot=len(self_test.inputs))
        metas = (TensorMeta.of(tensor, slot) for slot, tensor in enumerate(self_test.inputs))
        outputs = self_test.plan(plan, *metas)

    def launch() -> list[torch.Tensor]:
        slots = _slots_for(plan, self_test.inputs)
        # Waiting for the GPU raises any error that the caller's earlier work has left pending.
        slots[0].new_zeros(1).cpu()
        with blamed_on_kernel():
            replay(NativePlan(launches=native_launches(plan, {kernel: handle}.__getitem__)), slots)
        return [slots[output.slot] for output in outputs]

    on_gpu = launch()
    try:
        results = [tensor.cpu() for tensor in on_gpu]
    except RuntimeError:
        # Another thread's work may have failed meanwhile. The kernel's own error would come again.
        on_gpu = launch()
        with blamed_on_kernel():
            on_gpu[0].cpu()
        raise
    with blamed_on_kernel():
        return fault_in(self_test, results)


def fault_in(self_test: SelfTest, results: Sequence[torch.Tensor]) -> str | None:
    judge = self_test.judge or (lambda index, result: compare(result, self_test.expected[index]))
    return next(filter(None, itertools.starmap(judge, enumerate(results))), None)


def run_on_blanks(
    plan: Plan,
    inputs: Sequence[torch.Tensor],
    outputs: Sequence[TensorMeta],
    handle_of: Callable[[Kernel], int],
) -> list[torch.Tensor]:
    slots = _slots_for(plan, inputs)
    replay(NativePlan(launches=native_launches(plan, handle_of)), slots)
    # Not torch.mps.synchronize(), which goes around torch's queue.
    return [slots[output.slot].cpu() for output in outputs]


def _slots_for(plan: Plan, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A kernel that faults raises nothing and writes nothing, so outputs start as NaN."""
    blanks = [blank(meta) for meta in plan.allocations]
    return [moved_whole(tensor, "mps") for tensor in (*inputs, *blanks)]


def blank(meta: TensorMeta, device: str = "cpu") -> torch.Tensor:
    empty = torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device=device)
    return empty.fill_(math.nan if meta.dtype.is_floating_point else 77)


def compare(result: torch.Tensor, expected: torch.Tensor, allowance: int = 1) -> str | None:
    """What is wrong with the result, if anything. `expected` is in float64."""
    actual = result.double().reshape(expected.shape)
    tolerance = allowance * TOLERANCES[result.dtype]
    wrong = ~torch.isclose(actual, expected, rtol=tolerance, atol=tolerance)
    return describe(wrong, actual, expected)


def describe(wrong: torch.Tensor, actual: torch.Tensor, expected: torch.Tensor) -> str | None:
    if not wrong.any():
        return None
    first = tuple(wrong.nonzero()[0].tolist())
    return (
        f"{int(wrong.sum())} of {wrong.numel()} values are off, the first at {first}: "
        f"{actual[first]:.6g} for {expected[first]:.6g}"
    )


def moved_whole(tensor: torch.Tensor, device: str) -> torch.Tensor:
    """Moves the whole storage, so that strides, offset and what lies around it stay the same."""
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    storage = tensor.as_strided((length,), (1,), 0).to(device)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def replay(plan: NativePlan, slots: list[torch.Tensor]) -> None:
    ticket = next(_tickets)
    _waiting_plans[ticket] = plan
    try:
        torch.ops.mps_ops._replay(ticket, slots)
    finally:
        del _waiting_plans[ticket]
