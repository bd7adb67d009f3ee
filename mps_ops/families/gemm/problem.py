"""Describes a GEMM to the registry."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from mps_ops.codegen.program import Program

VECTOR_BYTES = 16


class OperandLayout(NamedTuple):
    k_contiguous: bool  # whether neighbours in k lie closer than neighbours in m or n
    vectorized: bool  # whether 16-byte loads are possible along that nearer axis
    packed: bool = False  # whether only packed ones are: its lines are dense, but unaligned

    @property
    def in_chunks(self) -> bool:
        return self.vectorized or self.packed

    def unpacked(self) -> "OperandLayout":
        """Returns the layout for a kernel that has no packed loads."""
        return self._replace(packed=False)


class Epilogue(NamedTuple):
    """kernels/epilogue.h is specialised on these."""

    program: Program | None = None
    paired_loads: int = 0  # has a bit for each access that can be read two columns at a time
    widens: bool = False  # whether the result is float32, as split-K's partial sums are
    has_bias: bool = False  # whether the program starts by adding one

    @property
    def saves_a_launch(self) -> bool:
        """Returns whether it does more than ATen's own kernel, which adds only a bias."""
        program = self.program
        does_more = program and (len(program.computed) > self.has_bias or program.stores)
        return bool(does_more) or self.widens

    def result_dtype(self, operands: torch.dtype) -> torch.dtype:
        return torch.float32 if self.widens else operands


@dataclass(frozen=True)
class GemmProblem:
    """This is a batch of matmuls of an (m, k) matrix a and a (k, n) matrix b."""

    m: int
    n: int
    k: int
    batch: int
    dtype: torch.dtype
    a: OperandLayout
    b: OperandLayout
    epilogue: Epilogue = Epilogue()  # noqa: RUF009  (a tuple)
    # These are BLAS's lda and ldb, or None where lines have gaps or overlap.
    pitches: tuple[int | None, int | None] = (None, None)

    @property
    def gathers(self) -> bool:
        """Returns whether a is gathered from an image, as in implicit GEMM."""
        return False

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def orientation(self) -> str:
        """Returns the transposes as BLAS spells them. A linear layer's forward pass is NT."""
        return ("N" if self.a.k_contiguous else "T") + ("T" if self.b.k_contiguous else "N")

    def __str__(self) -> str:
        batch = f"{self.batch} x " if self.batch > 1 else ""
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{batch}M={self.m} N={self.n} K={self.k} {self.orientation} {dtype}"
