"""Packs, unpacks and multiplies with ATen. Large weights go a few rows at a time."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from mps_ops.families.gemm.reference import multiply_rows
from mps_ops.families.gemm.split_k import SCRATCH_LIMIT
from mps_ops.families.quantized.formats import BLOCK_SIZE, LEVELS, RUN, PackedWeight

_LEAST_STEP = 1e-7
_WEIGHTS_AT_ONCE = 2**22  # of those that pass through float32 temporaries


def quantize(weight: Tensor, bits: int, group_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Does what kernels/quantized/quantize.metal explains."""
    *rows, columns = weight.shape
    matrix = weight.detach().reshape(math.prod(rows), columns)
    pieces = matrix.split(max(_WEIGHTS_AT_ONCE // max(columns, 1), 1))
    parts = zip(*(_quantize_rows(piece, bits, group_size) for piece in pieces), strict=True)
    packed, scales, offsets = (torch.cat(own).unflatten(0, rows) for own in parts)
    return packed, scales, offsets


def _quantize_rows(weight: Tensor, bits: int, group_size: int) -> tuple[Tensor, Tensor, Tensor]:
    groups = weight.float().unflatten(1, (weight.shape[1] // group_size, group_size))
    lowest, highest = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    starts_low = lowest.abs() > highest.abs()
    edge = torch.where(starts_low, lowest, highest)
    largest = torch.full_like(edge, 2**bits - 1)  # A GPU may multiply by a number's reciprocal.
    size = ((highest - lowest) / largest).clamp(min=_LEAST_STEP)
    step = torch.where(starts_low, size, -size)
    steps = (edge / step).round()
    is_finite = (highest - lowest).isfinite()
    scales = torch.where(steps == 0, step, edge / steps).where(is_finite, math.nan)
    offsets = torch.where(steps == 0, 0, edge).where(is_finite, math.nan)
    codes = ((groups - offsets) / scales).round().nan_to_num(0).clamp(0, 2**bits - 1)
    statistics = (part.squeeze(2).to(weight.dtype) for part in (scales, offsets))
    return pack(codes.flatten(1).to(torch.uint8), bits), next(statistics), next(statistics)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Packs each row of uint8 codes into words."""
    if bits == 6:
        blocks = codes.unflatten(1, (codes.shape[1] // BLOCK_SIZE, BLOCK_SIZE))
        pairs = (blocks >> 4).unflatten(2, (16, 2, 8))
        high = (pairs[..., 0, :] | pairs[..., 1, :] << 2).flatten(2)
        codes = torch.cat([blocks & 15, high], 2).flatten(1)
    if bits != 8:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    return codes.flatten().view(torch.int32).view(len(codes), codes.shape[1] // 4)


def unpack(packed: Tensor, bits: int) -> Tensor:
    codes = packed.flatten().contiguous().view(torch.uint8).view(len(packed), 4 * packed.shape[1])
    if bits != 8:
        codes = torch.stack([codes & 15, codes >> 4], 2).flatten(1)
    if bits == 6:
        blocks = codes.unflatten(1, (codes.shape[1] // 384, 384))
        high = blocks[..., BLOCK_SIZE:].unflatten(2, (16, 1, 8))
        upper = torch.cat([high & 3, high >> 2], 3).flatten(2) << 4
        codes = (blocks[..., :BLOCK_SIZE] | upper).flatten(1)
    return codes


def dequantize(weight: PackedWeight, dtype: torch.dtype, indices: Tensor | None = None) -> Tensor:
    """Returns the dense weight, or the rows that `indices` name."""
    *rows, columns = weight.shape
    if indices is None:
        indices = torch.arange(math.prod(rows), device=weight.packed.device).view(rows)
    pieces = indices.flatten().split(max(_WEIGHTS_AT_ONCE // max(columns, 1), 1))
    dense = [_dequantize_rows(weight, piece, dtype).to(dtype) for piece in pieces]
    return (torch.cat(dense) if len(dense) > 1 else dense[0]).view(*indices.shape, columns)


def _dequantize_rows(weight: PackedWeight, rows: Tensor, dtype: torch.dtype) -> Tensor:
    wide = torch.promote_types(dtype, torch.float32)

    def of_rows(part: Tensor) -> Tensor:
        return part.flatten(0, -2).index_select(0, rows)

    codes = unpack(of_rows(weight.packed.view(torch.int32)), weight.bits)
    if weight.mode == "nf4":
        return _times(weight.table[codes.int()].to(wide), _nf4_scales(weight, rows))
    scales = of_rows(weight.scales).to(wide)
    offsets = None if weight.offsets is None else of_rows(weight.offsets).to(wide)
    if weight.block_scales is not None:
        factors = of_rows(weight.block_scales)
        scales = _times(scales, factors if offsets is None else factors[:, ::2])
        offsets = None if offsets is None else _times(offsets, -factors[:, 1::2])
    if offsets is None:
        return _times(codes.to(wide) - 2 ** (weight.bits - 1), scales)
    groups = _times(codes.to(wide), scales).view(*scales.shape, weight.group_size)
    return (groups + offsets.unsqueeze(2)).flatten(1)


def _times(values: Tensor, factors: Tensor) -> Tensor:
    """Each factor serves an equal share of a row."""
    share = values.shape[1] // max(factors.shape[1], 1)
    return (values.view(*factors.shape, share) * factors.unsqueeze(2)).flatten(1)


def _nf4_scales(weight: PackedWeight, rows: Tensor) -> Tensor:
    """Returns a scale for each run, since groups may cross rows."""
    columns = weight.shape[-1]
    starts = rows.long().unsqueeze(1) * columns + torch.arange(0, columns, RUN, device=rows.device)
    groups = starts // weight.group_size
    scales: Tensor = weight.scales[groups]
    if weight.format.is_nested:
        levels = weight.table[LEVELS + scales.int()]
        scales = levels * weight.block_scales[groups // BLOCK_SIZE] + weight.table[-1]
    return scales


def multiply(input: Tensor, weight: PackedWeight, *, transposed: bool = False) -> Tensor:
    """Returns input @ weight.T, or input @ weight if `transposed`, on ATen's GEMM."""
    pieces = _dense_pieces(weight, input.dtype)
    if transposed:
        products = (multiply_rows(input[..., rows], dense) for rows, dense in pieces)
        total = next(products)
        for product in products:
            total = total.to(torch.promote_types(input.dtype, torch.float32)) + product
        return total.to(input.dtype)
    linear = (lambda x, w: multiply_rows(x, w.t())) if input.is_mps else F.linear
    outputs = [linear(input, dense) for _, dense in pieces]
    return torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]


def _dense_pieces(weight: PackedWeight, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Dequantizes into scratch, with our own kernel where it can run."""
    (count, columns), name = weight.shape, str(dtype).removeprefix("torch.")
    at_once = max(SCRATCH_LIMIT // max(columns * dtype.itemsize, 1), 1)
    arguments = *weight[:3], weight.bits, weight.group_size, weight.mode, *weight[3:5], name
    if count <= at_once:
        yield slice(None), torch.ops.mps_ops.dequantize(*arguments)
        return
    for start in range(0, count, at_once):
        rows = torch.arange(start, min(start + at_once, count), device=weight.packed.device)
        yield slice(start, start + at_once), torch.ops.mps_ops.quantized_embedding(rows, *arguments)
