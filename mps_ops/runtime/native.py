"""Converts a plan to the form that csrc/module.cpp reads."""

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mps_ops.runtime import private_torch, tracing
from mps_ops.runtime.keys import DTYPE_CODES, signature_of
from mps_ops.runtime.plan import Allocate, CallAten, Free, Grid, Kernel, Launch, Step, View
from mps_ops.runtime.runtime_values import CallFloat, CallInt, Patch, ProgramParams, RuntimeInt
from mps_ops.runtime.tensor_meta import TensorMeta


class NativeLayout(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype_code: int


class NativeAllocate(NamedTuple):
    slot: int
    layout: NativeLayout


class NativeView(NamedTuple):
    slot: int
    layout: NativeLayout
    base: int
    offset: int


class NativeLaunch(NamedTuple):
    kernel: int
    buffers: Sequence[int]
    parameters: bytes
    threads: Grid
    group_size: Grid
    patches: Sequence[Patch] = ()
    program_params: ProgramParams = ProgramParams()
    note: bytes = b""


class NativeArgument(NamedTuple):
    kind: str
    word: int = 0
    text: str = ""
    items: Sequence["NativeArgument"] = ()


class NativeCallAten(NamedTuple):
    name: str
    overload: str
    arguments: Sequence[NativeArgument]
    results: Sequence[int]
    layouts: Sequence[NativeLayout]
    returns_list: bool
    note: bytes


NativeStep = NativeAllocate | NativeView | NativeLaunch | NativeCallAten | Free


class NativePlan(NamedTuple):
    steps: Sequence[NativeStep]
    results: Sequence[int] = ()
    runtime_ints: Sequence[RuntimeInt] = ()
    slot_count: int = 0
    returns_list: bool = False


def native_step(step: Step, handle_of: Callable[[Kernel], int]) -> NativeStep:
    if isinstance(step, Allocate):
        return NativeAllocate(step.meta.slot, _layout(step.meta))
    if isinstance(step, View):
        return NativeView(step.meta.slot, _layout(step.meta), step.base, step.offset)
    if isinstance(step, Launch):
        return native_launch(step, handle_of)._replace(note=tracing.launch_note(step))
    return _call_aten(step) if isinstance(step, CallAten) else step


def native_launch(launch: Launch, handle_of: Callable[[Kernel], int]) -> NativeLaunch:
    return NativeLaunch(
        handle_of(launch.kernel),
        launch.reads,
        launch.parameters,
        # Metal's grid counts threads, not threadgroups.
        (launch.groups[0] * launch.group_size, launch.groups[1], launch.groups[2]),
        (launch.group_size, 1, 1),
        launch.patches,
        launch.program_params,
    )


def _layout(meta: TensorMeta) -> NativeLayout:
    return NativeLayout(meta.shape, meta.strides, DTYPE_CODES[meta.dtype])


def _call_aten(step: CallAten) -> NativeCallAten:
    name, _, overload = step.op.name().partition(".")
    pairs = zip(signature_of(step.op), step.arguments, strict=True)
    return NativeCallAten(
        name,
        overload,
        [_argument(kind, value) for kind, value in pairs],
        step.results,
        [_layout(meta) for meta in step.metas],
        private_torch.returns_list(step.op),
        tracing.fallback_note(step),
    )


def _argument(kind: str, value: object) -> NativeArgument:
    if value is None:
        return NativeArgument("i", 0)
    if kind[0] == "?":
        return NativeArgument("?", items=[_argument(kind[1:], value)])
    if isinstance(value, TensorMeta):
        return NativeArgument("T", value.slot)
    if isinstance(value, CallFloat | CallInt | RuntimeInt):
        return NativeArgument("f" if isinstance(value, CallFloat) else "r", value.position)
    if isinstance(value, str):
        return NativeArgument("s", text=value)
    if isinstance(value, Sequence):
        return NativeArgument("[", items=[_argument(kind[1:], item) for item in value])
    (word,) = struct.unpack("q", struct.pack("d" if kind == "f" else "q", value))
    return NativeArgument("i", word)
