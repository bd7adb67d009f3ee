"""A generated program as the epilogue of a GEMM or a convolution."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mps_ops.codegen.program import Program, Spread
from mps_ops.families.loops.binding import Binding
from mps_ops.families.loops.judge import Judge
from mps_ops.families.loops.self_test import ProgramSample
from mps_ops.runtime.plan import Plan, SelfTest
from mps_ops.runtime.runtime_values import ProgramParams
from mps_ops.runtime.tensor_meta import TensorMeta, dense_strides


class EpilogueBinding(NamedTuple):
    """Each access is a view with the output's shape, which planners treat as a residual."""

    binding: Binding
    views: tuple[TensorMeta, ...]

    @classmethod
    def of(cls, binding: Binding, out: TensorMeta) -> "EpilogueBinding":
        """The binding's strides are along the axes of `out`."""
        return cls(binding, tuple(out._replace(strides=each.strides) for each in binding.addresses))

    def rearranged(self, change: Callable[[TensorMeta], TensorMeta]) -> "EpilogueBinding":
        return self._replace(views=tuple(map(change, self.views)))

    def program(self, varies_by_row: Sequence[bool]) -> Program:
        program = self.binding.program
        stored = {store.access for store in program.stores}
        accesses = tuple(
            access._replace(spread=Spread.FULL if varies or index in stored else Spread.BY_PIECE)
            for index, (access, varies) in enumerate(
                zip(program.accesses, varies_by_row, strict=True)
            )
        )
        return program._replace(accesses=accesses)

    def arguments(self, file: str, strides: Sequence[Any]) -> list[TensorMeta | ProgramParams]:
        """`strides` are each view's EpilogueStrides."""
        pairs = zip(self.binding.addresses, strides, strict=True)
        return self.binding.arguments(
            file, [{"start": at.start, "strides": own} for at, own in pairs]
        )


def epilogue_self_test(
    operands: Sequence[Tensor],
    expected: Sequence[Tensor],
    dtype: torch.dtype,
    program: Program | None,
    plan_product: Callable[
        [Plan, Sequence[TensorMeta], Sequence[TensorMeta], EpilogueBinding | None], None
    ],
    generator: torch.Generator,
) -> SelfTest:
    """`expected` is before the program, if there is one. Its last axis is the columns."""
    sums, shape = expected[0], tuple(expected[0].shape)
    if program is None:

        def plan_plain(plan: Plan, *metas: TensorMeta) -> list[TensorMeta]:
            outputs = [plan.allocate(shape, dtype) for _ in expected]
            plan_product(plan, metas, outputs, None)
            return outputs

        return SelfTest(operands, plan_plain, expected)

    strides = {Spread.FULL: dense_strides(shape), Spread.BY_PIECE: (*[0] * (len(shape) - 1), 1)}
    sample = ProgramSample(program, generator, shape, strides.__getitem__)
    leaves = {index: sums for index, op in enumerate(program.ops) if op == "accumulator"}
    results = [program.result or 0, *(store.instruction for store in program.stores)]
    judge = Judge(program, sample.leaves | leaves, results, generator)
    own = len(operands)

    def plan_self_test(plan: Plan, *metas: TensorMeta) -> list[TensorMeta]:
        out = plan.allocate(shape, dtype)
        binding, stored = sample.bind(plan, metas[own:], [math.prod(shape)] * len(program.stores))
        plan_product(plan, metas[:own], [out], EpilogueBinding.of(binding, out))
        return [out, *stored]

    def judge_shaped(output: int, result: Tensor) -> str | None:
        return judge(output, result.view(shape))

    return SelfTest(
        [*operands, *sample.inputs.values()], plan_self_test, judge.expected, judge_shaped
    )
