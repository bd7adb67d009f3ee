"""The methods that `optimize` gives to a model, to its layers and to GPT-2's Conv1D."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, CompileConfig, GenerationMixin

from mps_ops.frontend.tracing.placeholders import is_tracing
from mps_ops.hf import attention, layer_replay, lazy_logits, saving, token_replay
from mps_ops.hf import cache as caches
from mps_ops.hf.recording import STATE_ATTRIBUTE, mark_layer, may_replay
from mps_ops.nn import weight_layout
from mps_ops.nn.modules import cautious_linear

Methods = list[Callable[..., Any]]

ATTENTION_ATTRIBUTE = "_mps_ops_attention"  # the implementation that `revert` restores
STORES_LOGITS_ATTRIBUTE = "_mps_ops_stores_logits"
# Hooks inside a layer collect these, and would not run in a replay.
_INNER_OUTPUTS = "output_attentions", "output_router_logits"


def of_layer(original: Any) -> Methods:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original.forward(self, *args, **kwargs)
        if is_tracing():
            mark_layer((args, kwargs))
            result = original.forward(self, *args, **kwargs)
            mark_layer(result)
            return result
        if not may_replay() or any(map(kwargs.get, _INNER_OUTPUTS)):
            return original.forward(self, *args, **kwargs)
        return layer_replay.call(self, original.forward, args, kwargs)

    return [_standing_for(original.forward, forward), _mps_ops_revert]


def of_model(original: Any) -> Methods:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_tracing():
            return original.forward(self, *args, **kwargs)
        if torch.is_grad_enabled():
            is_fused = self.training and kwargs.get("labels") is not None and may_replay()
            is_fused = is_fused and not vars(self).get(STORES_LOGITS_ATTRIBUTE)
            with lazy_logits.from_head(self.get_output_embeddings() if is_fused else None):
                return original.forward(self, *args, **kwargs)
        for cache in kwargs.values():
            if isinstance(cache, Cache) and (own := caches.of_self_attention(cache)) is not None:
                caches.adopt(own)
                if may_replay() and not _asks_for_more(self, kwargs):
                    result = token_replay.call(self, original.forward, args, kwargs, cache)
                    if result is not None:
                        return result
        return original.forward(self, *args, **kwargs)

    def warn_if_padding_and_no_attention_mask(self: Any, *args: Any) -> None:
        if not is_tracing():  # It reads the tokens.
            original.warn_if_padding_and_no_attention_mask(self, *args)

    def get_compiled_call(self: Any, compile_config: Any) -> Any:
        """`generate` asks for this under a static cache. Inductor would lose our fusions."""
        ours = CompileConfig(backend="mps_ops", mode="default")
        return original.get_compiled_call(self, compile_config or ours)

    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        return saving.save_pretrained(self, original.save_pretrained, args, kwargs)

    def _prepare_position_ids_for_generation(self: Any, inputs: Any, model_kwargs: Any) -> Any:
        """Without padding the model can count for itself, which saves five launches a token."""
        mask = model_kwargs.get("attention_mask")
        is_padded = mask is not None and not mask.all()
        return usual_positions(self, inputs, model_kwargs) if is_padded else None

    usual_positions = GenerationMixin._prepare_position_ids_for_generation
    has_usual_positions = getattr(original, usual_positions.__name__, None) is usual_positions
    return [
        _standing_for(original.forward, forward),
        _standing_for(original.save_pretrained, save_pretrained),
        warn_if_padding_and_no_attention_mask,
        get_compiled_call,
        *[_prepare_position_ids_for_generation] * has_usual_positions,
        _mps_ops_revert,
    ]


def _asks_for_more(model: Any, kwargs: dict[str, Any]) -> bool:
    names = *_INNER_OUTPUTS, "output_hidden_states"
    return any(map(kwargs.get, names)) or any(map(vars(model.config).get, names))


def _standing_for(original: Any, method: Any) -> Callable[..., Any]:
    """transformers reads signatures. And Dynamo keeps its graphs for each code object."""
    name, method.__code__ = method.__name__, method.__code__.replace()
    functools.update_wrapper(method, original, updated=())
    method.__name__ = name
    return method  # type: ignore[no-any-return]


def _mps_ops_revert(self: Any) -> None:
    for name in STATE_ATTRIBUTE, STORES_LOGITS_ATTRIBUTE, "_compiled_call":
        vars(self).pop(name, None)
    before = vars(self).pop(ATTENTION_ATTRIBUTE, None)
    if before is not None and self.config._attn_implementation == attention.NAME:
        self.set_attn_implementation(before)


def lay_out_as_linear(layer: Any) -> None:
    """Stores a Conv1D's (K, N) weight by outputs, as a launch with a norm in it needs."""
    weight_layout.change_strides(layer.weight, lambda data: data.T.contiguous().T)


def of_conv1d(original: Any) -> Methods:
    def forward(self: Any, x: Tensor) -> Tensor:
        return cautious_linear(x, self.weight.t(), self.bias, self.nx, self.nf)

    def _save_to_state_dict(self: Any, destination: Any, prefix: str, keep_vars: bool) -> None:
        original._save_to_state_dict(self, destination, prefix, keep_vars)
        if not keep_vars:  # safetensors takes no other layout
            destination[f"{prefix}weight"] = destination[f"{prefix}weight"].contiguous()

    def _mps_ops_revert(self: Any) -> None:
        weight_layout.change_strides(self.weight, Tensor.contiguous)

    return [forward, _save_to_state_dict, _mps_ops_revert]
