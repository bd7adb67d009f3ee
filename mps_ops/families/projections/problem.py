"""Describes a launch of kernels/projections/projections.metal, and computes the same with ATen."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mps_ops.families.activations import ACTIVATIONS
from mps_ops.families.gemm.problem import Epilogue
from mps_ops.families.gemm.reference import multiply_rows
from mps_ops.families.quantized import reference as quantized
from mps_ops.families.quantized.formats import Format, PackedWeight

MOST_ROWS = 4
MOST_PRODUCTS = 3
DENSE_RUN = 8  # which must divide K


class Product(NamedTuple):
    outputs: int
    has_bias: bool = False
    skipped_rows: int = 0  # of its weight and its bias


class Norm(NamedTuple):
    eps: float
    is_centered: bool = False  # as in LayerNorm, which also has a shift
    adds_one: bool = False  # to its gain


class Operands(NamedTuple):
    """The input stands in for any tensor that is absent."""

    input: Any
    gain: Any
    shift: Any
    weights: Sequence[Sequence[Any]]  # each one's parts
    biases: Sequence[Any]

    def flat(self) -> list[Any]:
        pairs = zip(self.weights, self.biases, strict=True)
        return [*self[:3], *(tensor for parts, bias in pairs for tensor in (*parts, bias))]


class Projections(NamedTuple):
    format: Format | None  # None for dense weights, each of shape (N, K)
    products: tuple[Product, ...]
    activation: str | None = None  # with one, the result is activation(first) * second
    norm: Norm | None = None

    def __str__(self) -> str:
        norm = "" if self.norm is None else "layer_norm " if self.norm.is_centered else "rms_norm "
        sizes = "+".join(str(product.outputs) for product in self.products)
        return f"{norm}N={sizes} {self.format or 'dense'}{' gated' * bool(self.activation)}"

    @property
    def result_widths(self) -> list[int]:
        return [product.outputs for product in self.products[: 1 if self.activation else None]]

    def operands(self, flat: Sequence[Any]) -> Operands:
        step = (len(flat) - 3) // len(self.products)
        runs = [flat[start : start + step] for start in range(3, len(flat), step)]
        return Operands(*flat[:3], [run[:-1] for run in runs], [run[-1] for run in runs])  # type: ignore[call-arg]

    def packed(self, parts: Sequence[Any]) -> PackedWeight:
        assert self.format is not None
        names = self.format.part_shapes([0], 0)
        return PackedWeight.of(self.format, **dict(zip(names, parts, strict=True)))

    def reference(self, operands: Operands) -> list[Tensor]:
        input, norm = operands.input, self.norm
        if norm is not None:
            wide = torch.promote_types(input.dtype, torch.float32)
            rows, gain = input.to(wide), operands.gain.to(wide) + norm.adds_one
            if norm.is_centered:
                rows = F.layer_norm(rows, gain.shape, gain, operands.shift.to(wide), norm.eps)
            else:
                rows = F.rms_norm(rows, gain.shape, gain, norm.eps)
            input = rows.to(input.dtype)
        results = []
        for product, parts, bias in zip(self.products, *operands[3:], strict=True):
            if self.format is None:
                result = multiply_rows(input, parts[0].to(input.dtype).t())
            else:
                result = quantized.multiply(input, self.packed(parts))
            result = result + bias if product.has_bias else result
            results.append(result.narrow(-1, product.skipped_rows, product.outputs))
        if self.activation:
            return [ACTIVATIONS[self.activation](results[0]) * results[1]]
        return results


@dataclass(frozen=True)
class ProjectionProblem:
    projections: Projections
    m: int
    k: int
    dtype: torch.dtype
    gain_dtype: torch.dtype
    epilogue: Epilogue = Epilogue()  # noqa: RUF009  (a tuple)

    @property
    def n(self) -> int:
        return sum(product.outputs for product in self.projections.products)

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"projections M={self.m} K={self.k} {self.projections} {dtype}"
