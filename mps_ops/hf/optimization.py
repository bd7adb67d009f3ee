"""Puts a transformers model on our attention, our cache and recorded steps, by its classes."""

import functools
from typing import Any, TypeVar

import torch
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from mps_ops.frontend.fuse import ORIGINAL_CLASSES, namesake
from mps_ops.hf import attention, overrides
from mps_ops.nn import eligibility
from mps_ops.nn.conversion import convert

Model = TypeVar("Model", bound=torch.nn.Module)


def optimize(model: Model, *, fused_loss: bool = True) -> Model:
    """Makes the model's own forward and `generate` run on our kernels, in place. Returns it.

    The model may be wrapped by PEFT. `mps_ops.revert` undoes this. With `fused_loss`, a training
    step that is given labels computes its logits only if something reads them.
    """
    members = model.modules() if isinstance(model, torch.nn.Module) else ()
    root = next((module for module in members if isinstance(module, PreTrainedModel)), None)
    if root is None:
        raise TypeError(f"optimize takes a transformers model, not a {type(model).__name__}")
    vars(root).setdefault(overrides.ATTENTION_ATTRIBUTE, root.config._attn_implementation)
    vars(root)[overrides.STORES_LOGITS_ATTRIBUTE] = not fused_loss
    # A model that takes neither of these adds its masks to its scores itself.
    if root._can_set_attn_implementation() and (root._supports_sdpa or root._supports_flash_attn):
        root.set_attn_implementation(attention.NAME)
    for module in root.modules():
        original: Any = ORIGINAL_CLASSES.get(type(module), type(module))
        if original is Conv1D and not eligibility.own_unsupported_reason(module):
            overrides.lay_out_as_linear(module)
        elif not issubclass(original, PreTrainedModel | GradientCheckpointingLayer):
            continue
        module.__class__ = _optimized_class(original)
    return convert(model)


@functools.cache
def _optimized_class(original: Any) -> Any:
    if issubclass(original, PreTrainedModel):
        members = overrides.of_model(original)
    else:
        members = (
            overrides.of_conv1d(original) if original is Conv1D else overrides.of_layer(original)
        )

    def __reduce_ex__(self: torch.nn.Module, protocol: int) -> tuple[object, ...]:
        return new_optimized_module, (original,), self.__getstate__()

    return namesake(original, {member.__name__: member for member in (*members, __reduce_ex__)})


def new_optimized_module(original: type) -> torch.nn.Module:
    """Returns an empty module to unpickle. Pickles rely on this path and signature."""
    module: torch.nn.Module = object.__new__(_optimized_class(original))
    return module


new_optimized_module.__module__ = "mps_ops.hf"
new_optimized_module.__name__ = new_optimized_module.__qualname__ = "_new_optimized_module"
