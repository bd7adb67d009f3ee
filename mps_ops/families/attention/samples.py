"""Makes operands for a problem, for self-tests and for the tuner."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mps_ops.families.attention.args import AttentionArgs
from mps_ops.families.attention.problem import AttentionProblem
from mps_ops.families.gemm.problem import VECTOR_BYTES
from mps_ops.families.samples import fenced_sample


def sample_rows(
    shape: Sequence[int], problem: AttentionProblem, generator: torch.Generator, *, fenced: bool
) -> Tensor:
    aligned_fence = VECTOR_BYTES // problem.dtype.itemsize * fenced
    fence = aligned_fence if problem.variant.vectorized else 1
    return fenced_sample(shape, problem.dtype, generator, fence=fence)


def sample_args(
    problem: AttentionProblem, generator: torch.Generator, *, fenced: bool
) -> AttentionArgs:
    """If `fenced`, NaNs lie around each row, and in the buffer's last two, past kv_length."""
    variant, heads = problem.variant, problem.key_heads * problem.group
    query, key, value = (
        sample_rows((problem.batch, *shape), problem, generator, fenced=fenced)
        for shape in (
            (heads, problem.queries, variant.head_size),
            (problem.key_heads, problem.keys, variant.head_size),
            (problem.key_heads, problem.keys, variant.value_size),
        )
    )
    mask = sinks = length = None
    if variant.mask_dtype:
        mask = torch.randn(problem.queries, problem.keys, generator=generator, dtype=torch.float32)
        mask = mask > -1 if variant.mask_dtype == torch.bool else mask.to(variant.mask_dtype)
    if problem.has_sinks:
        sinks = fenced_sample((heads,), variant.sink_dtype, generator)
    if problem.has_length:
        count = min(problem.keys - 2 * fenced, torch.iinfo(variant.length_dtype).max)
        key[:, :, count:] = value[:, :, count:] = math.nan
        length = torch.tensor(count, dtype=variant.length_dtype)
    softcap = 3.0 if variant.has_softcap else None
    return AttentionArgs(
        query, key, value, mask, sinks, length, problem.is_causal, problem.window, None, softcap
    )


def in_float64(args: AttentionArgs) -> AttentionArgs:
    floats = {name: x.double() for name, x in args.tensors.items() if x.is_floating_point()}
    return args._replace(**floats)
