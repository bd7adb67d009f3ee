"""Implements the libraries and kernels of torch.mps.compile_shader on the virtual device."""

from collections.abc import Mapping, Sequence
from ctypes import c_void_p

import torch

from mps_ops.sim import executor
from mps_ops.sim.language.program import MAX_BUFFERS

_CASTS = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int32": torch.int32,
    "int16": torch.int16,
    "int8": torch.int8,
    "uint8": torch.uint8,
}
_MAX_BYTES = 4096

# c10::metal::ErrorMessages holds a count, then records of file, function, message and line.
_ERROR_BYTES = 4 + 30 * 512
_FIRST_MESSAGE = slice(4 + 256, 4 + 256 + 250)


class ShaderLibrary:
    def __init__(self, source: str, constants: Mapping[int, int] | None = None) -> None:
        self._library = executor.Library(source, constants)

    def __getattr__(self, name: str) -> "MetalKernel":
        if name.startswith("__") or name == "_library":
            raise AttributeError(name)
        kernel = MetalKernel(self._library.load(name))
        setattr(self, name, kernel)
        return kernel

    def __dir__(self) -> list[str]:
        return list(self._library.program.kernels)


class MetalKernel:
    thread_execution_width = 32

    def __init__(self, handle: c_void_p) -> None:
        self._handle = handle

    @property
    def max_threads_per_threadgroup(self) -> int:
        return int(executor.native().sim_max_threads(self._handle))

    @property
    def static_thread_group_memory_length(self) -> int:
        return int(executor.native().sim_threadgroup_bytes(self._handle))

    def __call__(
        self,
        *args: object,
        threads: int | Sequence[int] | None = None,
        group_size: int | Sequence[int] | None = None,
        arg_casts: str | Mapping[int, str] | None = None,
        error_buf_idx: int | None = None,
    ) -> None:
        if len(args) > MAX_BUFFERS:
            raise RuntimeError(f"a kernel takes {MAX_BUFFERS} arguments at most, not {len(args)}")
        if isinstance(arg_casts, str):
            arg_casts = dict.fromkeys(range(len(args)), arg_casts)
        casts = arg_casts or {}
        buffers = {slot: _as_buffer(arg, casts.get(slot)) for slot, arg in enumerate(args)}
        if error_buf_idx is not None:
            buffers[error_buf_idx] = torch.zeros(_ERROR_BYTES, dtype=torch.uint8, device="cpu")
        if threads is None:
            threads = next((arg.numel() for arg in args if isinstance(arg, torch.Tensor)), ())
        grid = _as_extent(threads)
        executor.launch(self._handle, buffers, grid, self._group_size(grid, group_size))
        if error_buf_idx is not None:
            _raise_reported_error(bytes(buffers[error_buf_idx].tolist()))

    def _group_size(self, grid: list[int], stated: int | Sequence[int] | None) -> list[int]:
        if not 1 <= len(grid) <= 3:
            raise RuntimeError(f"Number of threads is undefined or has wrong dimension: {grid}")
        limit = self.max_threads_per_threadgroup
        if stated is None:
            return [max(1, min(grid[0], limit)) if len(grid) == 1 else limit]
        size = _as_extent(stated)
        if len(size) != len(grid):
            raise RuntimeError(f"threads {grid} and group_size {size} must have the same dimension")
        if torch.Size(size).numel() > limit:
            raise ValueError(f"Threadgroup size exceeds {limit} limit: {size}")
        return size


def _as_extent(value: int | Sequence[int]) -> list[int]:
    extent = [value] if isinstance(value, int) else [int(count) for count in value]
    if any(count < 0 for count in extent):
        raise ValueError(f"a number of threads cannot be negative: {extent}")
    return extent


def _as_buffer(argument: object, cast: str | None) -> torch.Tensor:
    if isinstance(argument, torch.Tensor):
        if argument.is_mps:
            return argument
        if not argument.is_cpu or argument.dim() > 0:
            raise RuntimeError(f"Passed {argument.device.type.upper()} tensor to MPS op")
        return argument.float() if argument.dtype == torch.float64 else argument.clone()

    values = list(argument) if isinstance(argument, list | tuple) else [argument]
    if not values or not isinstance(values[0], int | float):
        raise RuntimeError(f"Unsupported argument type: {argument!r}")
    dtype = torch.float32 if isinstance(values[0], float) else torch.int64
    buffer = torch.tensor(values, dtype=dtype, device="cpu")
    if cast is not None and cast not in _CASTS:
        raise RuntimeError(f"Unsupported cast instruction {cast}")
    buffer = buffer.to(_CASTS[cast]) if cast else buffer
    if buffer.nbytes > _MAX_BYTES:
        raise RuntimeError(f"a list of {buffer.nbytes} bytes is over Metal's limit of {_MAX_BYTES}")
    return buffer


def _raise_reported_error(report: bytes) -> None:
    if any(report[:4]):
        message = report[_FIRST_MESSAGE].partition(b"\0")[0].decode(errors="replace")
        raise torch.AcceleratorError(message)
