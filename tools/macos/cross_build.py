"""Compiles csrc/ for arm64 macOS, from any system, as setup.py would on a Mac."""

import os
import runpy
import sys
import sysconfig
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import pybind11
from torch.utils.cpp_extension import BuildExtension  # noqa: F401  (before we pretend to be a Mac)

from mps_ops.runtime.device import OLDEST_MACOS
from mps_ops.sim import toolchain

CHECKOUT = Path(__file__).resolve().parents[2]
DECLARATIONS = Path(__file__).with_name("declarations")


def setup_arguments(machine: str = "arm64", macos: str = "15.5") -> dict[str, Any]:
    """Returns the arguments that setup.py would pass to setuptools on a Mac."""
    with ExitStack() as pretence:
        pretence.callback(os.chdir, Path.cwd())
        os.chdir(CHECKOUT)
        pretence.enter_context(mock.patch("sys.platform", "darwin"))
        pretence.enter_context(mock.patch("platform.machine", return_value=machine))
        pretence.enter_context(mock.patch("platform.mac_ver", return_value=(macos, (), machine)))
        setup = pretence.enter_context(mock.patch("setuptools.setup"))
        runpy.run_path("setup.py")
    return dict(setup.call_args.kwargs)


def flag_faults(arguments: dict[str, Any]) -> list[str]:
    (extension,) = arguments["ext_modules"]
    compiling, linking = (
        " ".join(flags) for flags in (extension.extra_compile_args, extension.extra_link_args)
    )
    target = ["-arch arm64", f"-mmacosx-version-min={OLDEST_MACOS}.0"]
    frameworks = [f"-framework {folder.name}" for folder in DECLARATIONS.iterdir()]
    sources = (path for path in (CHECKOUT / "csrc").iterdir() if path.suffix in (".cpp", ".mm"))
    tag = f"macosx_{OLDEST_MACOS}_0_arm64"
    demands = {
        **{f"compile with {flag}": flag in compiling for flag in target},
        **{f"link with {flag}": flag in linking for flag in target + frameworks},
        **{f"build {path.name}": f"csrc/{path.name}" in extension.sources for path in sources},
        "do without ARC": "-fobjc-arc" not in compiling,
        "link to torch_cpu alone": extension.libraries == ["torch_cpu"],
        f"tag the wheel {tag}": arguments["options"]["bdist_wheel"]["plat_name"] == tag,
    }
    return [f"setup.py must {demand}" for demand, is_met in demands.items() if not is_met]


def cross_compile(source: Path, flags: Sequence[str], target: Path) -> Path:
    compiler = [sys.executable, "-m", "ziglang", "c++"]
    platform = ["-target", f"aarch64-macos.{OLDEST_MACOS}.0", f"-I{DECLARATIONS}"]
    warnings = ["-Wall", "-Wextra", "-Wunguarded-availability", "-Werror"]
    toolchain.run([*compiler, *platform, *warnings, *flags, "-c", source, "-o", target])
    return target


def build_extension(torch_wheel: Path, folder: Path) -> list[Path]:
    """Compiles the extension, and returns its object files."""
    (extension,) = setup_arguments()["ext_modules"]
    includes = [
        torch_wheel / "torch/include",
        pybind11.get_include(),
        sysconfig.get_path("include"),
    ]
    flags = [*extension.extra_compile_args, *(f"-isystem{path}" for path in includes)]

    def build(source: str) -> Path:
        return cross_compile(CHECKOUT / source, flags, folder / f"{Path(source).stem}.o")

    with ThreadPoolExecutor() as pool:
        return list(pool.map(build, extension.sources))
