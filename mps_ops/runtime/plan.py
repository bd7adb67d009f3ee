"""A plan lists the steps of one call. It is plain data, and is tied to no GPU."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from mps_ops.runtime.causes import Cause, Declined
from mps_ops.runtime.device import Device
from mps_ops.runtime.private_torch import OpOverload
from mps_ops.runtime.runtime_values import CallInt, Patch, ProgramParams, RuntimeInt
from mps_ops.runtime.tensor_meta import TensorMeta, dense_strides

INDEX_LIMIT = 2**31  # kernels count elements in 32 bits
GRID_LIMIT = 2**32

Grid = tuple[int, int, int]
Judge = Callable[[int, torch.Tensor], str | None]  # (which output, its values) to what is wrong
Planner = Callable[..., Sequence[TensorMeta]]  # (plan, *arguments) to results


class Unsupported(Declined):
    """Raised by a planner to leave a valid call to ATen. Its text is the reason."""


class SelfTest(NamedTuple):
    """A small problem on which a kernel must prove itself."""

    inputs: Sequence[torch.Tensor]  # on the CPU, with the strides that the kernel is to see
    plan: Planner  # its results include each input that the kernel writes
    expected: Sequence[torch.Tensor]  # in float64
    judge: Judge | None = None  # where a plain comparison will not do


class Kernel(ABC):
    """One specialisation of a file in kernels/. Subclasses are frozen dataclasses."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def source(self) -> str: ...

    @abstractmethod
    def self_test(self, generator: torch.Generator) -> SelfTest: ...


class Allocate(NamedTuple):
    meta: TensorMeta


class View(NamedTuple):
    meta: TensorMeta
    base: int  # a slot
    offset: int  # in elements, from the base's first

    @property
    def reads(self) -> list[int]:
        return [self.base]


class Launch(NamedTuple):
    kernel: Kernel
    buffers: tuple[TensorMeta, ...]
    parameters: bytes
    patches: tuple[Patch, ...]  # of `parameters`
    program_params: ProgramParams
    groups: Grid
    group_size: int
    config: object
    flops: int
    label: str

    @property
    def reads(self) -> list[int]:
        return [buffer.slot for buffer in self.buffers]


class CallAten(NamedTuple):
    """Calls an operator through the dispatcher, and reports that as a fallback."""

    op: OpOverload
    arguments: Sequence[object]  # all of the schema's, with a TensorMeta for each tensor
    results: Sequence[int]  # slots
    metas: Sequence[TensorMeta]  # what the executor requires of the results, if anything
    label: str
    reason: str
    cause: Cause

    @property
    def reads(self) -> list[int]:
        found: list[object] = []
        mapped(found.append, self.arguments)
        return [value.slot for value in found if isinstance(value, TensorMeta)]


class Free(NamedTuple):
    slot: int


Step = Allocate | View | Launch | CallAten | Free


@dataclass
class Plan:
    device: Device
    next_slot: int  # the call's own tensors fill the slots before it
    override_id: int = 0  # see mps_ops.registry.overrides
    can_use: Callable[[Kernel], bool] = lambda kernel: True
    label: str = ""  # names the steps that are added from now on, in traces
    steps: list[Allocate | View | Launch | CallAten] = field(default_factory=list)
    runtime_ints: list[RuntimeInt] = field(default_factory=list)
    fixed_ints: list[int] = field(default_factory=list)  # their values, in a PlannedCall

    @property
    def allocations(self) -> list[TensorMeta]:
        return [step.meta for step in self.steps if isinstance(step, Allocate)]

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    def new_tensor(
        self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
    ) -> TensorMeta:
        """Numbers a tensor that a later step will make."""
        strides = dense_strides(shape) if strides is None else tuple(strides)
        self.next_slot += 1
        return TensorMeta(self.next_slot - 1, torch.device("mps"), dtype, tuple(shape), strides)

    def allocate(
        self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
    ) -> TensorMeta:
        meta = self.new_tensor(shape, dtype, strides)
        self.steps.append(Allocate(meta))
        return meta

    def view(
        self, base: TensorMeta, shape: Sequence[int], strides: Sequence[int], offset: int
    ) -> TensorMeta:
        alignment_bytes = math.gcd(base.alignment_bytes, offset * base.dtype.itemsize)
        meta = self.new_tensor(shape, base.dtype, strides)._replace(alignment_bytes=alignment_bytes)
        self.steps.append(View(meta, base.slot, offset))
        return meta

    def bounded(self, argument: CallInt | int, low: int, high: int, name: str) -> RuntimeInt:
        """Gives a run-time int its bounds. Outside the plan cache, it arrives as a plain int."""
        if isinstance(argument, int):
            self.fixed_ints.append(argument)
            argument = CallInt(len(self.fixed_ints) - 1)
        self.runtime_ints.append(RuntimeInt(argument.position, low, high, name))
        return self.runtime_ints[-1]

    def launch(
        self,
        kernel: Kernel,
        buffers: Sequence[TensorMeta | ProgramParams],
        parameters: bytes,
        *,
        groups: Grid,
        group_size: int,
        config: object = None,
        flops: int = 0,
        patches: Sequence[Patch] = (),
    ) -> None:
        if max(groups[0] * group_size, *groups) >= GRID_LIMIT:
            raise Unsupported(f"a grid of {groups} threadgroups is past Metal's limit")
        programs = (buffer for buffer in buffers if isinstance(buffer, ProgramParams))
        program_params = next(programs, ProgramParams())
        self._admit(patches, parameters)
        self._admit(program_params.patches, program_params.packed)
        if not self.can_use(kernel):
            raise Unsupported(f"kernel {kernel.name} was disabled", Cause.SELF_TEST_FAILED)
        # An empty tensor has no Metal buffer, yet every slot must be bound.
        bound = tuple(
            buffer if buffer.numel else self.allocate((1,), buffer.dtype)
            for buffer in buffers
            if isinstance(buffer, TensorMeta)
        )
        arguments = bound, parameters, tuple(patches), program_params
        self.steps.append(Launch(kernel, *arguments, groups, group_size, config, flops, self.label))

    def _admit(self, patches: Sequence[Patch], packed: bytes) -> None:
        for patch in patches:
            argument = patch.argument
            if not 0 <= patch.byte_offset <= len(packed) - 4:
                raise ValueError(f"{patch} lies outside the {len(packed)} bytes of its parameters")
            self.runtime_ints.append(argument)
            if (
                max(abs(patch.value_at(end)) for end in (argument.low, argument.high))
                >= INDEX_LIMIT
            ):
                raise Unsupported(f"{argument.name} could give an index of 2^31 or more")

    def call_aten(
        self,
        op: OpOverload,
        arguments: Sequence[object],
        results: Sequence[TensorMeta],
        why: Declined,
    ) -> None:
        """The results come from new_tensor(), and the operator must return exactly such tensors."""
        slots = [result.slot for result in results]
        self.steps.append(CallAten(op, arguments, slots, results, self.label, str(why), why.cause))

    def steps_with_frees(self, results: Sequence[int]) -> list[Step]:
        """Returns the steps, with a Free after the last use of each tensor that is no result."""
        last_uses: dict[int, int] = {}
        for index, step in enumerate(self.steps):
            if not isinstance(step, Allocate):
                last_uses.update((slot, index) for slot in step.reads if slot in last_uses)
            if not isinstance(step, Launch):
                made = step.results if isinstance(step, CallAten) else [step.meta.slot]
                last_uses.update(dict.fromkeys(made, index))
        runs: list[list[Step]] = [[step] for step in self.steps]
        for slot in sorted(last_uses.keys() - results):
            runs[last_uses[slot]].append(Free(slot))
        return [step for run in runs for step in run]


def mapped(change: Callable[[object], object], arguments: Sequence[object]) -> list[object]:
    """Applies `change` to each of an operator's arguments, and to each item of a list."""
    return [mapped(change, value) if type(value) is list else change(value) for value in arguments]


def require_small_indices(*tensors: TensorMeta | None) -> None:
    for tensor in tensors:
        if tensor is not None and max(tensor.numel, tensor.span) >= INDEX_LIMIT:
            raise Unsupported(f"a tensor of shape {tensor.shape} spans 2^31 elements or more")
