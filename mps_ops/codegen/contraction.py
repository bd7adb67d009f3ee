"""Prevents FMA contraction where the result of a multiplication must be rounded.

Otherwise `v - max(v)` need not be 0 at the maximum. The fix is to add a -0.0 that arrives as a
parameter, which changes no value and leaves no multiplication to contract. A constant would be
folded away, and a pragma would cover a whole block and work only in Apple's compiler.
"""

from collections.abc import Iterable

from mps_ops.codegen.operations import OPERATIONS, is_16_bit
from mps_ops.codegen.program import Instruction, Program, Store

_ADDING = ("add", "sub", "offset", "deviation")
_TRANSPARENT = ("neg", "where")  # A compiler contracts through these.
_ROUNDING = ("to_float16", "to_bfloat16")
# Any other function may end in a multiplication once it is inlined.
_NEVER_MULTIPLY = frozenset(
    """add sub truediv neg where abs sqrt decay floor ceil trunc round copysign fmod remainder
    floor_divide maximum minimum relu to_float32 to_float16 to_bfloat16""".split()
)


def uncontracted(program: Program, results: Iterable[int], exact: Iterable[int]) -> Program:
    """Returns the protected program. If it changed, it takes one more scalar, which must be -0.0.

    `results` are the instructions that end a PyTorch call. They may contract only into a reduction.
    The `exact` ones must have the same bits in every pass and kernel, so they never contract.
    """
    old, exact = program.instructions, set(exact)
    addends = [index for op, _, arguments, _ in old if op in _ADDING for index in arguments]
    added = _with_origins(program, addends) & _with_origins(program, [*results, *exact])
    candidates = added | {index for index in exact if old[index].op == "mul"}
    chosen = {index for index in candidates if _is_inexact_multiply(program, old[index])}
    if not chosen:
        return program

    new = [Instruction("scalar", "float", detail=program.scalar_count)]
    new_index: list[int] = []
    for index, instruction in enumerate(old):
        arguments = tuple(new_index[argument] for argument in instruction.arguments)
        if index in chosen and instruction.op == "mul":
            new.append(Instruction("fma", "float", (*arguments, 0)))
        else:
            new.append(instruction._replace(arguments=arguments))
            if index in chosen:
                new.append(Instruction("add", "float", (len(new) - 1, 0)))
        new_index.append(len(new) - 1)
    return program._replace(
        instructions=tuple(new),
        stores=tuple(
            Store(access, new_index[index], shift and new_index[shift])
            for access, index, shift in program.stores
        ),
        result=None if program.result is None else new_index[program.result],
    )


def _with_origins(program: Program, indices: Iterable[int]) -> set[int]:
    """Returns these instructions and those whose values they merely pass on."""
    found = set(indices)
    for index in reversed(range(len(program.instructions))):
        if index in found and program.instructions[index].op in _TRANSPARENT:
            found.update(program.instructions[index].arguments)
    return found


def _is_inexact_multiply(program: Program, instruction: Instruction) -> bool:
    op, kind, arguments, _ = instruction
    if kind != "float" or op not in OPERATIONS or op in _NEVER_MULTIPLY:
        return False
    # Float32 holds the product of two 16-bit values exactly, so contracting it changes nothing.
    factors = (program.instructions[index] for index in _with_origins(program, arguments))
    return op != "mul" or not all(_fits_16_bits(program, factor) for factor in factors)


def _fits_16_bits(program: Program, instruction: Instruction) -> bool:
    op, kind, _, detail = instruction
    if op == "load":
        buffer = program.accesses[int(detail)].buffer
        return kind == "bool" or (buffer is not None and is_16_bit(program.buffers[buffer]))
    is_zero = op == "literal" and float(detail) == 0
    return is_zero or kind == "bool" or op in (*_ROUNDING, *_TRANSPARENT)
