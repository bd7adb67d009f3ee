"""The names that earlier releases wrote into users' files. docs/compatibility.md lists them."""

import importlib
import sys
from types import ModuleType

# For each module that has moved, where its contents are now.
_MOVED = {
    "mps_ops.fusion": "mps_ops.frontend",
    "mps_ops.fusion.api": "mps_ops.frontend.fuse",
    "mps_ops.fusion.backend": "mps_ops.frontend.backend",
    "mps_ops.registry.configs": "mps_ops.families.gemm.configs",
    "mps_ops.registry.conv_configs": "mps_ops.families.conv.configs",
}


class _Alias(ModuleType):
    """Stands in for a module that has moved, and imports it when a pickle asks for a name."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(_MOVED[self.__name__]), name)


sys.modules.update({name: _Alias(name) for name in _MOVED})
