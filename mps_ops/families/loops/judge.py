"""Computes what a program should give in a self-test, and checks a result against that.

A user's expression may be ill-conditioned anywhere. So an element is judged only if it keeps its
value when every instruction is perturbed by more than the error of Metal's functions.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from mps_ops.codegen.operations import OPERATIONS, REDUCTIONS, cast_name
from mps_ops.codegen.program import Program
from mps_ops.runtime.self_tests import TOLERANCES, describe

_PERTURBATION = 4e-6
_PAIRS_OF_RUNS = 3
_SHARE_THAT_MAY_JUMP = 0.02  # where a comparison or a rounding falls the other way
_EXACT_DTYPES = {"float": torch.float64, "long": torch.int64, "bool": torch.bool}
_EXACT_LEAVES = "load", "gather", "position", "scalar", "literal"

Reduce = Callable[..., Tensor]  # (op, *arguments)
Leaf = Tensor | Callable[[Tensor], Tensor]  # a value, or a function of the instruction's argument


class _Perturbation:
    def __init__(self, seed: int, sign: int) -> None:
        self._generator, self._sign = torch.Generator().manual_seed(seed), sign

    def __call__(self, value: Tensor, floor: float) -> Tensor:
        noise = self._sign * torch.randn(
            value.shape, generator=self._generator, dtype=torch.float32
        )
        moved = value + (value.abs() + floor) * _PERTURBATION * (noise + noise.sign()) / 2
        return moved.float().double()  # so that overflow shows too

    def of_undefined(self, value: Tensor) -> Tensor:
        """Replaces NaNs and large values, since a NaN's sign and their casts are undefined."""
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
        """`leaves` gives the instructions that are not computed. `results` are instructions."""
        self._program, self._leaves, self._reduce = program, leaves, reduce
        exact = self._run(lambda value, floor: value)
        seeds = torch.randint(2**31, (_PAIRS_OF_RUNS,), generator=generator).tolist()
        # In opposite pairs, so that an exact tie falls both ways.
        runs = [self._run(_Perturbation(seed, sign)) for seed in seeds for sign in (1, -1)]
        self.expected = [exact[index].double() for index in results]
        self._perturbed = [[run[index].double() for run in runs] for index in results]

    def _run(self, perturb: Callable[[Tensor, float], Tensor]) -> list[Tensor]:
        values: list[Tensor] = []
        for index, (op, kind, arguments, detail) in enumerate(self._program.instructions):
            operands = [values[argument] for argument in arguments]
            leaves_floats = op == "copysign" or (kind == "long" and op.startswith("to_"))
            if (
                isinstance(perturb, _Perturbation)
                and leaves_floats
                and operands[-1].is_floating_point()
            ):
                operands[-1] = perturb.of_undefined(operands[-1])
            if op in OPERATIONS:
                value = OPERATIONS[op].reference(*operands)
            elif op in REDUCTIONS and self._reduce is not None:
                value = self._reduce(op, *operands)
            elif op == "literal":
                value = torch.tensor(float(detail), dtype=torch.float64)
            else:
                leaf = self._leaves[index]
                value = leaf if isinstance(leaf, Tensor) else leaf(*operands)
            value = value.to(_EXACT_DTYPES[kind])
            is_computed = kind == "float" and op not in _EXACT_LEAVES
            may_have_cancelled = op in ("accumulator", "sum", "offset", "column_sum")
            values.append(perturb(value, 2.0 * may_have_cancelled) if is_computed else value)
        return values

    def __call__(self, output: int, result: Tensor) -> str | None:
        computed = self._program.computed
        rounded_to = [dtype for dtype in TOLERANCES if cast_name(dtype) in computed]
        tolerance = max(TOLERANCES.get(dtype, 1e-4) for dtype in (result.dtype, *rounded_to))
        actual = result.double()
        expected = self.expected[output].expand(actual.shape)

        def near(values: Tensor, allowed: float) -> Tensor:
            return torch.isclose(values.expand(actual.shape), expected, rtol=allowed, atol=allowed)

        judged = expected.to(result.dtype).isfinite()
        for perturbed in self._perturbed[output]:
            judged &= near(perturbed, tolerance / 4)
        wrong = judged & ~near(actual, tolerance)
        jumps = any(OPERATIONS[op].jumps for op in computed if op in OPERATIONS)
        if jumps and wrong.sum() <= _SHARE_THAT_MAY_JUMP * judged.sum():
            return None
        return describe(wrong, actual, expected)
