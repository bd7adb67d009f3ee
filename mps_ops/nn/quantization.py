"""Packs a model's weights, in place and a layer at a time."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mps_ops import functional
from mps_ops.families.quantized.formats import MODES, PackedWeight, require_settings
from mps_ops.nn import eligibility
from mps_ops.nn.quantized import QuantizedLayer, pack_layer
from mps_ops.nn.selection import Model, Skip, root_of, skipped_modules
from mps_ops.runtime import settings

Owners = list[tuple[str, Any]]  # the layers that share one weight, with their names


def quantize(
    model: Model, *, bits: int = 4, group_size: int = 64, skip: Skip | Iterable[Skip] = ()
) -> Model:
    """Packs the weights of the model's Linear, Conv1D and Embedding layers, and returns it.

    `skip` is as for `convert`. Layers that share a weight are packed together, or not at all.
    """
    require_settings("quantize", "affine", bits, group_size)
    root = root_of("quantize", model)
    chosen = choose(root, group_size, skipped_modules("quantize", root, skip))
    for (name, layer), *_ in (owners for owners, _ in chosen):
        require_finite(name, layer.weight)
    for module in root.modules():
        vars(module).pop("_mps_ops_state", None)  # of mps_ops.hf, which holds the dense weights
    for owners, size in chosen:
        pack(owners, bits, size)
    tell_transformers_of_ties(root)
    kinds = Counter(type(layer).__name__ for owners, _ in chosen for _, layer in owners)
    made = ", ".join(f"{count} {kind}" for kind, count in kinds.items()) or "nothing"
    settings.log.info("quantized to %d bits: %s", bits, made)
    return model


def choose(root: nn.Module, group_size: int, skipped: set[int]) -> list[tuple[Owners, int]]:
    """Returns the layers to pack, each with its group's size, and logs what differs."""
    skipped, chosen = skipped | _adapters(root), []
    names_by_remark: dict[str, list[str]] = defaultdict(list)
    for owners in _owners_of_each_weight(root):
        name, layer = owners[0]
        inputs = as_linear(layer).shape[1]
        fitting = (size for size in MODES["affine"].group_sizes if inputs % size == 0)
        size = max((size for size in fitting if size <= group_size), default=0)
        if reason := _why_dense(owners, skipped) or (not size and f"32 does not divide {inputs}"):
            names_by_remark[f"stays dense, as {reason}"].append(name)
            continue
        chosen.append((owners, size))
        if size < group_size:
            remark = f"takes groups of {size}, as {group_size} does not divide {inputs}"
            names_by_remark[remark].append(name)
    for remark, (name, *others) in names_by_remark.items():
        settings.log.info("%s %s%s", name, remark, f"; so with {len(others)} more" * bool(others))
    return chosen


def tell_transformers_of_ties(root: nn.Module) -> None:
    """It names tied weights in two tables, by which it saves them and ties them again."""
    for model, table in itertools.product(
        root.modules(), ("_tied_weights_keys", "all_tied_weights_keys")
    ):
        if not isinstance(ties := getattr(model, table, None), dict):
            continue
        layers, renamed = dict(model.named_modules()), {}
        for tie in ties.items():
            names = [name.removesuffix(".weight") for name in tie]
            target, source = (getattr(layers.get(name), "packed", None) for name in names)
            if target is None and source is None:
                renamed[tie[0]] = tie[1]
            elif target is source:
                parts = layers[names[0]].packed_weight.parts
                renamed |= {f"{names[0]}.{part}": f"{names[1]}.{part}" for part in parts}
        if renamed != ties:
            setattr(model, table, renamed)


def pack(owners: Owners, bits: int, group_size: int) -> None:
    """The dense weight is freed as this returns."""
    dense = as_linear(owners[0][1])
    parts = functional.quantize(dense, bits, group_size)
    weight = PackedWeight(*parts, bits=bits, group_size=group_size)
    for _, layer in owners:
        pack_layer(layer, weight, dense.dtype)


def _owners_of_each_weight(root: nn.Module) -> list[Owners]:
    """Lists each weight of a layer that we know, with all that hold it. That layer comes first."""
    holders: dict[int, Owners] = {}
    for name, module in root.named_modules():
        for own_name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            holder = module if own_name == "weight" else None
            holders.setdefault(id(parameter), []).append((name or "the model", holder))
    found = (sorted(owners, key=lambda o: not _is_exact(o[1])) for owners in holders.values())
    return [owners for owners in found if is_layer(owners[0][1])]


def _is_conv1d(module: object) -> bool:
    """GPT-2's is a Linear with a transposed weight."""
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def is_layer(module: object) -> bool:
    is_torchs = isinstance(module, nn.Linear | nn.Embedding)
    return (is_torchs and not isinstance(module, QuantizedLayer)) or _is_conv1d(module)


def _is_exact(module: object) -> bool:
    is_ours = type(module).__module__.startswith("mps_ops.") and is_layer(module)
    return type(module) in (nn.Linear, nn.Embedding) or is_ours or _is_conv1d(module)


def as_linear(layer: Any) -> Tensor:
    weight: Tensor = layer.weight
    return weight.T if _is_conv1d(layer) else weight


def _why_dense(owners: Sequence[tuple[str, Any]], skipped: set[int]) -> str | None:
    """A subclass is packed only to keep a tie, as Gemma's embedding has with its head."""
    first = owners[0][1]
    if not _is_exact(first):
        return "it is a subclass"
    if not first.weight.is_floating_point() or not first.weight.numel():
        return f"its weight is {first.weight.dtype} of shape {tuple(first.weight.shape)}"
    for name, layer in owners:
        if not is_layer(layer) or _is_conv1d(layer) != _is_conv1d(first):
            reason: str | None = "it is another kind of module"
        elif id(layer) in skipped:
            reason = "it is in skip, or in an adapter"
        elif getattr(layer, "max_norm", None) is not None:
            reason = "max_norm writes to its weight"
        else:
            reason = eligibility.own_unsupported_reason(layer)
        if reason:
            return reason if layer is first else f"it shares its weight with {name}, and {reason}"
    return None


def _adapters(root: nn.Module) -> set[int]:
    """Returns the modules that PEFT trains."""
    names = ((x, name) for x in root.modules() for name in getattr(x, "adapter_layer_names", ()))
    holders = (getattr(module, name, None) for module, name in names)
    return {id(x) for holder in holders if isinstance(holder, nn.Module) for x in holder.modules()}


def require_finite(name: str, weight: Tensor) -> None:
    if weight.is_meta:
        return
    lowest, highest = (float(bound) for bound in torch.aminmax(weight.detach()))
    if not highest - lowest <= torch.finfo(torch.float32).max:
        raise ValueError(
            f"quantize: the weight of {name} must be finite, but runs from {lowest} to {highest}"
        )
