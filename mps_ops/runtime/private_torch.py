"""Every private name of torch's that the product uses, so that an upgrade breaks one file."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import is_grad_enabled, is_inference_mode_enabled
from torch._C._dynamo import eval_frame, guards
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree

Function = TypeVar("Function", bound=Callable[..., Any])
OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
nn_functions = torch._C._nn
flatten, unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
jit_is_tracing: Callable[[], bool] = torch._C._is_tracing
forward_grad_is_enabled: Callable[[], bool] = torch._C._is_fwd_grad_enabled  # not in a Function
no_torch_function = torch._C._disabled_torch_function_impl
is_batched: Callable[[torch.Tensor], bool] = torch._C._functorch.is_legacy_batchedtensor
shares_storage: Callable[[torch.Tensor, torch.Tensor], bool] = vars(torch._C)["_is_alias_of"]

# And below the tracking of views: if stock returns one, autograd would forbid writing to it.
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
_immediately_below_autograd = torch._C._AutoDispatchBelowAutograd
any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad
_functorch_is_active = torch._C._are_functorch_transforms_active


def transform_is_active() -> bool:
    """Whether torch.func or forward mode is at work. Both go on under no_grad."""
    return forward_ad._current_level >= 0 or _functorch_is_active()


def without_dispatch_key(name: str) -> Callable[[], AbstractContextManager[None]]:
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name))
    return lambda: torch._C._ExcludeDispatchKeyGuard(keys)


def bare_call(op: OpOverload) -> Callable[..., Any]:
    """The operator without the Python frame of OpOverload.__call__."""
    return op._op


def fast_call(op: OpOverload) -> Callable[..., torch.Tensor]:
    """The operator, skipping our Python autograd kernel when no derivative can be wanted."""
    bare = op._op

    def call(*args: Any) -> Any:
        if is_grad_enabled() or is_dynamo_compiling():
            return op(*args)
        if is_inference_mode_enabled() or forward_ad._current_level >= 0 or _functorch_is_active():
            return bare(*args)
        # It acts from its making to its end. `with` would add a tenth to the whole call.
        guard = _immediately_below_autograd()
        try:
            return bare(*args)
        finally:
            del guard

    return call


def argument_types(op: OpOverload) -> list[Any]:
    return [argument.real_type for argument in op._schema.arguments]


def returns_list(op: OpOverload) -> bool:
    return any(result.type.kind() == "ListType" for result in op._schema.returns)


def argument_defaults(op: OpOverload) -> tuple[Any, ...]:
    return tuple(argument.default_value for argument in op._schema.arguments)


def hidden_from_dynamo(function: Function) -> Function:
    """Keeps torch.compile out of a callback, without the seconds it takes to import Dynamo."""
    frames: Any = eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@functools.cache
def names_under_autocast(key: str = "AutocastMPS") -> set[str]:
    """The operators that autocast acts on."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return {name.partition("::")[2].partition(".")[0] for name in registered}


def tensor_without_data(kind: type[torch.Tensor], shape: Any, strides: Any, **options: Any) -> Any:
    return torch.Tensor._make_wrapper_subclass(kind, shape, strides, **options)


def new_fake_mode() -> Any:
    """The first use imports much of torch.compile."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode()


def example_value(node: torch.fx.Node) -> Any:
    """What Dynamo saw there, with fake tensors and symbolic sizes."""
    return node.meta.get("example_value")


def checkpointed_graph(module: torch.fx.GraphModule, node: torch.fx.Node) -> Any:
    """What the node runs under torch.utils.checkpoint, if it does so with no context_fn."""
    if getattr(node.target, "__name__", "") != "tag_activation_checkpoint":
        return None
    body: Any = node.args[0]
    graph = getattr(module, body.target)
    return None if "_checkpoint_context_fn" in graph.meta else graph


def hint_of(number: torch.SymInt | torch.SymBool) -> int | None:
    """Its value in the traced call, without a guard on it. None if that depends on data."""
    hint: int | None = number.node.hint
    return hint


def likeness_check(values: Sequence[Any]) -> Callable[..., bool] | None:
    """Dynamo's guard, in C++: whether other tensors have these types, dtypes, devices, sizes,
    strides and requires_grad. None unless all the values are tensors."""
    if not all(isinstance(each, torch.Tensor) for each in values):
        return None
    kind: Any = guards.TensorGuards
    check: Callable[..., bool] = kind(
        *values, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return check


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def hook_tables(module: torch.nn.Module) -> list[dict[int, Any]]:
    return [
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    ]


def global_hook_tables() -> list[dict[int, Any]]:
    names = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
    return [getattr(torch.nn.modules.module, f"_global_{name}") for name in names]


def member_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    return [module._parameters, module._buffers, module._modules]


MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))


def padding_for_pad(layer: torch.nn.Conv1d | torch.nn.Conv2d) -> list[int]:
    """The layer's padding, in the order of F.pad."""
    return layer._reversed_padding_repeated_twice


def output_padding_for(
    layer: torch.nn.ConvTranspose2d, input: torch.Tensor, output_size: list[int] | None
) -> list[int]:
    window: Any = layer.stride, layer.padding, layer.kernel_size, 2, layer.dilation
    return layer._output_padding(input, output_size, *window)
