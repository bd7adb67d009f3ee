"""layer_norm, rms_norm and group_norm as operators. The engine writes their kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mps_ops.compiler.compiled import Compiled, as_gradients_of
from mps_ops.compiler.ir import aten, autodiff, nodes
from mps_ops.compiler.ir.nodes import Input, Node, float_node
from mps_ops.compiler.lowering import norm_checks, norms
from mps_ops.compiler.scheduling.schedule import Schedule
from mps_ops.families.activations import ACTIVATIONS
from mps_ops.ops.operator import Operator
from mps_ops.runtime import private_torch
from mps_ops.runtime.plan import Plan
from mps_ops.runtime.tensor_meta import TensorMeta, dense_strides, is_channels_last


class Norm(NamedTuple):
    """A call of any of the three. Its tensors are Tensors, TensorMetas or nodes."""

    name: str
    input: Any
    weight: Any
    bias: Any
    sizes: Sequence[int]  # the normalized shape; or for group_norm, the number of groups
    eps: Any
    activation: str = "none"

    @property
    def tensors(self) -> list[Any]:
        return [each for each in (self.input, self.weight, self.bias) if each is not None]

    def on(self, tensors: Sequence[Any]) -> "Norm":
        remaining = iter(tensors)
        names = "input", "weight", "bias"
        return self._replace(
            **{name: next(remaining) for name in names if getattr(self, name) is not None}
        )

    def shape(self) -> Sequence[int]:
        """Raises on bad arguments."""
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
        """In the parameters' dtype, if that is wider."""
        dtype = functools.reduce(torch.promote_types, (each.dtype for each in self.tensors))
        name, input, weight, bias, sizes, eps, activation = self.on(
            [each.to(dtype) for each in self.tensors]
        )
        if name == "group_norm":
            result = ACTIVATIONS[activation].apply(
                torch.group_norm(input, sizes[0], weight, bias, eps)
            )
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

    def graph(self) -> tuple[list[Input], Node]:
        """Its eps is the call's one float."""
        inputs = [Input.like(each) for each in self.tensors]
        return inputs, self.on(inputs)._replace(
            eps=None if self.eps is None else float_node()
        ).lowered()

    def gradient_graph(self, grad: Any) -> tuple[list[Input], list[Node]]:
        """Each gradient is dense, the input's in the layout of the output."""
        inputs, output = self.graph()
        seed = Input.like(grad)
        found = [each for each in autodiff.gradients({output: seed}, inputs) if each is not None]
        models = [
            output,
            *(nodes.copy(each, strides=dense_strides(each.shape)) for each in inputs[1:]),
        ]
        pairs = zip(as_gradients_of(models, found), models, strict=True)
        return [*inputs, seed], [nodes.copy(each, strides=model.strides) for each, model in pairs]


def _plan_forward(plan: Plan, out: TensorMeta, norm: Norm) -> None:
    inputs, output = norm.graph()
    Schedule(inputs, [output]).plan(plan, norm.tensors, [out])


class _NormFunction(torch.autograd.Function):
    """It saves its inputs alone: the statistics cost nothing to find again."""

    @staticmethod
    def forward(ctx: Any, call: Callable[[], Tensor], settings: Norm, *tensors: Tensor) -> Tensor:
        ctx.settings = settings
        ctx.save_for_backward(*tensors)
        with private_torch.below_autograd():
            return call()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        norm = ctx.settings.on(ctx.saved_tensors)
        count = len(norm.tensors) if any(ctx.needs_input_grad[3:]) else 1
        grads = _GRADIENTS[count](grad, *norm[1:], norm.name)
        grads = [grads] if count == 1 else list(grads)
        return None, None, *grads, *[None] * (len(norm.tensors) - count)


def _register(schema: str, read: Callable[..., Norm]) -> private_torch.OpOverload:
    name = schema.partition("(")[0]

    def differentiable(*args: Any) -> Any:
        norm = read(*args)
        if not norm.input.is_mps:
            return operator.fall_back("", *args)
        settings = norm.on([True] * len(norm.tensors))
        return _NormFunction.apply(lambda: op(*args), settings, *norm.tensors)

    operator = Operator(
        schema=f"{schema} -> Tensor",
        label=name,
        shapes=lambda *args: [read(*args).shape()],
        channels_last=lambda *args: read(*args).is_channels_last(),
        reference=lambda *args: read(*args).reference(),
        planner=lambda plan, out, *args: _plan_forward(plan, out, read(*args)),
        differentiable=differentiable,
        autocast=name,
        lower=lambda context, *args, **named: read(*args, **named).lowered(),
    )
    op = operator.register()
    return op


def _layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Norm:
    return Norm("layer_norm", input, weight, bias, normalized_shape, eps)


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Norm:
    return Norm("rms_norm", input, weight, None, normalized_shape, eps)


def _group_norm(
    input: Any,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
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


def _register_gradients(count: int) -> private_torch.OpOverload:
    """Of the first `count` tensors that the norm has."""

    def read(grad: Any, *args: Any) -> Norm:
        return Norm(args[-1], *args[:-1])

    def picked(grads: Sequence[Any]) -> Any:
        return tuple(grads[:count]) if count > 1 else grads[0]

    def planner(plan: Plan, *args: Any) -> None:
        results, (grad, *rest) = args[:count], args[count:]
        norm = read(grad, *rest)
        inputs, outputs = norm.gradient_graph(grad)
        Schedule(inputs, outputs[:count]).plan(plan, [*norm.tensors, grad], results)

    def reference(grad: Tensor, *args: Any) -> Any:
        norm = read(grad, *args)
        inputs, outputs = norm.gradient_graph(grad)
        known: dict[Node, Tensor] = dict(zip(inputs, [*norm.tensors, grad], strict=True))
        return picked(aten.evaluate(outputs[:count], known, [norm.eps or 0.0], grad.device))

    def differentiable(grad: Tensor, *args: Any) -> Any:
        """For double backward, which is rare enough to be scheduled afresh."""
        norm = read(grad, *args)
        inputs, outputs = norm.gradient_graph(grad)
        return picked(Compiled(inputs, outputs[:count])([*norm.tensors, grad], [norm.eps or 0.0]))

    return Operator(
        schema=f"_norm_grads{count}(Tensor grad, Tensor input, Tensor? weight, Tensor? bias, "
        "SymInt[] sizes, float? eps, str activation, str name) "
        f"-> ({', '.join(['Tensor'] * count)})",
        label="norm_grad",
        shapes=lambda *args: [each.shape for each in read(*args).tensors[:count]],
        dtypes=lambda *args: [each.dtype for each in read(*args).tensors[:count]],
        channels_last=lambda *args: read(*args).is_channels_last(),
        reference=reference,
        planner=planner,
        differentiable=differentiable,
    ).register()


_GRADIENTS = {count: _register_gradients(count) for count in (1, 2, 3)}
