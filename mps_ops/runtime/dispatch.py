"""Connects a planner to the C++ executor, which calls it on each miss of the plan cache."""

from collections.abc import Callable, Container

import torch

from mps_ops import _C
from mps_ops.runtime import errors, kernels, private_torch
from mps_ops.runtime.device import required_device
from mps_ops.runtime.keys import KeyReader, signature_of
from mps_ops.runtime.native import NativePlan, native_step
from mps_ops.runtime.plan import CallAten, Plan, Planner, Unsupported

_library = torch.library.Library("mps_ops", "FRAGMENT")


def define(schema: str) -> private_torch.OpOverload:
    _C.define_operator(schema)
    op: private_torch.OpOverload = getattr(torch.ops.mps_ops, schema.partition("(")[0]).default
    return op


def define_fallback(schema: str, function: Callable[..., object]) -> private_torch.OpOverload:
    """Defines an operator for CallAten. What `function` raises reaches the caller as it is."""
    op = define(schema)
    _library.impl(op, errors.keeping_errors(function), "CompositeImplicitAutograd")
    return op


def implement(
    op: private_torch.OpOverload,
    planner: Planner,
    *,
    label: str,
    fallback: private_torch.OpOverload | None = None,
    runtime_ints: Container[str] = (),
) -> None:
    """`fallback` takes the whole call if the planner raises Unsupported.

    The arguments that are named in `runtime_ints` reach the planner as CallInt.
    """
    signature = signature_of(op, runtime_ints)

    @private_torch.hidden_from_dynamo
    def plan_call(key: bytes) -> NativePlan:
        reader = KeyReader(key)
        arguments = [reader.read(kind) for kind in signature]
        plan = Plan(
            required_device(), reader.tensor_count, reader.override_id, kernels.is_usable, label
        )
        try:
            if reader.writes_overlap:
                raise Unsupported("it writes to a tensor that overlaps another argument")
            results = [result.slot for result in planner(plan, *arguments)]
        except Unsupported as why:
            if fallback is None:
                raise
            count = private_torch.result_count(op)
            results = [plan.next_slot + index for index in range(count)]
            plan.next_slot += count
            plan.steps = [CallAten(fallback, arguments, results, (), label, str(why), why.cause)]
        return NativePlan(
            [native_step(step, kernels.handle_of) for step in plan.steps_with_frees(results)],
            results,
            list(dict.fromkeys(plan.runtime_ints)),
            plan.next_slot,
            private_torch.returns_list(op),
        )

    _C.implement_operator(op.name(), signature, plan_call)
