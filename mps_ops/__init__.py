"""Fused Metal kernels for PyTorch on Apple GPUs. What docs/reference.md omits is private."""

import importlib
import pkgutil
from types import ModuleType
from typing import TYPE_CHECKING

from mps_ops import requirements

# In a checkout this folder hides the installed package, which holds the compiled extension.
__path__ = pkgutil.extend_path(__path__, __name__)
requirements.enforce()  # imports torch, which the extension links to with no rpath

from mps_ops import _compat, functional, nn, registry  # noqa: F401
from mps_ops.frontend.fuse import fuse
from mps_ops.nn.conversion import convert, revert
from mps_ops.nn.quantization import quantize
from mps_ops.ops import projections, sample_programs  # noqa: F401
from mps_ops.runtime.tracing import trace
from mps_ops.tuning.tuner import tune

if TYPE_CHECKING:
    from mps_ops import sim

__version__ = "0.1.0"
__all__ = [
    "convert",
    "functional",
    "fuse",
    "nn",
    "quantize",
    "registry",
    "revert",
    "sim",
    "trace",
    "tune",
]


def __getattr__(name: str) -> ModuleType:
    if name == "sim":  # loaded on demand: a Mac never needs it
        return importlib.import_module("mps_ops.sim")
    raise AttributeError(f"module 'mps_ops' has no attribute {name!r}")
