"""What must hold before the rest of the package can be imported."""

import importlib.util
import sys
from pathlib import Path

import torch

OLDEST_TORCH = "2.11"


def enforce() -> None:
    if sentence := _unmet_requirement():
        # The command line imports the package before it can catch anything.
        raise SystemExit(sentence) if _is_command_line() else ImportError(sentence)


def _unmet_requirement() -> str | None:
    if torch.__version__ < f"{OLDEST_TORCH}.0.dev0":
        return f"mps_ops needs torch {OLDEST_TORCH} or newer, but this is {torch.__version__}."
    if importlib.util.find_spec("mps_ops._C") is None:
        return "The extension of mps_ops is not built: run `pip install .` in the checkout."
    return None


def _is_command_line() -> bool:
    return Path(sys.argv[0]).name == "mps-ops" or (
        sys.argv[0] == "-m" and "mps_ops" in sys.orig_argv
    )
