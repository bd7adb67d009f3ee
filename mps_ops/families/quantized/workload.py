"""Tunes a product with a packed weight. Its rival dequantizes into scratch for ATen's GEMM."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from mps_ops.families.gemm.self_test import sample_operand
from mps_ops.families.gemm.workload import EpilogueWorkload
from mps_ops.families.quantized import reference
from mps_ops.families.quantized.geometry import QuantizedProblem
from mps_ops.families.quantized.samples import sample_weight
from mps_ops.families.samples import fenced_sample
from mps_ops.registry.workload import ToMlx, spread_over
from mps_ops.runtime.self_tests import moved_whole

_CHECKED_ROWS = 16
_WEIGHT_ROWS_AT_ONCE = 1024  # as a whole weight in float64 may not fit in memory


class QuantizedWorkload(EpilogueWorkload):
    baseline = "dequantize + F.linear"
    problem: QuantizedProblem
    operands: dict[str, Tensor]

    def __init__(self, problem: QuantizedProblem) -> None:
        self.problem = problem
        batch, m, n, k, dtype = problem.batch, problem.m, problem.n, problem.k, problem.dtype
        with torch.device("cpu"):
            generator = torch.Generator().manual_seed(0)
            input = sample_operand((batch, m, k), dtype, problem.a, generator, fenced=batch > 1)
            self._weight = sample_weight(problem.format, *problem.weight_shape, generator, k**-0.5)
            self.operands = {"input": input, **self._weight.parts}
            if problem.epilogue.has_bias:
                self.operands["bias"] = fenced_sample((n,), dtype, generator, fence=0)
            if problem.epilogue.saves_a_launch:
                self.operands["residual"] = fenced_sample((batch, m, n), dtype, generator, fence=0)
        get = {name: moved_whole(tensor, "mps") for name, tensor in self.operands.items()}.get
        mode, bits, group_size, _ = problem.format
        self.operator = "_quantized_input_grad" if problem.transposed else "quantized_linear"
        self.arguments = [
            *map(get, ("input", "packed", "scales", "offsets", "bias")),
            *(bits, group_size, get("residual"), "none", mode, get("block_scales"), get("table")),
        ]
        self._rows = spread_over(m, _CHECKED_ROWS)

    def on_mlx(self, mx: ModuleType, array: ToMlx) -> Callable[[], object] | None:
        (mode, bits, group_size, _), weight = self.problem.format, self._weight
        if mode != "affine" or self.operands.keys() & {"bias", "residual"}:
            return None
        packed = mx.array(weight.packed.view(torch.uint32).numpy())
        operands = array(self.operands["input"]), packed, *map(array, weight[1:3])
        options = {"transpose": not self.problem.transposed, "bits": bits, "group_size": group_size}
        return lambda: mx.quantized_matmul(*operands, **options)

    def sample(self, whole: Tensor) -> Tensor:
        return whole.expand(self.problem.batch, self.problem.m, self.problem.n)[:, self._rows]

    def _expected_sums(self) -> Tensor:
        input = self.operands["input"][:, self._rows].double()
        sums = input.new_zeros(*input.shape[:2], self.problem.n)
        for rows in torch.arange(self._weight.shape[0], device="cpu").split(_WEIGHT_ROWS_AT_ONCE):
            dense = reference.dequantize(self._weight, torch.float64, rows)
            if self.problem.transposed:
                sums += input[..., rows] @ dense
            else:
                sums[..., rows] = input @ dense.T
        return sums
