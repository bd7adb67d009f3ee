"""The environment variables, and the messages that they turn on."""

import logging
import os
import sys
import warnings
from pathlib import Path

LAUNCHES, CHOICES, SOURCE = 1, 2, 3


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
    return os.environ.get("MPS_OPS_STRICT", "").lower() not in ("", "0", "false", "no", "off")


def cache_folder() -> Path:
    if chosen := os.environ.get("MPS_OPS_CACHE"):
        return Path(chosen).expanduser().absolute()
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches" / "mps_ops"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mps_ops"
