"""Tunes one pass of attention as a call of its operator."""

import math
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from mps_ops.families.attention import reference, samples
from mps_ops.families.attention.problem import AttentionProblem, Pass
from mps_ops.registry.workload import ToMlx, Workload, spread_over
from mps_ops.runtime.self_tests import moved_whole

_CHECKED_ROWS = 8


class AttentionWorkload(Workload):
    baseline = "F.scaled_dot_product_attention"

    def __init__(self, problem: AttentionProblem) -> None:
        self._which, self.races_aten = problem.variant.which, problem.is_torchs
        with torch.device("cpu"):
            generator = torch.Generator().manual_seed(0)
            self._args = args = samples.sample_args(problem, generator, fenced=False)
            upstream = {}
            if self._which is not Pass.FORWARD:
                # A pass takes these as they come, so they need only be of the right size.
                out_grad = samples.sample_rows(args.out_shape, problem, generator, fenced=False)
                terms = torch.full(args.row_shape(2), math.log(problem.keys) / 2).float()
                deltas = torch.randn(args.row_shape(1), generator=generator, dtype=torch.float32)
                upstream = reference.Upstream(out_grad, terms, deltas)._asdict()
        self.operands = args.tensors | upstream
        moved = {name: moved_whole(tensor, "mps") for name, tensor in self.operands.items()}
        self.arguments = [*args.with_tensors(moved.values()), True]
        self.operator = "_attention_for_training" if problem.is_training else "_attention"
        if upstream:
            self.operator = "_attention_grad"
            self.arguments += [*map(moved.get, upstream), self._which.value]
        owned = problem.keys if self._which is Pass.KEY_VALUE_GRAD else problem.queries
        self._rows = spread_over(owned, _CHECKED_ROWS)

    def sample(self, result: Tensor) -> Tensor:
        return result[..., self._rows, :]

    def expected(self) -> Tensor:
        """Works on the sampled rows alone, with a mask that says what they see."""
        args = self._args
        queries, keys = (torch.arange(size, device="cpu") for size in args.scores_shape[-2:])
        if self._which is Pass.KEY_VALUE_GRAD:
            keys = keys[self._rows]
        else:
            queries = queries[self._rows]
        mask = reference.visibility(args, queries, keys).double().log()
        if args.mask is not None:
            given = args.mask[queries][:, keys].double()
            mask = mask + (given.log() if args.mask.dtype == torch.bool else given)
        key, value = (operand[..., keys, :].nan_to_num() for operand in args[1:3])
        few = args._replace(query=args.query[..., queries, :], key=key, value=value, mask=mask)
        few = samples.in_float64(few._replace(length=None, is_causal=False, window=None))
        if self._which is Pass.FORWARD:
            return reference.with_logsumexp(few)[0]
        upstream = (self.operands[name][..., queries, :] for name in reference.Upstream._fields)
        return reference.gradients(self._which, few, reference.Upstream(*upstream))[0]

    def on_mlx(self, mx: ModuleType, array: ToMlx) -> Callable[[], object] | None:
        args = self._args
        # MLX's causal mask ends in the bottom right corner, and torch's starts in the top left.
        is_alike = not args.is_causal or args.query.shape[-2] == args.key.shape[-2]
        if not (self.races_aten and is_alike and args.mask is None):
            return None
        operands, mask = list(map(array, args[:3])), "causal" if args.is_causal else None
        return lambda: mx.fast.scaled_dot_product_attention(*operands, scale=args.factor, mask=mask)
