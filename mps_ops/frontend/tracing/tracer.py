"""Runs a function on placeholders, and records the calls that it makes. Nothing is computed."""

import contextlib
import operator
import types
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mps_ops.codegen.operations import STORED_AS
from mps_ops.compiler.ir.nodes import Node, Unfusable, float_node
from mps_ops.compiler.lowering import Lowering
from mps_ops.compiler.lowering.rules import Options
from mps_ops.compiler.trees import leaves, mapped
from mps_ops.frontend.calls import Call, Ref, Role, autocast_dtype, is_ours, name_of, node_for
from mps_ops.frontend.tracing.placeholders import (
    KEPT_FROM_A_TRACE,
    DependsOnData,
    Number,
    Placeholder,
    Traced,
    Untraceable,
    is_number,
    state_of,
)
from mps_ops.frontend.tracing.proxy import Args, Kwargs, Proxy
from mps_ops.runtime import private_torch
from mps_ops.runtime.causes import Cause
from mps_ops.runtime.tensor_meta import PLAIN_TENSORS

Function = Callable[..., object]

_VALUES = (Tensor, Number)
_READS_SIZES = """shape size stride numel nelement nbytes __len__ is_contiguous dim_order
    is_same_size""".split()
_READS_THE_REST = """dtype device ndim dim ndimension layout requires_grad is_floating_point
    is_complex itemsize element_size is_mps is_cpu is_cuda is_meta is_sparse is_nested is_quantized
    get_device result_type __hash__ _set_grad_enabled""".split()
_READS_DATA = """__bool__ __int__ __index__ __float__ __contains__ is_nonzero equal allclose tolist
    numpy __array__""".split()
_CHANGES_MORE_THAN_VALUES = """squeeze_ unsqueeze_ transpose_ swapaxes_ swapdims_ t_ resize_
    resize_as_ as_strided_ set_ requires_grad_ detach_ register_hook retain_grad backward""".split()
_GIVES_VIEWS = {"T", "mT", "H", "mH", "real", "imag", "data"}


def set_modes(grad: bool, autocast: torch.dtype | None) -> None:
    torch.set_grad_enabled(grad)
    torch.set_autocast_enabled("mps", autocast is not None)
    if autocast is not None:
        torch.set_autocast_dtype("mps", autocast)


def modes() -> tuple[bool, torch.dtype | None]:
    return torch.is_grad_enabled(), autocast_dtype()


class _NotConstant(Exception):
    pass


class _OnlyConstants(private_torch.DispatchMode):
    """Stops a call before it draws random numbers, or runs an operator from outside ATen."""

    def __torch_dispatch__(
        self, op: Any, kinds: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags:
            raise _NotConstant
        return op(*args, **kwargs or {})


class Tracer(TorchFunctionMode):
    watches_attributes = True  # that a user may have set on a tensor

    def __init__(self, options: Options, leaves: Sequence[object]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.state_tensors: list[Tensor] = []  # read by the function, but not arguments
        self.constants: list[Tensor] = []
        self.reads_sizes = self.reads_floats = self.changes_modes = self.formats_a_tensor = False
        self._options, self._leaves = options, leaves
        self._given = [Ref(slot) for slot in range(len(leaves))]
        self._constant_refs: list[Ref] = []
        self._placeholders_by_id: dict[int, Placeholder] = {}
        self._refs: dict[int, Ref] = {}  # of the constants' clones
        self._folded: dict[int, Tensor] = {}  # made during the trace from no input
        self._slot_count = len(leaves)
        self._first_modes = self._modes = modes()
        self._fake_mode: AbstractContextManager[object] | None = None

    def close(self) -> None:
        """Drops the real tensors, which the cycles with placeholders would otherwise keep alive."""
        self._leaves, self.state_tensors, self._folded = (), [], {}

    @property
    def inputs(self) -> list[Ref]:
        return [*self._given, *self._constant_refs]

    @property
    def modes_have_changed(self) -> bool:
        return modes() != self._first_modes

    def paused(self) -> AbstractContextManager[object]:
        return private_torch.without_top_function_mode()

    def arguments(self) -> list[object]:
        return list(map(self._placeholder_for, self._leaves, self._given))

    def state_tensor(self, tensor: Tensor) -> Placeholder:
        """Adds an input, even for a tensor that the function already has under another name."""
        self._given.append(self._new_ref())
        self.state_tensors.append(tensor)
        with private_torch.without_function_modes():
            return self._tensor_placeholder(tensor, self._given[-1])

    def _placeholder_for(self, value: object, ref: Ref) -> object:
        if type(value) is float:
            return Number(Traced(self, ref, float, value))
        return self._tensor_placeholder(value, ref) if isinstance(value, Tensor) else value

    def _tensor_placeholder(self, value: Tensor, ref: Ref) -> Placeholder:
        if type(value) not in PLAIN_TENSORS:
            raise Untraceable(f"a tensor is a {type(value).__name__}")
        if id(value) not in self._placeholders_by_id:  # so that `x is y` holds as it would
            state = Traced(self, ref, type(value))
            made = Placeholder.like(value, state, value.device, value.requires_grad)
            self._placeholders_by_id[id(value)] = made
        return self._placeholders_by_id[id(value)]

    def ref_of(self, value: Any) -> Ref:
        if type(value) in (Placeholder, Number):
            if state_of(value).tracer is not self:
                raise RuntimeError(KEPT_FROM_A_TRACE)
            return state_of(value).ref
        if id(value) not in self._folded:
            raise Untraceable("it has a tensor whose origin we did not see")
        if id(value) not in self._refs:  # Each replay clones it, as it may change or return it.
            self._constant_refs.append(self._new_ref())
            self.constants.append(value)
            role = Role.FUSABLE if is_ours(value) and value.dtype in STORED_AS else Role.PYTHON
            self._refs[id(value)] = self._record(Tensor.clone, self._constant_refs[-1:], {}, role)
        return self._refs[id(value)]

    def calculate(self, function: Function, operands: Sequence[object]) -> Number:
        values = [state_of(term).value if is_number(term) else term for term in operands]
        value = None if None in values else function(*values)
        if value is not None and type(value) is not float:
            raise Untraceable(f"its arithmetic on floats gives a {type(value).__name__}")
        return Number(Traced(self, self._record(function, operands, {}, Role.PYTHON), float, value))

    def __torch_function__(
        self, function: Any, kinds: object, args: Sequence[Any] = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs, name = kwargs or {}, name_of(function)
        if name == "__get__":
            name = function.__self__.__name__
            function, args = getattr, (args[0], name)
        if name in _READS_SIZES or name in _READS_THE_REST:
            self.reads_sizes |= name in _READS_SIZES
            return function(*args, **kwargs)
        if leaves((Proxy, types.FunctionType, types.MethodType), (args, kwargs)):
            raise Untraceable(f"it gives {name} an object that we cannot record")
        if self._is_constant(name, args, kwargs):
            with contextlib.suppress(_NotConstant):
                return self._fold(function, args, kwargs)
        if name in _READS_DATA:
            raise DependsOnData(f"{name.strip('_')}()")
        if name in ("__repr__", "__format__"):
            if self._options.require_full_fusion:
                raise Untraceable("it formats a tensor")
            self.formats_a_tensor = True
            return f"traced tensor of {args[0].dtype}"
        if function is getattr and name not in _GIVES_VIEWS:
            raise Untraceable(f"it reads a tensor's .{name}")
        self.note_modes()
        # The sizes decide the rank of a squeeze, and the strides whether there is a copy.
        self.reads_sizes |= name in ("squeeze", "contiguous") or "memory_format" in kwargs
        return self._trace(function, args, kwargs)

    def _is_constant(self, name: str, args: Args, kwargs: Kwargs) -> bool:
        value_ids = map(id, leaves(_VALUES, (args, kwargs)))
        is_fixed = all(key in self._folded and key not in self._refs for key in value_ids)
        is_special = kwargs.get("requires_grad") or name in _CHANGES_MORE_THAN_VALUES
        return is_fixed and not is_special

    def _fold(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        """Runs a call that depends on no input. The result is real, so user code may cache it."""
        with _OnlyConstants():
            result = function(*args, **kwargs)
        self._folded.update((id(tensor), tensor) for tensor in leaves(Tensor, result))
        return result

    def _require_no_alias(self, tensors: Sequence[Tensor]) -> None:
        """Rejects an in-place update of an aliased constant, since each is cloned separately."""
        for tensor in (given for given in tensors if id(given) in self._folded):
            others = (other for other in self._folded.values() if other is not tensor)
            if any(private_torch.shares_storage(tensor, other) for other in others):
                raise Untraceable("it updates a tensor that it has made, and has a view of")

    def note_modes(self) -> None:
        if modes() != self._modes:
            self._modes, self.changes_modes = modes(), True
            self._record(set_modes, self._modes, {}, Role.ATEN)

    def _trace(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        name, tensors = name_of(function), leaves(Tensor, (args, kwargs))
        device = next((tensor.device for tensor in tensors if is_ours(tensor)), None)
        try:
            result = self._lowered(function, args, kwargs)
            role, reason, cause = Role.FUSABLE, None, Cause.NO_RULE
        except Unfusable as unsupported_reason:
            cause = unsupported_reason.cause
            # An internal error is recorded, so that it is reported only if ATen accepts the call.
            if self._options.require_full_fusion and cause is not Cause.INTERNAL_ERROR:
                raise Untraceable(f"{name}: {unsupported_reason}") from None
            if name == "item" and tensors[0].is_floating_point():
                why = "it waits for the GPU" if device else None
                ref = self._record(function, args, kwargs, Role.ATEN, why)
                return Number(Traced(self, ref, float))
            result = self._on_fakes(function, args, kwargs)
            made = leaves(Tensor, result)
            is_a_view = made and all(map(private_torch.is_view, made)) and not name.endswith("_")
            computes = (device is not None or any(map(is_ours, made))) and not is_a_view
            is_reported = computes or cause is Cause.INTERNAL_ERROR
            role, reason = Role.ATEN, str(unsupported_reason) if is_reported else None

        ref = self._record(function, args, kwargs, role, reason, cause)
        if self.calls[-1].may_change_tensors:
            self._require_no_alias(tensors[:1])
        is_cut_off = name == "detach" or name.endswith("_like") or name.startswith("new_")
        requires_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if type(result) is not Placeholder:
            return self._placeholders(result, ref, device, requires_grad and not is_cut_off)
        if requires_grad and not result.requires_grad:
            return self._placeholders(result, ref, device, requires_grad)
        state_of(result).ref = ref  # as in `x.float() is x`
        return result

    def _lowered(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        """Lowers the call alone to find its results' shapes. The result may be an argument."""
        tensors = leaves(Tensor, (args, kwargs))
        if not any(map(is_ours, tensors)):
            raise Unfusable("it makes a tensor out of none on the GPU")
        nodes = {id(tensor): node_for(tensor) for tensor in tensors}
        given = mapped(_VALUES, lambda leaf: nodes.get(id(leaf)) or float_node(), (args, kwargs))
        records = torch.is_grad_enabled() and any(
            given.requires_grad for given in self._placeholders_by_id.values()
        )
        result = Lowering(self._options, autocast_dtype(), records).call(function, *given)
        return next((tensor for tensor in tensors if nodes[id(tensor)] is result), result)

    def _on_fakes(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        """Runs an ATen call on fake tensors to find its results' shapes."""
        name = name_of(function)
        fakes: dict[int, Tensor] = {}
        if name == "item":
            raise DependsOnData(".item()")
        if name in _CHANGES_MORE_THAN_VALUES:
            raise Untraceable(f"{name} changes a tensor's shape, or its place in autograd")

        def fake(value: Any) -> Tensor | float:
            if is_number(value):
                return 1.0 if state_of(value).value is None else float(value)
            blank = torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device=value.device
            )
            return fakes.setdefault(id(value), blank)

        self._fake_mode = self._fake_mode or private_torch.new_fake_mode()
        try:
            with self._fake_mode, private_torch.fake_errors_unlogged():
                args, kwargs = mapped(_VALUES, fake, (args, kwargs))
                result = function(*args, **kwargs)
        except Exception as error:
            raise Untraceable(f"the result of {name} cannot be foreseen: {error}") from None
        return result

    def _placeholders(self, result: object, ref: Ref, device: Any, requires_grad: bool) -> object:
        if isinstance(result, Node | Tensor):
            device = getattr(result, "device", device)
            return Placeholder.like(result, Traced(self, ref, Tensor), device, requires_grad)
        if not isinstance(result, tuple | list):
            self.reads_sizes |= result is not None
            return result
        name = self.calls[-1].name
        self.reads_sizes |= any(word in name for word in ("split", "unbind", "chunk"))
        items = []
        for index, item in enumerate(result):
            item_ref = self._record(operator.getitem, (ref, index), {}, Role.PYTHON)
            items.append(self._placeholders(item, item_ref, device, requires_grad))
        return type(result)(items)

    def _record(
        self,
        function: Function,
        args: Args,
        kwargs: Kwargs,
        role: Role,
        reason: str | None = None,
        cause: Cause = Cause.NO_RULE,
    ) -> Ref:
        args, kwargs = mapped(_VALUES, self.ref_of, (tuple(args), kwargs))
        self.calls.append(Call(function, tuple(args), kwargs, self._new_ref(), role, reason, cause))
        return self.calls[-1].result

    def _new_ref(self) -> Ref:
        self._slot_count += 1
        return Ref(self._slot_count - 1)
