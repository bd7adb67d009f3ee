"""A plan in the form that csrc/module.cpp reads."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mps_ops.runtime.keys import DTYPE_CODES
from mps_ops.runtime.plan import Grid, Kernel, Plan
from mps_ops.runtime.tensor_meta import TensorMeta


class NativeAllocation(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype_code: int


class NativeLaunch(NamedTuple):
    kernel: int
    buffers: Sequence[int]
    parameters: bytes
    threads: Grid
    group_size: Grid
    operands: bytes = b""
    floats: Sequence[tuple[int, int]] = ()


class NativePlan(NamedTuple):
    allocations: Sequence[NativeAllocation] = ()
    launches: Sequence[NativeLaunch] = ()
    results: Sequence[int] = ()
    stock_operator: str = ""
    note: bytes = b""
    returns_list: bool = False


def native_allocation(meta: TensorMeta) -> NativeAllocation:
    return NativeAllocation(meta.shape, meta.strides, DTYPE_CODES[meta.dtype])


def native_launches(plan: Plan, handle_of: Callable[[Kernel], int]) -> list[NativeLaunch]:
    return [
        NativeLaunch(
            handle_of(launch.kernel),
            [buffer.slot for buffer in launch.buffers],
            launch.parameters,
            # Metal's grid counts threads, not threadgroups.
            (launch.groups[0] * launch.group_size, launch.groups[1], launch.groups[2]),
            (launch.group_size, 1, 1),
            *launch.operands,
        )
        for launch in plan.launches
    ]
