"""Reports each launch and fallback to trace(), MPS_OPS_DEBUG and MPS_OPS_STRICT."""

import functools
import pickle
import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

from mps_ops import _C
from mps_ops.runtime import private_torch, settings, stock_kernels
from mps_ops.runtime.causes import Cause
from mps_ops.runtime.plan import CallAten, Kernel, Launch
from mps_ops.runtime.stock_kernels import StockKernel

_OPS_IN_A_SUMMARY = 4


@dataclass(frozen=True)
class TracedLaunch:
    op: str
    kernel: str
    config: object
    flops: int
    bytes: int
    _compiled: Kernel = field(repr=False)

    @property
    def source(self) -> str:
        return self._compiled.source


@dataclass(frozen=True)
class TracedFallback:
    op: str
    reason: str
    cause: Cause


@dataclass(eq=False)
class Trace:
    launches: list[TracedLaunch] = field(default_factory=list)
    fallbacks: list[TracedFallback] = field(default_factory=list)
    stock: list[StockKernel] = field(default_factory=list)
    lists_stock: bool = field(default=False, repr=False)

    def __str__(self) -> str:
        rows = [("calls", "MFLOP", "MB", "op", "config", "kernel")]
        for launch, calls in Counter(self.launches).items():
            work = (str(calls), f"{launch.flops / 1e6:.3f}", f"{launch.bytes / 1e6:.3f}")
            rows.append((*work, launch.op, str(launch.config or "-"), launch.kernel))
        for fallback, calls in Counter(self.fallbacks).items():
            rows.append((str(calls), "-", "-", fallback.op, "FALLBACK", fallback.reason))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        pattern = "{:>%d}  {:>%d}  {:>%d}  {:<%d}  {:<%d}  {}" % tuple(widths[:-1])  # noqa: UP031
        lines = [pattern.format(*row) for row in rows]
        lines.append(f"launches: {len(self.launches)}, fallbacks: {len(self.fallbacks)}")
        return "\n".join([*lines, *self._summary_of_stock()] if self.lists_stock else lines)

    def _summary_of_stock(self) -> list[str]:
        ours, total = len(self.launches), len(self.launches) + len(self.stock)
        lines = [f"ours: {ours} of {total} kernels ({ours / max(total, 1):.0%})"]
        for cause, count in Counter(kernel.cause for kernel in self.stock).most_common():
            ops = Counter(kernel.op for kernel in self.stock if kernel.cause is cause)
            named = [f"{op} x{calls}" for op, calls in ops.most_common(_OPS_IN_A_SUMMARY)]
            named += ["..."] * (len(ops) > _OPS_IN_A_SUMMARY)
            lines.append(f"stock, {cause.value}: {count} ({', '.join(named)})")
        return lines


# Backward runs on other threads, so this is process-wide. It is replaced whole, for unlocked reads.
_open_traces: tuple[Trace, ...] = ()
_lock = threading.Lock()


@contextmanager
def trace(*, stock: bool = False) -> Iterator[Trace]:
    """Records every launch and fallback in this process, backward passes included.

    With `stock`, it also lists stock PyTorch's kernels, of this thread and its backward passes.
    """
    global _open_traces
    record = Trace(lists_stock=stock)
    with _lock:
        _open_traces += (record,)
        _update_observer()
    try:
        with stock_kernels.listed_in(record.stock) if stock else nullcontext():
            yield record
    finally:
        with _lock:
            _open_traces = tuple(other for other in _open_traces if other is not record)
            _update_observer()


def launch_note(launch: Launch) -> bytes:
    """A cached plan holds no Python object, so each step carries its record as bytes."""
    kernel, moved = launch.kernel, sum(buffer.nbytes for buffer in launch.buffers)
    return pickle.dumps(
        TracedLaunch(launch.label, kernel.name, launch.config, launch.flops, moved, kernel)
    )


def fallback_note(call: CallAten) -> bytes:
    return pickle.dumps(TracedFallback(call.label, call.reason, call.cause))


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"mps_ops has a bug, so stock PyTorch runs this call: {reason}", stacklevel=1)


def report_fallback(op: str, reason: str, cause: Cause = Cause.UNSUPPORTED) -> None:
    if settings.is_strict():
        raise RuntimeError(f"{op}: MPS_OPS_STRICT forbids falling back to stock PyTorch: {reason}")
    if cause is Cause.INTERNAL_ERROR:
        _warn_once(reason)
    settings.debug(settings.LAUNCHES, f"{op} fell back to stock: {reason}")
    for record in _open_traces:
        record.fallbacks.append(TracedFallback(op, reason, cause))


@private_torch.hidden_from_dynamo
def _observe(note: bytes) -> None:
    event = pickle.loads(note)
    if isinstance(event, TracedFallback):
        stock_kernels.note_fallback(event.cause)
        report_fallback(event.op, event.reason, event.cause)
        return
    settings.debug(settings.LAUNCHES, f"{event.op} launched {event.kernel}")
    for record in _open_traces:
        record.launches.append(event)


def _update_observer() -> None:
    _C.observe_launches(bool(_open_traces) or settings.DEBUG_LEVEL >= settings.LAUNCHES)


_C.set_observer(_observe)
_update_observer()
