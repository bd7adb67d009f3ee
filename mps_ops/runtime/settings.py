"""Reads the environment variables, and prints the messages that they turn on."""

import functools
import logging
import os
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

LAUNCHES, CHOICES, SOURCE = 1, 2, 3

_ON = ("1", "y", "yes", "t", "true", "on")
_OFF = ("", "0", "n", "no", "f", "false", "off")


def _read_debug_level() -> int:
    text = os.environ.get("MPS_OPS_DEBUG", "").strip() or "0"
    if not text.isdecimal():
        warnings.warn(f"MPS_OPS_DEBUG must be 0, 1, 2 or 3; ignoring {text!r}", stacklevel=1)
        return 0
    return int(text)


DEBUG_LEVEL = _read_debug_level()


def debug(level: int, message: str) -> None:
    if level <= DEBUG_LEVEL:
        print(f"mps_ops: {message}", file=sys.stderr)


class _UnlessConfigured(logging.Handler):
    """Leaves the printing to the program's own handlers, if it has any."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:
            debug(0, record.getMessage())


log = logging.getLogger("mps_ops")
log.addHandler(_UnlessConfigured())
log.setLevel(log.level or logging.INFO)


def is_strict() -> bool:
    text = os.environ.get("MPS_OPS_STRICT", "").strip().lower()
    if text not in _ON + _OFF:
        message = f"MPS_OPS_STRICT must be 1 or 0, or a word such as yes or no; {text!r} means 1"
        warnings.warn(message, stacklevel=1)
    return text not in _OFF


class ShaderOptions(NamedTuple):
    """Holds what the environment tells torch about compiling Metal."""

    fast_math: bool
    metal_version: str | None  # None leaves it to macOS: 3.1 on 14, 3.2 on 15, and 4.0 from 26


@functools.cache
def shader_options() -> ShaderOptions:
    """Reads the variables as torch does: once, when they are first needed."""
    version = os.environ.get("PYTORCH_MPS_METAL_VERSION")
    is_heeded = version in ("3.1", "3.2", "4.0") and torch.__version__ >= "2.15.0.dev0"
    fast_math = os.environ.get("PYTORCH_MPS_FAST_MATH", "0") != "0"
    return ShaderOptions(fast_math, version if is_heeded else None)


def cache_folder() -> Path:
    if chosen := os.environ.get("MPS_OPS_CACHE"):
        return Path(chosen).expanduser().absolute()
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches" / "mps_ops"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mps_ops"
