"""Counts launches, bytes and peak memory on the meta device, where nothing is executed."""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from mps_ops.compiler.scheduling.schedule import plan_group, run_on_aten
from mps_ops.compiler.trees import leaves
from mps_ops.ops.operator import OPERATORS
from mps_ops.registry import selection
from mps_ops.registry.family import Problem
from mps_ops.runtime.device import required_device
from mps_ops.runtime.plan import Plan, Unsupported
from mps_ops.runtime.tensor_meta import TensorMeta


class Ledger(TorchDispatchMode):
    """Use it under inference_mode. There, even a composite stock operator is one launch.

    A stock launch reads each operand once, and writes each result once. Ours come from their plans,
    with every copy and every round trip through scratch. A fallback counts as the calls it makes.
    """

    def __init__(self) -> None:
        super().__init__()
        self.launches: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()
        self.flops: Counter[str] = Counter()  # of the products that we plan: "ours" or "stock"
        self.peak = 0  # beyond the weights and the inputs
        self._held = 0

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = op.overloadpacket.__name__
        if op.namespace == "mps_ops":
            given = [*args, *(each.default_value for each in op._schema.arguments[len(args) :])]
            try:
                return self._planned(OPERATORS[name].plan, *given)[0]
            except Unsupported as reason:
                with self:  # torch sets a mode aside while it handles a call
                    return OPERATORS[name].fall_back(str(reason), *given)
        result = op(*args, **(kwargs or {}))
        operands, results = leaves(Tensor, (args, kwargs)), leaves(Tensor, result)
        known = [each.untyped_storage() for each in operands]
        fresh = [
            each for each in results if not any(each.untyped_storage() is old for old in known)
        ]
        self._hold(fresh)
        if (
            (fresh or op._schema.is_mutable)
            and "empty" not in name
            and any(each.is_meta and each.numel() for each in results)
        ):
            moved = [*results, *results] if name == "embedding" else [*operands, *results]
            self.launches[name] += 1
            self.bytes[name] += sum(TensorMeta.of(each).nbytes for each in moved)
        return result

    def run_group(
        self, number: int, tensors: list[Tensor], floats: Sequence[float]
    ) -> list[Tensor]:
        try:
            return self._planned(
                lambda plan, *metas: plan_group(plan, number, metas, floats), *tensors
            )
        except Unsupported:
            return run_on_aten(number, tensors, floats)

    def _planned(self, planner: Any, *args: Any) -> list[Tensor]:
        plan = Plan(required_device(), len(args))
        problems: list[Problem] = []
        selection.LISTENERS.append(problems.append)
        taker = "stock"
        try:
            results = planner(
                plan, *(TensorMeta.of(each) if isinstance(each, Tensor) else each for each in args)
            )
            taker = "ours"
        finally:
            selection.LISTENERS.pop()
            self.flops[taker] += sum(problem.flops for problem in problems)
        for launch in plan.launches:
            family = launch.kernel.name.partition("_")[0]
            self.launches[f"our {family}"] += 1
            self.bytes[f"our {family}"] += sum(each.nbytes for each in launch.buffers)
        self.peak = max(self.peak, self._held + sum(each.nbytes for each in plan.allocations))
        with torch.utils._python_dispatch._disable_current_modes():
            made = [
                torch.empty_strided(each.shape, each.strides, dtype=each.dtype, device="meta")
                for each in results
            ]
        self._hold(made)
        return made

    def _hold(self, tensors: Sequence[Tensor]) -> None:
        for storage in {
            id(each.untyped_storage()): each.untyped_storage() for each in tensors
        }.values():
            self._held += storage.nbytes()
            weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self._held)

    def _release(self, size: int) -> None:
        self._held -= size
