"""Puts Hugging Face transformers on our kernels. Importing it registers the attention "mps_ops"."""

from mps_ops.hf import requirements

requirements.enforce()

from mps_ops.hf.loading import load
from mps_ops.hf.optimization import new_optimized_module, optimize

__all__ = ["load", "optimize"]

_new_optimized_module = new_optimized_module  # Pickled models refer to this name.
del new_optimized_module
