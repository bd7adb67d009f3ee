"""Runs a function on placeholders, and records the calls that it makes. Nothing is computed."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mps_ops.codegen.operations import STORED_AS
from mps_ops.fusion.calls import (
    Call,
    Ref,
    Role,
    autocast_dtype,
    float_node,
    is_ours,
    name_of,
    node_for,
)
from mps_ops.fusion.graph.nodes import Node, Unfusable
from mps_ops.fusion.lowering import Lowering
from mps_ops.fusion.lowering.rules import Options
from mps_ops.fusion.placeholders import (
    KEPT_FROM_A_TRACE,
    DependsOnData,
    Number,
    Placeholder,
    Untraceable,
    is_number,
)
from mps_ops.fusion.trees import leaves, mapped
from mps_ops.runtime import private_torch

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
_DRAWS = """rand normal uniform bernoulli dropout multinomial poisson exponential geometric cauchy
    gamma binomial gumbel rrelu""".split()
_GIVES_VIEWS = {"T", "mT", "H", "mH", "real", "imag", "data"}


def set_modes(grad: bool, autocast: torch.dtype | None) -> None:
    torch.set_grad_enabled(grad)
    torch.set_autocast_enabled("mps", autocast is not None)
    if autocast is not None:
        torch.set_autocast_dtype("mps", autocast)


def modes() -> tuple[bool, torch.dtype | None]:
    return torch.is_grad_enabled(), autocast_dtype()


class Tracer(TorchFunctionMode):
    def __init__(self, options: Options, known: Sequence[Any], *, allows_stock: bool) -> None:
        """`known` are the function's inputs. Any other real tensor becomes a constant."""
        super().__init__()
        self.calls: list[Call] = []
        self.inputs = [Ref(slot) for slot in range(len(known))]
        self.constants: list[Tensor] = []
        self.reads_sizes = self.reads_floats = self.changes_modes = False
        self._options, self._allows_stock = options, allows_stock
        self._refs = {id(each): ref for each, ref in zip(known, self.inputs, strict=True)}
        self._folded: dict[int, Tensor] = {}  # made during the trace, out of no input
        self._slot_count = len(known)
        self._modes = modes()
        self._sees_functions = torch.is_grad_enabled() and private_torch.forward_grad_is_enabled()
        self._fake_mode: Any = None

    def placeholder_for(self, value: Any, ref: Ref) -> Any:
        if isinstance(value, Tensor):
            return Placeholder.like(value, self, ref, value.device, value.requires_grad)
        return Number(self, ref, value) if type(value) is float else value

    def ref_of(self, value: Any) -> Ref:
        if type(value) in (Placeholder, Number):
            if value.tracer is not self:
                raise RuntimeError(KEPT_FROM_A_TRACE)
            return value.ref  # type: ignore[no-any-return]
        if id(value) not in self._refs:
            self._refs[id(value)] = self._new_ref()
            self.inputs.append(self._refs[id(value)])
            self.constants.append(value)
            if id(value) in self._folded:  # each call makes its own, which it may change or return
                role = Role.FUSABLE if is_ours(value) and value.dtype in STORED_AS else Role.PYTHON
                self._refs[id(value)] = self._record(Tensor.clone, (self.inputs[-1],), {}, role)
        return self._refs[id(value)]

    def calculate(self, function: Callable[..., Any], operands: Sequence[Any]) -> Number:
        values = [each.value if is_number(each) else each for each in operands]
        value = None if None in values else function(*values)
        if value is not None and type(value) is not float:
            raise Untraceable(f"its arithmetic on floats gives a {type(value).__name__}")
        return Number(self, self._record(function, operands, {}, Role.PYTHON), value)

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(function)
        if name == "__get__":
            name = function.__self__.__name__
            function, args = getattr, (args[0], name)
        if name in _READS_SIZES or name in _READS_THE_REST:
            self.reads_sizes |= name in _READS_SIZES
            return function(*args, **kwargs)
        if self._is_constant(name, args, kwargs):
            return self._fold(function, args, kwargs)
        if name in _READS_DATA:
            raise DependsOnData(f"{name.strip('_')}()")
        if name in ("__repr__", "__format__"):
            return f"traced tensor of {args[0].dtype}"
        if name == "__set__":
            raise Untraceable(f"it sets a tensor's .{function.__self__.__name__}")
        if function is getattr and name not in _GIVES_VIEWS:
            raise Untraceable(f"it reads a tensor's .{name}")
        if self._sees_functions and not private_torch.forward_grad_is_enabled():
            raise Untraceable("it calls an autograd.Function")
        self.note_modes()
        self.reads_sizes |= name == "squeeze"  # its result's rank follows from them
        return self._trace(function, args, kwargs)

    def _is_constant(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        values = leaves(_VALUES, (args, kwargs))
        is_fixed = all(id(each) in self._folded and id(each) not in self._refs for each in values)
        is_special = kwargs.get("requires_grad") or name in _CHANGES_MORE_THAN_VALUES
        return is_fixed and not is_special and not any(word in name for word in _DRAWS)

    def _fold(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """A table of positions, say. It is real, so the function may cache it."""
        result = function(*args, **kwargs)
        self._folded.update((id(each), each) for each in leaves(Tensor, result))
        return result

    def _require_no_twin(self, tensors: Sequence[Tensor]) -> None:
        """Each constant is cloned for itself, so an update of one would not reach a view of it."""
        for tensor in (each for each in tensors if id(each) in self._folded):
            others = (each for each in self._folded.values() if each is not tensor)
            if any(private_torch.shares_storage(tensor, each) for each in others):
                raise Untraceable("it updates a tensor that it has made, and has a view of")

    def note_modes(self) -> None:
        if modes() != self._modes:
            self._modes, self.changes_modes = modes(), True
            self._record(set_modes, self._modes, {}, Role.STOCK)

    def _trace(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name, tensors = name_of(function), leaves(Tensor, (args, kwargs))
        device = next((each.device for each in tensors if is_ours(each)), None)
        try:
            result = self._lowered(function, args, kwargs)
            role, reason = Role.FUSABLE, None
        except Unfusable as obstacle:
            if not self._allows_stock:
                raise Untraceable(f"{name}: {obstacle}") from None
            if name == "item" and tensors[0].is_floating_point():
                why = device and "it waits for the GPU"
                return Number(self, self._record(function, args, kwargs, Role.STOCK, why), None)
            result = self._on_fakes(function, args, kwargs)
            made = leaves(Tensor, result)
            is_a_view = made and all(map(private_torch.is_view, made)) and not name.endswith("_")
            computes = (device is not None or any(map(is_ours, made))) and not is_a_view
            role, reason = Role.STOCK, str(obstacle) if computes else None

        ref = self._record(function, args, kwargs, role, reason)
        if self.calls[-1].may_change_tensors:
            self._require_no_twin(tensors[:1])
        is_cut_off = name == "detach" or name.endswith("_like") or name.startswith("new_")
        requires_grad = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        return self._placeholders(result, ref, device, requires_grad and not is_cut_off)

    def _lowered(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The call on its own, for the sake of its results' shapes."""
        tensors = leaves(Tensor, (args, kwargs))
        if not any(map(is_ours, tensors)):
            raise Unfusable("it makes a tensor out of none on the GPU")
        nodes = {id(each): node_for(each) for each in tensors}
        given = mapped(_VALUES, lambda each: nodes.get(id(each)) or float_node(), (args, kwargs))
        return Lowering(self._options, autocast_dtype()).call(function, *given)

    def _on_fakes(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Only stock knows what shapes it gives."""
        name = name_of(function)
        fakes: dict[int, Tensor] = {}
        if name == "item":
            raise DependsOnData(".item()")
        if name in _CHANGES_MORE_THAN_VALUES:
            raise Untraceable(f"{name} changes a tensor's shape, or its place in autograd")

        def fake(value: Any) -> Any:
            if is_number(value):
                return 1.0 if value.value is None else float(value)
            blank = torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device=value.device
            )
            return fakes.setdefault(id(value), blank)

        self._fake_mode = self._fake_mode or private_torch.new_fake_mode()
        try:
            with self._fake_mode:
                args, kwargs = mapped(_VALUES, fake, (args, kwargs))
                result = function(*args, **kwargs)
        except Exception as error:
            raise Untraceable(f"the result of {name} cannot be foreseen: {error}") from None
        return result

    def _placeholders(self, result: Any, ref: Ref, device: Any, requires_grad: bool) -> Any:
        if isinstance(result, Node | Tensor):
            return Placeholder.like(
                result, self, ref, getattr(result, "device", device), requires_grad
            )
        if not isinstance(result, tuple | list):
            if result is not None:
                self.reads_sizes = True
            return result
        self.reads_sizes |= any(
            word in self.calls[-1].name for word in ("split", "unbind", "chunk")
        )
        items = [
            self._placeholders(
                each,
                self._record(operator.getitem, (ref, index), {}, Role.PYTHON),
                device,
                requires_grad,
            )
            for index, each in enumerate(result)
        ]
        return type(result)(items)

    def _record(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        role: Role,
        reason: Any = None,
    ) -> Ref:
        args, kwargs = mapped(_VALUES, self.ref_of, (tuple(args), kwargs))
        self.calls.append(Call(function, tuple(args), kwargs, self._new_ref(), role, reason))
        return self.calls[-1].result

    def _new_ref(self) -> Ref:
        self._slot_count += 1
        return Ref(self._slot_count - 1)
