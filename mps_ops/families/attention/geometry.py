"""Lays one pass of attention out as the kernels see it: kernels/attention/params.h."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from mps_ops.codegen import parameters
from mps_ops.families.attention.args import AttentionArgs, heads_of
from mps_ops.families.attention.problem import LARGEST_HEAD, AttentionProblem, Pass, Variant
from mps_ops.families.axes import Axis, merge_axes, require_few_axes
from mps_ops.families.gemm.problem import VECTOR_BYTES
from mps_ops.runtime.plan import Unsupported
from mps_ops.runtime.tensor_meta import TensorMeta

_MOST_POSITIONS = 2**29  # so that no sum of a few overflows an int
_VECTORIZED = "query", "key", "value", "out_grad"


@dataclass(frozen=True)
class Attention:
    which: Pass
    args: AttentionArgs
    results: Sequence[TensorMeta]  # forward's are the output and the log-sum-exp
    upstream: Sequence[TensorMeta] = ()  # see reference.Upstream. The last two are dense
    is_training: bool = True

    def require_supported(self) -> None:
        args = self.args
        for size in args.query.shape[-1], args.value.shape[-1]:
            if not 1 <= size <= LARGEST_HEAD:
                raise Unsupported(f"a head's size is {size}, and we take 1 to {LARGEST_HEAD}")
        if not {heads_of(args.key), heads_of(args.value)} <= {1, args.key_heads}:
            raise Unsupported("the key and the value have different numbers of heads")
        if args.query.shape[-2] + args.key.shape[-2] >= _MOST_POSITIONS:
            raise Unsupported("there are 2^29 queries and keys, or more")

    @property
    def problem(self) -> AttentionProblem:
        args, views = self.args, self._views()
        has_sinks = args.sinks is not None and self.which is Pass.FORWARD
        variant = Variant(
            self.which,
            args.query.dtype,
            args.query.shape[-1],
            args.value.shape[-1],
            vectorized=all(_is_vectorized(views[name]) for name in _VECTORIZED if name in views),
            mask_dtype=args.mask and args.mask.dtype,
            has_softcap=args.softcap is not None,
            sink_dtype=args.sinks.dtype if has_sinks else torch.float32,
            length_dtype=args.length.dtype if args.length else torch.int64,
        )
        return AttentionProblem(
            variant,
            math.prod(args.batch_shape),
            args.key_heads,
            args.heads // max(args.key_heads, 1),
            args.query.shape[-2],
            args.key.shape[-2],
            args.is_causal,
            args.window,
            has_length=args.length is not None,
            has_sinks=has_sinks,
            is_training=self.is_training,
        )

    def pack(self, splits: int) -> bytes:
        problem, views = self.problem, self._views()
        axes = merge_axes(self.args.batch_shape, *(view.strides[:-3] for view in views.values()))
        require_few_axes(axes, 2)
        inner, outer = [*axes, *[Axis(1, (0,) * len(views))] * 2][:2]
        strides = {
            name: (*view.strides[:-4:-1], inner.strides[index], outer.strides[index])
            for index, (name, view) in enumerate(views.items())
        }
        return parameters.pack(
            "attention/params.h",
            "AttentionParams",
            queries=problem.queries,
            keys=problem.keys,
            behind=max(problem.behind, 0),
            ahead=max(problem.ahead, 0),
            has_length=problem.has_length,
            has_sinks=problem.has_sinks,
            splits=splits,
            all_rows=math.prod(self.args.row_shape(1)),
            group=parameters.divisor(problem.group),
            key_heads=parameters.divisor(problem.key_heads),
            interleaved=parameters.divisor(problem.interleaved_heads),
            inner_batch=parameters.divisor(inner.size),
            **strides,
        )

    def _views(self) -> dict[str, TensorMeta]:
        """Returns each tensor with the axes (*batch, head, row, column), and 0 for a broadcast."""
        args = self.args
        tensors: dict[str, TensorMeta] = {**args.tensors, "result": self.results[0]}
        if self.upstream:
            tensors["out_grad"] = self.upstream[0]
        if self.which is Pass.KEY_VALUE_GRAD:
            tensors["value_grad"] = self.results[1]
        for name, added in ("sinks", 2), ("length", 3):
            for _ in range(added * (name in tensors)):
                tensors[name] = tensors[name].unsqueezed(-1)
        return {
            name: tensor.expanded((*args.batch_shape, *(1, 1, 1, *tensor.shape)[-3:]))
            for name, tensor in tensors.items()
        }


def _is_vectorized(view: TensorMeta) -> bool:
    width = VECTOR_BYTES // view.dtype.itemsize
    steps = view.alignment, view.shape[-1], *view.strides[:-1]
    return view.strides[-1] == 1 and math.gcd(*steps) % width == 0
