"""Moves a model to our layers and back, by changing each layer's class and nothing else.

So parameters, ties, hooks, state_dict keys and optimizers all stay as they were.
"""

from collections.abc import Iterable
from typing import TypeVar

import torch

from mps_ops.nn import weight_layout
from mps_ops.nn.modules import REPLACEMENTS
from mps_ops.runtime import settings

Model = TypeVar("Model", bound=torch.nn.Module)
Skip = str | type[torch.nn.Module]


def convert(
    model: Model, *, channels_last: bool = False, skip: Skip | Iterable[Skip] = ()
) -> Model:
    """Puts the model's linear layers and convolutions on our kernels, in place, and returns it.

    `skip` takes module types and names, as in `named_modules()`. A skipped module keeps all that is
    inside it. `channels_last` moves 2-D convolutions' weights to BHWC, and their outputs follow.
    """
    _require_module("convert", model)
    skipped = _skipped_modules(model, [skip] if isinstance(skip, str | type) else list(skip))
    converted = 0
    for name, module in model.named_modules():
        kind = type(module)
        if not issubclass(kind, tuple(REPLACEMENTS)) or kind in REPLACEMENTS.values():
            continue
        if reason := "it is in skip" if id(module) in skipped else _obstacle(module):
            settings.debug(settings.LAUNCHES, f"convert left {name or 'the model'}: {reason}")
        else:
            module.__class__ = REPLACEMENTS[type(module)]
            converted += 1
    if channels_last:
        weight_layout.move(module for module in model.modules() if id(module) not in skipped)
    settings.debug(settings.LAUNCHES, f"convert changed {converted} layers")
    return model


def revert(model: Model) -> Model:
    """Puts every mps_ops.nn layer back on stock PyTorch, in place, and returns the model."""
    _require_module("revert", model)
    originals = {ours: stock for stock, ours in REPLACEMENTS.items()}
    for module in model.modules():
        if type(module) in originals:
            weight_layout.move_back(module)
            module.__class__ = originals[type(module)]
    return model


def _require_module(function: str, model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{function} takes a torch.nn.Module, not a {type(model).__name__}")


def _skipped_modules(model: torch.nn.Module, skip: list[Skip]) -> set[int]:
    named = dict(model.named_modules(remove_duplicate=False))
    roots = []
    for entry in skip:
        if isinstance(entry, type):
            roots += [module for module in named.values() if isinstance(module, entry)]
        elif not isinstance(entry, str):
            raise TypeError(f"convert: skip takes names and types, not {entry!r}")
        elif entry in named:
            roots.append(named[entry])
        else:
            raise ValueError(f"convert: skip names {entry!r}, but the model has no such module")
    return {id(module) for root in roots for module in root.modules()}


def _obstacle(module: torch.nn.Module) -> str | None:
    if type(module) not in REPLACEMENTS:
        return f"it is a subclass, {type(module).__name__}"
    if vars(module).keys() & {"forward", "_conv_forward"}:
        return "its forward has been replaced"
    for parameter in module.parameters(recurse=False):
        if type(parameter) is not torch.nn.Parameter or parameter.layout != torch.strided:
            return f"it has a parameter of a special kind, {type(parameter).__name__}"
    return None
