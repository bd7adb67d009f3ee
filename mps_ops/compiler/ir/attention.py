"""The attention primitives: the forward pass, and one for each kernel of its gradient."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mps_ops.compiler.ir import layouts, nodes, shaping
from mps_ops.compiler.ir.memory import call_primitive
from mps_ops.compiler.ir.nodes import KernelCall, Node, Primitive, pointwise, stored_as
from mps_ops.families.attention import reference
from mps_ops.families.attention.args import AttentionArgs, heads_of
from mps_ops.families.attention.geometry import Attention
from mps_ops.families.attention.planner import plan_attention
from mps_ops.families.attention.problem import Pass
from mps_ops.families.gemm.epilogue_binding import EpilogueBinding
from mps_ops.runtime.plan import Plan
from mps_ops.runtime.runtime_values import CallFloat
from mps_ops.runtime.tensor_meta import TensorMeta, dense_strides


@dataclass(frozen=True)
class AttentionPass(Primitive):
    """Its operands are the tensors in `names`. Those of a gradient go on with an Upstream."""

    which: Pass
    names: tuple[str, ...]
    is_causal: bool
    window: int | None
    scale: float | CallFloat | None
    softcap: float | CallFloat | None
    is_training: bool  # whether the forward pass also returns the log-sum-exp
    prefer_aten_until_tuned: bool = False
    order: tuple[int, ...] | None = None  # of the output's axes, innermost first

    @classmethod
    def of(cls, which: Pass, args: AttentionArgs, **options: Any) -> "AttentionPass":
        return cls(which, tuple(args.tensors), *args[6:], **options)

    @property
    def name(self) -> str:
        return "attention" if self.which is Pass.FORWARD else f"attention_{self.which.value}"

    @property
    def saves_results(self) -> bool:
        return True

    def args_of(self, operands: Sequence[object]) -> AttentionArgs:
        return AttentionArgs(
            **dict(zip(self.names, operands, strict=False)),
            is_causal=self.is_causal,
            window=self.window,
            scale=self.scale,
            softcap=self.softcap,
        )

    def meta(self, *operands: TensorMeta) -> list[TensorMeta]:
        args = self.args_of(operands)

        def dense(shape: tuple[int, ...], dtype: torch.dtype) -> TensorMeta:
            return operands[0]._replace(shape=shape, strides=dense_strides(shape), dtype=dtype)

        def gradient(operand: TensorMeta, heads: int) -> TensorMeta:
            """Lays it out like the operand, if that keeps its columns adjacent."""
            result = dense(args.shape_with(heads, *operand.shape[-2:]), operand.dtype)
            order = layouts.memory_order(operand.shape, operand.strides)
            if result.shape != operand.shape or order[0] != len(order) - 1:
                return result
            return result._replace(strides=layouts.strides_in(order, result.shape))

        if self.which is Pass.QUERY_GRAD:
            return [gradient(args.query, args.heads)]
        if self.which is Pass.KEY_VALUE_GRAD:
            return [gradient(operand, args.key_heads) for operand in args[1:3]]
        if self.which is Pass.MASK_GRAD:
            return [dense(args.scores_shape, torch.float32)]
        out = dense(args.out_shape, args.query.dtype)
        if self.order:
            out = out._replace(strides=layouts.strides_in(self.order, out.shape))
        return [out, dense(args.row_shape(2), torch.float32)] if self.is_training else [out]

    def reference(self, *operands: Tensor) -> Sequence[Tensor]:
        args = self.args_of(operands)
        if self.which is not Pass.FORWARD:
            return reference.gradients(self.which, args, reference.Upstream(*operands[-3:]))
        return reference.with_logsumexp(args) if self.is_training else [reference.attention(args)]

    def plan(
        self,
        plan: Plan,
        operands: Sequence[TensorMeta],
        results: Sequence[TensorMeta],
        epilogue: EpilogueBinding | None,
    ) -> None:
        upstream = operands[len(self.names) :]
        attention = Attention(
            self.which, self.args_of(operands), results, upstream, self.is_training
        )
        plan_attention(plan, attention, prefer_aten_until_tuned=self.prefer_aten_until_tuned)

    def vjp(self, call: KernelCall, *grads: Node) -> Sequence[Node | None]:
        """Each pass is a call of its own, so one whose gradients are not wanted never runs."""
        if self.which is not Pass.FORWARD or not self.is_training:
            raise nodes.Unfusable("we have no second derivative of attention")
        args, (logsumexp,) = self.args_of(call.sources), call.outputs
        # The kernels are much faster on adjacent columns, and sum()'s gradient is a broadcast.
        strides = None if grads[0].strides[-1] == 1 else call.strides
        out_grad = stored_as(grads[0], call.dtype, strides)
        deltas = shaping.reduce("sum", out_grad * call, [call.rank - 1]) - _term(grads[1], 1)
        deltas = nodes.copy(deltas, strides=dense_strides(deltas.shape))

        def run(which: Pass) -> list[Node]:
            primitive = replace(self, which=which, order=None)
            return call_primitive(primitive, *call.sources, out_grad, logsumexp, deltas)

        found = [*run(Pass.QUERY_GRAD), *run(Pass.KEY_VALUE_GRAD)]
        by_name = dict(zip(self.names, map(_summed_to, found, call.sources), strict=False))
        if args.mask and args.mask.kind == "float":
            by_name["mask"] = shaping.sum_to(run(Pass.MASK_GRAD)[0], args.mask.shape)
        if args.sinks:
            sinks = shaping.reshape(args.sinks, (args.heads, 1, 1)[-call.rank :])
            weights = pointwise("exp", sinks - _term(logsumexp, 0) - _term(logsumexp, 1))
            summed = shaping.sum_to(-weights * deltas, sinks.shape)
            by_name["sinks"] = shaping.reshape(summed, args.sinks.shape)
        return [by_name.get(name) for name in self.names]


def attention(args: AttentionArgs, **options: Any) -> Node:
    """Takes nodes for the tensors, and AttentionPass's options."""
    primitive = AttentionPass.of(Pass.FORWARD, args, **options)
    return call_primitive(primitive, *args.tensors.values())[0]


def _term(logsumexp: Node, index: int) -> Node:
    return shaping.narrow(logsumexp, logsumexp.rank - 1, index, 1)


def _summed_to(grad: Node, operand: Node) -> Node:
    """Undoes a broadcast, and a repetition of heads."""
    heads = heads_of(operand)
    if heads not in (1, heads_of(grad)):
        *batch, count, rows, columns = grad.shape
        groups = shaping.reshape(grad, (*batch, heads, count // heads, rows, columns))
        grad = shaping.without_axes(shaping.reduce("sum", groups, [grad.rank - 2]), [grad.rank - 2])
    return shaping.sum_to(grad, operand.shape)
