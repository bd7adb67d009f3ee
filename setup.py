"""Builds the extension in csrc/. Everything else is declared in pyproject.toml."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import setup

OLDEST_MACOS = 14
ON_MAC = sys.platform == "darwin"


def obstacle() -> str | None:
    """One sentence, in place of the pages that a doomed build would print."""
    if ON_MAC and platform.machine() != "arm64":
        return "mps_ops needs an Apple silicon Mac and an arm64 Python, but this one is for Intel."
    # A Python built with an old SDK says 10.16 on every newer macOS.
    if ON_MAC and 11 <= int(platform.mac_ver()[0].split(".")[0]) < OLDEST_MACOS:
        return f"mps_ops needs macOS {OLDEST_MACOS} or newer, but this is {platform.mac_ver()[0]}."
    compiler = os.environ.get("CXX") or "c++"
    if subprocess.run(f"{compiler} --version", shell=True, capture_output=True).returncode != 0:
        remedy = "run `xcode-select --install`" if ON_MAC else "install g++"
        return f"mps_ops needs a C++ compiler to build, and {compiler} does not work: {remedy}."
    return None


if sentence := obstacle():
    sys.exit(sentence)

from torch.utils.cpp_extension import BuildExtension, CppExtension  # noqa: E402  (not on Intel)

sources = sorted(map(str, Path("csrc").glob("*.cpp")))
compile_flags = ["-std=c++20", "-O2", "-g0", "-fvisibility=hidden"]
link_flags = []
options = {}
if ON_MAC:
    target = ["-arch", "arm64", f"-mmacosx-version-min={OLDEST_MACOS}.0"]
    sources.append("csrc/device_facts.mm")
    compile_flags += target
    link_flags += target
    for framework in ("Foundation", "IOKit", "Metal"):
        link_flags += ["-framework", framework]
    options["bdist_wheel"] = {"plat_name": f"macosx_{OLDEST_MACOS}_0_arm64"}

extension = CppExtension(
    "mps_ops._C",
    sources,
    depends=sorted(map(str, Path("csrc").glob("*.h"))),
    include_dirs=[pybind11.get_include()],
    extra_compile_args=compile_flags,
    extra_link_args=link_flags,
)
extension.libraries = ["torch_cpu"]  # holds the whole stable ABI

setup(ext_modules=[extension], cmdclass={"build_ext": BuildExtension}, options=options)
