"""What the registry is asked about."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from mps_ops.codegen.program import Program

VECTOR_BYTES = 16


class OperandLayout(NamedTuple):
    k_contiguous: bool  # whether neighbours in k lie closer than neighbours in m or n
    vectorized: bool  # whether 16-byte loads are possible along that nearer axis


class Epilogue(NamedTuple):
    """What kernels/epilogue.h is specialised on."""

    activation: str = "none"
    has_bias: bool = False
    bias_is_row: bool = False
    has_residual: bool = False
    keeps_preactivation: bool = False
    addends_in_pairs: bool = False  # whether bias and residual can be read two at a time
    is_partial: bool = False  # the sums of a slice of k, left in float32
    program: Program | None = None  # generated work, after the addends
    widens: bool = False  # whether the program leaves a float32 result, whatever the operands are

    @property
    def saves_a_launch(self) -> bool:
        """ATen fuses a bias, and nothing more."""
        return self.has_residual or self.activation != "none" or self.program is not None

    def result_dtype(self, operands: torch.dtype) -> torch.dtype:
        return torch.float32 if self.is_partial or self.widens else operands

    def without_program(self) -> "Epilogue":
        """A residual stands in for it, as a cost and as a saved launch."""
        if self.program is None:
            return self
        return self._replace(program=None, widens=False, has_residual=True)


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
    epilogue: Epilogue = Epilogue()  # noqa: RUF009  (a tuple)
    # From one line of a, and of b, to the next. None where lines have gaps or overlap.
    pitches: tuple[int | None, int | None] = (None, None)

    @property
    def gathers(self) -> bool:
        """Whether a is the windows of an image, and so no matrix in memory."""
        return False

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def orientation(self) -> str:
        """As BLAS spells it: a linear layer's forward pass is NT."""
        return ("N" if self.a.k_contiguous else "T") + ("T" if self.b.k_contiguous else "N")

    def __str__(self) -> str:
        batch = f"{self.batch} x " if self.batch > 1 else ""
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{batch}M={self.m} N={self.n} K={self.k} {self.orientation} {dtype}"
