"""Fetches other projects' macOS wheels from PyPI, on any system, to read and never to run."""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from filelock import FileLock

from mps_ops.runtime import settings

OLDEST_TORCH = "torch==2.11.0"
NEWEST_TORCH = "torch==2.16.0"

_PLATFORMS = ("macosx_14_0_arm64", "macosx_10_9_universal2")


def macos_wheel(requirement: str) -> Path:
    """Returns the folder of the unpacked wheel. `requirement` has the form `name==version`."""
    folder = settings.cache_folder() / "wheels" / requirement.replace("==", "-")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=folder.parent) as draft:
        if not folder.exists():
            command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "-d", draft]
            command += ["--only-binary=:all:", "--python-version=3.11"]
            command += [f"--platform={name}" for name in _PLATFORMS]
            # Constraints are about what gets installed, and this is not.
            environment = {**os.environ, "PIP_CONSTRAINT": os.devnull}
            subprocess.run([*command, requirement], check=True, env=environment)
            (wheel,) = Path(draft).glob("*.whl")
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(Path(draft, "unpacked"))
            Path(draft, "unpacked").rename(folder)
    return folder
