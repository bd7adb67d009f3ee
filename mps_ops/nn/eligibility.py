"""Decides which modules `convert` changes, and says why it leaves the others."""

import abc
import inspect
from typing import Generic

import torch
from torch import nn

from mps_ops.frontend.fuse import ORIGINAL_CLASSES
from mps_ops.nn.modules import REPLACEMENTS
from mps_ops.nn.quantized import QuantizedLayer

_MOST_MODULES = 24  # This counts the block itself. A ResNet's bottleneck has 19.
_MOST_ARGUMENTS = 2  # This rules out attention, which also takes masks and caches.

# The compiler can fuse these torch.nn layers inside a larger module.
_FUSABLE_LAYERS = (
    *REPLACEMENTS,
    *(
        getattr(nn, name)
        for name in """BatchNorm1d BatchNorm2d BatchNorm3d Identity Dropout Dropout1d Dropout2d
        Dropout3d Flatten Unflatten AdaptiveAvgPool2d ConstantPad1d ConstantPad2d Softmax LogSoftmax
        ReLU Hardtanh LeakyReLU PReLU ELU CELU SELU GELU SiLU Mish Sigmoid LogSigmoid Tanh GLU
        Hardsigmoid Hardswish Softplus Softsign Softshrink Hardshrink Tanhshrink
        Threshold""".split()
    ),
)


def is_converted(module: nn.Module) -> bool:
    is_replaced = type(module) in REPLACEMENTS.values() or isinstance(module, QuantizedLayer)
    return is_replaced or type(module) in ORIGINAL_CLASSES


def is_layer(module: nn.Module) -> bool:
    return isinstance(module, tuple(REPLACEMENTS)) and not _is_a_custom_norm(module)


def _is_a_custom_norm(module: nn.Module) -> bool:
    """Returns whether it is a norm with its own forward, like timm's. We fuse those as blocks."""
    is_a_norm = isinstance(module, nn.LayerNorm | nn.RMSNorm | nn.GroupNorm)
    return is_a_norm and not type(module).forward.__module__.startswith(("torch.", "mps_ops."))


def is_block(module: nn.Module) -> bool:
    """Returns whether the module has a forward that might be worth tracing."""
    if isinstance(module, nn.Sequential):
        return len(module) > 1
    if _is_a_custom_norm(module):
        return True
    return not _is_torchs(module) and type(module).forward is not nn.Module.forward


def _is_torchs(module: nn.Module) -> bool:
    """Returns whether the module is one of PyTorch's layers, or a subclass of one."""
    bases = (base for base in type(module).__mro__ if base not in (nn.Module, nn.Sequential))
    return any(base.__module__.startswith("torch.") for base in bases)


def layer_unsupported_reason(module: nn.Module) -> str | None:
    if type(module) not in REPLACEMENTS:
        return "it is a subclass"
    return own_unsupported_reason(module)


def block_unsupported_reason(module: nn.Module, skipped: set[int]) -> str | None:
    """Returns why the block cannot be fused. Tracing may find more reasons at the first call."""
    bases = (base for base in type(module).__mro__[:-1] if base is not Generic)
    has_metaclass = type(type(module)) not in (type, abc.ABCMeta)
    if has_metaclass or any("__init_subclass__" in vars(base) for base in bases):
        return "its class would notice a subclass"
    members = list(module.modules())
    if len(members) > _MOST_MODULES:
        return f"it has more than {_MOST_MODULES} modules"
    for member in members:
        name = type(member).__name__
        if id(member) in skipped:
            return f"its {name} is in skip"
        if _is_torchs(member) and not isinstance(member, (*_FUSABLE_LAYERS, nn.ModuleList)):
            return f"it has a {name}, which we do not fuse"
        if reason := own_unsupported_reason(member):
            return reason if member is module else f"it has a {name}, and {reason}"
    named = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    arguments = inspect.signature(module.forward).parameters.values()
    if sum(argument.kind in named for argument in arguments) > _MOST_ARGUMENTS:
        return f"its forward takes more than {_MOST_ARGUMENTS} arguments"
    return None


def own_unsupported_reason(module: nn.Module) -> str | None:
    if vars(module).keys() & {"forward", "_conv_forward"}:
        return "its forward has been replaced"
    for parameter in module.parameters(recurse=False):
        if type(parameter) is not nn.Parameter or parameter.layout != torch.strided:
            return f"it has a parameter of a special kind, {type(parameter).__name__}"
    return None


def reads_its_layers_weights(module: nn.Module) -> bool:
    """Returns whether the module may bypass its layers' forward, so their matmuls stay on ATen."""
    return isinstance(module, nn.MultiheadAttention | nn.TransformerEncoderLayer)
