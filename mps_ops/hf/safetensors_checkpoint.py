"""Reads safetensors: dense, MLX's, bitsandbytes' NF4, and our own."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from mps_ops.families.quantized import repack
from mps_ops.families.quantized.formats import PARTS, PackedWeight
from mps_ops.hf.checkpoint import Checkpoint
from mps_ops.hf.saving import MLX_NAMES

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def find_file(source: str, name: str) -> Path | None:
    found = cached_file(source, name, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, source: str, trust_remote_code: bool) -> None:
        self._source = source
        self.config = AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
        self._settings = vars(self.config).pop("quantization", None) or {}
        others = vars(self.config).pop("quantization_config", None) or {}
        method = others.get("quant_method")
        is_nf4 = method == "bitsandbytes" and others.get("load_in_4bit")
        if method and not (is_nf4 or self._settings):
            kind = f"{method} at 8 bits" if method == "bitsandbytes" else method
            raise ValueError(f"load: {source} is quantized with {kind}, which we cannot read")
        self._settings = self._settings or ({} if method else others)

        self._paths: dict[str, Path] = {}
        floats = []
        for path in self._files():
            with _opened(path) as file:
                self._paths |= dict.fromkeys(file.keys(), path)
                weights = (file.get_slice(key) for key in file.keys() if key.endswith(".weight"))  # noqa: SIM118
                floats += [_FLOATS[x.get_dtype()] for x in weights if x.get_dtype() in _FLOATS]
        self.is_plain = not is_nf4 and not any(key.endswith(".scales") for key in self._paths)
        # MLX keeps the config's dtype when it converts to another.
        stored = floats[0] if floats else None
        self.dtype = (self.is_plain and self.config.dtype) or stored or torch.float32

    def _files(self) -> list[Path]:
        names = [SAFE_WEIGHTS_NAME]
        if not find_file(self._source, names[0]):
            if not (index := find_file(self._source, SAFE_WEIGHTS_INDEX_NAME)):
                raise FileNotFoundError(f"load: {self._source} has no {SAFE_WEIGHTS_NAME}")
            try:
                names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            except (ValueError, KeyError) as error:
                raise ValueError(f"load: {index} is truncated or damaged: {error}") from None
        return [Path(cached_file(self._source, name)) for name in names]

    def _key(self, name: str) -> str | None:
        """A checkpoint of the bare model lacks the first part of each name."""
        keys = name, name.removesuffix("weight") + "packed", name.partition(".")[2]
        return next((key for key in keys if key in self._paths), None)

    def __contains__(self, name: str) -> bool:
        return self._key(name) is not None

    def _tensor(self, key: str) -> Tensor:
        """Opens the file each time, so that the pages that it has mapped are given back."""
        with _opened(self._paths[key]) as file:
            tensor: Tensor = file.get_tensor(key)
        return tensor

    def read(self, name: str, inputs: int) -> Tensor | PackedWeight:
        key = self._key(name)
        assert key is not None
        layer, _, last = key.rpartition(".")
        if last in ("weight", "packed") and f"{layer}.scales" in self._paths:
            names = MLX_NAMES if last == "weight" else dict(zip(PARTS, PARTS, strict=True))
            keys = {part: f"{layer}.{own}" for part, own in names.items()}
            parts = {part: self._tensor(own) for part, own in keys.items() if own in self._paths}
            return self._packed(layer, parts, inputs)
        if f"{key}.absmax" in self._paths:
            keys = {
                own.removeprefix(f"{layer}."): own for own in self._paths if own.startswith(key)
            }
            return repack.from_bitsandbytes({x: self._tensor(own) for x, own in keys.items()})[0]
        return self._tensor(key)

    def _packed(self, layer: str, parts: dict[str, Any], inputs: int) -> PackedWeight:
        """An affine layer's shapes give its settings, so the config is needed only for the rest."""
        own = self._settings.get(layer)
        settings: Any = own if isinstance(own, dict) else self._settings
        mode, bits, group_size = map(settings.get, ("mode", "bits", "group_size"))
        if mode in (None, "affine") or ("offsets" in parts and "block_scales" not in parts):
            mode, bits = "affine", 32 * parts["packed"].shape[-1] // inputs
            group_size = inputs // parts["scales"].shape[-1]
        weight = PackedWeight(**parts, bits=bits, group_size=group_size, mode=mode)
        weight.check(f"load: {layer} of {self._source}")
        return weight._replace(packed=weight.packed.view(torch.int32))


def _opened(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(f"load: {path} is truncated or damaged: {error}") from None
