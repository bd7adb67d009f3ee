"""Defines the SSA program that a generated kernel runs for each element. It holds no sizes."""

import enum
from typing import NamedTuple

import torch

from mps_ops.codegen.operations import OPERATIONS, REDUCTIONS

# The detail of each of these is an access.
ACCESSING = "load", "guard", "position", "shift", "move", "gather"


class Spread(enum.Enum):
    """Says how an access's offset varies among the elements of one thread."""

    NONE = enum.auto()
    BY_PIECE = enum.auto()  # constant along the innermost axis; in an epilogue, only that varies
    FULL = enum.auto()


class Access(NamedTuple):
    """An access is an offset that is a linear function of the loop indices."""

    buffer: int | None  # None for a guard, a position or a shift
    spread: Spread = Spread.FULL


class Instruction(NamedTuple):
    """An instruction is one of OPERATIONS or REDUCTIONS, or one of these:

    load         reads access `detail` if its arguments, the guards, hold; otherwise element 0
    guard        tests whether the offset of access `detail` is under its limit
    position     gives the offset of access `detail`
    scalar       gives the run-time scalar number `detail`
    shift        gives its argument, clamped to [0, limit] of access `detail`, times its offset
    move         does the same for a store, but gives -1 for an argument outside that range
    gather       reads access `detail`, moved by its argument, which is a shift
    column_sum   sums its argument over one slice of the rows, in a loop that reduces along them
    literal      gives the constant that `detail` spells
    accumulator  gives the result of the matmul or convolution, in an epilogue
    """

    op: str
    kind: str  # "float", "long" or "bool"
    arguments: tuple[int, ...] = ()  # indices of earlier instructions
    detail: int | str = 0


class Store(NamedTuple):
    access: int
    instruction: int
    shift: int | None = None  # the instruction that moves it at run time


class Program(NamedTuple):
    buffers: tuple[torch.dtype, ...]
    accesses: tuple[Access, ...]
    instructions: tuple[Instruction, ...]
    stores: tuple[Store, ...]
    result: int | None = None  # the instruction whose value an epilogue returns

    @property
    def ops(self) -> list[str]:
        return [instruction.op for instruction in self.instructions]

    @property
    def scalar_count(self) -> int:
        return self.ops.count("scalar")

    @property
    def reductions(self) -> list[int]:
        return [index for index, op in enumerate(self.ops) if op in REDUCTIONS]

    @property
    def column_sums(self) -> list[int]:
        return [index for index, op in enumerate(self.ops) if op == "column_sum"]

    @property
    def computed(self) -> list[str]:
        return [op for op in self.ops if op in OPERATIONS or op in REDUCTIONS]

    @property
    def read_buffers(self) -> set[int | None]:
        reads = (int(detail) for op, _, _, detail in self.instructions if op in ("load", "gather"))
        return {self.accesses[access].buffer for access in reads}

    @property
    def written_buffers(self) -> set[int | None]:
        return {self.accesses[store.access].buffer for store in self.stores}
