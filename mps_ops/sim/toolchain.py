"""Runs the compilers, and caches their output safely across concurrent or killed processes."""

import atexit
import functools
import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from filelock import FileLock

from mps_ops.runtime import settings
from mps_ops.runtime.files import write_atomically

INCLUDE = Path(__file__).with_name("include")
NO_COMPILER = "The simulator found no C++ compiler: install g++ 11 or newer, or set CXX."

_METAL_HEADERS = """metal_stdlib metal_array metal_atomic metal_common metal_compute metal_geometric
    metal_integer metal_limits metal_math metal_numeric metal_relational metal_simdgroup
    metal_simdgroup_matrix metal_type_traits metal_types metal_utility"""

_METAL_4_HEADERS = {
    "metal_tensor": "tensors.h",
    "metal_cooperative_tensor": "tensors.h",
    "MetalPerformancePrimitives/MetalPerformancePrimitives.h": "mpp.h",
}


class CompilerError(RuntimeError):
    pass


@functools.cache
def cxx() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise CompilerError(NO_COMPILER)


@functools.cache
def cxx_version() -> str:
    return run([*cxx(), "--version"]).splitlines()[0]


@functools.cache
def clang() -> list[str] | None:
    """Returns the dev extra's clang. The strict pass parses its messages, so no other will do."""
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        return None
    return [str(Path(package.origin).with_name("zig")), "clang"]


def run(command: Sequence[str | Path], text: str = "", folder: Path | None = None) -> str:
    finished = _run(command, text, folder)
    if finished.returncode != 0:
        message = finished.stderr.strip() or f"{command[0]} ended with {finished.returncode}"
        raise CompilerError(message)
    return finished.stdout


def _run(
    command: Sequence[str | Path], text: str, folder: Path | None = None
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        input=text,
        cwd=folder,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env={**os.environ, "LC_ALL": "C"},
    )


def preprocess_metal(source: str, metal_version: int) -> str:
    """Runs the preprocessor. Errors call the source program_source, as Apple's compiler does."""
    macros = ["-D__METAL__", "-D__METAL_MACOS__", f"-D__METAL_VERSION__={metal_version}"]
    options = ["-E", "-undef", "-nostdinc", "-I.", "-w", "-x", "c++", "-std=c++17"]
    return run([*cxx(), *options, *macros, "-"], f'#line 1 "program_source"\n{source}', _stubs())


def run_clang(text: str, flags: Sequence[str]) -> str:
    """Returns clang's diagnostics for the text."""
    command = [*(clang() or ()), *flags, "-nostdinc", "-isystem", str(INCLUDE), "-x", "c++", "-"]

    def diagnose(target: Path) -> None:
        finished = _run(command, text)
        if finished.returncode != 0 and not re.search(r":\d+: (fatal )?error: ", finished.stderr):
            raise CompilerError(f"clang failed: {finished.stderr}")
        target.write_text(finished.stderr, encoding="utf-8")

    key = [text, *command, stand_in_digest(), str(os.stat(command[0]).st_size)]
    return cached("strict.txt", key, diagnose).read_text(encoding="utf-8")


def cached(name: str, key: Iterable[str], build: Callable[[Path], object]) -> Path:
    """Returns the file that `build` writes, once for each key. It appears whole or not at all."""
    path = _folder() / f"{digest([platform.machine(), *key])}-{name}"
    if not path.exists():
        # The system frees this lock when its holder dies.
        with FileLock(path.with_name(f"{path.name}.lock")):
            if not path.exists():
                with tempfile.TemporaryDirectory(dir=path.parent, prefix="draft-") as draft:
                    build(Path(draft, name))
                    os.replace(Path(draft, name), path)
    return path


def digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()[:20]


def folder_digest(folder: Path, pattern: str = "*") -> str:
    return digest(path.read_text(encoding="utf-8") for path in sorted(folder.glob(pattern)))


@functools.cache
def stand_in_digest() -> str:
    return folder_digest(INCLUDE)


@functools.cache
def _folder() -> Path:
    folder = settings.cache_folder() / "sim"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        settings.debug(settings.LAUNCHES, f"building in a temporary folder: {error}")
        folder = Path(tempfile.mkdtemp(prefix="mps_ops-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@functools.cache
def _stubs() -> Path:
    """Writes stubs of Metal's headers. Each leaves a pragma that later includes our version."""
    folder = _folder() / "headers"
    for name in _METAL_HEADERS.split():
        write_atomically(folder / name, "#pragma msl include library.h\n")
    for name, stand_in in _METAL_4_HEADERS.items():
        too_old = f"#if __METAL_VERSION__ < 400\n#error {name} needs Metal 4.0\n#endif\n"
        notes = "".join(f"#pragma msl include {header}\n" for header in ("library.h", stand_in))
        write_atomically(folder / name, too_old + notes)
    return folder
