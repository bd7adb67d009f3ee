"""Tunes any pass of a convolution, with its operands in the caller's layouts."""

import functools
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from mps_ops.families.conv.args import ConvArgs
from mps_ops.families.conv.problem import ConvPass, ConvProblem
from mps_ops.families.conv.reference import convolve_exactly
from mps_ops.families.conv.self_test import unit_scale
from mps_ops.families.gemm.workload import EpilogueWorkload
from mps_ops.registry.workload import ToMlx, spread_over
from mps_ops.runtime.self_tests import moved_whole
from mps_ops.runtime.tensor_meta import dense_strides

_CHECKED_LINES = 4  # of groups, and of the result's channels in each; all their pixels are checked
_PIECE = 8  # channels or images at a time, as ATen unfolds its whole input

# (the source's summed axis, the other's summed axis, the other's kept axis, that in the result)
_AXES = {
    ConvPass.FORWARD: (1, 1, 0, 1),
    ConvPass.TRANSPOSED: (1, 0, 1, 1),
    ConvPass.WEIGHT_GRAD: (0, 0, 1, 0),
}


class ConvWorkload(EpilogueWorkload):
    baseline = "F.conv2d"
    problem: ConvProblem

    def __init__(self, problem: ConvProblem) -> None:
        self.problem = problem
        role, shape, epilogue = problem.role, problem.shape, problem.epilogue
        generator = torch.Generator().manual_seed(0)

        def sample(sizes: tuple[int, ...], channels_last: bool, scale: float = 1) -> Tensor:
            values = torch.randn(sizes, generator=generator, dtype=torch.float32, device="cpu")
            laid_out = values.as_strided(sizes, dense_strides(sizes, channels_last))
            return (laid_out * scale).to(problem.dtype)

        source, other, result = zip(map(shape.of, role.value), problem.channels_last, strict=True)
        operands = {"source": sample(*source), "other": sample(*other, unit_scale(role, shape))}
        if epilogue.has_bias:
            operands["bias"] = sample((result[0][1], 1, 1), False)
        if epilogue.saves_a_launch:
            operands["residual"] = sample(*result)
        self.operands = operands

        on_gpu = {name: moved_whole(tensor, "mps") for name, tensor in operands.items()}
        self._described = ConvArgs.on(role, shape, on_gpu["source"], on_gpu["other"])._replace(
            bias=on_gpu["bias"].view(-1) if epilogue.has_bias else None,
            residual=on_gpu.get("residual"),
            channels_last=result[1],
        )
        self.operator, self.arguments = f"_conv_{role}", list(self._described[1:])
        self._groups = spread_over(shape.groups, _CHECKED_LINES)

    def on_mlx(self, mx: ModuleType, array: ToMlx) -> Callable[[], object]:
        x, w = (array(self.operands[name].permute(0, 2, 3, 1)) for name in ("source", "other"))
        call = self._described
        window = call.stride, call.padding, call.dilation, call.groups
        return lambda: mx.conv2d(x, w, *window).transpose(0, 3, 1, 2)

    def _group(self, tensor: Tensor, operand: str, group: int) -> Tensor:
        return tensor.chunk(self.problem.shape.groups, 0 if operand == "weight" else 1)[group]

    def _some_channels(self, tensor: Tensor, axis: int) -> Tensor:
        channels = spread_over(tensor.shape[axis], _CHECKED_LINES)
        return torch.stack([tensor.select(axis, channel) for channel in channels], axis)

    def sample(self, whole: Tensor) -> Tensor:
        role = self.problem.role
        whole = whole.expand(self.problem.shape.of(role.result))
        groups = (self._group(whole, role.result, group) for group in self._groups)
        return torch.stack([self._some_channels(group, _AXES[role][3]) for group in groups])

    def _expected_sums(self) -> Tensor:
        return torch.stack([self._sums_of(group) for group in self._groups])

    def _sums_of(self, group: int) -> Tensor:
        role = self.problem.role
        in_source, in_other, kept, _ = _AXES[role]
        source = self._group(self.operands["source"], role.source, group)
        other = self._some_channels(self._group(self.operands["other"], role.other, group), kept)
        # Only a weight's gradient takes its channels from this shape, and not from the tensors.
        shape = self.problem.shape._replace(
            groups=1, channels=source.shape[1], filters=other.shape[1]
        )
        pieces = zip(source.split(_PIECE, in_source), other.split(_PIECE, in_other), strict=True)
        return functools.reduce(
            torch.add, (convolve_exactly(role, shape, *piece) for piece in pieces)
        )
