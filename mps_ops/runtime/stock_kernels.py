"""Lists the kernels that ATen runs on `mps`, each with its cause, for trace(stock=True)."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from mps_ops.runtime import private_torch
from mps_ops.runtime.bounded import Bounded
from mps_ops.runtime.causes import Cause

_NODES_KEPT = 2**16
# These allocate or change a tensor's description, and launch nothing.
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "resize", "set_", "lift_fresh", "is_", "sym_")


@dataclass(frozen=True)
class StockKernel:
    op: str
    cause: Cause


class _Thread(threading.local):
    cause: Cause | None = None
    is_in_an_operator = False  # of ours


open_lists: list[list[StockKernel]] = []
_this_thread = _Thread()


@contextlib.contextmanager
def caused_by(cause: Cause | None) -> Iterator[None]:
    before, _this_thread.cause = _this_thread.cause, cause
    try:
        yield
    finally:
        _this_thread.cause = before


def note_fallback(cause: Cause) -> None:
    """Gives the cause of a plan's next ATen call. It holds until that plan's operator returns."""
    if _this_thread.is_in_an_operator:
        _this_thread.cause = cause


@contextlib.contextmanager
def listed_in(kernels: list[StockKernel]) -> Iterator[None]:
    """Sees this thread, and the backward passes that it starts."""
    open_lists.append(kernels)
    try:
        with contextlib.nullcontext() if private_torch.is_active(_Mode) else _Mode():
            yield
    finally:
        open_lists[:] = [other for other in open_lists if other is not kernels]


class _Mode(private_torch.DispatchMode):
    only_watches = True
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        # A backward kernel has the cause of the call that made its autograd node.
        self._node_causes: Bounded[int, Cause] = Bounded(_NODES_KEPT)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Dynamo would otherwise run the whole model uncompiled."""
        return True

    def __torch_dispatch__(
        self, op: Any, kinds: Sequence[type], args: Sequence[object] = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if not isinstance(op, private_torch.OpOverload):  # such as torch.cond
            return op(*args, **kwargs)
        is_next = not kinds and not private_torch.dispatch_mode_count()  # no one else is to see it
        if op.namespace == "mps_ops" and is_next and _has_mps(args):
            return self._inside(op, args, kwargs)
        result = op(*args, **kwargs)
        cause = _this_thread.cause
        if (node := private_torch.running_node_number()) is not None:
            cause = cause or self._node_causes.get(node)
        elif cause and private_torch.any_requires_grad(*args, **kwargs):
            self._node_causes.put(private_torch.last_node_number(), cause)
        is_real = not any(kind.__name__ == "FakeTensor" for kind in kinds)  # as in our tracer
        if op.namespace != "mps_ops" and is_real and _launches(op, args, result):
            kernel = StockKernel(op.overloadpacket.__name__, cause or Cause.NOT_COMPILED)
            for kernels in open_lists:
                kernels.append(kernel)
        return result

    def _inside(self, op: Any, args: Sequence[object], kwargs: dict[str, object]) -> object:
        """Runs one of our operators with the mode still on, as its plan may call ATen."""
        before, _this_thread.is_in_an_operator = _this_thread.is_in_an_operator, True
        try:
            with self, caused_by(_this_thread.cause):
                return private_torch.call_mps_kernel(op, *args, **kwargs)
        finally:
            _this_thread.is_in_an_operator = before


def _has_mps(tree: object) -> bool:
    return any(isinstance(x, Tensor) and x.is_mps and x.numel() for x in tree_leaves(tree))


def _launches(op: Any, args: Sequence[object], result: object) -> bool:
    is_free = op.is_view or torch.Tag.inplace_view in op.tags or op.__name__.startswith(_NO_KERNEL)
    return not is_free and _has_mps((args, result))
