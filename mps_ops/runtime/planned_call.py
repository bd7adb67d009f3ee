"""Plans a call on real tensors outside the plan cache, for self-tests, tuning and benchmarks."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mps_ops.runtime.device import Device, required_device
from mps_ops.runtime.plan import Allocate, CallAten, Kernel, Launch, Plan, Planner, View, mapped
from mps_ops.runtime.runtime_values import CallFloat, CallInt, RuntimeInt
from mps_ops.runtime.tensor_meta import TensorMeta


class PlannedCall:
    """The planner gets a TensorMeta in place of each tensor, numbered as the executor would."""

    def __init__(
        self,
        planner: Planner,
        *args: object,
        device: Device | None = None,
        override_id: int = 0,
        can_use: Callable[[Kernel], bool] = lambda kernel: True,
    ) -> None:
        self.tensors: list[Tensor] = []

        def to_meta(value: object) -> object:
            if not isinstance(value, Tensor):
                return value
            self.tensors.append(value)
            meta = TensorMeta.of(value, len(self.tensors) - 1)
            # A benchmark's meta or CUDA tensor must be on the same device as a plan's own.
            return meta if value.is_cpu else meta._replace(device=torch.device("mps"))

        arguments = mapped(to_meta, args)
        self.plan = Plan(device or required_device(), len(self.tensors), override_id, can_use)
        self.results = [result.slot for result in planner(self.plan, *arguments)]
        self._steps = self.plan.steps_with_frees(self.results)

    def interpret(
        self,
        tensors: Sequence[Tensor],
        floats: Sequence[float] = (),
        ints: Sequence[int] = (),
        *,
        allocate: Callable[[TensorMeta], Tensor],
        launch: Callable[[Launch, list[Tensor]], object],
        call_aten: Callable[..., Tensor | Sequence[Tensor] | None] = lambda op, *args: op(*args),
    ) -> list[Tensor]:
        """Runs the steps in Python, as csrc/replay.cpp does, and returns the results."""
        slots = dict(enumerate(tensors))

        def to_value(value: object) -> object:
            if isinstance(value, CallFloat | CallInt | RuntimeInt):
                return (floats if isinstance(value, CallFloat) else ints)[value.position]
            return slots[value.slot] if isinstance(value, TensorMeta) else value

        for step in self._steps:
            if isinstance(step, Allocate):
                slots[step.meta.slot] = allocate(step.meta)
            elif isinstance(step, View):
                meta, offset = step.meta, slots[step.base].storage_offset() + step.offset
                slots[meta.slot] = slots[step.base].as_strided(meta.shape, meta.strides, offset)
            elif isinstance(step, Launch):
                launch(step, [slots[slot] for slot in step.reads])
            elif isinstance(step, CallAten):
                results = call_aten(step.op, *mapped(to_value, step.arguments))
                results = [results] if isinstance(results, Tensor) else results or ()
                slots.update(zip(step.results, results, strict=True))
                del results  # or a later Free would not release them
            else:
                del slots[step.slot]
        return [slots[slot] for slot in self.results]


def blank(meta: TensorMeta, device: str = "cpu") -> Tensor:
    """A kernel that faults raises nothing and writes nothing, so its outputs start as NaN."""
    empty = torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device=device)
    return empty.fill_(math.nan if meta.dtype.is_floating_point else 77)
