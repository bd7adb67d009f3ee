"""Plans one pass of attention."""

import functools
from dataclasses import replace

import torch

from mps_ops.families.attention.configs import AttentionConfig
from mps_ops.families.attention.geometry import Attention
from mps_ops.families.attention.kernels import AttentionKernel, MergeKernel
from mps_ops.families.attention.problem import Pass
from mps_ops.families.gemm.configs import GemmConfig
from mps_ops.registry.selection import plan_with_best_config
from mps_ops.runtime.plan import INDEX_LIMIT, Plan, Unsupported


def plan_attention(
    plan: Plan, attention: Attention, *, prefer_aten_until_tuned: bool = False
) -> None:
    """Adds the best config's launches, or raises Unsupported to leave the pass to ATen."""
    if not any(result.numel for result in attention.results):
        return
    if reason := GemmConfig.unsupported_reason(plan.device):
        raise Unsupported(f"attention {reason}")
    attention.require_supported()
    attempt = functools.partial(_try_config, plan, attention)
    plan_with_best_config(
        plan, attention.problem, attempt, prefer_aten_until_tuned=prefer_aten_until_tuned
    )


def _try_config(plan: Plan, attention: Attention, config: AttentionConfig) -> bool:
    """Adds the config's launches, or returns False if one of its kernels is disabled."""
    variant, results = attention.problem.variant, attention.results
    if attention.which is not Pass.FORWARD or config.splits * 2 * results[0].numel >= INDEX_LIMIT:
        config = config.unsplit()
    is_split = config.splits > 1
    kernel = AttentionKernel(variant, config.unsplit(), is_split and variant.dtype != torch.float32)
    merge = MergeKernel(variant.dtype)
    if not plan.can_use(kernel) or (is_split and not plan.can_use(merge)):
        return False
    if attention.which is Pass.FORWARD and not attention.is_training:
        results = [results[0], plan.allocate(attention.args.row_shape(2), torch.float32)]
    if not is_split:
        kernel.launch(plan, replace(attention, results=results), config)
        return True
    parts = [plan.allocate((config.splits, *result.shape), torch.float32) for result in results]
    firsts = [part._replace(shape=part.shape[1:], strides=part.strides[1:]) for part in parts]
    kernel.launch(plan, replace(attention, results=firsts), config)
    merge.launch(plan, parts, results)
    return True
