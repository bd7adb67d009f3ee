"""Drives native/shim.cpp: compiles kernels for it, launches them and plants faults."""

import _thread
import ctypes
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import POINTER, c_bool, c_char_p, c_int64, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import torch

from mps_ops.runtime.device import required_device
from mps_ops.sim import build, chips, toolchain
from mps_ops.sim.language import strict
from mps_ops.sim.language.program import Program
from mps_ops.sim.language.tokens import MetalError
from mps_ops.sim.language.translation import translate

SHIM_CALLS = (
    "create_shader_library",
    "get_kernel_function",
    "run_command_block",
    "start_encoding",
    "set_arg_tensor",
    "set_arg_bytes",
    "dispatch",
)

checked = False  # enable() sets this.


class _Parameter(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("slot", c_uint),
        ("writable", c_bool),
        ("in_constant_space", c_bool),
        ("optional", c_bool),
    )


class _Binding(ctypes.Structure):
    _fields_ = (
        ("slot", c_uint),
        ("address", c_void_p),
        ("element_bytes", c_int64),
        ("rank", c_int64),
        ("sizes", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
    )


@functools.cache
def native() -> ctypes.CDLL:
    library = ctypes.CDLL(str(build.native_library()))
    library.torch_exception_get_what_without_backtrace.restype = c_char_p
    library.sim_set_compiler(_COMPILER)
    return library


def check_status(status: int) -> None:
    if status != 0:
        raise RuntimeError(native().torch_exception_get_what_without_backtrace().decode())


class Library:
    """Holds a source that passed the strict pass. `constants` are function constants, by index."""

    def __init__(
        self, source: str, constants: Mapping[int, int] | None = None, *, pedantic: bool = False
    ) -> None:
        self.program = Program(source, chips.metal_version(required_device()))
        self._constants = constants or {}
        self._checked = checked
        strict.check(self.program, self._constants, pedantic=pedantic)

    def load(self, name: str) -> c_void_p:
        if name not in self.program.kernels:
            known = ", ".join(self.program.kernels) or "none"
            raise RuntimeError(
                f"Failed to create function state object for {name}; kernels: {known}"
            )
        kernel = self.program.kernels[name]
        translated = translate(self.program, kernel, for_cuda=False, constants=self._constants)
        try:
            path = build.kernel_library(translated, checked=self._checked)
        except toolchain.CompilerError as error:
            raise MetalError(str(error)) from None
        buffers = [
            _Parameter(p.name.encode(), p.slot, p.writable, p.in_constant_space, p.optional)
            for p in kernel.parameters
            if p.slot is not None
        ]
        handle = c_void_p()
        table = _array(_Parameter, buffers), c_size_t(len(buffers))
        status = native().sim_load_kernel(
            bytes(path), name.encode(), c_bool(self._checked), *table, ctypes.byref(handle)
        )
        check_status(status)
        return handle


def _array(element_type: Any, values: Sequence[object]) -> object:
    return (element_type * len(values))(*values)


def launch(
    kernel: c_void_p,
    buffers: Mapping[int, torch.Tensor],
    threads: Sequence[int],
    group_size: Sequence[int],
) -> None:
    bindings = [
        _Binding(
            slot,
            tensor.data_ptr(),
            tensor.element_size(),
            tensor.dim(),
            _array(c_int64, tensor.shape),
            _array(c_int64, tensor.stride()),
        )
        for slot, tensor in buffers.items()
    ]
    extents = [_array(c_uint64, [*extent, 1, 1][:3]) for extent in (threads, group_size)]
    count = c_size_t(len(bindings))
    check_status(native().sim_launch(kernel, _array(_Binding, bindings), count, *extents))


def _compile_for_launcher(source: bytes, name: bytes, error: int, capacity: int) -> int | None:
    try:
        return _launcher_library(source).load(name.decode()).value
    except KeyboardInterrupt:  # ctypes would swallow it.
        _thread.interrupt_main()
    except Exception as failure:
        message = str(failure).encode()[: capacity - 1] + b"\0"
        ctypes.memmove(error, message, len(message))
    return None


_COMPILER = ctypes.CFUNCTYPE(c_void_p, c_char_p, c_char_p, c_void_p, c_size_t)(
    _compile_for_launcher
)


def _launcher_library(source: bytes) -> Library:
    """Checks one of the launcher's shaders against our own rules as well as Metal's."""
    if not source.isascii():
        line = next(n for n, text in enumerate(source.splitlines(), 1) if not text.isascii())
        raise MetalError(f"program_source:{line}: error: the source is not ASCII")
    library = Library(source.decode(), pedantic=True)
    program = library.program
    if len(program.kernels) != 1:
        raise MetalError(f"a library must hold one kernel, and this has {len(program.kernels)}")
    for kernel in program.kernels.values():
        if "max_total_threads_per_threadgroup" not in program.attributes(kernel.definition.head):
            raise MetalError(f"kernel {kernel.name} lacks max_total_threads_per_threadgroup")
    return library


@contextmanager
def planted_fault(
    call: str, message: str = "planted fault", *, kernel: str = "", times: int = -1
) -> Iterator[None]:
    """Fails a shim call for kernels with `kernel` in their name; silently, if `message` is ""."""
    if call not in SHIM_CALLS:
        raise ValueError(f"no shim call is named {call!r}; they are {SHIM_CALLS}")
    native().sim_plant_fault(call.encode(), kernel.encode(), message.encode(), times)
    try:
        yield
    finally:
        native().sim_plant_fault(call.encode(), b"", b"", 0)


@contextmanager
def pipeline_thread_limit(limit: int) -> Iterator[None]:
    """Lowers the threadgroup limit, as a kernel's register pressure does on a GPU."""
    native().sim_limit_threads(limit)
    try:
        yield
    finally:
        native().sim_limit_threads(1024)


@contextmanager
def kernels_skipped() -> Iterator[None]:
    """Makes this thread's launches go through the shim without executing their kernels."""
    native().sim_skip_kernels(True)
    try:
        yield
    finally:
        native().sim_skip_kernels(False)
