"""A plan: what to allocate and what to launch for one call. Plain data, tied to no GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from mps_ops.runtime.causes import Cause, Declined
from mps_ops.runtime.device import Device
from mps_ops.runtime.tensor_meta import TensorMeta, dense_strides

INDEX_LIMIT = 2**31  # kernels count elements in 32 bits
GRID_LIMIT = 2**32

Grid = tuple[int, int, int]
Judge = Callable[[int, torch.Tensor], str | None]  # (which output, its values) to what is wrong


class Unsupported(Declined):
    """Raised by a planner to leave a valid call to ATen. Its text is the reason."""


class SelfTest(NamedTuple):
    """A small problem on which a kernel must prove itself."""

    inputs: Sequence[torch.Tensor]  # on the CPU, with the strides that the kernel is to see
    plan: Callable[..., Sequence[TensorMeta]]  # (plan, *inputs) to outputs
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


class CallFloat(NamedTuple):
    """A float argument as a planner sees it. It is not in the key, so one plan serves all."""

    position: int  # among the call's floats


class ProgramParams(NamedTuple):
    """A generated program's own parameters, which are bound after the tensors."""

    packed: bytes = b""
    floats: tuple[tuple[int, int], ...] = ()  # a CallFloat's position, and its byte in `packed`


class Launch(NamedTuple):
    kernel: Kernel
    buffers: tuple[TensorMeta, ...]
    parameters: bytes
    groups: Grid
    group_size: int
    config: object
    flops: int
    operands: ProgramParams


@dataclass
class Plan:
    device: Device
    next_slot: int  # the call's own tensors fill the slots before it
    override_id: int = 0  # see mps_ops.registry.overrides
    can_use: Callable[[Kernel], bool] = lambda kernel: True
    allocations: list[TensorMeta] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)

    def allocate(
        self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
    ) -> TensorMeta:
        strides = dense_strides(shape) if strides is None else tuple(strides)
        meta = TensorMeta(self.next_slot, torch.device("mps"), dtype, tuple(shape), strides)
        self.allocations.append(meta)
        self.next_slot += 1
        return meta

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
    ) -> None:
        if max(groups[0] * group_size, *groups) >= GRID_LIMIT:
            raise Unsupported(f"a grid of {groups} threadgroups is past Metal's limit")
        if not self.can_use(kernel):
            raise Unsupported(f"kernel {kernel.name} was disabled", Cause.SELF_TEST_FAILED)
        # An empty tensor has no Metal buffer, yet every slot must be bound.
        bound = tuple(
            each if each.numel else self.allocate((1,), each.dtype)
            for each in buffers
            if isinstance(each, TensorMeta)
        )
        operands = next(
            (each for each in buffers if isinstance(each, ProgramParams)), ProgramParams()
        )
        self.launches.append(
            Launch(kernel, bound, parameters, groups, group_size, config, flops, operands)
        )


def require_small_indices(*tensors: TensorMeta | None) -> None:
    for tensor in tensors:
        if tensor is not None and max(tensor.numel, tensor.span) >= INDEX_LIMIT:
            raise Unsupported(f"a tensor of shape {tensor.shape} spans 2^31 elements or more")
