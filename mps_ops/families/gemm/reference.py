"""Computes matmuls with ATen."""

import math

import torch
from torch import Tensor


def multiply_rows(input: Tensor, other: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `input @ other + bias` as one 2-D matmul, since F.linear can abort on a Mac."""
    rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
    columns = other if other.dim() == 2 else other.unsqueeze(1)
    result = torch.mm(rows, columns) if bias is None else torch.addmm(bias, rows, columns)
    return result.view((*input.shape[:-1], *other.shape[1:]))
