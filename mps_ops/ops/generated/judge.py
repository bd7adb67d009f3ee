"""What a program should give on a trial's operands, and whether a result is near enough.

A user's expression may be ill-conditioned anywhere. So an element is judged only if it keeps its
value when every step is disturbed by more than Metal's functions may err.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from mps_ops.codegen.operations import OPERATIONS, REDUCTIONS, cast_name
from mps_ops.codegen.program import Program
from mps_ops.runtime.trials import TOLERANCES, describe

_DISTURBANCE = 4e-6
_DISTURBED_RUNS = 4
_SHARE_THAT_MAY_JUMP = 0.02  # where a comparison or a rounding falls the other way

Reduce = Callable[..., Tensor]  # (op, *arguments)


class Judge:
    def __init__(
        self,
        program: Program,
        leaves: Mapping[int, Tensor],
        results: Sequence[int],
        generator: torch.Generator,
        reduce: Reduce | None = None,
    ) -> None:
        """`leaves` has the values of the loads, guards and their kin. `results` are steps."""
        self._program, self._leaves, self._reduce = program, leaves, reduce
        exact = self._run(lambda value, floor: value)

        def disturb(value: Tensor, floor: float) -> Tensor:
            noise = torch.randn(value.shape, generator=generator, dtype=torch.float32).sign()
            # Through float32, so that overflow shows too.
            return (value + (value.abs() + floor) * _DISTURBANCE * noise).float().double()

        runs = [self._run(disturb) for _ in range(_DISTURBED_RUNS)]
        self.expected = [exact[step].double() for step in results]
        self._disturbed = [[run[step].double() for run in runs] for step in results]

    def _run(self, disturb: Callable[[Tensor, float], Tensor]) -> list[Tensor]:
        values: list[Tensor] = []
        for index, (op, kind, arguments, detail) in enumerate(self._program.steps):
            operands = [values[each] for each in arguments]
            if op in OPERATIONS:
                value = OPERATIONS[op].reference(*operands)
            elif op in REDUCTIONS and self._reduce is not None:
                value = self._reduce(op, *operands)
            else:
                value = (
                    torch.tensor(float(detail), dtype=torch.float64)
                    if op == "literal"
                    else self._leaves[index]
                )
            value = value.to(
                {"float": torch.float64, "long": torch.int64, "bool": torch.bool}[kind]
            )
            is_computed = kind == "float" and op not in ("load", "position", "scalar", "literal")
            may_have_cancelled = op in ("product", "sum")
            values.append(disturb(value, 2.0 * may_have_cancelled) if is_computed else value)
        return values

    def __call__(self, output: int, result: Tensor) -> str | None:
        computed = self._program.computed
        rounded_to = [each for each in TOLERANCES if cast_name(each) in computed]
        tolerance = max(TOLERANCES.get(each, 1e-4) for each in (result.dtype, *rounded_to))
        actual = result.double()
        expected = self.expected[output].expand(actual.shape)

        def near(values: Tensor, allowed: float) -> Tensor:
            return torch.isclose(values.expand(actual.shape), expected, rtol=allowed, atol=allowed)

        judged = expected.to(result.dtype).isfinite()
        for disturbed in self._disturbed[output]:
            judged &= near(disturbed, tolerance / 4)
        wrong = judged & ~near(actual, tolerance)
        jumps = any(OPERATIONS[op].jumps for op in computed if op in OPERATIONS)
        if jumps and wrong.sum() <= _SHARE_THAT_MAY_JUMP * judged.sum():
            return None
        return describe(wrong, actual, expected)
