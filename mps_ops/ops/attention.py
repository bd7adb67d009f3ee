"""The operator scaled_dot_product_attention.

A planner never sees a float's value. So the public operator checks its floats and deals with
dropout, and then calls the private one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.compiler.ir.attention import AttentionPass
from mps_ops.compiler.ir.nodes import Node, Scalar, Unfusable
from mps_ops.compiler.lowering import attention as rules
from mps_ops.compiler.lowering.context import Context
from mps_ops.compiler.lowering.rules import lowers_operators, operator_checks
from mps_ops.families.attention import reference
from mps_ops.families.attention.args import LABEL, AttentionArgs
from mps_ops.families.attention.geometry import Attention
from mps_ops.families.attention.planner import plan_attention
from mps_ops.families.attention.problem import Pass
from mps_ops.ops.gradients import KeptResults
from mps_ops.ops.operator import LOWER_PRECISION, OPERATORS, Operator, fast_call
from mps_ops.registry.selection import PLANNERS
from mps_ops.runtime import private_torch, stock_kernels, tracing
from mps_ops.runtime.causes import Cause
from mps_ops.runtime.plan import Plan
from mps_ops.runtime.tensor_meta import TensorMeta, dense_strides

_PUBLIC = (
    f"{LABEL}(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0, "
    "bool is_causal=False, float? scale=None, bool enable_gqa=False, int? window=None, "
    "float? softcap=None, Tensor? sinks=None, Tensor? kv_length=None) -> Tensor"
)
# These are the fields of AttentionArgs, and one more.
_PRIVATE = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? sinks, Tensor? length, "
    "bool is_causal, int? window, float? scale, float? softcap, bool enable_gqa"
)
_FIELDS = len(AttentionArgs._fields)
_QUERY_MAJOR = 3, 1, 2, 0  # (B, H, L, D) lies as (B, L, H, D), ready for the output projection


def _checked(*values: Any) -> AttentionArgs:
    args = AttentionArgs(*values[:_FIELDS])
    args.check(enable_gqa=values[_FIELDS])
    return args


def _strides(index: int, shape: Sequence[int], *values: object) -> tuple[int, ...]:
    if index or len(shape) != 4:
        return dense_strides(shape)
    batch, queries, heads, column = dense_strides([shape[axis] for axis in (0, 2, 1, 3)])
    return batch, heads, queries, column


def _planner(count: int) -> Callable[..., None]:
    def plan_forward(plan: Plan, *values: Any) -> None:
        args = AttentionArgs(*values[count:-1])
        plan_attention(plan, Attention(Pass.FORWARD, args, values[:count], is_training=count > 1))

    return plan_forward


def _lower_private(context: Context, *values: Any) -> Node:
    args = AttentionArgs(*values[:_FIELDS])
    order = _QUERY_MAJOR if max(operand.rank for operand in args[:3]) == 4 else None
    return rules.lower(context, args, values[_FIELDS], order)


_for_training = Operator(
    schema=f"_attention_for_training({_PRIVATE}) -> (Tensor, Tensor)",
    label="attention",
    shapes=lambda *values: [(args := _checked(*values)).out_shape, args.row_shape(2)],
    dtypes=lambda query, *_: [query.dtype, torch.float32],
    strides=_strides,
    reference=lambda *values: reference.with_logsumexp(AttentionArgs(*values[:_FIELDS])),
    planner=_planner(2),
).register()

_attention = Operator(
    schema=f"_attention({_PRIVATE}) -> Tensor",
    label="attention",
    shapes=lambda *values: [_checked(*values).out_shape],
    strides=_strides,
    reference=lambda *values: reference.attention(AttentionArgs(*values[:_FIELDS])),
    planner=_planner(1),
    autocast=LOWER_PRECISION,
    lower=_lower_private,
    saving=KeptResults(_for_training),
).register()
_call = fast_call(_attention)


def _backward_pass(*values: Any) -> tuple[AttentionPass, list[Any]]:
    args, (*upstream, name) = _checked(*values), values[_FIELDS + 1 :]
    return AttentionPass.of(Pass(name), args, is_training=True), [*args.tensors.values(), *upstream]


def _backward_results(*values: Any) -> list[TensorMeta]:
    primitive, operands = _backward_pass(*values)
    return primitive.meta(*(TensorMeta.of(x) if isinstance(x, Tensor) else x for x in operands))


def _backward_reference(*values: Any) -> Tensor:
    primitive, operands = _backward_pass(*values)
    return primitive.reference(*operands)[0]


def _plan_backward(plan: Plan, first: TensorMeta, *values: Any) -> None:
    primitive, operands = _backward_pass(*values)
    others = [plan.allocate(meta.shape, meta.dtype) for meta in primitive.meta(*operands)[1:]]
    primitive.plan(plan, operands, [first, *others], None)


# For the tuner and the benchmarks: runs one backward pass, and returns its first result.
Operator(
    schema=f"_attention_grad({_PRIVATE}, Tensor out_grad, Tensor logsumexp, Tensor deltas, "
    "str which) -> Tensor",
    label="attention_grad",
    shapes=lambda *values: [_backward_results(*values)[0].shape],
    dtypes=lambda *values: [_backward_results(*values)[0].dtype],
    reference=_backward_reference,
    planner=_plan_backward,
).register()


def _from_public(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
    window: int | None = None,
    softcap: Any = None,
    sinks: Any = None,
    kv_length: Any = None,
) -> tuple[tuple[Any, ...], Any]:
    """Returns the private operator's arguments, and dropout_p."""
    if isinstance(softcap, int | float) and not 0 < softcap < torch.inf:
        raise ValueError(f"{LABEL}: softcap must be positive and finite, but is {softcap}")
    tensors = query, key, value, attn_mask, sinks, kv_length
    return (*tensors, is_causal, window, scale, softcap, enable_gqa), dropout_p


def _public_kernel(*args: Any, **kwargs: Any) -> Tensor:
    values, dropout_p = _from_public(*args, **kwargs)
    return _with_dropout(values, dropout_p) if dropout_p else _call(*values)


def _with_dropout(values: Sequence[Any], dropout_p: float) -> Tensor:
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"{LABEL}: dropout_p must be from 0 to 1, but is {dropout_p}")
    device = values[0].device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        cast = [x.to(dtype) if getattr(x, "dtype", None) in METAL_TYPES else x for x in values]
        with torch.autocast(device, enabled=False):
            return _with_dropout(cast, dropout_p)
    args = _checked(*values)
    if device == "mps" and type(args.query) in (Tensor, torch.nn.Parameter):  # and so not traced
        tracing.report_fallback("attention", "our kernels have no dropout")
    with stock_kernels.caused_by(Cause.UNSUPPORTED):
        out = reference.attention(args, dropout_p)
        return out.new_empty_strided(out.shape, _strides(0, out.shape)).copy_(out)


def _lower_public(context: Context, *args: Any, **kwargs: Any) -> Node:
    with operator_checks():
        values, dropout_p = _from_public(*args, **kwargs)
    if isinstance(dropout_p, Scalar) or dropout_p:
        raise Unfusable("it may draw random numbers", Cause.NO_RULE)
    return _lower_private(context, *values)


_library = torch.library.Library("mps_ops", "FRAGMENT")
_library.define(_PUBLIC)
_library.impl(LABEL, private_torch.hidden_from_dynamo(_public_kernel), "CompositeImplicitAutograd")
_public = getattr(torch.ops.mps_ops, LABEL).default
lowers_operators(_public)(_lower_public)
PLANNERS[LABEL] = lambda plan, *args: OPERATORS["_attention"].plan(plan, *_from_public(*args)[0])


def scaled_dot_product_attention(*args: Any) -> Tensor:
    """Takes all of the public operator's arguments, and goes around it if nothing records it."""
    is_recorded = torch.compiler.is_compiling() or torch.overrides.has_torch_function(args)
    return _public(*args) if is_recorded else _public_kernel(*args)
