"""Counts launches, bytes and peak memory on the meta device, where nothing is executed."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from mps_ops.compiler.scheduling import schedule
from mps_ops.compiler.trees import leaves
from mps_ops.ops.operator import OPERATORS
from mps_ops.registry import selection
from mps_ops.registry.family import Problem
from mps_ops.runtime import private_torch
from mps_ops.runtime.plan import Kernel, Launch, Unsupported
from mps_ops.runtime.planned_call import PlannedCall
from mps_ops.runtime.tensor_meta import TensorMeta, is_channels_last


class Ledger(TorchDispatchMode):
    """Use it under inference_mode. There, even a composite ATen operator is one launch.

    An ATen launch reads each operand once, and writes each result once. Ours come from their plans,
    with every copy and every round trip through scratch. A fallback counts as the calls it makes.
    """

    def __init__(self) -> None:
        super().__init__()
        self.launches: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()
        self.flops: Counter[str] = Counter()  # of planned problems, by "ours" or "aten"
        self.kernels: set[Kernel] = set()  # ours
        self.peak = 0  # beyond the weights and the inputs
        self._held = 0

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = op.overloadpacket.__name__
        if op.namespace == "mps_ops":
            given = [*args, *private_torch.argument_defaults(op)[len(args) :]]
            try:
                with self._counting_flops():
                    call = PlannedCall(OPERATORS[name].plan, *given)
            except Unsupported as reason:
                with self:  # torch sets a mode aside while it handles a call
                    return OPERATORS[name].fall_back(str(reason), *given)
            return self._interpret(call)[0]
        result = op(*args, **(kwargs or {}))
        if name == "conv2d" and is_channels_last(args[0]):  # as a Mac does from macOS 15
            result = result.contiguous(memory_format=torch.channels_last)
        operands, results = leaves(Tensor, (args, kwargs)), leaves(Tensor, result)
        known = [tensor.untyped_storage() for tensor in operands]
        fresh = [
            tensor
            for tensor in results
            if not any(tensor.untyped_storage() is old for old in known)
        ]
        self._hold(fresh)
        if (
            (fresh or op._schema.is_mutable)
            and "empty" not in name
            and any(tensor.is_meta and tensor.numel() for tensor in results)
        ):
            moved = [*results, *results] if name == "embedding" else [*operands, *results]
            # This one is a kernel for each of the input and the weight.
            self.launches[name] += sum(args[-1][:2]) if name == "convolution_backward" else 1
            self.bytes[name] += sum(TensorMeta.of(tensor).nbytes for tensor in moved)
        return result

    def run_schedule(
        self, number: int, tensors: Sequence[Tensor], floats: Sequence[float], ints: Sequence[int]
    ) -> list[Tensor]:
        with mock.patch.object(schedule, "plan_group", self._counting_flops()(schedule.plan_group)):
            call = PlannedCall(schedule.plan_schedule, number, list(tensors), floats, ints)
        return self._interpret(call, floats, ints)

    @contextlib.contextmanager
    def _counting_flops(self) -> Iterator[None]:
        """Credits the problems that the block plans to us, or to ATen if it raises."""
        problems: list[Problem] = []
        selection.LISTENERS.append(problems.append)
        taker = "aten"
        try:
            yield
            taker = "ours"
        finally:
            selection.LISTENERS.pop()
            self.flops[taker] += sum(problem.flops for problem in problems)

    def _interpret(
        self, call: PlannedCall, floats: Sequence[float] = (), ints: Sequence[int] = ()
    ) -> list[Tensor]:
        return call.interpret(
            call.tensors,
            floats,
            ints,
            allocate=self._allocate,
            launch=self._count,
            call_aten=lambda op, *args: schedule.run_on_aten(*args),
        )

    def _allocate(self, meta: TensorMeta) -> Tensor:
        with torch.utils._python_dispatch._disable_current_modes():
            tensor = torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device="meta")
        self._hold([tensor])
        return tensor

    def _count(self, launch: Launch, buffers: Sequence[Tensor]) -> None:
        self.kernels.add(launch.kernel)
        family = launch.kernel.name.partition("_")[0]
        self.launches[f"our {family}"] += 1
        self.bytes[f"our {family}"] += sum(buffer.nbytes for buffer in launch.buffers)

    def _hold(self, tensors: Sequence[Tensor]) -> None:
        storages = [tensor.untyped_storage() for tensor in tensors]
        for storage in {id(storage): storage for storage in storages}.values():
            self._held += storage.nbytes()
            weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self._held)

    def _release(self, size: int) -> None:
        self._held -= size
