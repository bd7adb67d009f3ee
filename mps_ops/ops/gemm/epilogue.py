"""The host's side of kernels/epilogue.h."""

import itertools
from collections.abc import Iterator

import torch

from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.ops.activations import ACTIVATIONS
from mps_ops.registry.problems import Epilogue


def name_suffix(epilogue: Epilogue) -> str:
    parts = {
        "bias" if epilogue.bias_is_row else "matrixbias": epilogue.has_bias,
        "residual": epilogue.has_residual,
        epilogue.activation: epilogue.activation != "none",
        "pairs": epilogue.addends_in_pairs,
        "training": epilogue.keeps_preactivation,
        "partial": epilogue.is_partial,
    }
    return "".join(f"_{name}" for name, present in parts.items() if present)


def epilogue_macros(epilogue: Epilogue, dtype: torch.dtype) -> dict[str, str | int]:
    return {
        "ELEMENT": METAL_TYPES[dtype],
        "RESULT": "float" if epilogue.is_partial else METAL_TYPES[dtype],
        "ACTIVATION": ACTIVATIONS[epilogue.activation].metal_name,
        "HAS_BIAS": epilogue.has_bias,
        "BIAS_IS_ROW": epilogue.bias_is_row,
        "HAS_RESIDUAL": epilogue.has_residual,
        "ADDENDS_IN_PAIRS": epilogue.addends_in_pairs,
        "KEEPS_PREACTIVATION": epilogue.keeps_preactivation,
    }


def _epilogues() -> Iterator[Epilogue]:
    biases = ((False, False), (True, True), (True, False))
    for name, bias, residual in itertools.product(ACTIVATIONS, biases, (False, True)):
        yield Epilogue(name, *bias, residual)
        if name == "none" and (bias[0] or residual):
            yield Epilogue(name, *bias, residual, addends_in_pairs=True)
        if ACTIVATIONS[name].needs_preactivation:
            yield Epilogue(name, *bias, residual, keeps_preactivation=True)


# For the checks that must reach every variant.
EPILOGUES = tuple(_epilogues())
FULL_EPILOGUE = Epilogue("gelu", True, True, True, True, True)
