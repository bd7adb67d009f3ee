"""The host's side of kernels/epilogue.h: its macros, and the program for a bias and activation."""

import itertools
from collections.abc import Sequence

import torch

from mps_ops.codegen import program_text
from mps_ops.codegen.assembly import METAL_TYPES, assemble
from mps_ops.codegen.program import Access, Instruction, Program, Spread
from mps_ops.families.activations import ACTIVATIONS
from mps_ops.families.gemm.problem import Epilogue

_IDENTITY = Program((), (), (Instruction("accumulator", "float"),), (), result=0)


def name_suffix(epilogue: Epilogue) -> str:
    pairs = f"_pairs{epilogue.paired_loads}" * bool(epilogue.paired_loads)
    program = f"_{program_text.name_of(epilogue.program)}" if epilogue.program else ""
    return "_wide" * epilogue.widens + pairs + program


def assemble_with(epilogue: Epilogue, dtype: torch.dtype, file: str, **macros: str | int) -> str:
    return assemble(
        file,
        program_text.for_epilogue(epilogue.program) if epilogue.program else "",
        **macros,
        ELEMENT=METAL_TYPES[dtype],
        RESULT=METAL_TYPES[epilogue.result_dtype(dtype)],
        HAS_PROGRAM=epilogue.program is not None,
        PAIRED_LOADS=epilogue.paired_loads,
    )


def composed(program: Program | None, addends: Sequence[torch.dtype], activation: str) -> Program:
    """Returns activation(program(sum + addends)). The addends' buffers and accesses come last."""
    program = program or _IDENTITY
    code = list(_IDENTITY.instructions)
    for index in range(len(addends)):
        code.append(Instruction("load", "float", detail=len(program.accesses) + index))
        code.append(Instruction("add", "float", (len(code) - 2, len(code) - 1)))
    total, places = len(code) - 1, list[int]()
    for instruction in program.instructions:
        if instruction.op != "accumulator":
            arguments = tuple(places[argument] for argument in instruction.arguments)
            code.append(instruction._replace(arguments=arguments))
        places.append(total if instruction.op == "accumulator" else len(code) - 1)
    result = places[program.result or 0]
    if activation != "none":
        code.append(Instruction(activation, "float", (result,)))
        result = len(code) - 1
    accesses = (Access(len(program.buffers) + index) for index in range(len(addends)))
    stores = (store._replace(instruction=places[store.instruction]) for store in program.stores)
    buffers = *program.buffers, *addends
    return Program(buffers, (*program.accesses, *accesses), tuple(code), tuple(stores), result)


def sample_epilogues(dtype: torch.dtype) -> list[Epilogue]:
    """Returns what the operators can ask for, the fullest first, for the checks of all variants."""
    found: list[Epilogue] = []
    addend_kinds = (Spread.BY_PIECE, Spread.FULL), (Spread.BY_PIECE,), (Spread.FULL,), ()
    for spreads, activation in itertools.product(addend_kinds, ("gelu", *ACTIVATIONS)):
        program = composed(None, [dtype] * len(spreads), activation)
        program = program._replace(accesses=tuple(itertools.starmap(Access, enumerate(spreads))))
        if program != _IDENTITY:
            found += (Epilogue(program, paired) for paired in (2 ** len(spreads) - 1, 0))
    return [*dict.fromkeys(found), Epilogue(), Epilogue(widens=True)]
