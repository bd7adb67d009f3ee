"""Attention written out in float64, one batch entry at a time, and the check against it."""

import math

import torch
from fusion_support import assert_near, precise
from support import exact, fenced

import mps_ops
from mps_ops.functional import scaled_dot_product_attention as attend


def written_out(
    query, key, value, attn_mask=None, is_causal=False, scale=None, enable_gqa=False,
    window=None, softcap=None, sinks=None, kv_length=None,
):  # fmt: skip
    """Takes (B, H, L, D)."""
    (batch, heads, queries, size), keys = query.shape, key.shape[2]
    key, value = (x.expand(batch, -1, -1, -1) for x in (key, value))
    key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    results = []
    for entry in range(batch):
        length = keys if kv_length is None else int(kv_length.expand(batch)[entry])
        scores = query[entry] @ key[entry, :, :length].mT * (scale or size**-0.5)
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if attn_mask is not None:
            mask = attn_mask.expand(batch, heads, queries, keys)[entry, ..., :length]
            scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        first = 0 if kv_length is None else length - queries
        behind = torch.arange(first, first + queries)[:, None] - torch.arange(length)
        hidden = (behind < 0) & is_causal | (behind.abs() >= (window or math.inf))
        # A sink too low to matter makes a row without keys zero.
        sink = scores.new_full((heads,), -1e300) if sinks is None else sinks
        sink = sink[:, None, None].expand(heads, queries, 1)
        weights = torch.cat([scores.masked_fill(hidden, -math.inf), sink], -1).softmax(-1)
        results.append(weights[..., :-1] @ value[entry, :, :length])
    return torch.stack(results)


def operands(queries, keys, size=64, dtype=torch.float32, heads=(2, 2), batch=1, **options):
    """`heads` has the query's and the key's. They lie as (B, L, H, D), with aligned rows."""
    value_size = options.pop("value_size", size)
    options = {"margin": 8, "order": (0, 2, 1, 3), "dtype": dtype, **options}
    shapes = (heads[0], queries, size), (heads[1], keys, size), (heads[1], keys, value_size)
    return [fenced(batch, *shape, **options) for shape in shapes]


def check_attention(query, key, value, backward=False, **options):
    """Returns the launches. A 16-bit kernel rounds the weights as well as the result."""
    arguments = {"query": query, "key": key, "value": value, **options}
    on_cpu = {name: precise(own) for name, own in arguments.items()}
    floats = [x for x, own in arguments.items() if getattr(on_cpu[x], "dtype", 0) == torch.double]
    leaves = [[side[x].requires_grad_(backward) for x in floats] for side in (arguments, on_cpu)]
    with mps_ops.trace() as trace:
        actual, expected = attend(**arguments), written_out(**on_cpu)
        assert actual.dtype == query.dtype
        assert_near(actual, expected, roundings=2)
        if backward:
            upstream = fenced(*actual.shape, dtype=actual.dtype, scale=0.5, margin=8)
            got = torch.autograd.grad(actual, leaves[0], upstream)
            wanted = torch.autograd.grad(expected, leaves[1], exact(upstream))
            for ours, theirs in zip(got, wanted, strict=True):
                # A float32 mask's gradient is no more precise than the 16-bit operands.
                assert_near(ours.to(query.dtype), theirs, roundings=4)
    assert trace.launches
    assert not trace.fallbacks
    return trace.launches
