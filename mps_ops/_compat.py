"""Opens what earlier releases wrote into users' files. docs/compatibility.md lists it."""

import importlib
import sys
from types import ModuleType

import torch.compiler.config

from mps_ops.registry import measurements
from mps_ops.registry.measurements import Document

# For each module that has moved, where its contents are now.
_MOVED = {
    "mps_ops.fusion": "mps_ops.frontend",
    "mps_ops.fusion.api": "mps_ops.frontend.fuse",
    "mps_ops.fusion.backend": "mps_ops.frontend.backend",
    "mps_ops.registry.configs": "mps_ops.families.gemm.configs",
    "mps_ops.registry.conv_configs": "mps_ops.families.conv.configs",
}

# Inductor's cache on disk holds backward graphs, which call our private operators. Its key does not
# see those. So we add a tag to the key, and must change it whenever such an operator changes.
_GRAPH_CACHE_TAG = "+mps_ops-2"

# Format 1 had one digest for all kernels. These are those of the same kernels, by family.
_FORMAT_1_DIGESTS = {"6ec22b539688026c": {"gemm": "158cc0648e20996e", "conv": "527ddc2e0dea5b03"}}
# These kernels have been edited, but have the same tiles and do the same work with each.
_SUCCESSORS = {
    "158cc0648e20996e": "465da4f715b08998",  # gemm
    "527ddc2e0dea5b03": "c0f41183b3903253",  # conv
    "65d8e8f8a7271394": "7aa98654d0d7187b",  # attention
    "35b8ebced0c1f082": "cbd27fc6d93cbc2e",  # quantized
    "e23ba6f402b113d3": "0c1973bedf7b977b",  # projections
}


def _from_format_1(document: Document) -> Document:
    """Splits each machine's results by family. A damaged entry stays as it is."""
    entries = []
    for entry in document["machines"]:
        try:
            machine, results = entry["machine"], dict(entry["results"].items())
            digests = _FORMAT_1_DIGESTS.get(machine["kernels"], {})
        except (AttributeError, KeyError, TypeError):
            entries.append(entry)
            continue
        for family in "gemm", "conv":
            own = {key: results[key] for key in results if (" conv " in key) == (family == "conv")}
            facts = {"family": family, "kernels": digests.get(family, machine["kernels"])}
            if own:
                entries.append({**entry, "machine": machine | facts, "results": own})
    return {**document, "format": 2, "machines": entries}


class _Alias(ModuleType):
    """Stands in for a module that has moved, and imports it when a pickle asks for a name."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(_MOVED[self.__name__]), name)


torch.compiler.config.cache_key_tag += _GRAPH_CACHE_TAG
measurements.MIGRATIONS[1] = _from_format_1
measurements.SUCCESSORS.update(_SUCCESSORS)
sys.modules.update({name: _Alias(name) for name in _MOVED})
