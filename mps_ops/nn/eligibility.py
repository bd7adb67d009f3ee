"""Which modules convert changes, and why it leaves the others."""

import abc
import inspect
from typing import Generic

import torch
from torch import nn

from mps_ops.frontend.fuse import ORIGINAL_CLASSES
from mps_ops.nn.modules import REPLACEMENTS

_MOST_MODULES = 24  # in a small one, itself included. A ResNet's bottleneck has 19
_MOST_ARGUMENTS = 2  # attention takes masks and caches besides

# Of torch.nn's own, those that the engine can take inside a larger module.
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
    return type(module) in ORIGINAL_CLASSES or type(module) in REPLACEMENTS.values()


def is_layer(module: nn.Module) -> bool:
    return isinstance(module, tuple(REPLACEMENTS)) and not _is_a_custom_norm(module)


def _is_a_custom_norm(module: nn.Module) -> bool:
    """As timm's are. Tools treat subclasses of the other layers by their exact types."""
    is_a_norm = isinstance(module, nn.LayerNorm | nn.RMSNorm | nn.GroupNorm)
    return is_a_norm and not type(module).forward.__module__.startswith(("torch.", "mps_ops."))


def is_block(module: nn.Module) -> bool:
    """Whether it has a forward that might be worth tracing."""
    if isinstance(module, nn.Sequential):
        return len(module) > 1
    if _is_a_custom_norm(module):
        return True
    return not _is_torchs(module) and type(module).forward is not nn.Module.forward


def _is_torchs(module: nn.Module) -> bool:
    """Or a subclass of one of its layers."""
    parents = (each for each in type(module).__mro__ if each not in (nn.Module, nn.Sequential))
    return any(each.__module__.startswith("torch.") for each in parents)


def layer_unsupported_reason(module: nn.Module) -> str | None:
    if type(module) not in REPLACEMENTS:
        return "it is a subclass"
    return _own_unsupported_reason(module)


def block_unsupported_reason(module: nn.Module, skipped: set[int]) -> str | None:
    """What only a call can show is found at the first one."""
    parents = type(module).__mro__[:-1]
    if type(type(module)) not in (type, abc.ABCMeta) or any(
        "__init_subclass__" in vars(each) for each in parents if each is not Generic
    ):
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
        if reason := _own_unsupported_reason(member):
            return reason if member is module else f"it has a {name}, and {reason}"
    named = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    arguments = inspect.signature(module.forward).parameters.values()
    if sum(each.kind in named for each in arguments) > _MOST_ARGUMENTS:
        return f"its forward takes more than {_MOST_ARGUMENTS} arguments"
    return None


def _own_unsupported_reason(module: nn.Module) -> str | None:
    if vars(module).keys() & {"forward", "_conv_forward"}:
        return "its forward has been replaced"
    for parameter in module.parameters(recurse=False):
        if type(parameter) is not nn.Parameter or parameter.layout != torch.strided:
            return f"it has a parameter of a special kind, {type(parameter).__name__}"
    return None


def reads_its_layers_weights(module: nn.Module) -> bool:
    """In eval mode, for the second. Their products then stay on ATen, though we convert them."""
    return isinstance(module, nn.MultiheadAttention | nn.TransformerEncoderLayer)
