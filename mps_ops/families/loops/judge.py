"""What a program should give on a self-test's operands, and whether a result is near enough.

A user's expression may be ill-conditioned anywhere. So an element is judged only if it keeps its
value when every step is disturbed by more than Metal's functions may err.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from mps_ops.codegen.operations import OPERATIONS, REDUCTIONS, cast_name
from mps_ops.codegen.program import Program
from mps_ops.runtime.self_tests import TOLERANCES, describe

_DISTURBANCE = 4e-6
_PAIRS_OF_RUNS = 3
_SHARE_THAT_MAY_JUMP = 0.02  # where a comparison or a rounding falls the other way

Reduce = Callable[..., Tensor]  # (op, *arguments)
Leaf = Tensor | Callable[[Tensor], Tensor]  # a value, or a function of the instruction's argument


class _Disturbance:
    def __init__(self, seed: int, sign: int) -> None:
        self._generator, self._sign = torch.Generator().manual_seed(seed), sign

    def __call__(self, value: Tensor, floor: float) -> Tensor:
        noise = self._sign * torch.randn(
            value.shape, generator=self._generator, dtype=torch.float32
        )
        moved = value + (value.abs() + floor) * _DISTURBANCE * (noise + noise.sign()) / 2
        return moved.float().double()  # so that overflow shows too

    def of_undefined(self, value: Tensor) -> Tensor:
        """Neither the sign of a NaN is defined, nor what it, or a float out of range, casts to."""
        return torch.where(value.abs() < 2**15, value, 3.0 * self._sign)


class Judge:
    def __init__(
        self,
        program: Program,
        leaves: Mapping[int, Leaf],
        results: Sequence[int],
        generator: torch.Generator,
        reduce: Reduce | None = None,
    ) -> None:
        """`leaves` has the values of the loads, guards and their kin. `results` are steps."""
        self._program, self._leaves, self._reduce = program, leaves, reduce
        exact = self._run(lambda value, floor: value)
        seeds = torch.randint(2**31, (_PAIRS_OF_RUNS,), generator=generator).tolist()
        # In opposite pairs, so that an exact tie falls both ways.
        runs = [self._run(_Disturbance(seed, sign)) for seed in seeds for sign in (1, -1)]
        self.expected = [exact[step].double() for step in results]
        self._disturbed = [[run[step].double() for run in runs] for step in results]

    def _run(self, disturb: Callable[[Tensor, float], Tensor]) -> list[Tensor]:
        values: list[Tensor] = []
        for index, (op, kind, arguments, detail) in enumerate(self._program.instructions):
            operands = [values[each] for each in arguments]
            leaves_floats = op == "copysign" or (kind == "long" and op.startswith("to_"))
            if (
                isinstance(disturb, _Disturbance)
                and leaves_floats
                and operands[-1].is_floating_point()
            ):
                operands[-1] = disturb.of_undefined(operands[-1])
            if op in OPERATIONS:
                value = OPERATIONS[op].reference(*operands)
            elif op in REDUCTIONS and self._reduce is not None:
                value = self._reduce(op, *operands)
            elif op == "literal":
                value = torch.tensor(float(detail), dtype=torch.float64)
            else:
                leaf = self._leaves[index]
                value = leaf if isinstance(leaf, Tensor) else leaf(*operands)
            value = value.to(
                {"float": torch.float64, "long": torch.int64, "bool": torch.bool}[kind]
            )
            is_computed = kind == "float" and op not in (
                "load",
                "gather",
                "position",
                "scalar",
                "literal",
            )
            may_have_cancelled = op in ("accumulator", "sum", "offset")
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
