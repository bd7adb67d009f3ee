"""Finds the modules that `convert`, `revert` and `quantize` work on."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch

Model = TypeVar("Model")  # a module, or a pipeline with modules among its `components`
Skip = str | type[torch.nn.Module]


def root_of(function: str, model: object) -> torch.nn.Module:
    """Returns the model, or a new module that holds a diffusers pipeline's components."""
    if isinstance(model, torch.nn.Module):
        return model
    components = getattr(model, "components", None)
    if not isinstance(components, Mapping):
        raise TypeError(
            f"{function} takes a torch.nn.Module or a diffusers pipeline, "
            f"not a {type(model).__name__}"
        )
    root = torch.nn.Module()
    for name, component in components.items():
        if isinstance(component, torch.nn.Module):
            root.add_module(name, component)
    return root


def skipped_modules(function: str, model: torch.nn.Module, skip: Skip | Iterable[Skip]) -> set[int]:
    named = dict(model.named_modules(remove_duplicate=False))
    roots = []
    for entry in [skip] if isinstance(skip, str | type) else skip:
        if isinstance(entry, type):
            roots += [module for module in named.values() if isinstance(module, entry)]
        elif not isinstance(entry, str):
            raise TypeError(f"{function}: skip takes names and types, not {entry!r}")
        elif entry in named:
            roots.append(named[entry])
        elif by_suffix := [module for name, module in named.items() if name.endswith(f".{entry}")]:
            roots += by_suffix
        else:
            raise ValueError(f"{function}: skip names {entry!r}, but the model has no such module")
    return {id(module) for root in roots for module in root.modules()}
