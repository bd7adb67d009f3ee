"""A real call that stands for a problem: to check, and to time."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from mps_ops.families.activations import ACTIVATIONS
from mps_ops.families.gemm.configs import Config
from mps_ops.families.gemm.problem import GemmProblem
from mps_ops.ops.operator import OPERATORS
from mps_ops.registry import overrides
from mps_ops.runtime import kernels, self_tests
from mps_ops.runtime.plan import Unsupported
from mps_ops.runtime.planned_call import PlannedCall
from mps_ops.tuning.timing import Contender


class Workload(ABC):
    """float64 on the CPU is too slow for a whole result, so only a sample is compared."""

    baseline: ClassVar[str]  # ATen's name for it

    problem: GemmProblem
    operands: Mapping[str, Tensor]  # on the CPU
    _operator: str
    _arguments: list[Any]
    _call: Callable[[], Tensor]

    @abstractmethod
    def candidates(self) -> list[Config]: ...

    @abstractmethod
    def on_mlx(self, mx: Any, array: Callable[[Tensor], Any]) -> Callable[[], Any]:
        """Without the epilogue. Its result has the axes of ours."""

    @abstractmethod
    def _sample(self, whole: Tensor) -> Tensor: ...

    @abstractmethod
    def _expected_sums(self) -> Tensor:
        """The sample before the epilogue, in float64."""

    @functools.cached_property
    def _expected(self) -> Tensor:
        summed = self._expected_sums()
        for name in self.operands.keys() & {"bias", "residual"}:
            summed += self._sample(self.operands[name])
        return ACTIVATIONS[self.problem.epilogue.activation].apply(summed)

    def bytes_for(self, result: Tensor) -> int:
        """Each operand read once, and the output written once."""
        return sum(each.nbytes for each in (*self.operands.values(), result))

    def result_of(self, config: Config) -> Tensor | None:
        """On the CPU. None if its kernel has been disabled."""
        try:
            call = PlannedCall(
                OPERATORS[self._operator].plan,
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
            return self._aten().cpu()

    def fault_in(self, result: Tensor, config: Config | None = None) -> str | None:
        if unwritten := int((~result.isfinite()).sum()):
            return f"{unwritten} of {result.numel()} values are not finite"
        allowance = config.error_allowance if config else 1
        return self_tests.compare(self._sample(result), self._expected, allowance)

    def error_in(self, result: Tensor) -> float:
        return float((self._sample(result).double() - self._expected).abs().max())

    def ours(self, config: Config) -> Contender:
        def run(repeats: int) -> None:
            with overrides.override(config):
                _repeat(self._call, repeats)

        return run

    def aten(self) -> Contender:
        return functools.partial(_repeat, self._aten)

    def _aten(self) -> Tensor:
        result: Tensor = OPERATORS[self._operator].reference(*self._arguments)
        return result


def spread_over(size: int, count: int) -> list[int]:
    """From the first to the last, so that edge tiles are among them."""
    return sorted({step * (size - 1) // (count - 1) for step in range(count)})


def _plain_mode() -> contextlib.ExitStack:
    modes = contextlib.ExitStack()
    modes.enter_context(torch.inference_mode())
    modes.enter_context(torch.autocast("mps", enabled=False))
    return modes


def _repeat(call: Callable[[], Tensor], repeats: int) -> None:
    with _plain_mode():
        for _ in range(repeats - 1):
            call()
        call().as_strided((1,), (1,)).cpu()  # waits for the GPU, through torch's queue
