"""Moves a model to our kernels and back, by changing its modules' classes and nothing else.

Parameters, tied weights, hooks, state_dict keys and optimizers all stay as they were.
"""

from collections import Counter
from collections.abc import Iterable

import torch
from torch.nn.utils import parametrize

from mps_ops.frontend.fuse import ORIGINAL_CLASSES, fused_class, recordings_attribute
from mps_ops.nn import eligibility, weight_layout
from mps_ops.nn.modules import REPLACEMENTS
from mps_ops.nn.selection import Model, Skip, root_of, skipped_modules
from mps_ops.runtime import settings


def convert(
    model: Model, *, channels_last: bool = False, skip: Skip | Iterable[Skip] = ()
) -> Model:
    """Puts the model's layers on our kernels and fuses its small modules, in place. Returns it.

    `skip` takes module types, and module names or their suffixes. Submodules are skipped too.
    `channels_last` moves the weights of 2-D convolutions to BHWC, and their outputs follow.
    """
    root = root_of("convert", model)
    skipped = skipped_modules("convert", root, skip)
    changed: Counter[str] = Counter()
    left: Counter[str] = Counter()
    for name, module in root.named_modules():
        kind = type(module).__name__
        is_layer = eligibility.is_layer(module)
        if eligibility.reads_its_layers_weights(module):
            reason: str | None = "it may use its layers' weights without calling them"
        elif eligibility.is_converted(module) or not (is_layer or eligibility.is_block(module)):
            continue
        elif id(module) in skipped:
            reason = "it is in skip"
        else:
            reason = _convert_layer(module) if is_layer else _convert_block(module, skipped)
        (left if reason else changed)[kind] += 1
        action = "swapped it" if is_layer else "will fuse it"
        outcome = f"left it, as {reason}" if reason else action
        settings.debug(settings.LAUNCHES, f"convert: {name or 'the model'} ({kind}): {outcome}")
    if channels_last:
        weight_layout.move(module for module in root.modules() if id(module) not in skipped)
    why = " (MPS_OPS_DEBUG=1 says why)" * bool(left)
    settings.log.info("converted %s; left %s%s", _listed(changed), _listed(left), why)
    return model


def _convert_layer(module: torch.nn.Module) -> str | None:
    """Converts the layer, or returns the reason why it cannot."""
    if (reason := eligibility.layer_unsupported_reason(module)) is None:
        module.__class__ = REPLACEMENTS[type(module)]
    return reason


def _convert_block(module: torch.nn.Module, skipped: set[int]) -> str | None:
    if (reason := eligibility.block_unsupported_reason(module, skipped)) is None:
        module.__class__ = fused_class(type(module), is_converted=True)
    return reason


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in counts.most_common()) or "nothing"


def revert(model: Model) -> Model:
    """Puts every converted module back on ATen, in place, and returns the model."""
    root = root_of("revert", model)
    originals = {ours: aten for aten, ours in REPLACEMENTS.items()} | ORIGINAL_CLASSES
    for module in root.modules():
        kind = type(module)
        if kind in originals:
            getattr(module, "_mps_ops_revert", bool)()  # what else mps_ops.hf has changed
            module.__class__ = originals[kind]
        elif parametrize.is_parametrized(module) and kind.__bases__[0] in originals:
            kind.__bases__ = (originals[kind.__bases__[0]],)  # Only this module has that class.
        else:
            continue
        weight_layout.move_back(module)
        vars(module).pop(recordings_attribute(is_converted=True), None)
    return model
