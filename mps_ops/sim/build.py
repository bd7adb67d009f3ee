"""Builds the simulator's native library, and kernels for it to run."""

import functools
import os
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from mps_ops.sim import toolchain

_NATIVE = Path(__file__).with_name("native")
_SONAME = "libmps_ops_sim.so"
_TORCH = Path(torch.__file__).parent
_SLOW_SOURCES = ("stock_ops.cpp", "device.cpp", "accelerator.cpp")  # They include much of torch.


def _is_clang() -> bool:
    return "clang" in toolchain.cxx_version()


@functools.cache
def _common_flags() -> tuple[str, ...]:
    flags = ["-std=c++20", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-w"]
    if platform.machine() == "x86_64" and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        flags += ["-mavx2", "-mfma", "-mf16c"]
    return tuple(flags)


def _compile(name: str, arguments: list[str], *key: str, text: str = "") -> Path:
    def build(target: Path) -> None:
        toolchain.run([*toolchain.cxx(), *_common_flags(), *arguments, "-o", target], text)

    return toolchain.cached(name, [toolchain.cxx_version(), *_common_flags(), *key], build)


@functools.cache
def native_library() -> Path:
    """Builds the library for the running torch, not at install time: it uses the unstable ABI."""
    shared_key = [
        str(torch.__version__),
        toolchain.folder_digest(_NATIVE, "*.h"),
        toolchain.folder_digest(toolchain.INCLUDE, "abi.h"),
    ]

    def compile_source(source: Path) -> str:
        includes = [f"-isystem{_TORCH}/include", f"-isystem{_TORCH}/include/torch/csrc/api/include"]
        level = "-O1" if source.name in _SLOW_SOURCES else "-O2"
        arguments = [level, *includes, "-c", str(source)]
        return str(_compile(f"{source.stem}.o", arguments, *shared_key, source.read_text("utf-8")))

    def build(target: Path) -> None:
        print("mps_ops: building the simulator, once for each version of torch...", file=sys.stderr)
        sources = sorted(_NATIVE.glob("*.cpp"), key=lambda path: path.name not in _SLOW_SOURCES)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_source, sources))
        # torch on Linux defines some of the shim's names too: keep our calls to our own.
        linking = [f"-Wl,-soname,{_SONAME},-Bsymbolic-functions", f"-L{_TORCH}/lib"]
        toolchain.run(
            [*toolchain.cxx(), "-shared", *objects, *linking, "-lc10", "-ltorch_cpu", "-o", target]
        )

    key = [toolchain.cxx_version(), *_common_flags(), *shared_key, toolchain.folder_digest(_NATIVE)]
    return toolchain.cached(_SONAME, key, build)


def kernel_library(translated: str, *, checked: bool) -> Path:
    text = f"#include <backend_cpu.h>\n{translated}"
    multiplies = "simdgroup_multiply" in translated or "matmul2d" in translated
    flags = [
        # With checks on, only a matmul kernel runs long enough to repay a slower build.
        "-O2" if not checked else "-O1" if multiplies else "-Og",
        "-fsigned-char",
        "-fwrapv",
        "-fno-math-errno",
        "-fno-exceptions",
        "-fno-rtti",
        "-fno-plt",
        "-fno-stack-protector",
        "-fno-threadsafe-statics",
        "-fno-caret-diagnostics" if _is_clang() else "-fno-diagnostics-show-caret",
        "-fno-show-column",
    ]
    if checked:
        flags += ["-DMSL_CHECKED", "-fsanitize=thread,alignment", "-fno-sanitize-recover=alignment"]
        if _is_clang():  # By default, clang reports only the write of a read-modify-write.
            flags += ["-mllvm", "-tsan-instrument-read-before-write", "-fno-sanitize-link-runtime"]
    # -nostdlib keeps out the sanitizers' runtimes: the native library answers their calls.
    linking = ["-shared", "-nostdlib", str(native_library()), "-lm", "-lc", "-lgcc"]
    arguments = [*flags, f"-I{toolchain.INCLUDE}", "-x", "c++", "-", "-x", "none", *linking]
    return _compile("kernel.so", arguments, toolchain.stand_in_digest(), *flags, text, text=text)
