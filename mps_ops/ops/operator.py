"""Registers an operator with every part of torch's dispatcher."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.families.checks import require_metal_type
from mps_ops.registry.selection import PLANNERS
from mps_ops.runtime import dispatch, private_torch, tracing
from mps_ops.runtime.plan import Plan, Unsupported, require_small_indices
from mps_ops.runtime.tensor_meta import TensorMeta, dense_strides

OPERATORS: dict[str, "Operator"] = {}

_library = torch.library.Library("mps_ops", "FRAGMENT")


@dataclass(frozen=True)
class Operator:
    """Results are dense, whichever kernel computes them."""

    schema: str
    label: str  # its name in traces and errors
    shapes: Callable[..., Sequence[Sequence[int]]]  # of the results; raises on bad arguments
    reference: Callable[..., Any]  # in ATen
    planner: Callable[..., None]  # (plan, *results, *arguments)
    differentiable: Callable[..., Any]  # the call, recorded for autograd
    autocasts: bool = False
    autocasts_like: str | None = None  # an ATen operator, which autocast may run in float32
    dtypes: Callable[..., Sequence[torch.dtype]] | None = None  # by default, the first argument's
    channels_last: Callable[..., bool] = lambda *args: False  # whether the results are

    def register(self) -> private_torch.OpOverload:
        OPERATORS[self.schema.partition("(")[0]] = self
        PLANNERS[self.schema.partition("(")[0]] = self.plan
        op = dispatch.define(self.schema)
        defaults = private_torch.argument_defaults(op)

        def with_defaults(kernel: Callable[..., Any]) -> Callable[..., Any]:
            """The dispatcher drops trailing arguments that equal their defaults."""
            return private_torch.hidden_from_dynamo(
                lambda *args: kernel(*args, *defaults[len(args) :])
            )

        fallback = dispatch.define_fallback(
            f"_aten_{self.schema}", with_defaults(_untracked(self._dense_reference))
        )
        dispatch.implement(op, self.plan, label=self.label, fallback=fallback)
        off_mps = _untracked(self._aten_kernel("the tensors are not strided"))  # or CPU or CUDA
        _library.impl(op, with_defaults(off_mps), "CompositeExplicitAutograd")
        batched = self._aten_kernel("torch.vmap is active")
        _library.impl(op, with_defaults(batched), "FuncTorchBatched")
        torch.library.register_fake(op, with_defaults(self._fake), lib=_library)
        # torch.library's register_autograd would make jvp return zeros, and register_autocast
        # would pin one dtype.
        _library.impl(op, with_defaults(self._autograd_kernel(op)), "Autograd")
        for device in ("mps", "cpu", "cuda") if self.autocasts or self.autocasts_like else ():
            key = f"Autocast{device.upper()}"
            if self.autocasts or self.autocasts_like in private_torch.names_under_autocast(key):
                _library.impl(op, _autocast_kernel(op, device, key, widens=not self.autocasts), key)
        return op

    def plan(self, plan: Plan, *args: Any) -> list[TensorMeta]:
        layouts = self._layouts(args)
        require_metal_type(args[0].dtype)
        if unsupported_reason := plan.device.unsupported_reason():
            raise Unsupported(unsupported_reason)
        results = [plan.allocate(*each) for each in layouts]
        if any(each.numel for each in results):
            require_small_indices(
                *results, *(each for each in args if isinstance(each, TensorMeta))
            )
            self.planner(plan, *results, *args)
        return results

    def fall_back(self, reason: str, *args: Any) -> Any:
        self.shapes(*args)
        if args[0].is_mps:
            tracing.report_fallback(self.label, reason)
        return self._dense_reference(*args)

    def _layouts(self, args: Sequence[Any]) -> list[tuple[Any, torch.dtype, tuple[int, ...]]]:
        shapes = self.shapes(*args)
        dtypes = self.dtypes(*args) if self.dtypes else [args[0].dtype] * len(shapes)
        return [
            (shape, dtype, self._strides(shape, args))
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ]

    def _strides(self, shape: Sequence[int], args: Sequence[Any]) -> tuple[int, ...]:
        """For the real kernel, the fake one and the fallback alike."""
        return dense_strides(shape, len(shape) > 2 and self.channels_last(*args))

    def _dense_reference(self, *args: Any) -> Any:
        """As from the kernel, each result is a tensor of its own, and no view."""
        taken = list(args)

        def laid_out(result: torch.Tensor) -> torch.Tensor:
            if result.layout != torch.strided:
                return result
            strides = self._strides(result.shape, args)
            is_shared = private_torch.is_view(result) or any(result is other for other in taken)
            taken.append(result)
            if is_shared or result.stride() != strides:
                return result.new_empty_strided(result.shape, strides).copy_(result)
            return result

        results = self.reference(*args)
        return tuple(map(laid_out, results)) if isinstance(results, tuple) else laid_out(results)

    def _aten_kernel(self, reason: str) -> Callable[..., Any]:
        return lambda *args: self.fall_back(reason, *args)

    def _fake(self, *args: Any) -> Any:
        results = tuple(
            args[0].new_empty_strided(shape, strides, dtype=dtype)
            for shape, dtype, strides in self._layouts(args)
        )
        return results if len(results) > 1 else results[0]

    def _autograd_kernel(self, op: private_torch.OpOverload) -> Callable[..., Any]:
        call = private_torch.bare_call(op)

        def kernel(*args: Any) -> Any:
            if private_torch.transform_is_active():
                return self.fall_back("torch.func or forward-mode AD is active", *args)
            if torch.is_grad_enabled() and private_torch.any_requires_grad(*args):
                if args[0].is_complex():
                    return self.fall_back("we have no complex gradients", *args)
                self.shapes(*args)
                return self.differentiable(*args)
            with private_torch.below_autograd():
                return call(*args)

        return kernel


def _untracked(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """ATen often returns a view of a temporary. Untracked, that is a plain tensor."""

    def run(*args: Any) -> Any:
        with private_torch.below_autograd():
            return kernel(*args)

    return run


def _autocast_kernel(
    op: private_torch.OpOverload, device: str, key: str, widens: bool
) -> Callable[..., Any]:
    without_autocast = private_torch.without_dispatch_key(key)

    def cast(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.device.type != device:
            return value
        dtype = torch.float32 if widens else torch.get_autocast_dtype(device)
        return value.to(dtype) if value.dtype in METAL_TYPES else value

    @private_torch.hidden_from_dynamo
    def kernel(*args: Any) -> Any:
        with without_autocast():
            return op(*map(cast, args))

    return kernel
