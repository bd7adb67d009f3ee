"""Holds every private name of torch's that we use, so that an upgrade breaks only this file."""

import contextlib
import functools
import inspect
import logging
import operator
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import is_grad_enabled, is_inference_mode_enabled
from torch._C._dynamo import eval_frame, guards
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as _dispatch_modes

from mps_ops.runtime.tensor_meta import PLAIN_TENSORS

Function = TypeVar("Function", bound=Callable[..., object])
_AUTOGRAD = torch.DispatchKey.AutogradFunctionality
OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
nn_functions = torch._C._nn
jit_is_tracing: Callable[[], bool] = torch._C._is_tracing
saved_tensor_hooks: Callable[[bool], Any] = torch._C._autograd._top_saved_tensors_default_hooks
without_function_modes = torch._C.DisableTorchFunction
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
without_top_function_mode = torch.overrides._pop_mode_temporarily
_function_modes = torch.overrides._get_current_function_mode_stack
_function_mode_count = torch._C._len_torch_function_stack
dispatch_mode_count: Callable[[], int] = torch._C._len_torch_dispatch_stack
no_torch_function = torch._C._disabled_torch_function_impl
without_torch_function = torch._C.DisableTorchFunctionSubclass
version_of = operator.attrgetter("_version")
_is_batched: Callable[[torch.Tensor], bool] = torch._C._functorch.is_legacy_batchedtensor
shares_storage: Callable[[torch.Tensor, torch.Tensor], bool] = vars(torch._C)["_is_alias_of"]

# This also skips the tracking of views, or autograd would forbid writing to one that ATen returns.
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
_immediately_below_autograd = torch._C._AutoDispatchBelowAutograd
any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad
_functorch_is_active = torch._C._are_functorch_transforms_active
storage_id: Callable[[torch.Tensor], int] = vars(torch._C)["_storage_id"]
is_transformed: Callable[[torch.Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor
unwrap_if_dead = torch._C._functorch.unwrap_if_dead  # a tensor that has outlived its transform
increment_versions = torch._C._increment_version  # which passes over inference tensors
# These builtins tell what transform_is_active() does.
TRANSFORM_READERS = _functorch_is_active, functools.partial(getattr, forward_ad, "_current_level")


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Returns `apply` without its Python wrapper. Give it no tensor that is_transformed()."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)  # type: ignore[no-any-return]


def transform_is_active() -> bool:
    """Says whether torch.func or forward mode is at work. Both go on under no_grad."""
    return forward_ad._current_level >= 0 or _functorch_is_active()


def is_mapped(tensors: Sequence[torch.Tensor]) -> bool:
    """Says whether a backward pass on these tensors runs under a transform, or under batching."""
    return transform_is_active() or any(map(_is_batched, tensors))


def is_plain_eager() -> bool:
    """Says whether autograd alone stands between a call on `mps` tensors and its kernel."""
    return not (
        forward_ad._current_level >= 0
        or _functorch_is_active()
        or _function_mode_count()
        or dispatch_mode_count()
        or torch.is_autocast_enabled("mps")
        or torch._C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD)
        or jit_is_tracing()
    )


def may_be_traced(tensors: Sequence[torch.Tensor]) -> bool:
    """Says whether a dispatch mode or a tensor subclass will see the operators that we call."""
    has_subclass = any(type(tensor) not in PLAIN_TENSORS for tensor in tensors)
    if has_subclass or not dispatch_mode_count():
        return has_subclass
    return not all(getattr(mode, "only_watches", False) for mode in _dispatch_modes())


def is_active(kind: type[TorchDispatchMode]) -> bool:
    return any(isinstance(mode, kind) for mode in _dispatch_modes())


def call_mps_kernel(op: OpOverload, *args: object, **kwargs: object) -> object:
    """Calls the operator's kernel for `mps`, past any dispatch mode."""
    return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.MPS), *args, **kwargs)


def last_node_number() -> int:
    """Returns the sequence number of the autograd node that this thread made last."""
    return torch._C._autograd._get_sequence_nr() - 1


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def transform_depth_change(name: str) -> int:
    """Returns 1 for a call in Dynamo's graph that enters a transform, and -1 at its end."""
    enters = name.endswith(("_increment_nesting", "_enter_dual_level"))
    return enters - name.endswith(("_decrement_nesting", "_exit_dual_level"))


def modes_intervene() -> bool:
    """Says whether a transform or a torch function mode, such as a default device, is active."""
    return forward_ad._current_level >= 0 or _functorch_is_active() or _function_mode_count() > 0


def intervening_mode() -> str | None:
    """Names what must see each of a function's calls, and so rules out a replay."""
    if transform_is_active():
        return "torch.func or forward-mode AD is active"
    others = (mode for mode in _function_modes() if type(mode) is not DeviceContext)
    return next((f"a {type(mode).__name__} is active" for mode in others), None)


def default_device() -> torch.device | None:
    return torch.get_default_device() if _function_mode_count() else None


def without_dispatch_key(name: str) -> Callable[[], AbstractContextManager[None]]:
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name))
    return lambda: torch._C._ExcludeDispatchKeyGuard(keys)


def bare_call(op: OpOverload) -> Callable[..., Any]:
    """Returns the operator without the Python frame of OpOverload.__call__."""
    return op._op


def fast_call(
    op: OpOverload, with_grad_enabled: Callable[..., Any] | None = None
) -> Callable[..., torch.Tensor]:
    """Returns a call that skips our Python autograd kernel when no derivative can be wanted."""
    bare = op._op

    def call(*args: object) -> Any:
        if is_dynamo_compiling():
            return op(*args)
        if is_grad_enabled():
            return (with_grad_enabled or op)(*args)
        if is_inference_mode_enabled() or forward_ad._current_level >= 0 or _functorch_is_active():
            return bare(*args)
        # The guard acts for as long as it lives. A `with` would add a tenth to the whole call.
        guard = _immediately_below_autograd()
        try:
            return bare(*args)
        finally:
            del guard

    return call


def arguments_of(op: OpOverload) -> list[torch.Argument]:
    return list(op._schema.arguments)


def written_arguments(op: OpOverload) -> list[int]:
    """Returns the positions of the arguments that the schema marks as `Tensor(a!)`."""
    aliases = (argument.alias_info for argument in op._schema.arguments)
    return [index for index, alias in enumerate(aliases) if alias and alias.is_write]


@functools.cache
def writes_operands(op: OpOverload | OpOverloadPacket) -> bool:
    """Says whether a schema of the operator writes to a tensor, other than through `out=`."""
    if isinstance(op, OpOverloadPacket):
        return any(writes_operands(getattr(op, name)) for name in op.overloads())
    if not torch._C._dispatch_has_kernel(op.name()):
        return False  # it is one of TorchScript's, such as the sort of a list
    written = (op._schema.arguments[position] for position in written_arguments(op))
    return any(not argument.is_out for argument in written)


def result_count(op: OpOverload) -> int:
    return len(op._schema.returns)


def returns_list(op: OpOverload) -> bool:
    return any(result.type.kind() == "ListType" for result in op._schema.returns)


def argument_defaults(op: OpOverload) -> tuple[object, ...]:
    return tuple(argument.default_value for argument in op._schema.arguments)


def bind_arguments(
    op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
) -> list[object]:
    """Returns all of a call's arguments in the schema's order, with its defaults filled in."""
    parameters = [
        inspect.Parameter(
            argument.name,
            inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=argument.default_value if argument.has_default_value() else inspect._empty,
        )
        for argument in op._schema.arguments
    ]
    bound = inspect.Signature(parameters).bind(*args, **kwargs)
    bound.apply_defaults()
    return list(bound.args)


def hidden_from_dynamo(function: Function) -> Function:
    """Keeps torch.compile out of a callback, without the seconds it takes to import Dynamo."""
    frames: Any = eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@functools.cache
def names_under_autocast(key: str = "AutocastMPS") -> set[str]:
    """Returns the names of the operators that autocast acts on."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return {name.partition("::")[2].partition(".")[0] for name in registered}


def tensor_without_data(
    kind: type[torch.Tensor], shape: Sequence[int], strides: Sequence[int] | None, **options: Any
) -> Any:
    return torch.Tensor._make_wrapper_subclass(kind, shape, strides, **options)


def with_data_of(tensor: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Moves the new data into the tensor, as a module does for a parameter, if it can."""
    if tensor.is_inference() != new.is_inference():
        return new
    if not torch._has_compatible_shallow_copy_type(tensor, new):
        return new
    tensor.data = new
    return tensor


def new_fake_mode() -> Any:
    """Returns a FakeTensorMode. The first call imports much of torch.compile."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode()


@contextlib.contextmanager
def fake_errors_unlogged() -> Iterator[None]:
    """A fake mode logs a traceback for each call that it refuses, even one that is handled."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


def example_value(node: torch.fx.Node) -> Any:
    """Returns what Dynamo saw at the node, with fake tensors and symbolic sizes."""
    return node.meta.get("example_value")


def module_stack(node: torch.fx.Node) -> list[tuple[str, object]]:
    """Returns the path and the class of each module that the node is in, outermost first."""
    return list(node.meta.get("nn_module_stack", {}).values())


def symbols_in(number: torch.SymInt) -> set[object]:
    return set(number.node.expr.free_symbols)


def checkpointed_graph(module: torch.fx.GraphModule, node: torch.fx.Node) -> Any:
    """Returns the graph that the node runs under torch.utils.checkpoint with no context_fn."""
    if getattr(node.target, "__name__", "") != "tag_activation_checkpoint":
        return None
    body: Any = node.args[0]
    graph = getattr(module, body.target)
    return None if "_checkpoint_context_fn" in graph.meta else graph


def hint_of(number: torch.SymInt | torch.SymBool) -> int | None:
    """Returns the value in the traced call, or None if it depends on data. It adds no guard."""
    hint: int | None = number.node.hint
    return hint


def likeness_check(values: Sequence[object]) -> Callable[..., bool] | None:
    """Returns Dynamo's C++ test of whether other tensors have these types, dtypes, devices, sizes,
    strides and requires_grad. It returns None unless all the values are tensors."""
    if not all(isinstance(value, torch.Tensor) for value in values):
        return None
    kind: Any = guards.TensorGuards
    check: Callable[..., bool] = kind(
        *values, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return check


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


MEMBER_TABLES = "_parameters", "_buffers", "_modules"
HOOK_TABLES = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
GLOBAL_HOOKS = vars(torch.nn.modules.module)
GLOBAL_HOOK_TABLES = tuple(f"_global{name}" for name in HOOK_TABLES)
MODULE_CALL_STEPS = "_compiled_call_impl", "_call_impl"
module_call = torch.nn.Module._wrapped_call_impl
module_inner_call = torch.nn.Module._call_impl

ASSERTIONS = torch._assert, torch._check
OPERATOR_NAMESPACES = torch._ops._Ops, torch._ops._OpNamespace, type(torch._VF)
_OPERATOR_MODULES = {f"torch._C._{name}" for name in ("nn", "special", "linalg", "fft")}


def is_operator(value: object) -> bool:
    """Says whether a torch function mode sees each call of it."""
    if type(value) is types.BuiltinFunctionType:
        is_torchs = value.__qualname__.startswith("_VariableFunctionsClass.")
        return is_torchs or value.__module__ in _OPERATOR_MODULES
    return issubclass(type(value), OpOverload | OpOverloadPacket)


class DispatchMode(TorchDispatchMode):
    """Unlike its parent, it does not take seconds to import Dynamo at its first use."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def unshare_members(module: torch.nn.Module) -> None:
    """Gives a shallow copy of a module its own tables of members."""
    vars(module).update({name: dict(vars(module)[name]) for name in MEMBER_TABLES})


def checkpoint_frame(pack_hook: Any) -> tuple[object | None, bool]:
    """Returns the checkpoint that has set this saved-tensor hook, and whether it is recomputing."""
    hook = inspect.unwrap(pack_hook)
    if getattr(hook, "__module__", None) != "torch.utils.checkpoint":
        return None, False
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), True
    return cells["frame"].cell_contents, False


def padding_for_pad(layer: torch.nn.Conv1d | torch.nn.Conv2d) -> list[int]:
    """Returns the layer's padding, in the order of F.pad."""
    return layer._reversed_padding_repeated_twice


def output_padding_for(
    layer: torch.nn.ConvTranspose2d, input: torch.Tensor, output_size: list[int] | None
) -> list[int]:
    window: Any = layer.stride, layer.padding, layer.kernel_size, 2, layer.dilation
    return layer._output_padding(input, output_size, *window)
