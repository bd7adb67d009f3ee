"""A generated program: what one kernel computes for each element. It holds no size or scalar."""

import enum
from typing import NamedTuple

import torch

from mps_ops.codegen.operations import OPERATIONS, REDUCTIONS


class Spread(enum.Enum):
    """How an access changes among the elements of one thread."""

    NONE = enum.auto()
    BY_PIECE = enum.auto()  # not along the innermost axis; in an epilogue, along that one alone
    FULL = enum.auto()


class Access(NamedTuple):
    """An offset that is a linear function of the place in the loop."""

    buffer: int | None  # None for a guard, or a position
    spread: Spread = Spread.FULL


class Instruction(NamedTuple):
    """One of OPERATIONS or REDUCTIONS, or a leaf:

    load      access `detail`; or else its buffer's start, unless its arguments, the guards, hold
    guard     whether access `detail` is under its limit
    position  access `detail` itself
    scalar    the run-time number `detail`
    literal   the number that `detail` spells
    product   in an epilogue, the finished sum
    """

    op: str
    kind: str  # "float", "long" or "bool"
    arguments: tuple[int, ...] = ()  # earlier steps
    detail: int | str = 0


class Store(NamedTuple):
    access: int
    step: int


class Program(NamedTuple):
    buffers: tuple[torch.dtype, ...]
    accesses: tuple[Access, ...]
    steps: tuple[Instruction, ...]
    stores: tuple[Store, ...]
    result: int | None = None  # in an epilogue, the step that replaces the sum

    @property
    def scalar_count(self) -> int:
        return sum(step.op == "scalar" for step in self.steps)

    @property
    def reductions(self) -> list[int]:
        return [index for index, step in enumerate(self.steps) if step.op in REDUCTIONS]

    @property
    def computed(self) -> list[str]:
        return [step.op for step in self.steps if step.op in OPERATIONS or step.op in REDUCTIONS]

    @property
    def read_buffers(self) -> set[int | None]:
        return {self.accesses[int(step.detail)].buffer for step in self.steps if step.op == "load"}

    @property
    def written_buffers(self) -> set[int | None]:
        return {self.accesses[store.access].buffer for store in self.stores}
