"""Moves a layer's weight to channels-last for convert(channels_last=True), and back."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from mps_ops.runtime.tensor_meta import is_channels_last

_ever_moved = WeakIdKeyDictionary()


class WeightLayout(torch.nn.Module):
    """Saves a moved weight as a contiguous tensor, since safetensors takes no other layout."""

    _weight_is_moved = False

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        known = len(kwargs.get("destination") or ())
        state = super().state_dict(*args, **kwargs)
        if self._weight_is_moved and not kwargs.get("keep_vars"):
            # We check every new key, because a later weight_norm renames the weight.
            for key in list(state)[known:]:
                if isinstance(state[key], torch.Tensor):
                    state[key] = state[key].contiguous()
        return state


def _own_weight(layer: torch.nn.Module) -> torch.Tensor | None:
    """Returns the layer's weight parameter, or None if a hook computes the weight."""
    return dict(layer.named_parameters(recurse=False)).get("weight")


def move(modules: Iterable[torch.nn.Module]) -> None:
    weights = {layer: _own_weight(layer) for layer in modules if isinstance(layer, WeightLayout)}
    # All are chosen before any is moved, as they may be tied.
    chosen = {
        layer: weight
        for layer, weight in weights.items()
        if weight is not None and not is_channels_last(weight)
    }
    for layer, weight in chosen.items():
        _lay_out(weight, torch.channels_last)
        layer._weight_is_moved = True


def move_back(layer: torch.nn.Module) -> None:
    weight = _own_weight(layer)
    if vars(layer).pop("_weight_is_moved", False) and weight is not None:
        _lay_out(weight, torch.contiguous_format)


def _lay_out(weight: torch.Tensor, layout: torch.memory_format) -> None:
    change_strides(weight, lambda data: data.clone(memory_format=layout))


def change_strides(weight: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    with torch.inference_mode(weight.is_inference()):
        weight.data = change(weight.data)
    _ever_moved[weight] = True
    _watch_optimizers()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_match_state)


def _match_state(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    """Gives grads and state a moved weight's strides, since fused optimizers ignore strides."""
    groups = (group["params"] for group in optimizer.param_groups if group.get("fused"))
    moved = (weight for weights in groups for weight in weights if weight in _ever_moved)
    for weight in moved:
        for tensor in weight.grad, *optimizer.state.get(weight, {}).values():
            is_per_element = isinstance(tensor, torch.Tensor) and tensor.shape == weight.shape
            if is_per_element and tensor.stride() != weight.stride():
                tensor.data = torch.empty_like(weight, dtype=tensor.dtype).copy_(tensor)
