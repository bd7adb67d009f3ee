"""Tunes a GEMM as a call of linear, or of matmul if it is batched."""

import itertools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType

import torch
from torch import Tensor

from mps_ops.families.gemm.problem import Epilogue, GemmProblem
from mps_ops.families.gemm.self_test import sample_operands
from mps_ops.families.samples import fenced_sample
from mps_ops.registry.workload import ToMlx, Workload, spread_over
from mps_ops.runtime.self_tests import moved_whole

_CHECKED_LINES = 16  # of rows, and of columns


class EpilogueWorkload(Workload):
    """A residual stands in for any epilogue beyond a bias: it also costs ATen a launch."""

    problem: GemmProblem

    @abstractmethod
    def _expected_sums(self) -> Tensor: ...

    def expected(self) -> Tensor:
        summed = self._expected_sums()
        for name in self.operands.keys() & {"bias", "residual"}:
            summed += self.sample(self.operands[name])
        return summed


class GemmWorkload(EpilogueWorkload):
    baseline = "F.linear"
    operands: dict[str, Tensor]

    def __init__(self, problem: GemmProblem) -> None:
        epilogue = problem.epilogue if problem.batch == 1 else Epilogue()
        self.problem = problem = replace(problem, epilogue=epilogue)
        with torch.device("cpu"):
            generator = torch.Generator().manual_seed(0)
            self.operands = sample_operands(self.problem, generator, fenced=False)
            addends = {"bias": (problem.n,), "residual": (1, problem.m, problem.n)}
            for name in itertools.compress(addends, (epilogue.has_bias, epilogue.saves_a_launch)):
                self.operands[name] = fenced_sample(
                    addends[name], problem.dtype, generator, fence=0
                )
        on_gpu = {name: moved_whole(tensor, "mps") for name, tensor in self.operands.items()}
        if problem.batch > 1:
            self.operator, self.arguments = "matmul", [on_gpu["a"], on_gpu["b"]]
        else:
            x, w, bias = on_gpu["a"][0], on_gpu["b"][0].t(), on_gpu.get("bias")
            residual = on_gpu["residual"][0] if "residual" in on_gpu else None
            self.operator, self.arguments = "linear", [x, w, bias, residual, "none"]
        self._lines = [spread_over(size, _CHECKED_LINES) for size in (problem.m, problem.n)]

    def on_mlx(self, mx: ModuleType, array: ToMlx) -> Callable[[], object]:
        x, w = array(self.operands["a"][0]), array(self.operands["b"][0].t())
        return lambda: x @ w.T

    def sample(self, whole: Tensor) -> Tensor:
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
