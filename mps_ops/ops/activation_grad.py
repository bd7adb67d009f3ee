"""grad * f'(x), or grad * f''(x): the activations' part in backward and in double backward."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mps_ops.codegen import parameters
from mps_ops.codegen.assembly import METAL_TYPES, assemble
from mps_ops.families.activations import ACTIVATIONS
from mps_ops.families.axes import strided_axes
from mps_ops.families.samples import fenced_sample
from mps_ops.ops.operator import Operator
from mps_ops.registry.family import KERNEL_SETS, KernelSet
from mps_ops.runtime import private_torch
from mps_ops.runtime.integers import cdiv
from mps_ops.runtime.plan import Kernel, Plan, SelfTest
from mps_ops.runtime.tensor_meta import TensorMeta

_FILE = "activation_grad.metal"
_THREADS = 256


def _reference(grad: Tensor, x: Tensor, activation: str, order: int) -> Tensor:
    functions = ACTIVATIONS[activation]
    derivative = functions.slope if order == 1 else functions.curvature
    factor = derivative(x.to(torch.promote_types(x.dtype, torch.float32)))
    if factor.dtype == torch.bool:
        return torch.where(factor, grad, 0)
    return (grad * factor).to(grad.dtype)


@dataclass(frozen=True)
class ActivationGradKernel(Kernel):
    dtype: torch.dtype
    activation: str
    order: int

    @property
    def name(self) -> str:
        return f"{self.activation}_grad{self.order}_{METAL_TYPES[self.dtype]}"

    @property
    def source(self) -> str:
        return assemble(
            _FILE,
            KERNEL_NAME=self.name,
            ELEMENT=METAL_TYPES[self.dtype],
            THREADS=_THREADS,
            ACTIVATION=ACTIVATIONS[self.activation].metal_name,
            ORDER=self.order,
        )

    def self_test(self, generator: torch.Generator) -> SelfTest:
        grad = fenced_sample((19, 37), self.dtype, generator)
        x = fenced_sample((37, 19), self.dtype, generator, scale=4).t()
        x[0, :2] = torch.tensor([-100.0, 100.0])

        def plan_self_test(plan: Plan, grad: TensorMeta, x: TensorMeta) -> list[TensorMeta]:
            out = plan.allocate(grad.shape, self.dtype)
            _plan(plan, out, grad, x, self.activation, self.order)
            return [out]

        expected = _reference(grad.double(), x.double(), self.activation, self.order)
        return SelfTest([grad, x], plan_self_test, [expected])


def _plan(
    plan: Plan, out: TensorMeta, grad: TensorMeta, x: TensorMeta, activation: str, order: int
) -> None:
    packed = parameters.pack(
        _FILE,
        "ActivationGradParams",
        count=out.numel,
        grad=strided_axes(grad.shape, grad.strides),
        x=strided_axes(x.shape, x.strides),
    )
    kernel = ActivationGradKernel(out.dtype, activation, order)
    groups = (cdiv(out.numel, _THREADS), 1, 1)
    plan.launch(kernel, [grad, x, out], packed, groups=groups, group_size=_THREADS, flops=out.numel)


class _FirstOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor, x: Tensor, activation: str) -> Any:
        ctx.activation = activation
        ctx.save_for_backward(grad, x)
        with private_torch.below_autograd():
            return activation_grad(grad, x, activation, 1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        grad, x = ctx.saved_tensors
        wants_grad, wants_x, _ = ctx.needs_input_grad
        return (
            activation_grad(upstream, x, ctx.activation, 1) if wants_grad else None,
            activation_grad(upstream * grad, x, ctx.activation, 2) if wants_x else None,
            None,
        )


def _differentiable(grad: Tensor, x: Tensor, activation: str, order: int) -> Any:
    if order == 1:
        return _FirstOrder.apply(grad, x, activation)
    return _OPERATOR.fall_back("we have no third derivatives", grad, x, activation, order)


_OPERATOR = Operator(
    schema="_activation_grad(Tensor grad, Tensor x, str activation, int order) -> Tensor",
    label="activation_grad",
    shapes=lambda grad, *_: [grad.shape],
    reference=_reference,
    planner=_plan,
    differentiable=_differentiable,
)
activation_grad = _OPERATOR.register()


def grad_before_activation(
    grad: Tensor | None,
    grad_preactivation: Tensor | None,
    point: Tensor | None,
    activation: str,
    innermost: int = -1,
) -> Tensor | None:
    """From the gradients of a fused operator's two outputs. `point` is where to differentiate.

    It is never a mere view of them, which autograd would take for fresh, and accumulate into.
    """
    if grad is not None and point is not None and innermost == -1:
        grad = activation_grad(grad, point, activation, 1)
    elif grad is not None and point is not None:
        grad, point = grad.movedim(innermost, -1), point.movedim(innermost, -1)
        grad = activation_grad(grad, point, activation, 1).movedim(-1, innermost)
    if grad is None or grad_preactivation is None:
        return grad_preactivation if grad is None else grad
    return grad + grad_preactivation


def _variants(dtype: torch.dtype) -> Iterator[Kernel]:
    names = sorted(set(ACTIVATIONS) - {"none"})
    return (ActivationGradKernel(dtype, name, order) for name in names for order in (1, 2))


KERNEL_SETS.append(KernelSet("activation gradient", _variants))
