"""The host's side of kernels/epilogue.h."""

import itertools
from collections.abc import Iterator

import torch

from mps_ops.codegen import program_text
from mps_ops.codegen.assembly import METAL_TYPES, assemble
from mps_ops.families.activations import ACTIVATIONS
from mps_ops.families.gemm.problem import Epilogue
from mps_ops.runtime.runtime_values import ProgramParams
from mps_ops.runtime.tensor_meta import TensorMeta


def name_suffix(epilogue: Epilogue) -> str:
    parts = {
        "bias" if epilogue.bias_is_row else "matrixbias": epilogue.has_bias,
        "residual": epilogue.has_residual,
        epilogue.activation: epilogue.activation != "none",
        "pairs": epilogue.addends_in_pairs,
        "training": epilogue.keeps_preactivation,
        "partial": epilogue.is_partial,
        "wide": epilogue.widens,
    }
    if epilogue.program:
        parts[program_text.name_of(epilogue.program)] = True
    return "".join(f"_{name}" for name, present in parts.items() if present)


def assemble_with(epilogue: Epilogue, dtype: torch.dtype, file: str, **macros: str | int) -> str:
    return assemble(
        file,
        program_text.for_epilogue(epilogue.program) if epilogue.program else "",
        **macros,
        ELEMENT=METAL_TYPES[dtype],
        RESULT=METAL_TYPES[epilogue.result_dtype(dtype)],
        ACTIVATION=ACTIVATIONS[epilogue.activation].metal_name,
        HAS_BIAS=epilogue.has_bias,
        BIAS_IS_ROW=epilogue.bias_is_row,
        HAS_RESIDUAL=epilogue.has_residual,
        ADDENDS_IN_PAIRS=epilogue.addends_in_pairs,
        KEEPS_PREACTIVATION=epilogue.keeps_preactivation,
        HAS_PROGRAM=epilogue.program is not None,
    )


def epilogue_buffers(
    out: TensorMeta,
    preactivation: TensorMeta | None,
    bias: TensorMeta | None,
    residual: TensorMeta | None,
) -> list[TensorMeta | ProgramParams]:
    """In the order of EPILOGUE_BUFFERS. A program's own follow."""
    return [operand for operand in (out, preactivation, bias, residual) if operand is not None]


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
