"""The rules for views, for indexing, and for tensors that are put together from pieces."""

import itertools
import math
import operator
from collections.abc import Sequence

import torch

from mps_ops.compiler.ir import memory, nodes, shaping
from mps_ops.compiler.ir.nodes import AxisMap, Node, Unfusable
from mps_ops.compiler.lowering.arithmetic import masked_fill
from mps_ops.compiler.lowering.context import Context
from mps_ops.compiler.lowering.promotion import cast, in_range, result_dtype
from mps_ops.compiler.lowering.rules import RULES, Changed, Ints, axis_of, listed, lowers
from mps_ops.compiler.trees import leaves
from mps_ops.runtime.causes import Cause
from mps_ops.runtime.integers import cdiv
from mps_ops.runtime.tensor_meta import dense_strides


@lowers("view reshape")
def _reshape(input: Node, *sizes: Ints, shape: Ints = (), size: Ints = ()) -> Node:
    wanted = listed(sizes or [shape or size])
    if wanted.count(-1) == 1:
        wanted[wanted.index(-1)] = input.numel // -math.prod(wanted)
    return shaping.reshape(input, wanted)


@lowers("flatten")
def _flatten(input: Node, start_dim: int = 0, end_dim: int = -1) -> Node:
    start, end = axis_of(input, start_dim), axis_of(input, end_dim) + 1
    return shaping.reshape(
        input, [*input.shape[:start], math.prod(input.shape[start:end]), *input.shape[end:]]
    )


@lowers("unflatten")
def _unflatten(input: Node, dim: int, sizes: Sequence[int]) -> Node:
    axis = axis_of(input, dim)
    return _reshape(input, [*input.shape[:axis], *sizes, *input.shape[axis + 1 :]])


@lowers("squeeze")
def _squeeze(input: Node, dim: Ints | None = None) -> Node:
    axes = range(input.rank) if dim is None else [axis_of(input, i) for i in listed([dim])]
    return shaping.without_axes(input, (i for i in axes if input.shape[i : i + 1] == (1,)))


@lowers("permute")
def _permute(input: Node, *order: Ints, dims: Ints = ()) -> Node:
    axes = [axis_of(input, dim) for dim in listed(order or [dims])]
    if sorted(axes) != list(range(input.rank)):
        raise Unfusable(f"{axes} is no order for the axes of {input.shape}")
    return shaping.permute(input, axes)


@lowers("transpose swapaxes swapdims")
def _transpose(input: Node, dim0: int, dim1: int) -> Node:
    axes = axis_of(input, dim0), axis_of(input, dim1)
    return shaping.transpose(input, *axes) if input.rank else shaping.permute(input, [])


@lowers("movedim moveaxis")
def _movedim(input: Node, source: int, destination: int) -> Node:
    moved, place = axis_of(input, source), axis_of(input, destination)
    axes = [axis for axis in range(input.rank) if axis != moved]
    return shaping.permute(input, [*axes[:place], moved, *axes[place:]][: input.rank])


@lowers("expand broadcast_to")
def _expand(input: Node, *sizes: Ints, size: Ints = ()) -> Node:
    wanted = listed(sizes or [size])
    return shaping.expand(
        input, [input.shape[i] if n == -1 else n for i, n in enumerate(wanted, -len(wanted))]
    )


@lowers("narrow")
def _narrow(input: Node, dim: int, start: int, length: int) -> Node:
    axis = axis_of(input, dim)
    start, length = listed([start, length])
    start += input.shape[axis] * (start < 0)
    if not 0 <= start <= start + length <= input.shape[axis]:
        raise Unfusable(f"axis {axis} of {input.shape} has no {length} elements from {start}")
    return shaping.narrow(input, axis, start, length)


@lowers("split split_with_sizes")
def _split(
    tensor: Node, split_size_or_sections: Ints | None = None, dim: int = 0, split_size: Ints = ()
) -> tuple[Node, ...]:
    sizes = split_size if split_size_or_sections is None else split_size_or_sections
    total = tensor.shape[axis_of(tensor, dim)]
    if not isinstance(sizes, Sequence):
        sizes = [min(sizes, total - start) for start in range(0, total, sizes)] if total else [0]
    if sum(sizes) != total:
        raise Unfusable(f"the sizes {sizes} do not add up to {total}")
    return tuple(_narrow(tensor, dim, sum(sizes[:i]), size) for i, size in enumerate(sizes))


@lowers("chunk")
def _chunk(input: Node, chunks: int, dim: int = 0) -> tuple[Node, ...]:
    total = input.shape[axis_of(input, dim)]
    return _split(input, cdiv(total, chunks) or [0] * chunks, dim)


@lowers("select")
def _select(input: Node, dim: int, index: int) -> Node:
    return _index(input, (*[slice(None)] * axis_of(input, dim), index))


@lowers("__getitem__")
def _index(input: Node, key: object) -> Node:
    items = list(key) if isinstance(key, tuple) else [key]
    is_basic = all(item is None or item is ... or type(item) in (int, slice) for item in items)
    if not is_basic or leaves(Node, items):
        raise Unfusable("it indexes with a tensor or a list")
    spare = input.rank - sum(item is not None and item is not ... for item in items)
    place = items.index(...) if ... in items else len(items)
    items[place : place + 1] = [slice(None)] * spare
    shape: list[int] = []
    axis_maps: list[AxisMap] = []
    for item in items:
        if item is None:
            shape.append(1)
        elif isinstance(item, int):
            axis_maps.append(AxisMap(None, range(input.shape[len(axis_maps)])[item]))
        elif isinstance(item, slice):
            taken = range(input.shape[len(axis_maps)])[item]
            if taken.step < 1:
                raise Unfusable(f"a slice has a step of {taken.step}")
            axis_maps.append(AxisMap(len(shape), taken.start, taken.step))
            shape.append(len(taken))
    return shaping.strided_view(input, shape, axis_maps)


@lowers("__setitem__")
def _assign(input: Node, key: object, value: Node | float) -> Changed:
    if isinstance(key, Node) and key.shape == input.shape and getattr(value, "rank", 0) == 0:
        return Changed(None, [(input, masked_fill(input, key, value))])
    return Changed(None, [(_index(input, key), cast(value, input.dtype))])


@lowers("Tensor.index_copy_", takes_context=True)
def _index_copy(context: Context, input: Node, dim: int, index: Node, source: Node) -> Changed:
    axis = axis_of(input, dim)
    fits = input.rank and source.shape == shaping.with_size(input.shape, axis, index.numel)
    if not (
        fits and index.rank == 1 and index.dtype == torch.int64 and source.dtype == input.dtype
    ):
        raise Unfusable(f"{source} and {index} do not fit axis {axis} of {input}")
    if context.records or not source.numel or index.numel > input.shape[axis]:
        raise Unfusable("we copy by index only to fill a cache, without gradients", Cause.NO_RULE)
    updated = memory.index_store(input, source, axis, index)
    return Changed(input, [(input, shaping.viewed_again(input, updated))])


RULES[operator.getitem] = RULES[torch.Tensor.__getitem__]
RULES[operator.setitem] = RULES[torch.Tensor.__setitem__]
lowers("view_as reshape_as")(lambda input, other: shaping.reshape(input, other.shape))
lowers("expand_as")(lambda input, other: shaping.expand(input, other.shape))
lowers("unsqueeze")(lambda input, dim: shaping.unsqueeze(input, axis_of(input, dim, added=1)))
lowers("t")(lambda input: shaping.permute(input, [[], [0], [1, 0]][input.rank]))
lowers("detach")(shaping.detach)
lowers("unbind")(
    lambda input, dim=0: tuple(_select(input, dim, i) for i in range(input.shape[dim]))
)
# These in-place forms change a tensor's shape or its place in autograd, and not its values.
for _name in "squeeze_ unsqueeze_ transpose_ swapaxes_ swapdims_ t_ detach_".split():
    del RULES[getattr(torch.Tensor, _name)]
del RULES[torch.detach_]


@lowers("cat concat concatenate")
def _cat(tensors: Sequence[Node], dim: int = 0) -> Node:
    dtype = result_dtype(*tensors)
    parts = [cast(part, dtype) for part in tensors if part.shape != (0,)] or [tensors[0]]
    if parts[0].rank == 0:
        raise Unfusable("tensors of no axes cannot be concatenated")
    return shaping.cat(parts, axis_of(parts[0], dim), dtype)


@lowers("stack")
def _stack(tensors: Sequence[Node], dim: int = 0) -> Node:
    axis = axis_of(tensors[0], dim, added=1)
    return _cat([shaping.unsqueeze(part, axis) for part in tensors], axis)


@lowers("roll")
def _roll(input: Node, shifts: Ints, dims: Ints) -> Node:
    if not input.numel or not listed([dims]):
        raise Unfusable("it rolls an empty tensor, or a flattened one")
    for shift, dim in zip(listed([shifts]), listed([dims]), strict=True):
        moved = shift % input.shape[dim]
        input = _cat(_split(input, [input.shape[dim] - moved, moved], dim)[::-1], dim)
    return input


@lowers("pad")
def _pad(
    input: Node, pad: Sequence[int], mode: str = "constant", value: Node | float | None = None
) -> Node:
    if mode != "constant":
        raise Unfusable(f"we pad with a constant, and not in mode {mode!r}")
    filling = cast(0 if value is None else in_range(value, input.dtype), input.dtype)
    for index, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        axis = axis_of(input, -1 - index)
        kept = input.shape[axis] + min(before, 0) + min(after, 0)
        input = _narrow(input, axis, max(-before, 0), kept)
        input = shaping.pad(input, axis, max(before, 0), max(after, 0), filling)
    return nodes.copy(input)


def _repeated(
    input: Node, counts: Sequence[int], *, interleaved: bool, channels_last: bool = False
) -> Node:
    pairs = [
        (size, count) if interleaved else (count, size)
        for size, count in zip(input.shape, counts, strict=True)
    ]
    axis_maps = [AxisMap(2 * axis + (not interleaved)) for axis in range(input.rank)]
    spread = shaping.strided_view(input, [size for pair in pairs for size in pair], axis_maps)
    shape = [math.prod(pair) for pair in pairs]
    outer = dense_strides(shape, channels_last)
    steps = ((step * inner, step) for step, (_, inner) in zip(outer, pairs, strict=True))
    strides = tuple(itertools.chain(*steps))
    return nodes.copy(shaping.reshape(nodes.copy(spread, strides=strides), shape), strides=outer)


@lowers("Tensor.repeat")
def _repeat(input: Node, *repeats: Ints) -> Node:
    counts = listed(repeats)
    padded = shaping.reshape(input, (1,) * (len(counts) - input.rank) + input.shape)
    return _repeated(padded, counts, interleaved=False)


@lowers("repeat_interleave")
def _repeat_interleave(
    input: Node, repeats: int, dim: int, *, output_size: int | None = None
) -> Node:
    counts = [repeats if i == axis_of(input, dim) else 1 for i in range(input.rank)]
    return _repeated(input, counts, interleaved=True)


@lowers("interpolate")
def _upsample(
    input: Node,
    size: object = None,
    scale_factor: object = None,
    mode: str = "nearest",
    **rest: object,
) -> Node:
    factor = next((factor for factor in (2, 4, 8) if factor == scale_factor), 0)
    if mode != "nearest" or size or not factor or input.rank < 3 or any(rest.values()):
        raise Unfusable("we interpolate only to the nearest pixel, by a factor of 2, 4 or 8")
    counts = [1, 1, *[factor] * (input.rank - 2)]
    return _repeated(
        input, counts, interleaved=True, channels_last=shaping.lies_channels_last(input)
    )
