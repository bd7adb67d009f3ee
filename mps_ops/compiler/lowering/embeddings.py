"""The rule for a dense embedding."""

import math

import torch

from mps_ops.compiler.ir import embedding, shaping
from mps_ops.compiler.ir.nodes import Node, Unfusable
from mps_ops.compiler.lowering.promotion import EXACT_IN_FLOAT32
from mps_ops.compiler.lowering.reductions import contiguous_as, floating
from mps_ops.compiler.lowering.rules import lowers


@lowers("F.embedding")
def _embedding(
    input: Node,
    weight: Node,
    padding_idx: int | None = None,
    max_norm: None = None,
    norm_type: object = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Node:
    if scale_grad_by_freq or sparse:
        raise Unfusable("we have no sparse or scaled gradient for an embedding")
    is_plain = floating(weight).rank == 2 and input.dtype in (torch.int32, torch.int64)
    if not is_plain or not weight.numel or not input.numel or weight.shape[0] > EXACT_IN_FLOAT32:
        raise Unfusable(f"we cannot look up {input} of {input.dtype} in {weight}")
    count = weight.shape[0]
    if padding_idx is not None and not -count <= padding_idx < count:
        raise Unfusable(f"padding_idx {padding_idx} is outside {weight}")
    indices = shaping.reshape(input, (input.numel, 1))
    padding_row = None if padding_idx is None else padding_idx % count
    rows = embedding.rows_of(weight, indices, padding_row, math.nan)
    return contiguous_as(shaping.reshape(rows, (*input.shape, weight.shape[1])), weight.dtype)
