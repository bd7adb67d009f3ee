"""Differentiates an eager operator through its lowering, so that each gradient is written once."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mps_ops.compiler.compiled import Compiled, as_gradients_of
from mps_ops.compiler.ir import autodiff, layouts, nodes, traversal
from mps_ops.compiler.ir.nodes import Input, Node, Unfusable
from mps_ops.compiler.lowering.activations import FORMULAS
from mps_ops.compiler.lowering.context import Context
from mps_ops.compiler.lowering.rules import RULES, Options
from mps_ops.ops.sum import with_sum_kernel
from mps_ops.runtime import private_torch
from mps_ops.runtime.bounded import Bounded
from mps_ops.runtime.tensor_meta import TensorMeta, dense_strides, is_channels_last

_PIECEWISE_LINEAR = ("none", "relu", "relu6")  # whose slopes can be read off the output
_GRAPHS_KEPT = 1024


@dataclass(frozen=True)
class Bilinear:
    """Describes activation(f(first, second) + addends), where f is linear in each argument.

    Backward then needs each factor only for the other's gradient, and no addend. Any other
    operator saves all of its tensors, and works out the rest again.
    """

    # This takes the operator's arguments, and returns its result and the pre-activation.
    with_preactivation: Callable[..., tuple[Tensor, Tensor]] | None = None
    activation_at: int | None = None  # among the arguments
    prefers_aten_until_tuned: Callable[..., bool] = lambda *args: False  # it sees no tensor
    # The positions of a packed weight's parts. They are saved, and neither cast nor differentiated.
    frozen: frozenset[int] = frozenset()


class KeptResults(NamedTuple):
    """Describes an operator that lowers to one kernel call, whose results backward reads."""

    with_further_results: Callable[..., tuple[Tensor, Tensor]]  # it takes the same arguments


Saving = Bilinear | KeptResults | None


class _Layout(tuple[Any, Any, torch.dtype]):
    """Stands for a tensor among a call's arguments: its shape, its strides and its dtype."""


class _Operand(NamedTuple):
    position: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_wanted: bool


class _Call(NamedTuple):
    """Holds all that backward must know of a call, but for the values of its tensors."""

    name: str
    arguments: tuple[object, ...]  # with None for each tensor, and "none" for a saved activation
    operands: tuple[_Operand, ...]
    activation: str
    is_bilinear: bool
    prefer_aten_until_tuned: bool
    keeps_results: bool = False


_graphs: Bounded[object, Compiled] = Bounded(_GRAPHS_KEPT)


class _Recorded(torch.autograd.Function):
    """It returns whatever else it keeps too, so that double backward passes through that."""

    @staticmethod
    def forward(ctx: Any, op: private_torch.OpOverload, saving: Saving, *args: Any) -> Any:
        # This is on the hot path, so it leaves to backward all that it can.
        bilinear = saving if type(saving) is Bilinear else None
        arguments, saved, needs = [*args], [], ctx.needs_input_grad
        for position, value in enumerate(args):
            if isinstance(value, Tensor):
                is_saved = not bilinear or (
                    needs[3 - position] if position < 2 else position in bilinear.frozen
                )
                saved.append(value if is_saved else None)
                arguments[position] = _Layout((value.shape, value.stride(), value.dtype))
            elif type(value) is list:  # which the caller may change
                arguments[position] = tuple(value)
        ctx.call = op, saving, arguments
        ctx.materialize_grads = False

        activation = args[bilinear.activation_at] if bilinear and bilinear.activation_at else "none"
        guard = private_torch.below_autograd()  # which acts for as long as it lives
        try:
            if type(saving) is KeptResults:
                results = saving.with_further_results(*args)
                ctx.to_save = *results, *saved
                return results
            if bilinear and bilinear.with_preactivation and activation not in _PIECEWISE_LINEAR:
                results = bilinear.with_preactivation(*args)
                ctx.to_save = results[1], *saved
                return results
            out = op(*args)
            ctx.to_save = None if activation == "none" else out, *saved
            return out
        finally:
            del guard

    @staticmethod
    @private_torch.hidden_from_dynamo
    def backward(
        ctx: Any, grad: Tensor | None, direct: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        op, saving, args = ctx.call
        call = _described(op, saving, args, ctx.needs_input_grad[2:])
        found: list[Tensor | None] = [None] * len(call.arguments)
        if grad is not None or direct is not None:
            grads = _backward(call, [grad, direct, *ctx.saved_tensors])
            for operand, own in zip(_wanted(call), grads, strict=True):
                found[operand.position] = own
        return None, None, *found


_apply = private_torch.bare_apply(_Recorded)


def recorded(op: private_torch.OpOverload, saving: Saving, args: Sequence[object]) -> Tensor:
    """Calls the operator, and records it for autograd."""
    results = _apply(op, saving, *args)
    return results[0] if type(results) is tuple else results  # type: ignore[no-any-return]


def _described(
    op: private_torch.OpOverload, saving: Saving, args: Sequence[Any], needs: Sequence[bool]
) -> _Call:
    bilinear = saving if type(saving) is Bilinear else None
    arguments, operands, activation = list(args), [], "none"
    for position, value in enumerate(args):
        if type(value) is _Layout:
            operands.append(_Operand(position, *value, needs[position]))
            arguments[position] = None
    if bilinear and bilinear.activation_at:
        activation, arguments[bilinear.activation_at] = args[bilinear.activation_at], "none"
    flags = bilinear is not None, bool(bilinear and bilinear.prefers_aten_until_tuned(*args))
    return _Call(
        op.__name__,
        tuple(arguments),
        tuple(operands),
        activation,
        *flags,
        type(saving) is KeptResults,
    )


def _wanted(call: _Call) -> list[_Operand]:
    return [operand for operand in call.operands if operand.is_wanted]


def _backward(call: _Call, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    """Takes the gradients of both outputs, what was kept of those, and the saved operands."""
    present = [tensor for tensor in tensors if tensor is not None]
    if private_torch.is_mapped(present):
        return _compiled(call, tensors).on_aten(present)
    if not private_torch.may_be_traced(present):
        return _run(call, tensors)
    sizes: list[int] = []
    text = json.dumps(call, default=lambda value: _encoded(value, sizes))
    if torch.is_grad_enabled():
        compiled = _compiled(_decoded(text, map(int, sizes)), tensors)
        return compiled.on_aten(present, why="its second derivative is being traced")
    found: list[Tensor] = torch.ops.mps_ops._backward(text, sizes, tensors)
    return found


def _run(call: _Call, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    compiled, present = _compiled(call, tensors), [t for t in tensors if t is not None]
    try:
        return compiled(present)
    except Unfusable as why:
        return compiled.on_aten(present, why=str(why))


def _compiled(call: _Call, tensors: Sequence[Tensor | None]) -> Compiled:
    # A hook may hand a saved tensor back in another layout.
    key = call, *[None if tensor is None else tensor.stride() for tensor in tensors]
    if (compiled := _graphs.get(key)) is None:
        inputs = [None if tensor is None else Input.like(tensor) for tensor in tensors]
        present = [node for node in inputs if node is not None]
        differentiate = _gradients_from_results if call.keeps_results else _gradients
        compiled = _graphs.put(key, Compiled(present, differentiate(call, *inputs)))
    return compiled


def _lowered(call: _Call, saved: Sequence[Node | None]) -> tuple[Any, list[Node]]:
    """Returns the call's result, and the operands whose gradients are wanted."""
    arguments, wanted = list(call.arguments), []
    for (position, shape, strides, dtype, is_wanted), own in zip(call.operands, saved, strict=True):
        arguments[position] = node = own or Input(tuple(shape), dtype, strides, ())
        wanted += [node] * is_wanted
    context = Context(Options(call.prefer_aten_until_tuned), autocast=None, records=True)
    op = getattr(torch.ops.mps_ops, call.name.partition(".")[0])
    return RULES[op](context, *arguments), wanted


def _gradients_from_results(call: _Call, *tensors: Node | None) -> list[Node]:
    result, wanted = _lowered(call, tensors[4:])
    results = [result, *result.outputs]
    seeds = {node: grad for node, grad in zip(results, tensors[:2], strict=True) if grad}
    grads = as_gradients_of(wanted, list(filter(None, autodiff.gradients(seeds, wanted))))
    kept = zip(results, filter(None, tensors[2:4]), strict=True)
    copies = traversal.rebuilt(
        grads, {x: nodes.stored_as(own, strides=x.strides) for x, own in kept}
    )
    return [copies[grad] for grad in grads]


def _gradients(
    call: _Call, grad: Node | None, direct: Node | None, point: Node | None, *saved: Node | None
) -> list[Node]:
    """`direct` is the gradient that reaches the pre-activation without the activation."""
    result, wanted = _lowered(call, saved)
    if grad and point:
        (grad,) = autodiff.gradients({FORMULAS[call.activation](point): grad}, [point])
    seed = grad + direct if grad and direct else grad or direct
    assert seed is not None
    if point:  # so that a convolution reads it as it lies
        seed = nodes.stored_as(seed, point.dtype, point.strides)
    grads = [found for found in autodiff.gradients({result: seed}, wanted) if found]
    if not call.is_bilinear:
        return as_gradients_of(wanted, grads)
    # An addend takes the incoming gradient as it is, and a factor what its vjp has laid out.
    grads = list(map(with_sum_kernel, grads))
    own_grads = [found for found in grads if found.sources]
    models = [nodes.copy(found, result.dtype) for found in own_grads]
    finished = dict(zip(own_grads, as_gradients_of(models, own_grads), strict=True))
    return [finished.get(found, found) for found in grads]


# Inductor, AOTAutograd and make_fx record backward as one operator. They may store their graph, so
# it gets the call as JSON, with the symbolic sizes beside it.


def _encoded(value: Any, sizes: list[int]) -> dict[str, str]:
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    sizes.append(value)
    return {}


def _decoded(text: str, sizes: Iterator[int]) -> _Call:
    def restored(value: Any) -> Any:
        if isinstance(value, dict):
            return getattr(torch, value["dtype"]) if value else next(sizes)
        return tuple(map(restored, value)) if isinstance(value, list) else value

    call = _Call(*restored(json.loads(text)))
    return call._replace(operands=tuple(_Operand(*operand) for operand in call.operands))


def _declared_strides(operand: _Operand) -> tuple[int, ...]:
    """Returns the layout that a gradient usually comes in, by a rule that symbolic sizes allow."""
    if len(operand.shape) == 2 and operand.strides[0] < operand.strides[1]:
        return dense_strides(operand.shape[::-1])[::-1]
    meta = TensorMeta(0, torch.device("mps"), operand.dtype, operand.shape, operand.strides)
    return dense_strides(operand.shape, is_channels_last(meta))


def _fake(text: str, sizes: Sequence[int], tensors: Sequence[Tensor | None]) -> list[Tensor]:
    model = next(tensor for tensor in tensors if tensor is not None)
    return [
        model.new_empty_strided(operand.shape, _declared_strides(operand), dtype=operand.dtype)
        for operand in _wanted(_decoded(text, iter(sizes)))
    ]


@private_torch.hidden_from_dynamo
def _real(text: str, sizes: Sequence[int], tensors: Sequence[Tensor | None]) -> list[Tensor]:
    call, taken = _decoded(text, iter(sizes)), [tensor for tensor in tensors if tensor is not None]
    given = len(taken)
    with torch.no_grad(), private_torch.below_autograd():
        for operand, grad in zip(_wanted(call), _run(call, tensors), strict=True):
            shape, strides = operand.shape, _declared_strides(operand)
            is_shared = any(private_torch.shares_storage(grad, other) for other in taken)
            if is_shared or not layouts.same_layout(shape, strides, grad.stride()):
                grad = grad.new_empty_strided(shape, strides).copy_(grad)
            taken.append(grad.as_strided(shape, strides))
    return taken[given:]


_library = torch.library.Library("mps_ops", "FRAGMENT")
_library.define("_backward(str call, SymInt[] sizes, Tensor?[] tensors) -> Tensor[]")
_library.impl("_backward", _real, "CompositeExplicitAutograd")
_library.impl("_backward", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("mps_ops::_backward", _fake, lib=_library)
