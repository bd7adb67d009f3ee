"""Builds the self-test that the convolution kernels share."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mps_ops.families.conv.geometry import Conv
from mps_ops.families.conv.problem import ConvPass, ConvShape
from mps_ops.families.conv.reference import convolve_exactly
from mps_ops.families.gemm.epilogue_binding import EpilogueBinding, epilogue_self_test
from mps_ops.families.gemm.problem import Epilogue
from mps_ops.families.samples import fenced_sample
from mps_ops.runtime.plan import Plan, SelfTest
from mps_ops.runtime.tensor_meta import TensorMeta


def in_bhwc(shape: ConvShape, operand: str) -> tuple[int, int, int, int]:
    outer, channels, height, width = shape.of(operand)
    return outer, height, width, channels


def unit_scale(role: ConvPass, shape: ConvShape) -> float:
    """Returns the scale of the other operand that makes results of order 1."""
    terms_per_result = shape.flops / 2 / max(torch.Size(shape.of(role.result)).numel(), 1)
    return float(max(terms_per_result, 1) ** -0.5)


class Sample:
    """Holds NaN-fenced operands in BHWC, named as in Conv, and computes what they should give."""

    def __init__(
        self,
        role: ConvPass,
        shape: ConvShape,
        dtype: torch.dtype,
        epilogue: Epilogue,
        generator: torch.Generator,
    ) -> None:
        self.role, self.shape, self.dtype, self.epilogue = role, shape, dtype, epilogue
        self._generator = generator
        source, other = (in_bhwc(shape, name) for name in role.operands)
        # A forward weight must be a matrix. A fence of 8 leaves vectors aligned if the sizes do.
        stored = (other[0], torch.Size(other[1:]).numel()) if role is ConvPass.FORWARD else other
        scale = unit_scale(role, shape)
        self.operands = {
            "source": fenced_sample(source, dtype, generator, fence=8),
            "other": fenced_sample(stored, dtype, generator, scale=scale, fence=8).view(other),
        }

    def sums(self) -> Tensor:
        source, other = (self.operands[name].permute(0, 3, 1, 2) for name in ("source", "other"))
        return convolve_exactly(self.role, self.shape, source, other).permute(0, 2, 3, 1)

    def conv(
        self, metas: Sequence[TensorMeta], out: TensorMeta, epilogue: EpilogueBinding | None = None
    ) -> Conv:
        source, other = metas
        return Conv(self.role, self.shape, source, other, out, epilogue)

    def self_test(
        self, launch: Callable[..., None], *scratch: Tensor, sums: Tensor | None = None
    ) -> SelfTest:
        """Tests that `launch(plan, conv, *scratch)` gives the epilogue of `sums`."""

        def plan_conv(
            plan: Plan, metas: Sequence[TensorMeta], out: TensorMeta, fused: EpilogueBinding | None
        ) -> None:
            launch(plan, self.conv(metas[-2:], out, fused), *metas[:-2])

        return epilogue_self_test(
            [*scratch, *self.operands.values()],
            self.sums() if sums is None else sums,
            self.epilogue.result_dtype(self.dtype),
            self.epilogue.program,
            plan_conv,
            self._generator,
        )
