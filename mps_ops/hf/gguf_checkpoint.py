"""Reads a GGUF file. transformers makes its config, and the package gguf names its tensors."""

from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers import AutoConfig

from mps_ops.families.quantized import repack
from mps_ops.families.quantized.formats import PackedWeight
from mps_ops.hf.checkpoint import Checkpoint

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,  # Mistral too
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
_DENSE_TYPES = "F32", "F16", "BF16"
_LLAMA_3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


class GgufCheckpoint(Checkpoint):
    dtype = torch.bfloat16
    is_plain = False

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._reader = gguf.GGUFReader(path)
        except (ValueError, IndexError) as error:
            raise ValueError(f"load: {path} is truncated, or no GGUF file: {error}") from None
        self._architecture = self._field("general.architecture")
        self._tensors = {tensor.name: tensor for tensor in self._reader.tensors}
        self._require_supported()

        self.config = config = AutoConfig.from_pretrained(path.parent, gguf_file=path.name)
        config.vocab_size = int(self._tensors["token_embd.weight"].shape[1])
        if head_size := self._field(f"{self._architecture}.attention.key_length"):
            config.head_dim = head_size
        if "rope_freqs.weight" in self._tensors:
            factor = float(self._tensors["rope_freqs.weight"].data.max())
            scaling = {"factor": factor, "original_max_position_embeddings": 8192, **_LLAMA_3_ROPE}
            config.rope_parameters |= {"rope_type": "llama3", **scaling}
        layers = config.num_hidden_layers
        self._names = gguf.get_tensor_name_map(_ARCHITECTURES[self._architecture], layers)

    def _field(self, name: str) -> Any:
        field = self._reader.get_field(name)
        return field and field.contents()

    def _require_supported(self) -> None:
        types = {tensor.tensor_type.name for tensor in self._reader.tensors}
        unknown = sorted(types - {*_DENSE_TYPES, *map(str.upper, repack.GGUF_TYPES)})
        scaling = self._field(f"{self._architecture}.rope.scaling.type")
        if self._architecture not in _ARCHITECTURES:
            lack = f"the architecture {self._architecture}, and we read {', '.join(_ARCHITECTURES)}"
        elif self._field(f"{self._architecture}.expert_count") or self._field("split.count"):
            lack = "experts or several parts, which we cannot read"
        elif scaling not in (None, "none"):
            lack = f"{scaling} scaling of its rotary embedding, which we cannot read"
        elif unknown:
            lack = f"tensors of {', '.join(unknown)}, and we read Q8_0, Q4_0, Q4_K, Q6_K and floats"
        else:
            return
        raise ValueError(f"load: {self._path} has {lack}")

    def check(self, model: Any) -> None:
        """The file holds only the outcome of Llama 3's scaling, so we guessed its settings."""
        if "rope_freqs.weight" in self._tensors:
            rotary = model.model.rotary_emb
            unscaled, _ = rotary.compute_default_rope_parameters(self.config)
            stored = unscaled / torch.tensor(self._tensors["rope_freqs.weight"].data)
            if not torch.allclose(rotary.inv_freq, stored, rtol=1e-4, atol=0):
                raise ValueError(f"load: {self._path} has rope_freqs that are not Llama 3's")

    def _key(self, name: str) -> str | None:
        return self._names.get_name(name, try_suffixes=(".weight", ".bias"))

    def __contains__(self, name: str) -> bool:
        return self._key(name) in self._tensors

    def read(self, name: str, inputs: int) -> Tensor | PackedWeight:
        tensor = self._tensors[self._key(name) or ""]
        kind, data = tensor.tensor_type.name, torch.tensor(tensor.data)
        if self._architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            # The file interleaves the two halves of each head.
            data = (
                data.unflatten(0, (-1, self.config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
            )
        if kind in _DENSE_TYPES:
            return data.view(torch.bfloat16) if kind == "BF16" else data
        return repack.from_gguf(data, kind)
