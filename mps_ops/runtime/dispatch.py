"""Joins a planner to the C++ executor, which calls it on each miss of the plan cache."""

from collections.abc import Callable, Sequence

import torch

from mps_ops import _C
from mps_ops.runtime import errors, kernels, private_torch, tracing
from mps_ops.runtime.device import required_device
from mps_ops.runtime.keys import KeyReader, kind_of
from mps_ops.runtime.native import NativePlan, native_allocation, native_launches
from mps_ops.runtime.plan import Plan, Unsupported
from mps_ops.runtime.tensor_meta import TensorMeta

Planner = Callable[
    ..., Sequence[TensorMeta]
]  # (plan, *arguments) to results, which it has allocated

_schemas: dict[private_torch.OpOverload, str] = {}
_library = torch.library.Library("mps_ops", "FRAGMENT")


def define(schema: str) -> private_torch.OpOverload:
    _C.define_operator(schema)
    op: private_torch.OpOverload = getattr(torch.ops.mps_ops, schema.partition("(")[0]).default
    _schemas[op] = schema
    return op


def _relay_to(aten: private_torch.OpOverload) -> private_torch.OpOverload:
    """Defines the operator through which the executor calls `ATen` and gets its exceptions."""
    relay = define(f"_relay{_schemas[aten]}")
    kernel = errors.keeping_errors(private_torch.bare_call(aten))
    _library.impl(relay, kernel, "CompositeImplicitAutograd")
    return relay


def implement(
    op: private_torch.OpOverload,
    planner: Planner,
    *,
    label: Callable[..., str],
    aten: private_torch.OpOverload,
) -> None:
    """`label` gives a call's name in a trace; `ATen` takes what the planner cannot."""
    signature = [kind_of(each) for each in private_torch.argument_types(op)]
    relay = _relay_to(aten)

    @private_torch.hidden_from_dynamo
    def plan_call(key: bytes) -> NativePlan:
        reader = KeyReader(key)
        arguments = [reader.read(kind) for kind in signature]
        plan = Plan(required_device(), reader.tensor_count, reader.override_id, kernels.is_usable)
        try:
            results = planner(plan, *arguments)
        except Unsupported as reason:
            note = tracing.fallback_note(label(*arguments), str(reason), reason.cause)
            return NativePlan(stock_operator=relay.name(), note=note)
        return NativePlan(
            [native_allocation(meta) for meta in plan.allocations],
            native_launches(plan, kernels.handle_of),
            [result.slot for result in results],
            note=tracing.launch_note(label(*arguments), plan.launches),
            returns_list=private_torch.returns_list(op),
        )

    _C.implement_operator(op.name(), signature, plan_call)
