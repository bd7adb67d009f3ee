"""Stores each self-test's result in a small file of its own, so that processes never contend."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import NamedTuple

import torch

from mps_ops.runtime import settings
from mps_ops.runtime.device import required_device
from mps_ops.runtime.files import write_atomically
from mps_ops.runtime.plan import Kernel

FORMAT = 1


class SelfTestResult(NamedTuple):
    fault: str | None  # None for a kernel that passed


def load(kernel: Kernel) -> SelfTestResult | None:
    """Returns None if the result is missing or damaged, so that the self-test runs again."""
    subject = _subject(kernel)
    try:
        stored = json.loads(path_of(kernel).read_text(encoding="utf-8"))
        fault = stored.pop("fault")
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return SelfTestResult(fault) if stored == subject and isinstance(fault, str | None) else None


def store(kernel: Kernel, result: SelfTestResult) -> None:
    subject = _subject(kernel)
    with contextlib.suppress(OSError):  # a read-only cache costs a self-test in each process
        write_atomically(path_of(kernel), json.dumps({**subject, "fault": result.fault}, indent=2))


def _subject(kernel: Kernel) -> dict[str, object]:
    device = required_device()
    return {
        "format": FORMAT,
        "kernel": kernel.name,
        "source": hashlib.sha256(kernel.source.encode()).hexdigest(),
        "chip": device.name,
        "macos_build": device.macos_build,
        "torch": str(torch.__version__),
        **settings.shader_options()._asdict(),
    }


def path_of(kernel: Kernel) -> Path:
    subject = _subject(kernel)
    digest = hashlib.sha256(json.dumps(subject).encode()).hexdigest()[:16]
    return settings.cache_folder() / "verdicts" / f"{subject['kernel']}-{digest}.json"
