"""Loads a causal language model onto mps, a tensor at a time."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from mps_ops.families.quantized.formats import PackedWeight, require_settings
from mps_ops.hf.checkpoint import Checkpoint
from mps_ops.hf.optimization import optimize
from mps_ops.hf.safetensors_checkpoint import SafetensorsCheckpoint, find_file
from mps_ops.nn import quantization
from mps_ops.nn.quantized import pack_layer
from mps_ops.runtime import settings
from mps_ops.runtime.device import required_device


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    bits: int | None = None,
    group_size: int = 64,
    dtype: torch.dtype | None = None,
    gguf_file: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """Returns the model on mps, optimized and in eval mode.

    With `bits`, each dense weight is quantized as it is read. A packed one stays as it was stored.
    """
    if bits is not None:
        require_settings("load", "affine", bits, group_size)
    required_device()
    source = os.path.expanduser(name_or_folder)
    if path := gguf_path(source, gguf_file):
        from mps_ops.hf.gguf_checkpoint import GgufCheckpoint  # which needs the package gguf

        checkpoint: Checkpoint = GgufCheckpoint(path)
    else:
        checkpoint = SafetensorsCheckpoint(source, trust_remote_code)
    options = {"dtype": dtype or checkpoint.dtype, "trust_remote_code": trust_remote_code}

    model = _without_parameters(checkpoint.config, options)
    checkpoint.check(model)
    groups = list(_tied_groups(model))
    missing = [own[0].name for own in groups if not any(x.name in checkpoint for x in own)]
    if checkpoint.is_plain and (bits is None or missing):  # transformers knows how to rename them
        model = AutoModelForCausalLM.from_pretrained(source, **options)
        if bits is not None:
            settings.log.info(
                "%s is not stored by its model's names, so it is loaded whole", source
            )
            quantization.quantize(model, bits=bits, group_size=group_size)
    elif missing:
        raise ValueError(
            f"load: {path or source} lacks {len(missing)} tensors, such as {missing[0]}"
        )
    else:
        _fill(model, groups, checkpoint, bits, group_size)
        if not path and find_file(source, GENERATION_CONFIG_NAME):
            model.generation_config = GenerationConfig.from_pretrained(source)
    return optimize(model.to("mps").eval())


def gguf_path(source: str, gguf_file: str | os.PathLike[str] | None) -> Path | None:
    """The source may be that file itself."""
    if gguf_file is None and not source.lower().endswith(".gguf"):
        return None
    path = Path(source, gguf_file or "")
    found = path if path.is_file() else gguf_file and find_file(source, os.fspath(gguf_file))
    if not found:
        raise FileNotFoundError(f"load: there is no file {path}")
    return Path(found)


def _without_parameters(config: Any, options: dict[str, Any]) -> Any:
    """Its parameters are on the meta device. Its buffers, which no file may hold, are real."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return (
            None
            if parameter.is_meta
            else nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        )

    with (
        nn.modules.module.register_module_parameter_registration_hook(to_meta),
        torch.device("cpu"),
    ):
        return AutoModelForCausalLM.from_config(config, **options)


class _Place(NamedTuple):
    name: str
    module: Any
    member: str


def _tied_groups(model: nn.Module) -> Iterator[list[_Place]]:
    groups: dict[int, list[_Place]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        owner, _, member = name.rpartition(".")
        groups.setdefault(id(tensor), []).append(_Place(name, model.get_submodule(owner), member))
    return iter(groups.values())


def _fill(
    model: Any,
    groups: list[list[_Place]],
    checkpoint: Checkpoint,
    bits: int | None,
    group_size: int,
) -> None:
    chosen = quantization.choose(model, group_size, set()) if bits else []
    group_sizes = {id(layer): size for owners, size in chosen for _, layer in owners}
    for group in groups:
        blank = getattr(group[0].module, group[0].member)
        for places, stored in _stored_for(group, checkpoint):
            _put(places, stored, blank)
            size = group_sizes.get(id(places[0].module)) if places[0].member == "weight" else None
            if bits and size and isinstance(stored, Tensor):
                quantization.require_finite(places[0].name, places[0].module.weight)
                quantization.pack([place[:2] for place in places], bits, size)
    quantization.tell_transformers_of_ties(model)


def _stored_for(
    group: list[_Place], checkpoint: Checkpoint
) -> Iterator[tuple[list[_Place], Tensor | PackedWeight]]:
    """Yields each stored value with its places. A tie holds unless the file gives it up."""
    first, *others = (place for place in group if place.name in checkpoint)
    stored, tied = _read(first, checkpoint), list(group)
    for place in others:
        own = _read(place, checkpoint)
        if not (isinstance(own, Tensor) and isinstance(stored, Tensor) and own.equal(stored)):
            tied.remove(place)
            yield [place], own
    yield tied, stored


def _read(place: _Place, checkpoint: Checkpoint) -> Tensor | PackedWeight:
    blank = getattr(place.module, place.member)
    is_weight = place.member == "weight" and quantization.is_layer(place.module)
    as_linear = tuple((quantization.as_linear(place.module) if is_weight else blank).shape)
    stored = checkpoint.read(place.name, as_linear[-1] if as_linear else 0)
    is_packed = isinstance(stored, PackedWeight)
    wanted = as_linear if is_packed else tuple(blank.shape)
    if tuple(stored.shape) != wanted or (is_packed and not is_weight):
        raise ValueError(f"load: {place.name} has the shape {tuple(stored.shape)}, not {wanted}")
    return stored


def _put(places: list[_Place], stored: Tensor | PackedWeight, blank: Tensor) -> None:
    if isinstance(stored, Tensor):
        tensor = stored.to(blank.dtype).to("mps")
        if isinstance(blank, nn.Parameter):
            tensor = nn.Parameter(tensor, blank.requires_grad)
        for place in places:
            setattr(place.module, place.member, tensor)
        return
    if stored.mode == "affine":
        stored = stored._replace(
            scales=stored.scales.to(blank.dtype), offsets=stored.offsets.to(blank.dtype)
        )
    weight = stored.with_parts(part.to("mps") for part in stored.parts.values())
    for place in places:
        pack_layer(place.module, weight, blank.dtype)
