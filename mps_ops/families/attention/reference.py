"""Attention and its gradients in ATen. These hold every score."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mps_ops.families.attention.args import AttentionArgs, heads_of
from mps_ops.families.attention.problem import Pass

LOWEST = torch.finfo(torch.float32).min  # as in kernels/attention/online_softmax.h


class Upstream(NamedTuple):
    """Backward takes these beside the call's own tensors."""

    out_grad: Tensor
    logsumexp: Tensor  # two terms for each query
    deltas: Tensor  # the dot product of each output with its gradient


def attention(args: AttentionArgs, dropout_p: float = 0.0) -> Tensor:
    if not args.is_torchs:
        return with_logsumexp(args, dropout_p)[0]
    mask = args.mask
    if mask is not None and mask.dim() < 2:
        mask = mask.expand(args.scores_shape[-2:])
    is_grouped = any(heads_of(operand) not in (1, args.heads) for operand in args[1:3])
    return F.scaled_dot_product_attention(
        *args[:3], mask, dropout_p, args.is_causal, scale=args.scale, enable_gqa=is_grouped
    )


def with_logsumexp(args: AttentionArgs, dropout_p: float = 0.0) -> tuple[Tensor, Tensor]:
    query, key, value = _widened(args)
    scores = _masked(args, _capped(args, query, key))
    # One more column stands for the sink. It also gives an empty row a maximum.
    sinks = scores.new_full((), -math.inf) if args.sinks is None else args.sinks.to(scores.dtype)
    sinks = sinks.reshape(-1, 1, 1) if scores.dim() > 2 else sinks
    logits = torch.cat([scores, sinks.expand(args.row_shape(1))], -1)
    shift = logits.detach().amax(-1, keepdim=True)
    shift = shift.masked_fill(shift == -math.inf, LOWEST)
    powers = (logits - shift).exp()
    total = powers.sum(-1, keepdim=True)
    is_empty = total == 0
    total = total.masked_fill(is_empty, 1)
    weights = F.dropout(powers[..., :-1] / total, dropout_p)
    logsumexp = torch.cat([shift, total.log().masked_fill(is_empty, LOWEST)], -1)
    return (weights @ value).to(args.query.dtype), logsumexp


def gradients(which: Pass, args: AttentionArgs, upstream: Upstream) -> list[Tensor]:
    """Returns the results of one backward pass, which are not yet summed over broadcast axes."""
    query, key, value = _widened(args)
    out_grad, logsumexp, deltas = (tensor.to(query.dtype) for tensor in upstream)
    capped = _capped(args, query, key)
    weights = (_masked(args, capped) - logsumexp[..., :1] - logsumexp[..., 1:]).exp()
    grads = weights * (out_grad @ value.mT - deltas)
    if which is Pass.MASK_GRAD:
        return [grads]
    if args.softcap is not None:
        grads = grads * (1 - (capped / args.softcap).square())
    if which is Pass.QUERY_GRAD:
        return [(grads @ key * args.factor).to(args.query.dtype)]
    found = [grads.mT @ query * args.factor, weights.mT @ out_grad]
    if weights.dim() > 2:
        group = args.heads // max(args.key_heads, 1)
        found = [grad.unflatten(-3, (args.key_heads, group)).sum(-3) for grad in found]
    return [grad.to(args.query.dtype) for grad in found]


def visibility(args: AttentionArgs, queries: Tensor, keys: Tensor) -> Tensor:
    """Says which of these queries see which of these keys, but for attn_mask."""
    positions, visible = queries[:, None], torch.ones_like(keys, dtype=torch.bool)
    if args.length is not None:
        lengths = _lengths(args)
        positions, visible = positions + lengths - args.query.shape[-2], keys < lengths
    if args.is_causal:
        visible = visible & (keys <= positions)
    if args.window is not None:
        visible = visible & ((positions - keys).abs() < args.window)
    return visible


def _lengths(args: AttentionArgs) -> Tensor:
    lengths: Tensor = args.length.long().clamp(0, args.key.shape[-2])
    return lengths[..., None, None, None] if lengths.dim() else lengths


def _widened(args: AttentionArgs) -> list[Tensor]:
    """Returns the operands in float32 or wider, with all heads, and zeros past the length."""
    dtype = torch.promote_types(args.query.dtype, torch.float32)
    query, *others = (operand.to(dtype) for operand in args[:3])
    for index, operand in enumerate(others):
        if heads_of(operand) not in (1, args.heads):
            operand = operand.repeat_interleave(args.heads // heads_of(operand), -3)
        if args.length is not None:
            keys = torch.arange(operand.shape[-2], device=operand.device)
            operand = torch.where(keys[:, None] < _lengths(args), operand, 0)
        others[index] = operand
    return [query, *others]


def _capped(args: AttentionArgs, query: Tensor, key: Tensor) -> Tensor:
    scores: Tensor = (query @ key.mT * args.factor).expand(args.scores_shape)
    return scores if args.softcap is None else args.softcap * (scores / args.softcap).tanh()


def _masked(args: AttentionArgs, scores: Tensor) -> Tensor:
    indices = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
    visible = visibility(args, *indices)
    if args.mask is not None and args.mask.dtype == torch.bool:
        visible = visible & args.mask
    elif args.mask is not None:
        scores = scores + args.mask
    return torch.where(visible, scores, -math.inf)
