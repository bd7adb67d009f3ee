"""Registers an operator with every part of torch's dispatcher."""

import functools
import itertools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.compiler.lowering.rules import lowers_operators
from mps_ops.families.checks import Operand, require_metal_type
from mps_ops.ops.gradients import Bilinear, Saving, recorded
from mps_ops.registry.selection import PLANNERS
from mps_ops.runtime import dispatch, private_torch, stock_kernels, tracing
from mps_ops.runtime.causes import Cause
from mps_ops.runtime.plan import Plan, Unsupported, mapped, require_small_indices
from mps_ops.runtime.tensor_meta import TensorMeta, dense_strides

OPERATORS: dict[str, "Operator"] = {}
LOWER_PRECISION = "lower precision"  # the autocast policy of matmuls and convolutions

Results = Tensor | tuple[Tensor, ...] | None
Implementation = Callable[..., Results]
_PLAIN_ARGUMENTS = {type(None), bool, int, float, str}

_library = torch.library.Library("mps_ops", "FRAGMENT")


@dataclass(frozen=True)
class Operator:
    """Declares one operator. Its results are dense, whichever kernel computes them."""

    schema: str
    label: str  # its name in traces and errors
    shapes: Callable[..., Sequence[Sequence[int]]]  # of the results; raises on bad arguments
    reference: Callable[..., Any]  # in ATen
    planner: Callable[..., None]  # (plan, *results, *arguments)
    # This is LOWER_PRECISION, or the name of an ATen operator that autocast may run in float32.
    autocast: str | None = None
    # The kernels take these dtypes, by argument name. By default, the first tensor is floating.
    input_dtypes: Mapping[str, Container[torch.dtype]] = field(default_factory=dict)
    # These ints stay out of the plan's key. Each function maps the arguments to inclusive bounds.
    runtime_ints: Mapping[str, Callable[..., tuple[int, int]]] = field(default_factory=dict)
    dtypes: Callable[..., Sequence[torch.dtype]] | None = None  # by default, the first tensor's
    # This takes (context, *arguments), with nodes for tensors. It serves fusion, and the gradient.
    lower: Callable[..., object] | None = None
    saving: Saving = None  # for backward, which otherwise works all out again from the arguments
    # This takes (which result, its shape, *arguments). The real kernel, the fake and the fallback
    # all follow it.
    strides: Callable[..., tuple[int, ...]] = lambda index, shape, *args: dense_strides(shape)

    @functools.cached_property
    def mutates(self) -> list[int]:
        """Returns the positions of the arguments that the schema marks as `Tensor(a!)`."""
        return private_torch.written_arguments(self._op)

    @property
    def frozen(self) -> frozenset[int]:
        return self.saving.frozen if isinstance(self.saving, Bilinear) else frozenset()

    @functools.cached_property
    def _op(self) -> private_torch.OpOverload:
        return dispatch.define(self.schema)

    @functools.cached_property
    def _positions(self) -> dict[str, int]:
        arguments = private_torch.arguments_of(self._op)
        return {argument.name: position for position, argument in enumerate(arguments)}

    def register(self) -> private_torch.OpOverload:
        OPERATORS[self.schema.partition("(")[0]] = self
        PLANNERS[self.schema.partition("(")[0]] = self.plan
        op = self._op
        defaults = private_torch.argument_defaults(op)

        def with_defaults(kernel: Implementation) -> Implementation:
            """The dispatcher drops trailing arguments that equal their defaults."""
            return private_torch.hidden_from_dynamo(
                lambda *args: kernel(*args, *defaults[len(args) :])
            )

        fallback = dispatch.define_fallback(
            f"_aten_{self.schema}", with_defaults(_untracked(self._dense_reference))
        )
        dispatch.implement(
            op, self.plan, label=self.label, fallback=fallback, runtime_ints=self.runtime_ints
        )
        off_mps = _untracked(self._aten_kernel("the tensors are not strided"))  # or CPU or CUDA
        _library.impl(op, with_defaults(off_mps), "CompositeExplicitAutograd")
        batched = self._aten_kernel("torch.vmap is active")
        _library.impl(op, with_defaults(batched), "FuncTorchBatched")
        torch.library.register_fake(op, with_defaults(self._fake), lib=_library)
        # torch.library's register_autograd would make jvp return zeros, and register_autocast
        # would pin one dtype.
        _library.impl(op, with_defaults(self._autograd_kernel(op)), "Autograd")
        if self.mutates:
            _library.impl(op, with_defaults(self._versioning_kernel), "ADInplaceOrView")
        for device in ("mps", "cpu", "cuda") if self.autocast else ():
            key = f"Autocast{device.upper()}"
            if (
                self.autocast == LOWER_PRECISION
                or self.autocast in private_torch.names_under_autocast(key)
            ):
                _library.impl(op, self._autocast_kernel(device, key), key)
        if self.lower:
            lowers_operators(op)(self.lower)
        return op

    def plan(self, plan: Plan, *args: object) -> list[TensorMeta]:
        layouts = self._layouts(args)
        self._require_dtypes(args)
        if unsupported_reason := plan.device.unsupported_reason():
            raise Unsupported(unsupported_reason)
        written = _tensors_in([args[position] for position in self.mutates])
        if any(tensor.may_repeat_elements for tensor in written):
            raise Unsupported("it writes to a tensor whose elements may share memory")
        arguments: list[Any] = list(args)
        for name, bounds in self.runtime_ints.items():
            position = self._positions[name]
            arguments[position] = plan.bounded(
                arguments[position], *bounds(*args), f"{self.label}: {name}"
            )
        results = [plan.allocate(*layout) for layout in layouts]
        if any(tensor.numel for tensor in (*results, *written)):
            require_small_indices(*results, *_tensors_in(args))
            self.planner(plan, *results, *arguments)
        return results

    def _require_dtypes(self, args: Sequence[object]) -> None:
        if not self.input_dtypes:
            require_metal_type(_first_tensor(args).dtype)
        for name, dtypes in self.input_dtypes.items():
            for tensor in _tensors_in([args[self._positions[name]]]):
                if tensor.dtype not in dtypes:
                    raise Unsupported(f"we have no kernel for {name} in {tensor.dtype}")

    def _check_bounds(self, args: Sequence[Any]) -> None:
        """Does for the reference what csrc/replay.cpp does for a plan."""
        for name, bounds in self.runtime_ints.items():
            low, high = bounds(*args)
            if not low <= (value := args[self._positions[name]]) <= high:
                raise RuntimeError(
                    f"{self.label}: {name} must be from {low} to {high}, but is {value}"
                )

    def fall_back(self, reason: str, *args: object) -> Any:
        self.shapes(*args)
        if _first_tensor(args).is_mps:
            tracing.report_fallback(self.label, reason)
        with stock_kernels.caused_by(Cause.UNSUPPORTED):
            return self._dense_reference(*args)

    def _layouts(
        self, args: Sequence[object]
    ) -> list[tuple[Sequence[int], torch.dtype, tuple[int, ...]]]:
        shapes = self.shapes(*args)
        dtypes = self.dtypes(*args) if self.dtypes else [_first_tensor(args).dtype] * len(shapes)
        return [
            (shape, dtype, self.strides(index, shape, *args))
            for index, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True))
        ]

    def _dense_reference(self, *args: object) -> Results:
        """Runs the reference. Like the kernel's, each result is a tensor of its own and no view."""
        self._check_bounds(args)
        taken = list(args)

        def laid_out(index: int, result: Tensor) -> Tensor:
            if result.layout != torch.strided:
                return result
            strides = self.strides(index, result.shape, *args)
            is_shared = private_torch.is_view(result) or any(result is other for other in taken)
            taken.append(result)
            if is_shared or result.stride() != strides:
                return result.new_empty_strided(result.shape, strides).copy_(result)
            return result

        results = self.reference(*args)
        if results is None:
            return None
        if isinstance(results, tuple):
            return tuple(itertools.starmap(laid_out, enumerate(results)))
        return laid_out(0, results)

    def _aten_kernel(self, reason: str) -> Implementation:
        return lambda *args: self.fall_back(reason, *args)

    def _fake(self, *args: object) -> Results:
        results = tuple(
            _first_tensor(args).new_empty_strided(shape, strides, dtype=dtype)
            for shape, dtype, strides in self._layouts(args)
        )
        return results[0] if len(results) == 1 else results or None

    def _versioning_kernel(self, *args: object) -> Results:
        """Counts each write, so that autograd notices if a tensor that it saved has changed."""
        with private_torch.below_autograd():
            results: Results = self._op(*args)
        written = _tensors_in([args[position] for position in self.mutates])
        torch.autograd.graph.increment_version(
            [tensor for tensor in written if not tensor.is_inference()]
        )
        return results

    def _autograd_kernel(self, op: private_torch.OpOverload) -> Implementation:
        call = self._versioning_kernel if self.mutates else private_torch.bare_call(op)

        def kernel(*args: object) -> Any:
            if private_torch.transform_is_active():
                return self.fall_back("torch.func or forward-mode AD is active", *args)
            if torch.is_grad_enabled() and private_torch.any_requires_grad(*args):
                if reason := self._why_no_gradient(args):
                    return self.fall_back(reason, *args)
                return recorded(op, self.saving, args)
            with private_torch.below_autograd():
                return call(*args)

        return kernel

    def _why_no_gradient(self, args: Sequence[object]) -> str | None:
        if not self.lower or self.mutates or private_torch.result_count(self._op) != 1:
            return "we have no gradient for it"
        if _any_requires_grad(args, self.frozen):
            return "we have no gradient for a packed weight"
        for tensor in args:
            if isinstance(tensor, Tensor) and not (
                tensor.is_mps and tensor.layout == torch.strided
            ):
                return "the tensors are not strided"  # or on the CPU, where that is no fallback
        dtype = _first_tensor(args).dtype
        return None if dtype in METAL_TYPES else f"we have no gradient in {dtype}"

    def _autocast_kernel(self, device: str, key: str) -> Implementation:
        without_autocast = private_torch.without_dispatch_key(key)
        op, is_lowered = self._op, self.autocast == LOWER_PRECISION
        kept = {*self.mutates, *self.frozen}  # A write to a converted copy would be lost.
        allowed = {self._positions[name]: dtypes for name, dtypes in self.input_dtypes.items()}

        def cast(position: int, value: object) -> object:
            if not isinstance(value, Tensor) or value.device.type != device or position in kept:
                return value
            dtype = torch.get_autocast_dtype(device) if is_lowered else torch.float32
            is_cast = value.dtype in METAL_TYPES and dtype in allowed.get(position, METAL_TYPES)
            return value.to(dtype) if is_cast else value

        @private_torch.hidden_from_dynamo
        def kernel(*args: object) -> Any:
            with without_autocast():
                return op(*map(cast, range(len(args)), args))

        return kernel


def channels_last_if(test: Callable[..., bool]) -> Callable[..., tuple[int, ...]]:
    """Returns an Operator's `strides`, given a test of its arguments."""
    return lambda index, shape, *args: dense_strides(shape, len(shape) > 2 and test(*args))


def fast_call(op: private_torch.OpOverload) -> Callable[..., Tensor]:
    """Returns a call that goes around our autograd kernel, which is in Python, wherever it can."""
    operator = OPERATORS[op.name().partition("::")[2]]
    saving, frozen = operator.saving, operator.frozen

    def with_grad_enabled(*args: Any) -> Any:
        wanted = False
        for value in args:
            if (kind := type(value)) is Tensor or kind is Parameter:
                is_plain = value.is_mps and value.layout is torch.strided and not value.is_nested
                if not is_plain or private_torch.is_transformed(value):
                    return op(*args)
                wanted = wanted or value.requires_grad
            elif kind not in _PLAIN_ARGUMENTS and not _are_ints(value):
                return op(*args)
        if (
            wanted
            and getattr(args[0], "dtype", None) in METAL_TYPES
            and not (frozen and _any_requires_grad(args, frozen))
            and private_torch.is_plain_eager()
        ):
            return recorded(op, saving, args)
        return op(*args)

    return private_torch.fast_call(op, with_grad_enabled)


def _any_requires_grad(args: Sequence[Any], positions: Iterable[int]) -> bool:
    return private_torch.any_requires_grad(*map(args.__getitem__, positions))


def _are_ints(value: object) -> bool:
    return isinstance(value, list | tuple) and {int}.issuperset(map(type, value))


def _tensors_in(args: Sequence[object]) -> list[Any]:
    """Returns the real, fake or planned tensors among the arguments, and in their lists."""
    found: list[object] = []
    mapped(found.append, args)
    return [value for value in found if isinstance(value, Operand)]


def _first_tensor(args: Sequence[object]) -> Any:
    return args[0] if isinstance(args[0], Operand) else _tensors_in(args)[0]


def _untracked(kernel: Implementation) -> Implementation:
    """ATen often returns a view of a temporary. Without tracking, that is a plain tensor."""

    def run(*args: object) -> Results:
        with private_torch.below_autograd():
            return kernel(*args)

    return run
