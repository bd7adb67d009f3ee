"""Runs our plans, and the same Metal text, on an NVIDIA GPU through NVRTC. A development tool.

It needs the packages cuda-bindings and nvidia-cuda-nvrtc, which a CUDA build of torch brings along.
"""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

from mps_ops.ops.operator import OPERATORS
from mps_ops.registry import overrides
from mps_ops.registry.configs import Config
from mps_ops.runtime.device import Device
from mps_ops.runtime.plan import Launch, Plan
from mps_ops.runtime.spec import Spec
from mps_ops.sim import toolchain
from mps_ops.sim.language.program import Program
from mps_ops.sim.language.tokens import MetalError
from mps_ops.sim.language.translation import translate

Argument = torch.Tensor | bytes | None  # bytes are parameters; None leaves a slot unbound


def _unwrap(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if int(status) != 0:
        raise RuntimeError(f"CUDA call failed: {status!r}")
    return values[0] if values else None


def to_cuda(
    source: str,
    name: str,
    group_size: Sequence[int],
    parameter_sizes: Sequence[int],
    constants: Mapping[int, int],
) -> str:
    """`parameter_sizes` has an entry for each slot: its bytes if it is parameters, or else 0."""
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
            any(word.startswith("simdgroup_mul") for word in program.tokens.texts)
        ),
        "ENTRY_PARAMETERS": ", ".join(declarations),
        "ENTRY_BUFFERS": ", ".join(addresses),
    }
    return "\n".join(
        [
            *(f"#define MSL_{macro} {value}" for macro, value in macros.items()),
            "namespace program {",
            "#include <backend_cuda.h>",
            "#include <library.h>",
            translate(program, program.kernels[name], for_cuda=True, constants=constants),
            "}",
        ]
    )


def compile_cubin(code: str, architecture: str) -> bytes:
    """Needs no GPU."""
    options = [f"-arch={architecture}", "-std=c++20", "-default-device", "-w", "-lineinfo"]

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
        sizes = tuple(len(each) if isinstance(each, bytes) else 0 for each in arguments)
        self._cubin = _cubin_for(
            source, name, tuple(group_size), sizes, tuple((constants or {}).items())
        )
        self._arguments = arguments  # keeps the tensors alive
        self._shape = (*[*groups, 1, 1][:3], torch.Size(group_size).numel(), 1, 1)
        self._values = [
            ctypes.create_string_buffer(each, len(each) + 16)
            if isinstance(each, bytes)
            else ctypes.c_void_p(0 if each is None else each.data_ptr())
            for each in arguments
        ]
        self._pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, self._values))

    def __call__(self) -> None:
        stream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        pointers = ctypes.addressof(self._pointers)
        _unwrap(driver.cuLaunchKernel(_load(self._cubin), *self._shape, 0, stream, pointers, 0))


@functools.cache
def _cubin_for(
    source: str,
    name: str,
    group_size: tuple[int, ...],
    parameter_sizes: tuple[int, ...],
    constants: tuple[tuple[int, int], ...],
) -> bytes:
    code = to_cuda(source, name, group_size, parameter_sizes, dict(constants))
    return compile_cubin(code, "sm_{}{}".format(*torch.cuda.get_device_capability()))


@functools.cache
def _load(cubin: bytes) -> Any:
    torch.cuda.synchronize()  # makes torch's context current on this thread
    module = _unwrap(driver.cuModuleLoadData(cubin))
    return _unwrap(driver.cuModuleGetFunction(module, b"msl_entry"))


def this_gpu() -> Device:
    """It gets the rules of an M4 with as many cores as it has multiprocessors."""
    properties = torch.cuda.get_device_properties()
    return Device(properties.name, 9, properties.multi_processor_count, (15, 0), "", simulated=True)


class CudaCall:
    """One call of an operator on CUDA tensors, planned as on a Mac. Calling it replays the plan."""

    def __init__(self, operator: str, *args: Any, config: Config | None = None) -> None:
        slots = [each for each in args if isinstance(each, torch.Tensor)]
        specs = iter(Spec.of(tensor, slot) for slot, tensor in enumerate(slots))
        self.plan = Plan(this_gpu(), len(slots), overrides.variant_of(config))
        results = OPERATORS[operator].plan(
            self.plan, *(next(specs) if isinstance(each, torch.Tensor) else each for each in args)
        )
        for spec in self.plan.allocations:
            slots.append(torch.full(spec.shape, torch.nan, dtype=spec.dtype, device="cuda"))
        self.results = [slots[result.slot] for result in results]
        self._launches = [_bind(launch, slots) for launch in self.plan.launches]

    def __call__(self) -> torch.Tensor:
        for launch in self._launches:
            launch()
        return self.results[0]


def _bind(launch: Launch, slots: Sequence[torch.Tensor]) -> CudaLaunch:
    arguments: list[Argument] = [*(slots[each.slot] for each in launch.buffers), launch.parameters]
    kernel = launch.kernel
    return CudaLaunch(kernel.source, kernel.name, arguments, launch.groups, [launch.group_size])
