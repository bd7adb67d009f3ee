"""A real call that stands for a GEMM problem: to check, and to time."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mps_ops import functional
from mps_ops.ops.activations import ACTIVATIONS
from mps_ops.ops.gemm.trial import sample_operands
from mps_ops.ops.operator import OPERATORS
from mps_ops.registry import candidates, overrides
from mps_ops.registry.configs import Config
from mps_ops.registry.problems import Epilogue, GemmProblem
from mps_ops.runtime import kernels, trials
from mps_ops.runtime.device import required_device
from mps_ops.runtime.plan import Plan, Unsupported
from mps_ops.runtime.spec import Spec
from mps_ops.tuning.timing import Contender

_CHECKED_LINES = 16  # of rows, and of columns: float64 on the CPU is too slow for them all


class Workload:
    """A linear; or for a batch of weights, a matmul."""

    def __init__(self, problem: GemmProblem) -> None:
        self.problem = problem if problem.batch == 1 else replace(problem, epilogue=Epilogue())
        with torch.device("cpu"):
            generator = torch.Generator().manual_seed(0)
            self.operands = sample_operands(self.problem, generator, fenced=False)
        on_gpu = {name: trials.moved_whole(each, "mps") for name, each in self.operands.items()}
        self._arguments: list[Any]
        self._call: Callable[[], Tensor]
        if problem.batch > 1:
            self._operator, self._arguments = "matmul", [on_gpu["a"], on_gpu["b"]]
            self._call = functools.partial(functional.matmul, *self._arguments)
        else:
            x, w, bias = on_gpu["a"][0], on_gpu["b"][0].t(), on_gpu.get("bias")
            residual = on_gpu["residual"][0] if "residual" in on_gpu else None
            activation = problem.epilogue.activation
            self._operator, self._arguments = "linear", [x, w, bias, residual, activation]
            self._call = functools.partial(
                functional.linear, x, w, bias, residual=residual, activation=activation
            )

    @property
    def bytes(self) -> int:
        """Each operand read once, and the output written once."""
        problem = self.problem
        read = sum(each.numel() for each in self.operands.values())
        return (read + problem.batch * problem.m * problem.n) * problem.dtype.itemsize

    def candidates(self) -> list[Config]:
        return candidates(self._operator, *self._arguments)

    def result_of(self, config: Config) -> Tensor | None:
        """On the CPU. None if its kernel has been set aside."""
        tensors = [each for each in self._arguments if isinstance(each, Tensor)]
        specs = iter(Spec.of(tensor, slot) for slot, tensor in enumerate(tensors))
        arguments = [next(specs) if isinstance(each, Tensor) else each for each in self._arguments]
        variant = overrides.variant_of(config)
        plan = Plan(required_device(), len(tensors), variant, kernels.is_usable)
        try:
            outputs = OPERATORS[self._operator].plan(plan, *arguments)
        except Unsupported:
            return None
        if plan.launches[0].config != config:
            return None
        with torch.device("cpu"):
            return trials.run_on_blanks(plan, tensors, outputs, kernels.handle_of)[0]

    def stock_result(self) -> Tensor:
        with _plain_mode():
            return self._stock().cpu()

    def fault_in(self, result: Tensor) -> str | None:
        if unwritten := int((~result.isfinite()).sum()):
            return f"{unwritten} of {result.numel()} values are not finite"
        return trials.compare(self._sample(result), self._expected)

    def error_in(self, result: Tensor) -> float:
        return float((self._sample(result).double() - self._expected).abs().max())

    def ours(self, config: Config) -> Contender:
        def run(repeats: int) -> None:
            with overrides.override(config):
                _repeat(self._call, repeats)

        return run

    def stock(self) -> Contender:
        return functools.partial(_repeat, self._stock)

    def _stock(self) -> Tensor:
        result: Tensor = OPERATORS[self._operator].reference(*self._arguments)
        return result

    def _sample(self, whole: Tensor) -> Tensor:
        rows, columns = self._lines
        whole = whole.expand(self.problem.batch, self.problem.m, self.problem.n)
        return torch.cat([whole[:, rows].flatten(), whole[:, :, columns].flatten()])

    @property
    def _lines(self) -> list[list[int]]:
        """From the first to the last, so that edge tiles are among them."""
        steps = range(_CHECKED_LINES)
        sizes = self.problem.m, self.problem.n
        return [sorted({step * (size - 1) // steps[-1] for step in steps}) for size in sizes]

    @functools.cached_property
    def _expected(self) -> Tensor:
        a, b = self.operands["a"], self.operands["b"]
        rows, columns = self._lines
        some_a, some_b = a[:, rows].double(), b[:, :, columns].double()
        # In pieces, as a whole weight in float64 may not fit in memory.
        across = torch.cat([some_a @ piece.double() for piece in b.split(1024, dim=2)], dim=2)
        down = torch.cat([piece.double() @ some_b for piece in a.split(1024, dim=1)], dim=1)
        summed = torch.cat([across.flatten(), down.flatten()])
        for name in self.operands.keys() - {"a", "b"}:
            summed += self._sample(self.operands[name])
        return ACTIVATIONS[self.problem.epilogue.activation].apply(summed)


def _plain_mode() -> contextlib.ExitStack:
    modes = contextlib.ExitStack()
    modes.enter_context(torch.inference_mode())
    modes.enter_context(torch.autocast("mps", enabled=False))
    return modes


def _repeat(call: Callable[[], Tensor], repeats: int) -> None:
    with _plain_mode():
        for _ in range(repeats - 1):
            call()
        call().view(-1)[:1].cpu()  # waits for the GPU, through torch's queue
