"""Runs a kernel's self-test on the GPU before its first use, and compares it with the CPU."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

import torch

from mps_ops import _C
from mps_ops.runtime.keys import KeyReader
from mps_ops.runtime.native import NativeLaunch, NativePlan, native_launch
from mps_ops.runtime.plan import Kernel, Launch, SelfTest, View
from mps_ops.runtime.planned_call import PlannedCall, blank

# Results are of order 1, and rounded once. This tells a broken kernel from a sound one.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2}

_tickets = itertools.count()
_waiting_plans: dict[object, NativePlan] = {}

# Self-tests need the executor on tensors of their own, outputs included.
_C.define_operator("_replay(int ticket, Tensor(a!)[] slots, int[] ints) -> ()")
_C.implement_operator(
    "_replay", ["i", "[T", "[r"], lambda key: _waiting_plans[KeyReader(key).read("i")]
)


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
    """Returns what is wrong with the kernel's results, or None."""
    outcome: Future[str | None] = Future()

    def work() -> None:
        try:
            outcome.set_result(_run_self_test(kernel, handle))
        except BaseException as error:
            outcome.set_exception(error)

    # A new thread has none of the caller's modes: autocast, a default device, a profiler.
    thread = threading.Thread(target=work, name="mps_ops self-test")
    thread.start()
    thread.join()
    return outcome.result()


def _run_self_test(kernel: Kernel, handle: int) -> str | None:
    with blamed_on_kernel():
        self_test = kernel.self_test(torch.Generator().manual_seed(0))
        call = PlannedCall(self_test.plan, *self_test.inputs)

    def launch() -> list[torch.Tensor]:
        """Returns the results, and then the inputs."""
        inputs = [moved_whole(tensor, "mps") for tensor in self_test.inputs]
        results, enqueue = _on_blanks(call, inputs, {kernel: handle}.__getitem__)
        # Waiting for the GPU raises any error that the caller's earlier work has left pending.
        torch.zeros(1, device="mps").cpu()
        with blamed_on_kernel():
            enqueue()
        return [*results, *inputs]

    on_gpu = launch()
    try:
        on_cpu = [tensor.cpu() for tensor in on_gpu]
    except RuntimeError:
        # Another thread's work may have failed meanwhile. The kernel's own error would come again.
        on_gpu = launch()
        with blamed_on_kernel():
            on_gpu[0].cpu()
        raise
    with blamed_on_kernel():
        count = len(call.results)
        return fault_in(self_test, on_cpu[:count]) or _stray_write(call, on_cpu[count:])


def _stray_write(call: PlannedCall, inputs: Sequence[torch.Tensor]) -> str | None:
    """An input may change only if the self-test checks it, or a view of it, as a result."""
    checked = set(call.results)
    for step in reversed(call.plan.steps):
        if isinstance(step, View) and step.meta.slot in checked:
            checked.add(step.base)
    for slot, (before, after) in enumerate(zip(call.tensors, inputs, strict=True)):
        is_same = torch.isclose(after.double(), before.double(), 0, 0, equal_nan=True)
        if slot not in checked and (fault := describe(~is_same, after.double(), before.double())):
            return f"it wrote to its input {slot}, where {fault}"
    return None


def fault_in(self_test: SelfTest, results: Sequence[torch.Tensor]) -> str | None:
    judge = self_test.judge or (lambda index, result: compare(result, self_test.expected[index]))
    return next(filter(None, itertools.starmap(judge, enumerate(results))), None)


def run_on_blanks(call: PlannedCall, handle_of: Callable[[Kernel], int]) -> list[torch.Tensor]:
    """Runs the call on the GPU, and returns its results on the CPU."""
    inputs = [moved_whole(tensor, "mps") for tensor in call.tensors]
    results, enqueue = _on_blanks(call, inputs, handle_of)
    enqueue()
    # We avoid torch.mps.synchronize(), which goes around torch's queue.
    return [result.cpu() for result in results]


def _on_blanks(
    call: PlannedCall, inputs: Sequence[torch.Tensor], handle_of: Callable[[Kernel], int]
) -> tuple[list[torch.Tensor], Callable[[], None]]:
    """Returns the results, which are still blank, and a function that launches the kernels."""
    launches: list[NativeLaunch] = []
    slots: list[torch.Tensor] = []

    def collect(launch: Launch, buffers: list[torch.Tensor]) -> None:
        own = range(len(slots), len(slots) + len(buffers))
        launches.append(native_launch(launch, handle_of)._replace(buffers=own))
        slots.extend(buffers)

    results = call.interpret(
        inputs, allocate=lambda meta: moved_whole(blank(meta), "mps"), launch=collect
    )
    plan = NativePlan(launches, runtime_ints=call.plan.runtime_ints)
    return results, lambda: replay(plan, slots, call.plan.fixed_ints)


def compare(result: torch.Tensor, expected: torch.Tensor, allowance: int = 1) -> str | None:
    """Returns what is wrong with the result, or None. `expected` is in float64."""
    actual = result.double().reshape(expected.shape)
    tolerance = allowance * TOLERANCES.get(result.dtype, 0)  # integers must be exact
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


def replay(plan: NativePlan, slots: list[torch.Tensor], ints: Sequence[int] = ()) -> None:
    ticket = next(_tickets)
    _waiting_plans[ticket] = plan
    try:
        torch.ops.mps_ops._replay(ticket, slots, ints)
    finally:
        del _waiting_plans[ticket]
