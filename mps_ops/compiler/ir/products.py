"""Makes matrix products and convolutions."""

import math
from collections.abc import Sequence

import torch

from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.compiler.ir import layouts, shaping
from mps_ops.compiler.ir.nodes import (
    Convolution,
    Matmul,
    Node,
    Pointwise,
    Unfusable,
    pointwise,
    stored_as,
)
from mps_ops.families.conv.args import ConvArgs
from mps_ops.families.conv.geometry import FEW_CHANNELS
from mps_ops.runtime.tensor_meta import dense_strides


def _sources(*operands: Node | None) -> tuple[Node, ...]:
    present = tuple(each for each in operands if each is not None)
    dtypes = [each.dtype for each in present]
    if len(set(dtypes)) > 1 or dtypes[0] not in METAL_TYPES:
        raise Unfusable(f"we have no product of {' and '.join(map(str, dtypes))}")
    return present


def matmul(
    left: Node,
    right: Node,
    addend: Node | None = None,
    *,
    prefer_aten_until_tuned: bool,
    label: str = "matmul",
) -> Node:
    """As torch.matmul."""
    if left.rank == 1 or right.rank == 1:
        rows = shaping.unsqueeze(left, 0) if left.rank == 1 else left
        columns = shaping.unsqueeze(right, 1) if right.rank == 1 else right
        if addend is not None and right.rank == 1:
            addend = shaping.unsqueeze(addend, -1)
        product = matmul(
            rows, columns, addend, prefer_aten_until_tuned=prefer_aten_until_tuned, label=label
        )
        added = [product.rank - 2] * (left.rank == 1) + [product.rank - 1] * (right.rank == 1)
        return shaping.without_axes(product, added)
    if left.shape[-1] != right.shape[-2]:
        raise Unfusable(f"the shapes {left.shape} and {right.shape} cannot be multiplied")
    batch = layouts.broadcast_shape(left.shape[:-2], right.shape[:-2])
    shape = (*batch, left.shape[-2], right.shape[-1])
    if addend is not None and layouts.broadcast_shape(addend.shape, shape) != shape:
        raise Unfusable(f"a bias of shape {addend.shape} does not broadcast to {shape}")
    sources = _sources(left, right, addend)
    return Matmul(shape, left.dtype, dense_strides(shape), sources, prefer_aten_until_tuned, label)


def convolution(call: ConvArgs) -> Node:
    """Its tensors are nodes, and it has no residual or activation."""
    sources = _sources(call.source, call.other, call.bias)
    metas = dict(zip(("source", "other", "bias"), map(shaping.meta_of, sources), strict=False))
    described = call._replace(**metas)  # type: ignore[arg-type]
    shape = described.result_shape()
    strides = dense_strides(shape, described.result_is_channels_last())
    settings = call._replace(source=None, other=None, bias=None)
    return Convolution(
        shape, sources[0].dtype, strides, sources, call.prefer_aten_until_tuned, settings
    )


def with_channels_adjacent(image: Node, spatial_axes: int) -> Node:
    """The convolution would make this copy itself. Made here, it joins the work before it."""
    channels = image.rank - spatial_axes - 1
    if image.shape[channels] <= FEW_CHANNELS or image.strides[channels] == 1:
        return image
    order = [channels, *(axis for axis in reversed(range(image.rank)) if axis != channels)]
    return stored_as(image, strides=layouts.strides_in(order, image.shape))


def as_product(terms: Node, axes: Sequence[int], *, prefer_aten_until_tuned: bool) -> Node | None:
    """Their sum, keeping these axes; or None unless that is a matrix product, perhaps scaled."""
    if not isinstance(terms, Pointwise) or terms.numel == 0:
        return None
    if terms.op == "copy":
        return as_product(terms.sources[0], axes, prefer_aten_until_tuned=prefer_aten_until_tuned)
    if terms.op not in ("mul", "truediv"):
        return None
    left, right = terms.sources[:: -1 if terms.op == "mul" and terms.sources[0].rank == 0 else 1]
    if right.rank == 0:
        product = as_product(left, axes, prefer_aten_until_tuned=prefer_aten_until_tuned)
        return product and pointwise(terms.op, product, right)
    return _contract(left, right, axes, prefer_aten_until_tuned) if terms.op == "mul" else None


def _contract(
    left: Node, right: Node, axes: Sequence[int], prefer_aten_until_tuned: bool
) -> Node | None:
    shape = layouts.broadcast_shape(left.shape, right.shape)
    left, right = (_compact(each, len(shape)) for each in (left, right))
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    rows = [axis for axis in kept if right.shape[axis] == 1 != left.shape[axis]]
    columns = [axis for axis in kept if left.shape[axis] == 1 != right.shape[axis]]
    batch = [axis for axis in kept if axis not in (*rows, *columns)]
    is_summed_in_both = all(left.shape[i] == right.shape[i] == shape[i] for i in axes)
    if not (rows and columns and is_summed_in_both and left.kind == right.kind == "float"):
        return None
    dtype = torch.promote_types(left.dtype, right.dtype)

    def as_matrices(operand: Node, *runs: Sequence[int]) -> Node:
        ordered = shaping.permute(stored_as(operand, dtype), [*batch, *runs[0], *runs[1], *runs[2]])
        sides = (math.prod(operand.shape[axis] for axis in run) for run in runs[:2])
        return shaping.reshape(ordered, (*ordered.shape[: len(batch)], *sides))

    matrices = as_matrices(left, rows, axes, columns), as_matrices(right, axes, columns, rows)
    order = [*batch, *rows, *columns, *axes]
    sizes = [1 if axis in axes else max(left.shape[axis], right.shape[axis]) for axis in order]
    product = shaping.reshape(
        matmul(*matrices, prefer_aten_until_tuned=prefer_aten_until_tuned), sizes
    )
    restored = shaping.permute(product, [order.index(axis) for axis in range(len(shape))])
    return shaping.expand(restored, [1 if i in axes else size for i, size in enumerate(shape)])


def _compact(operand: Node, rank: int) -> Node:
    """With size 1 along each axis that it is merely expanded along."""
    operand = shaping.reshape(operand, (1,) * (rank - operand.rank) + operand.shape)
    for axis, (size, step) in enumerate(zip(operand.shape, operand.strides, strict=True)):
        if size > 1 and step == 0:
            operand = shaping.narrow(operand, axis, 0, 1)
    return operand
