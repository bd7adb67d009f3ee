"""Saves a quantized model as a checkpoint that `load` opens. An affine one is MLX's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mps_ops.nn.quantized import QuantizedLayer

MLX_NAMES = {"packed": "weight", "scales": "scales", "offsets": "biases"}


def save_pretrained(
    model: Any, stock: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    layers = {name: x for name, x in model.named_modules() if isinstance(x, QuantizedLayer)}
    if not layers or getattr(model, "_hf_peft_config_loaded", False):  # which saves its adapter
        return stock(model, *args, **kwargs)
    state = _renamed(kwargs.get("state_dict") or model.state_dict(), layers)
    saved = {name: layer for name, layer in layers.items() if f"{name}.scales" in state}
    added = {"quantization": _settings(saved), **_rope_for_mlx(model.config)}
    added = {name: value for name, value in added.items() if name not in vars(model.config)}
    vars(model.config).update(added)
    try:
        return stock(model, *args, **kwargs | {"state_dict": state})
    finally:
        for name in added:
            del vars(model.config)[name]


def _renamed(
    state: Mapping[str, Tensor], layers: Mapping[str, QuantizedLayer]
) -> dict[str, Tensor]:
    """Of tied layers, it keeps the first."""
    firsts = {id(layer.packed): name for name, layer in reversed(list(layers.items()))}
    renamed = {}
    for key, tensor in state.items():
        name, _, part = key.rpartition(".")
        if name not in layers or part == "bias":
            renamed[key] = tensor
        elif firsts[id(layers[name].packed)] == name and layers[name].mode == "affine":
            renamed[f"{name}.{MLX_NAMES[part]}"] = (
                tensor.cpu().view(torch.uint32) if part == "packed" else tensor
            )
        elif firsts[id(layers[name].packed)] == name:
            renamed[key] = tensor
    return renamed


def _settings(layers: Mapping[str, QuantizedLayer]) -> dict[str, object]:
    """Gives the first layer's settings to all, and then lists those that differ."""
    own = {
        name: {"group_size": layer.group_size, "bits": layer.bits, "mode": layer.mode}
        for name, layer in layers.items()
    }
    usual = next(iter(own.values()))
    return {**usual, **{name: settings for name, settings in own.items() if settings != usual}}


def _rope_for_mlx(config: Any) -> dict[str, object]:
    """mlx-lm reads the keys of transformers 4, and silently takes defaults without them."""
    rope = dict(getattr(config, "rope_parameters", None) or {})
    local = {}
    if "full_attention" in rope:  # as in Gemma 3
        local = {"rope_local_base_freq": rope.get("sliding_attention", {}).get("rope_theta")}
        rope = dict(rope["full_attention"])
    if "rope_theta" not in rope:
        return {}
    scaling = {} if rope.get("rope_type", "default") == "default" else {"rope_scaling": rope}
    return {"rope_theta": rope["rope_theta"], **scaling, **local}
