"""A linear; or for a batch of weights, a matmul."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mps_ops import functional
from mps_ops.families.gemm.configs import Config
from mps_ops.families.gemm.problem import Epilogue, GemmProblem
from mps_ops.families.gemm.self_test import sample_operands
from mps_ops.registry import candidates
from mps_ops.runtime import self_tests
from mps_ops.tuning.workload import Workload, spread_over

_CHECKED_LINES = 16  # of rows, and of columns


class GemmWorkload(Workload):
    baseline = "F.linear"

    def __init__(self, problem: GemmProblem) -> None:
        self.problem = problem if problem.batch == 1 else replace(problem, epilogue=Epilogue())
        with torch.device("cpu"):
            generator = torch.Generator().manual_seed(0)
            self.operands = sample_operands(self.problem, generator, fenced=False)
        on_gpu = {name: self_tests.moved_whole(each, "mps") for name, each in self.operands.items()}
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
        self._lines = [spread_over(size, _CHECKED_LINES) for size in (problem.m, problem.n)]

    def candidates(self) -> list[Config]:
        return candidates(self._operator, *self._arguments)

    def on_mlx(self, mx: Any, array: Callable[[Tensor], Any]) -> Callable[[], Any]:
        x, w = array(self.operands["a"][0]), array(self.operands["b"][0].t())
        return lambda: x @ w.T

    def _sample(self, whole: Tensor) -> Tensor:
        rows, columns = self._lines
        whole = whole.expand(self.problem.batch, self.problem.m, self.problem.n)
        return torch.cat([whole[:, rows].flatten(), whole[:, :, columns].flatten()])

    def _expected_sums(self) -> Tensor:
        a, b = self.operands["a"], self.operands["b"]
        rows, columns = self._lines
        some_a, some_b = a[:, rows].double(), b[:, :, columns].double()
        # In pieces, as a whole weight in float64 may not fit in memory.
        across = torch.cat([some_a @ piece.double() for piece in b.split(1024, dim=2)], dim=2)
        down = torch.cat([piece.double() @ some_b for piece in a.split(1024, dim=1)], dim=1)
        return torch.cat([across.flatten(), down.flatten()])
