"""Loads the virtual mps device, and fills in what torch compiles out where it has no MPS."""

import atexit
import functools
import time
from typing import Any

import torch

from mps_ops import _C
from mps_ops.families.gemm.configs import MppConfig
from mps_ops.runtime.device import required_device
from mps_ops.sim import build, executor
from mps_ops.sim.compile_shader import ShaderLibrary


def install() -> None:
    _load()
    # The answer is cached, by torch's C++ as well as its Python.
    if not torch._C._mps_is_available():
        raise RuntimeError(
            "mps_ops.sim.enable() came too late: torch has already decided that there is no MPS "
            "device. Call it before anything asks for one: before the first backward(), and before "
            "importing mps_ops.hf or transformers' models."
        )
    _patch_torch()


def forget_chip() -> None:
    """Clears torch's cached answers about the chip."""
    for query in vars(torch.backends.mps).values():
        if hasattr(query, "cache_clear"):
            query.cache_clear()


@functools.cache
def _load() -> None:
    executor.native()
    _C.use_metal_library(str(build.native_library()))


@functools.cache
def _patch_torch() -> None:
    executor.native().sim_become_the_only_accelerator()
    replacements = {
        "_has_mps": True,
        "_mps_compileShader": ShaderLibrary,
        "_mps_get_name": lambda: required_device().name,
        "_mps_has_mpp": lambda: MppConfig.unsupported_reason(required_device()) is None,
        "_mps_get_core_count": lambda: required_device().cores,
        "_mps_is_on_macos_or_newer": lambda *version: required_device().macos_version >= version,
    }
    for name, value in replacements.items():
        setattr(torch._C, name, value)
    torch.UntypedStorage.mps = _storage_to_mps  # type: ignore[method-assign, assignment]
    # Autograd's device thread takes the GIL just after backward() returns, and aborts the process
    # if Python is shutting down by then.
    atexit.register(time.sleep, 0.05)


def _storage_to_mps(storage: torch.UntypedStorage) -> Any:
    """Implements UntypedStorage.mps, which torch.load needs."""
    if storage.device.type == "mps":
        return storage
    blank = torch.empty(storage.nbytes(), dtype=torch.uint8, device="mps")
    return blank.untyped_storage().copy_(storage)
