"""Compiles a kernel for an AMD GPU, whose simdgroups and uniform registers are like Apple's."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from mps_ops.sim import toolchain
from mps_ops.sim.language.program import Program
from mps_ops.sim.language.translation import translate

# Of an M1 or M2: Rosenzweig's "Dissecting the Apple M1 GPU", and Turner's metal-benchmarks.
_MOST_FOR_A_THREAD = 128
_IN_A_CORE = 208 * 1024 // 4
_BACKEND = Path(__file__).with_name("backend_amdgpu.h")
_SLOTS = range(31)
_FLAGS = (
    *("-x", "hip", "--cuda-device-only", "--offload-arch=gfx1100", "-nogpulib", "-nogpuinc"),
    *("-nostdinc", f"-I{toolchain.INCLUDE}", "-std=c++20", "-O2", "-w", "-S"),
    "-fdelayed-template-parsing",  # MLX's unused templates name what only Metal has
)


class Source(NamedTuple):
    text: str
    kernel: str
    constants: Mapping[int, int] = {}  # function constants, by index


class Estimate(NamedTuple):
    registers: int  # of 32 bits, for each thread
    limit: int  # the most that an M1 could give it
    spilled_bytes: int  # this includes arrays that are indexed at run time


def estimate(source: Source) -> Estimate:
    """Holds the compiler to an M1's limit, and reports what it then spills."""
    text = _translated(*source)
    found = _compiled(text, _MOST_FOR_A_THREAD)
    # A core must hold the largest threadgroup that the kernel allows.
    limit = min(_MOST_FOR_A_THREAD, _IN_A_CORE // found.get("ThreadLimit", 1))
    if found["NumVgprs"] > limit:
        found = _compiled(text, limit)
    if found["NumVgprs"] > limit:
        raise toolchain.CompilerError(f"clang gave {source.kernel} over {limit} registers: {found}")
    return Estimate(found["NumVgprs"], limit, found["ScratchSize"])


def _compiled(text: str, registers: int) -> dict[str, int]:
    """Returns the figures in the comments of the assembly."""
    if (clang := toolchain.clang()) is None:
        raise toolchain.CompilerError("Registers are estimated by the clang of the dev extra.")
    command = [*clang, *_FLAGS, f"-DMSL_REGISTERS={registers}", "-o", "-", "-"]

    def build(target: Path) -> None:
        target.write_text(toolchain.run(command, text), encoding="utf-8")

    path = toolchain.cached("amdgpu.s", [text, *command, toolchain.stand_in_digest()], build)
    figures = re.findall(r"; (NumVgprs|ScratchSize|ThreadLimit): (\w+)", path.read_text("utf-8"))
    return {figure: int(value, 0) for figure, value in figures}


def _translated(source: str, name: str, constants: Mapping[int, int]) -> str:
    program = Program(source, metal_version=310)
    return "\n".join(
        [
            "#define MSL_ENTRY_PARAMETERS " + ", ".join(f"void* __restrict__ s{i}" for i in _SLOTS),
            "#define MSL_ENTRY_BUFFERS " + ", ".join(f"s{i}" for i in _SLOTS),
            "namespace program {",
            _BACKEND.read_text(encoding="utf-8"),
            translate(program, program.kernels[name], for_cuda=True, constants=constants),
            "}",
            "#pragma clang force_cuda_host_device end",
        ]
    )
