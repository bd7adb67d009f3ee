"""The trial that a convolution kernel makes of a small problem."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mps_ops.ops.activations import ACTIVATIONS
from mps_ops.ops.conv.geometry import Conv
from mps_ops.ops.conv.reference import convolve_exactly
from mps_ops.ops.generated.epilogue import Fused, product_trial
from mps_ops.ops.samples import fenced_sample
from mps_ops.registry.conv_problems import ConvShape, Role
from mps_ops.registry.problems import Epilogue
from mps_ops.runtime.plan import Plan, Trial
from mps_ops.runtime.spec import Spec


def in_bhwc(shape: ConvShape, operand: str) -> tuple[int, int, int, int]:
    outer, channels, height, width = shape.of(operand)
    return outer, height, width, channels


def unit_scale(role: Role, shape: ConvShape) -> float:
    """For the other operand, to make results of order 1."""
    products_for_each = shape.flops / 2 / max(torch.Size(shape.of(role.result)).numel(), 1)
    return float(max(products_for_each, 1) ** -0.5)


class Sample:
    """NaN-fenced operands in BHWC, named as in Conv, and what they should give."""

    def __init__(
        self,
        role: Role,
        shape: ConvShape,
        dtype: torch.dtype,
        epilogue: Epilogue,
        generator: torch.Generator,
    ) -> None:
        self.role, self.shape, self.dtype, self.epilogue = role, shape, dtype, epilogue
        self._generator = generator
        source, other, out = (in_bhwc(shape, name) for name in role.value)
        # A forward weight must be a matrix. A fence of 8 leaves vectors aligned if the sizes do.
        stored = (other[0], torch.Size(other[1:]).numel()) if role is Role.FORWARD else other
        scale = unit_scale(role, shape)
        self.operands = {
            "source": fenced_sample(source, dtype, generator, fence=8),
            "other": fenced_sample(stored, dtype, generator, scale=scale, fence=8).view(other),
        }
        if epilogue.has_bias:
            self.operands["bias"] = fenced_sample(out[3:], dtype, generator, fence=8)
        if epilogue.has_residual:
            self.operands["residual"] = fenced_sample(out, dtype, generator, fence=8)

    def sums(self) -> Tensor:
        source, other = (self.operands[name].permute(0, 3, 1, 2) for name in ("source", "other"))
        return convolve_exactly(self.role, self.shape, source, other).permute(0, 2, 3, 1)

    def conv(self, specs: Sequence[Spec], fused: Fused | None = None, **outputs: Spec) -> Conv:
        operands = dict(zip(self.operands, specs, strict=True))
        return Conv(
            self.role,
            self.shape,
            **operands,
            **outputs,
            activation=self.epilogue.activation,
            fused=fused,
        )

    def trial(
        self, launch: Callable[..., None], *scratch: Tensor, sums: Tensor | None = None
    ) -> Trial:
        """`launch` takes (plan, conv, *scratch), and is to finish these sums."""
        total = self.sums() if sums is None else sums
        for name in self.operands.keys() - {"source", "other"}:
            total = total + self.operands[name].double()
        expected = {"out": ACTIVATIONS[self.epilogue.activation].apply(total)}
        if self.epilogue.keeps_preactivation:
            expected["preactivation"] = total

        def plan_product(
            plan: Plan, specs: Sequence[Spec], outputs: Sequence[Spec], fused: Fused | None
        ) -> None:
            named = dict(zip(expected, outputs, strict=True))
            launch(plan, self.conv(specs[len(scratch) :], fused, **named), *specs[: len(scratch)])

        return product_trial(
            [*scratch, *self.operands.values()],
            list(expected.values()),
            self.epilogue.result_dtype(self.dtype),
            self.epilogue.program,
            plan_product,
            self._generator,
        )
