"""Builds the self-test of a generated program, with operands to suit its accesses."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mps_ops.codegen.operations import reduce_in_torch
from mps_ops.codegen.program import Program, Spread
from mps_ops.families.loops.binding import Address, Binding
from mps_ops.families.loops.judge import Judge, Leaf
from mps_ops.runtime.plan import Plan, SelfTest
from mps_ops.runtime.tensor_meta import TensorMeta, dense_strides

_SHIFT = 8  # between two loads of one buffer; it keeps vectors aligned


class ProgramSample:
    """Each buffer is flat. Loads of one overlap, and a store fills its own from the start."""

    def __init__(
        self,
        program: Program,
        generator: torch.Generator,
        shape: Sequence[int],
        strides_for: Callable[[Spread], Sequence[int]],
    ) -> None:
        self.program = program
        self.scalars = [0.75 + index % 5 / 4 for index in range(program.scalar_count)]
        written = program.written_buffers
        self.addresses = [
            Address(0 if buffer in written else index * _SHIFT, tuple(strides_for(spread)))
            for index, (buffer, spread) in enumerate(program.accesses)
        ]
        count, spare = math.prod(shape), len(program.accesses) * _SHIFT
        self.inputs = {
            buffer: _values(dtype, count + spare * (buffer not in written), generator)
            for buffer, dtype in enumerate(program.buffers)
            if buffer in program.read_buffers
        }
        self.leaves: dict[int, Leaf] = {}
        for index, (op, _, _, detail) in enumerate(program.instructions):
            if op == "scalar":
                self.leaves[index] = torch.tensor(self.scalars[int(detail)], dtype=torch.float64)
            elif op in ("load", "guard", "position"):
                self.leaves[index] = self._leaf(op, int(detail), shape)
            elif op == "gather":
                self.leaves[index] = self._gather(int(detail), shape)
            elif op in ("shift", "move"):
                self.leaves[index] = self._shift(op, int(detail))

    def _gather(self, access: int, shape: Sequence[int]) -> Leaf:
        table = self.inputs[self.program.accesses[access].buffer or 0]
        offsets = self._leaf("position", access, shape)
        return lambda shift: table[offsets + shift]

    def _shift(self, op: str, access: int) -> Leaf:
        """Lets a gather move within its buffer's spare elements. A store has none, and stays."""
        stride, last = (1, _SHIFT - 1) if op == "shift" else (0, 2**32 - 1)
        self.addresses[access] = Address(stride, (0,) * len(self.addresses[access].strides), last)
        return lambda place: place.clamp(0, last) * stride

    def _leaf(self, op: str, access: int, shape: Sequence[int]) -> Tensor:
        start, strides = self.addresses[access][:2]
        shape = [size if stride else 1 for size, stride in zip(shape, strides, strict=True)]
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        offsets = torch.arange(start, start + span).as_strided(shape, strides)
        if op == "guard":
            limit = (start + span * (2 + access % 3) // 5) // _SHIFT * _SHIFT
            self.addresses[access] = self.addresses[access]._replace(limit=limit)
            return offsets < limit
        buffer = self.program.accesses[access].buffer
        return offsets if buffer is None or op == "position" else self.inputs[buffer][offsets]

    def bind(
        self, plan: Plan, metas: Sequence[TensorMeta], counts: Sequence[int]
    ) -> tuple[Binding, list[TensorMeta]]:
        """Returns the binding and the stores' buffers. New buffers have `counts` elements."""
        buffers = dict(zip(self.inputs, metas, strict=True))
        outputs = []
        for store, count in zip(self.program.stores, counts, strict=True):
            index = self.program.accesses[store.access].buffer or 0
            if index not in buffers:
                buffers[index] = plan.allocate((count,), self.program.buffers[index])
            outputs.append(buffers[index])
        ordered = [buffers[index] for index in sorted(buffers)]
        return Binding(self.program, ordered, self.addresses, self.scalars), outputs


def _values(dtype: torch.dtype, count: int, generator: torch.Generator) -> Tensor:
    """Returns values that every dtype holds exactly. The first half is positive, for logs."""
    steps = torch.randint(8, 64, (count,), generator=generator)
    if not dtype.is_floating_point:
        return (steps % (2 if dtype == torch.bool else 5)).to(dtype)
    signs = torch.randint(0, 2, (count,), generator=generator) * 2 - 1
    signs[: count // 2] = 1
    return (steps * signs).to(dtype) / 32


class LoopSample(ProgramSample):
    """Its tensors' axes are the loop's, outermost first."""

    def __init__(
        self,
        program: Program,
        generator: torch.Generator,
        sizes: Sequence[int],
        depth: int,
        slices: int,
    ) -> None:
        self._shape, self._depth, self._slices = tuple(reversed(sizes)), depth, slices
        self._is_by_columns = slices > 1 and not program.column_sums
        self._result_shapes = {
            Spread.FULL: self._shape,
            Spread.BY_PIECE: (*self._shape[:-1], 1),
            Spread.NONE: (*self._shape[:-depth], *[1] * depth),
        }
        super().__init__(program, generator, self._shape, self._strides)
        self.addresses = [at._replace(strides=at.strides[::-1]) for at in self.addresses]
        self.shapes = [
            self._result_shapes[program.accesses[store.access].spread] for store in program.stores
        ]
        for index, store in enumerate(program.stores):
            if self._is_by_columns and store.instruction in program.reductions:
                self.shapes[index] = sizes[-1], slices, sizes[0]
                strides = (1, sizes[0], *[0] * (depth - 2), slices * sizes[0])
                self.addresses[store.access] = Address(0, strides)
            elif store.instruction in program.column_sums:
                self.shapes[index] = slices, *self._shape[1:]
                strides = (*self.addresses[store.access].strides[:-1], 0)
                self.addresses[store.access] = Address(0, strides, math.prod(sizes[:-1]))
                self.leaves[store.instruction] = self._sum_columns
        results = [store.instruction for store in program.stores]
        self.judge = Judge(program, self.leaves, results, generator, self._reduce)

    def _strides(self, spread: Spread) -> Sequence[int]:
        shape = self._result_shapes[spread]
        return [0 if n == 1 else step for n, step in zip(shape, dense_strides(shape), strict=True)]

    def _sum_columns(self, terms: Tensor) -> Tensor:
        terms = terms.expand(self._shape)
        return torch.stack([terms[first :: self._slices].sum(0) for first in range(self._slices)])

    def _reduce(self, op: str, terms: Tensor, *centre: Tensor) -> Tensor:
        terms = terms.expand(self._shape)
        if not self._is_by_columns:
            return reduce_in_torch(op, tuple(range(-self._depth, 0)), terms, *centre)
        terms = terms.flatten(1, -2)
        slices = (terms[:, first :: self._slices] for first in range(self._slices))
        return torch.cat([reduce_in_torch(op, (1,), part) for part in slices], 1)


def joint_self_test(
    samples: Sequence[tuple[LoopSample, Callable[[Plan, Binding], None]]],
) -> SelfTest:
    """Combines the samples into one self-test, with a launch for each."""
    results = [(sample, index) for sample, _ in samples for index in range(len(sample.shapes))]

    def plan_self_test(plan: Plan, *metas: TensorMeta) -> list[TensorMeta]:
        remaining, outputs = iter(metas), []
        for sample, launch in samples:
            own = [next(remaining) for _ in sample.inputs]
            binding, stored = sample.bind(plan, own, list(map(math.prod, sample.shapes)))
            launch(plan, binding)
            outputs += stored
        return outputs

    def judge(output: int, result: Tensor) -> str | None:
        sample, index = results[output]
        shape = sample.shapes[index]
        return sample.judge(index, result[: math.prod(shape)].view(shape))

    inputs = [tensor for sample, _ in samples for tensor in sample.inputs.values()]
    expected = [sample.judge.expected[index] for sample, index in results]
    return SelfTest(inputs, plan_self_test, expected, judge)
