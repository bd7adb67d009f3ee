"""The rule for scaled_dot_product_attention, which sees through repeated heads."""

import math

from mps_ops.compiler.ir import attention as primitive
from mps_ops.compiler.ir import nodes, shaping
from mps_ops.compiler.ir.matmul import floats_alike
from mps_ops.compiler.ir.nodes import Node, Scalar, Unfusable
from mps_ops.compiler.lowering.context import Context
from mps_ops.compiler.lowering.rules import lowers, operator_checks
from mps_ops.families.attention.args import AttentionArgs, heads_of
from mps_ops.families.attention.problem import LARGEST_HEAD
from mps_ops.runtime.causes import Cause
from mps_ops.runtime.runtime_values import CallFloat


def lower(
    context: Context, args: AttentionArgs, enable_gqa: bool, order: tuple[int, ...] | None = None
) -> Node:
    if any(isinstance(tensor, Scalar) for tensor in args.tensors.values()):
        raise Unfusable("one of its tensors is on the CPU")

    def cast(args: AttentionArgs) -> AttentionArgs:
        return args.with_tensors(map(context.autocast_operand, args.tensors.values()))

    with operator_checks():
        args.with_tensors(map(shaping.meta_of, cast(args).tensors.values())).check(enable_gqa)
    args = cast(without_repeated_heads(args))
    floats_alike(*args[:3])
    return primitive.attention(
        args._replace(scale=as_number(args.scale), softcap=as_number(args.softcap)),
        is_training=context.records,
        prefer_aten_until_tuned=context.options.prefer_aten_until_tuned,
        order=order,
    )


@lowers("nn.scaled_dot_product_attention", takes_context=True)
def _scaled_dot_product_attention(
    context: Context,
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Node | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Scalar | float | None = None,
    enable_gqa: bool = False,
) -> Node:
    if dropout_p:
        raise Unfusable("it draws random numbers", Cause.NO_RULE)
    if attn_mask and is_causal:
        raise Unfusable("it has both attn_mask and is_causal")
    if not has_supported_heads(query, value):
        raise Unfusable(f"we take heads of size 1 to {LARGEST_HEAD}")
    args = AttentionArgs(query, key, value, attn_mask, is_causal=bool(is_causal), scale=scale)
    return lower(context, args, enable_gqa)


def has_supported_heads(*operands: Node) -> bool:
    return all(operand.rank > 1 and 1 <= operand.shape[-1] <= LARGEST_HEAD for operand in operands)


def as_number(value: Scalar | float | None) -> float | CallFloat | None:
    if isinstance(value, Scalar):
        return value.value if value.position is None else CallFloat(value.position)
    return value if value is None else float(value)


def without_repeated_heads(args: AttentionArgs) -> AttentionArgs:
    """Undoes repeat_interleave or transformers' repeat_kv, if both key and value had one."""
    key, value = map(_before_repeating, args[1:3])
    if key and value and heads_of(key) == heads_of(value) and heads_of(args.query) == args.heads:
        return args._replace(key=key, value=value)
    return args


def _before_repeating(operand: Node) -> Node | None:
    spread = operand
    while isinstance(spread, nodes.Reshape) or nodes.is_plain_copy(spread):
        spread = spread.sources[0]
    if not isinstance(spread, nodes.StridedView) or spread.detaches or operand.rank < 3:
        return None
    (source,) = spread.sources
    kept = [axis_map.axis for axis_map in spread.axis_maps if axis_map.axis is not None]
    added = [axis for axis in range(spread.rank) if axis not in kept and spread.shape[axis] > 1]
    if len(added) != 1 or kept != sorted(kept) or not operand.numel:
        return None
    *batch, heads, rows, columns = operand.shape
    group = spread.shape[added[0]]
    repeats_heads = math.prod(spread.shape[added[0] + 1 :]) == rows * columns and heads % group == 0
    if not repeats_heads or source.numel * group != operand.numel:
        return None
    return shaping.reshape(source, (*batch, heads // group, rows, columns))
