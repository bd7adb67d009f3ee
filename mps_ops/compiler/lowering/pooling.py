"""The rules for max and average pooling, in one and two dimensions."""

from collections.abc import Sequence
from functools import partial

from mps_ops.compiler.ir import shaping
from mps_ops.compiler.ir.memory import call_primitive
from mps_ops.compiler.ir.nodes import Node, Unfusable
from mps_ops.compiler.ir.pooling import Pool
from mps_ops.compiler.lowering.reductions import contiguous_as, floating
from mps_ops.compiler.lowering.rules import Ints, lowers
from mps_ops.families.pool.problem import MOST_TAPS, Axis, Pooling

_NO_AXIS = Axis(1, 1, 1, 0)


def _max_pool(
    rank: int,
    input: Node,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Node:
    axes = _axes(rank, input, ceil_mode, kernel_size, stride, padding, dilation)
    if return_indices or axes[0].window * axes[1].window > MOST_TAPS:
        raise Unfusable(f"we give no indices, and take windows of up to {MOST_TAPS} elements")
    return _pooled(rank, input, Pooling(*axes, is_max=True))


def _avg_pool(
    rank: int,
    input: Node,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Node:
    if divisor_override == 0:
        raise Unfusable("its divisor is 0")
    axes = _axes(rank, input, ceil_mode, kernel_size, stride, padding, 1)
    return _pooled(rank, input, Pooling(*axes, False, count_include_pad, divisor_override))


def _adaptive_avg_pool(rank: int, input: Node, output_size: Ints) -> Node:
    sizes, wanted = _sides(rank, input), _for_each_axis(rank, output_size)
    if set(wanted) == {1}:
        axes = range(input.rank - rank, input.rank)
        return contiguous_as(shaping.mean(input, axes), input.dtype)
    pairs = list(zip(sizes, wanted, strict=True))
    if any(count < 1 or size % count for size, count in pairs):
        raise Unfusable(f"we pool only by equal windows, not from {sizes} to {wanted}")
    return _avg_pool(rank, input, [size // count for size, count in pairs])


def _sides(rank: int, input: Node) -> Sequence[int]:
    if floating(input).rank - rank not in (1, 2) or not input.numel:
        raise Unfusable(f"we cannot pool {input} along {rank} axes")
    return input.shape[-rank:]


def _for_each_axis(rank: int, setting: Ints) -> list[int]:
    given = [setting] if isinstance(setting, int) else list(setting)
    if len(given) not in (1, rank):
        raise Unfusable(f"{setting} is no setting for {rank} axes")
    return given * (rank // len(given))


def _axes(
    rank: int, input: Node, ceil_mode: bool, window: Ints, stride: Ints | None, *others: Ints
) -> tuple[Axis, Axis]:
    settings = window, window if stride in (None, [], ()) else stride, *others
    columns = _sides(rank, input), *(_for_each_axis(rank, x) for x in settings if x is not None)
    axes = [Axis(*own)._replace(ceil_mode=ceil_mode) for own in zip(*columns, strict=True)]
    for axis in axes:
        is_positive = min(axis.window, axis.stride, axis.dilation) > 0
        if not (is_positive and 0 <= axis.padding <= axis.window // 2 and axis.pooled > 0):
            raise Unfusable(f"{axis} has no valid windows")
    return axes[0] if rank == 2 else _NO_AXIS, axes[-1]


def _pooled(rank: int, input: Node, pooling: Pooling) -> Node:
    leading = input.shape[:-rank]
    shape = (*(1, *leading)[-2:], pooling.down.size, pooling.across.size)
    images = shaping.reshape(input, shape)
    channels_last = input.rank == 4 and shaping.lies_channels_last(input)
    result = call_primitive(Pool(pooling, channels_last), images)[0]
    return result if input.rank == 4 else shaping.reshape(result, (*leading, *result.shape[-rank:]))


for _rank in 1, 2:
    lowers(f"max_pool{_rank}d")(partial(_max_pool, _rank))
    lowers(f"avg_pool{_rank}d")(partial(_avg_pool, _rank))
    lowers(f"adaptive_avg_pool{_rank}d")(partial(_adaptive_avg_pool, _rank))
