"""Runs a family's workload on each of our configs and on ATen, to check and to time it."""

import contextlib
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from mps_ops.ops.operator import OPERATORS
from mps_ops.registry import overrides, selection
from mps_ops.registry.family import Config, Problem, family_of
from mps_ops.runtime import kernels, private_torch, self_tests
from mps_ops.runtime.plan import Unsupported
from mps_ops.runtime.planned_call import PlannedCall
from mps_ops.tuning.timing import Contender


class Runner:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.workload = family_of(problem).workload(problem)
        self._operator = OPERATORS[self.workload.operator]
        self._arguments = self.workload.arguments
        self._expected = functools.cache(self.workload.expected)

    def candidates(self) -> list[Config]:
        return selection.candidates(self.workload.operator, *self._arguments)

    def bytes_for(self, result: Tensor) -> int:
        """Counts each operand as read once, and the result as written once."""
        return sum(tensor.nbytes for tensor in (*self.workload.operands.values(), result))

    def result_of(self, config: Config) -> Tensor | None:
        """Returns the result on the CPU, or None if the config's kernel has been disabled."""
        try:
            call = PlannedCall(
                self._operator.plan,
                *self._arguments,
                override_id=overrides.override_id_of(config),
                can_use=kernels.is_usable,
            )
        except Unsupported:
            return None
        if config not in (launch.config for launch in call.plan.launches):
            return None
        with torch.device("cpu"):
            return self_tests.run_on_blanks(call, kernels.handle_of)[0]

    def aten_result(self) -> Tensor:
        with _plain_mode():
            return _first(self._operator.reference(*self._arguments)).cpu()

    def fault_in(self, result: Tensor, config: Config | None = None) -> str | None:
        if unwritten := int((~result.isfinite()).sum()):
            return f"{unwritten} of {result.numel()} values are not finite"
        allowance = config.error_allowance if config else 1
        return self_tests.compare(self.workload.sample(result), self._expected(), allowance)

    def error_in(self, result: Tensor) -> float:
        return float((self.workload.sample(result).double() - self._expected()).abs().max())

    def ours(self, config: Config) -> Contender:
        call = private_torch.fast_call(getattr(torch.ops.mps_ops, self.workload.operator).default)

        def run(repeats: int) -> None:
            with overrides.override(config):
                self._repeat(call, repeats)

        return run

    def aten(self) -> Contender:
        return functools.partial(self._repeat, self._operator.reference)

    def _repeat(self, call: Callable[..., Tensor | tuple[Tensor, ...]], repeats: int) -> None:
        with _plain_mode():
            for _ in range(repeats - 1):
                call(*self._arguments)
            # Reading one element waits for the GPU, through torch's queue.
            _first(call(*self._arguments)).as_strided((1,), (1,)).cpu()


def _first(results: Tensor | tuple[Tensor, ...]) -> Tensor:
    return results if isinstance(results, Tensor) else results[0]


def _plain_mode() -> contextlib.ExitStack:
    modes = contextlib.ExitStack()
    modes.enter_context(torch.inference_mode())
    modes.enter_context(torch.autocast("mps", enabled=False))
    return modes
