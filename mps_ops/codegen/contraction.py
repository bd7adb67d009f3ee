"""Keeps a compiler from fusing a product into a later sum, where the product must be rounded.

Otherwise `v - max(v)` need not be 0 at the maximum. So such a product is first added to a -0.0 that
comes as a parameter. That changes no value, and leaves no product to fuse. A constant would be
folded away, and a pragma would cover a whole block, and only in Apple's compiler.
"""

from collections.abc import Iterable

from mps_ops.codegen.operations import OPERATIONS, is_16_bit
from mps_ops.codegen.program import Instruction, Program

_ADDING = ("add", "sub", "offset", "deviation")
_TRANSPARENT = ("neg", "where")  # a compiler fuses through these
_ROUNDING = ("to_float16", "to_bfloat16")
# Any other function may end in a product, once it is inlined.
_NEVER_PRODUCTS = frozenset(
    """add sub truediv neg where abs sqrt decay floor ceil trunc round copysign fmod remainder
    floor_divide maximum minimum relu to_float32 to_float16 to_bfloat16""".split()
)


def uncontracted(program: Program, results: Iterable[int], exact: Iterable[int]) -> Program:
    """If anything changes, the program takes one more scalar, which must be -0.0.

    `results` are the steps that end a call of PyTorch's: they may fuse only into a reduction's sum.
    The `exact` ones must have the same bits in every pass and kernel, and so fuse into nothing.
    """
    steps, exact = program.steps, set(exact)
    addends = [index for step in steps if step.op in _ADDING for index in step.arguments]
    added = _with_origins(program, addends) & _with_origins(program, [*results, *exact])
    candidates = added | {index for index in exact if steps[index].op == "mul"}
    chosen = {index for index in candidates if _is_inexact_product(program, steps[index])}
    if not chosen:
        return program

    written = [Instruction("scalar", "float", detail=program.scalar_count)]
    places: list[int] = []
    for index, step in enumerate(steps):
        arguments = tuple(places[argument] for argument in step.arguments)
        if index in chosen and step.op == "mul":
            written.append(Instruction("fma", "float", (*arguments, 0)))
        else:
            written.append(step._replace(arguments=arguments))
            if index in chosen:
                written.append(Instruction("add", "float", (len(written) - 1, 0)))
        places.append(len(written) - 1)
    return program._replace(
        steps=tuple(written),
        stores=tuple(store._replace(step=places[store.step]) for store in program.stores),
        result=None if program.result is None else places[program.result],
    )


def _with_origins(program: Program, indices: Iterable[int]) -> set[int]:
    """These steps, and those whose values they merely pass on."""
    found = set(indices)
    for index in reversed(range(len(program.steps))):
        if index in found and program.steps[index].op in _TRANSPARENT:
            found.update(program.steps[index].arguments)
    return found


def _is_inexact_product(program: Program, step: Instruction) -> bool:
    if step.kind != "float" or step.op not in OPERATIONS or step.op in _NEVER_PRODUCTS:
        return False
    # Float32 holds the product of two 16-bit values exactly, so fusing that changes nothing.
    factors = (program.steps[index] for index in _with_origins(program, step.arguments))
    return step.op != "mul" or not all(_is_narrow(program, factor) for factor in factors)


def _is_narrow(program: Program, step: Instruction) -> bool:
    if step.op == "load":
        buffer = program.accesses[int(step.detail)].buffer
        return step.kind == "bool" or (buffer is not None and is_16_bit(program.buffers[buffer]))
    is_zero = step.op == "literal" and float(step.detail) == 0
    return is_zero or step.kind == "bool" or step.op in (*_ROUNDING, *_TRANSPARENT)
