"""Runs our plans, and the same Metal text, on an NVIDIA GPU through NVRTC. A development tool.

It needs the packages cuda-bindings and nvidia-cuda-nvrtc, which a CUDA build of torch brings along.
"""

import contextlib
import copy
import ctypes
import functools
import math
import multiprocessing
import struct
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver, nvrtc

from mps_ops.compiler.scheduling.schedule import plan_schedule
from mps_ops.registry import overrides
from mps_ops.registry.family import Config
from mps_ops.runtime.device import Device, set_device
from mps_ops.runtime.plan import Kernel, Launch, Planner
from mps_ops.runtime.planned_call import PlannedCall, blank
from mps_ops.runtime.rates import BySize, Rates
from mps_ops.runtime.runtime_values import Patch
from mps_ops.runtime.tensor_meta import TensorMeta
from mps_ops.sim import toolchain
from mps_ops.sim.chips import H100, H200
from mps_ops.sim.language.program import Program
from mps_ops.sim.language.tokens import MetalError
from mps_ops.sim.language.translation import translate

Argument = torch.Tensor | bytes | None  # bytes are parameters; None leaves a slot unbound


def _unwrap(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if int(status) != 0:
        raise RuntimeError(f"CUDA call failed: {status!r}")
    return values[0] if values else None


class Specialisation(NamedTuple):
    """Holds all that a cubin depends on."""

    source: str
    name: str
    group_size: tuple[int, ...]
    parameter_sizes: tuple[int, ...]  # for each slot: its bytes if it is parameters, or else 0
    constants: tuple[tuple[int, int], ...] = ()
    architecture: str = "sm_90"
    widens_products: bool = False


def to_cuda(wanted: Specialisation) -> str:
    source, name, group_size, parameter_sizes, constants, *_ = wanted
    program = Program(source, metal_version=310)
    declarations = [
        f"const __grid_constant__ msl::Bytes<{size}> slot{i}"
        if size
        else f"void* __restrict__ slot{i}"
        for i, size in enumerate(parameter_sizes)
    ]
    addresses = [f"(void*){'&' * bool(size)}slot{i}" for i, size in enumerate(parameter_sizes)]
    macros = {
        **{f"GROUP_{axis}": size for axis, size in zip("XYZ", [*group_size, 1, 1], strict=False)},
        "USES_MATRICES": int(
            math.prod(group_size) % 32 == 0
            and any(word.startswith("simdgroup_mul") for word in program.tokens.texts)
        ),
        "WIDENS_PRODUCTS": int(wanted.widens_products),
        "ENTRY_PARAMETERS": ", ".join(declarations),
        "ENTRY_BUFFERS": ", ".join(addresses),
    }
    return "\n".join(
        [
            *(f"#define MSL_{macro} {value}" for macro, value in macros.items()),
            "namespace program {",
            "#include <backend_cuda.h>",
            translate(program, program.kernels[name], for_cuda=True, constants=dict(constants)),
            "}",
        ]
    )


def compile_cubin(wanted: Specialisation) -> bytes:
    """Compiles the kernel, which needs no GPU."""
    code = to_cuda(wanted)
    options = [f"-arch={wanted.architecture}", "-std=c++20", "-default-device", "-w", "-lineinfo"]

    def build(target: Path) -> None:
        unit = _unwrap(nvrtc.nvrtcCreateProgram(code.encode(), b"kernel.cu", 0, [], []))
        encoded = [option.encode() for option in (*options, f"-I{toolchain.INCLUDE}")]
        (status,) = nvrtc.nvrtcCompileProgram(unit, len(encoded), encoded)
        if int(status) != 0:
            log = bytearray(_unwrap(nvrtc.nvrtcGetProgramLogSize(unit)))
            nvrtc.nvrtcGetProgramLog(unit, log)
            raise MetalError(log.decode(errors="replace"))
        cubin = bytearray(_unwrap(nvrtc.nvrtcGetCUBINSize(unit)))
        _unwrap(nvrtc.nvrtcGetCUBIN(unit, cubin))
        nvrtc.nvrtcDestroyProgram(unit)
        target.write_bytes(cubin)

    key = [code, *options, toolchain.stand_in_digest(), str(nvrtc.nvrtcVersion())]
    return toolchain.cached("kernel.cubin", key, build).read_bytes()


_awaited: set[Specialisation] = set()
_functions: dict[Specialisation, object] = {}
_widens_products = ContextVar("widens_products", default=False)


@contextlib.contextmanager
def widened_products() -> Iterator[None]:
    """Launches made here multiply 16-bit matrices at float32's rate, as an M1 to M4 does."""
    token = _widens_products.set(True)
    set_device(this_gpu())
    try:
        yield
    finally:
        _widens_products.reset(token)
        set_device(this_gpu())


class CudaLaunch:
    """One launch of any Metal kernel. Calling it enqueues it on torch's stream."""

    def __init__(
        self,
        source: str,
        name: str,
        arguments: Sequence[Argument],
        groups: Sequence[int],
        group_size: Sequence[int],
        constants: Mapping[int, int] | None = None,
    ) -> None:
        sizes = tuple(len(value) if isinstance(value, bytes) else 0 for value in arguments)
        architecture = "sm_{}{}".format(*torch.cuda.get_device_capability())
        settings = tuple((constants or {}).items()), architecture, _widens_products.get()
        self._wanted = Specialisation(source, name, tuple(group_size), sizes, *settings)
        if self._wanted not in _functions:
            _awaited.add(self._wanted)
        self._arguments = arguments  # keeps the tensors alive
        self._shape = (*[*groups, 1, 1][:3], torch.Size(group_size).numel(), 1, 1)
        self._values = [
            ctypes.create_string_buffer(value, len(value) + 16)
            if isinstance(value, bytes)
            else ctypes.c_void_p(0 if value is None else value.data_ptr())
            for value in arguments
        ]
        self._pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, self._values))

    def __call__(self) -> None:
        stream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        pointers = ctypes.addressof(self._pointers)
        if self._wanted not in _functions:
            _load_awaited()
        function = _functions[self._wanted]
        _unwrap(driver.cuLaunchKernel(function, *self._shape, 0, stream, pointers, 0))


def _load_awaited() -> None:
    """Compiles, side by side, for every launch that has been made so far."""
    awaited = list(_awaited)
    _awaited.clear()
    torch.cuda.synchronize()  # makes torch's context current on this thread
    for wanted, cubin in zip(awaited, workers().map(compile_cubin, awaited), strict=True):
        module = _unwrap(driver.cuModuleLoadData(cubin))
        _functions[wanted] = _unwrap(driver.cuModuleGetFunction(module, b"msl_entry"))


@functools.cache
def workers() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"))


def this_gpu() -> Device:
    """The GPU gets what an M4 can run, with its own cores and rates."""
    properties = torch.cuda.get_device_properties()
    rates = H200 if "H200" in properties.name else H100
    if _widens_products.get():
        rates = Rates(*(x._replace(narrow=x.wide) if isinstance(x, BySize) else x for x in rates))  # type: ignore[arg-type]
    cores = properties.multi_processor_count
    return Device(properties.name, 9, cores, (15, 0), "", simulated=True, foreign_rates=rates)


class CudaPlan:
    """A plan on CUDA tensors, with outputs that start as NaN. Calling it replays the plan."""

    def __init__(self, planner: Planner, *args: object, config: Config | None = None) -> None:
        override_id = overrides.override_id_of(config)
        self._call = PlannedCall(planner, *args, device=this_gpu(), override_id=override_id)
        self.plan = self._call.plan
        self._bind_to(self._call.tensors)

    def on_copies(self, copies: Mapping[torch.Tensor, torch.Tensor]) -> "CudaPlan":
        """Returns the same plan with these tensors replaced by their copies."""
        other = copy.copy(self)
        other._bind_to([copies.get(tensor, tensor) for tensor in self._call.tensors])
        return other

    def _bind_to(self, tensors: Sequence[torch.Tensor]) -> None:
        self._launches: list[CudaLaunch] = []

        def bind(launch: Launch, buffers: list[torch.Tensor]) -> None:
            self._launches.append(_bind(launch, buffers, (), self.plan.fixed_ints))

        self.results = self._call.interpret(
            tensors, allocate=lambda meta: blank(meta, "cuda"), launch=bind
        )

    def __call__(self) -> torch.Tensor:
        for launch in self._launches:
            launch()
        return self.results[0]


class CudaGroups:
    """Runs the compiler's schedules on CUDA tensors. See schedule.retargeted()."""

    def __init__(self) -> None:
        self.launch_count = 0
        self.only_compiles = False  # a dry run first lets all kernels compile side by side
        self._calls: dict[tuple[int, ...], PlannedCall] = {}

    def __call__(
        self,
        number: int,
        tensors: Sequence[torch.Tensor],
        floats: Sequence[float],
        ints: Sequence[int],
    ) -> list[torch.Tensor]:
        key = number, *(TensorMeta.of(tensor).alignment_bytes for tensor in tensors)
        if key not in self._calls:
            self._calls[key] = PlannedCall(
                plan_schedule, number, list(tensors), floats, ints, device=this_gpu()
            )
            self._calls[key].tensors.clear()  # the cache must not keep them alive

        def allocate(meta: TensorMeta) -> torch.Tensor:
            tensor = torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device="cuda")
            return tensor.zero_() if self.only_compiles else tensor  # ATen may use it as an index

        def launch(step: Launch, buffers: list[torch.Tensor]) -> None:
            enqueue = _bind(step, buffers, floats, ints)
            if not self.only_compiles:
                enqueue()
                self.launch_count += 1

        return self._calls[key].interpret(
            tensors, floats, ints, allocate=allocate, launch=launch, call_aten=_refuse
        )


def _refuse(*call: object) -> None:
    raise RuntimeError("a group was left to ATen, whose time must not pass for ours")


@functools.cache
def _source_of(kernel: Kernel) -> str:
    return kernel.source


def _bind(
    launch: Launch, buffers: Sequence[torch.Tensor], floats: Sequence[float], ints: Sequence[int]
) -> CudaLaunch:
    def patched(packed: bytes, patches: Sequence[Patch]) -> bytearray:
        block = bytearray(packed)
        for patch in patches:
            struct.pack_into(
                "i", block, patch.byte_offset, patch.value_at(ints[patch.argument.position])
            )
        return block

    program = patched(launch.program_params.packed, launch.program_params.patches)
    for position, offset in launch.program_params.floats:
        struct.pack_into("f", program, offset, floats[position])
    blocks = program, patched(launch.parameters, launch.patches)
    arguments: list[Argument] = [*buffers, *(bytes(block) for block in blocks if block)]
    kernel = launch.kernel
    return CudaLaunch(
        _source_of(kernel), kernel.name, arguments, launch.groups, [launch.group_size]
    )
