"""The operators layer_norm, rms_norm and group_norm. The compiler writes their kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mps_ops.compiler.ir.nodes import Input, Node, float_node
from mps_ops.compiler.lowering import norm_checks, norms
from mps_ops.compiler.scheduling.schedule import Schedule
from mps_ops.families.activations import ACTIVATIONS
from mps_ops.ops.operator import Operator, channels_last_if
from mps_ops.runtime import private_torch
from mps_ops.runtime.plan import Plan
from mps_ops.runtime.tensor_meta import TensorMeta, is_channels_last


class Norm(NamedTuple):
    """This is a call of any of the three. Its tensors are Tensors, TensorMetas or nodes."""

    name: str
    input: Any
    weight: Any
    bias: Any
    sizes: Sequence[int]  # the normalized shape; or for group_norm, the number of groups
    eps: Any
    activation: str = "none"

    @property
    def tensors(self) -> list[Any]:
        return [tensor for tensor in (self.input, self.weight, self.bias) if tensor is not None]

    def on(self, tensors: Sequence[Any]) -> "Norm":
        remaining = iter(tensors)
        names = "input", "weight", "bias"
        return self._replace(
            **{name: next(remaining) for name in names if getattr(self, name) is not None}
        )

    def shape(self) -> Sequence[int]:
        """Returns the result's shape, and raises on bad arguments."""
        if self.name == "group_norm":
            norm_checks.check_groups(
                self.input, self.sizes[0], self.weight, self.bias, self.activation
            )
        else:
            norm_checks.check_trailing(
                self.name, self.input, self.sizes, weight=self.weight, bias=self.bias
            )
        return self.input.shape  # type: ignore[no-any-return]

    def is_channels_last(self) -> bool:
        return self.name == "group_norm" and is_channels_last(self.input)

    def reference(self) -> Tensor:
        """Computes the norm with ATen, in the parameters' dtype if that is wider."""
        dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in self.tensors))
        name, input, weight, bias, sizes, eps, activation = self.on(
            [tensor.to(dtype) for tensor in self.tensors]
        )
        if name == "group_norm":
            result = ACTIVATIONS[activation](torch.group_norm(input, sizes[0], weight, bias, eps))
        elif name == "rms_norm":
            result = F.rms_norm(input, list(sizes), weight, eps)
        else:
            result = F.layer_norm(input, sizes, weight, bias, eps)
        return result.to(self.input.dtype)

    def lowered(self) -> Node:
        name, input, weight, bias, sizes, eps, activation = self
        if name == "group_norm":
            return norms.group_norm(input, sizes[0], weight, bias, eps, activation)
        if name == "rms_norm":
            return norms.rms_norm(input, sizes, weight, eps)
        return norms.layer_norm(input, sizes, weight, bias, eps)

    def plan(self, plan: Plan, out: TensorMeta) -> None:
        inputs = [Input.like(tensor) for tensor in self.tensors]
        eps = None if self.eps is None else float_node()  # the call's one float
        output = self.on(inputs)._replace(eps=eps).lowered()
        Schedule(inputs, [output]).plan(plan, self.tensors, [out])


def _register(schema: str, read: Callable[..., Norm]) -> private_torch.OpOverload:
    name = schema.partition("(")[0]
    return Operator(
        schema=f"{schema} -> Tensor",
        label=name,
        shapes=lambda *args: [read(*args).shape()],
        strides=channels_last_if(lambda *args: read(*args).is_channels_last()),
        reference=lambda *args: read(*args).reference(),
        planner=lambda plan, out, *args: read(*args).plan(plan, out),
        autocast=name,
        lower=lambda context, *args, **named: read(*args, **named).lowered(),
    ).register()


def _layer_norm(
    input: object,
    normalized_shape: Sequence[int],
    weight: object = None,
    bias: object = None,
    eps: object = 1e-5,
) -> Norm:
    return Norm("layer_norm", input, weight, bias, normalized_shape, eps)


def _rms_norm(
    input: object, normalized_shape: Sequence[int], weight: object = None, eps: object = None
) -> Norm:
    return Norm("rms_norm", input, weight, None, normalized_shape, eps)


def _group_norm(
    input: object,
    num_groups: int,
    weight: object = None,
    bias: object = None,
    eps: object = 1e-5,
    activation: str = "none",
) -> Norm:
    return Norm("group_norm", input, weight, bias, [num_groups], eps, activation)


layer_norm = _register(
    "layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, "
    "Tensor? bias=None, float eps=1e-05)",
    _layer_norm,
)
rms_norm = _register(
    "rms_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, float? eps=None)",
    _rms_norm,
)
group_norm = _register(
    "group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, "
    'float eps=1e-05, str activation="none")',
    _group_norm,
)
