"""What the registry is asked about."""

from dataclasses import dataclass
from typing import NamedTuple

import torch


class OperandLayout(NamedTuple):
    k_contiguous: bool  # whether neighbours in k lie closer than neighbours in m or n
    vectorized: bool  # whether 16-byte loads are possible along that nearer axis


@dataclass(frozen=True)
class GemmProblem:
    """`batch` products of an (m, k) matrix a and a (k, n) matrix b."""

    m: int
    n: int
    k: int
    batch: int
    dtype: torch.dtype
    a: OperandLayout
    b: OperandLayout

    @property
    def orientation(self) -> str:
        """As BLAS spells it: a linear layer's forward pass is NT."""
        return ("N" if self.a.k_contiguous else "T") + ("T" if self.b.k_contiguous else "N")

    def __str__(self) -> str:
        batch = f"{self.batch} x " if self.batch > 1 else ""
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{batch}M={self.m} N={self.n} K={self.k} {self.orientation} {dtype}"
