"""Writes a Program as Metal. kernels/loops/ and epilogue.h include it as program.h.

Every name in the text is ours, and every number is a literal's repr: nothing of a user's gets in.
"""

import functools
import hashlib
import math
from collections.abc import Iterable, Iterator

from mps_ops.codegen.operations import OPERATIONS, REDUCTIONS, STORED_AS
from mps_ops.codegen.program import Instruction, Program, Spread, Store

_OPERATIONS_IN_A_NAME = 4


def name_of(program: Program) -> str:
    """Its last few operations, and a digest."""
    last = list(dict.fromkeys(reversed(program.computed)))[:_OPERATIONS_IN_A_NAME]
    digest = hashlib.sha256(repr(program).encode()).hexdigest()[:8]
    return "_".join([*reversed(last or ["copy"]), digest])


@functools.lru_cache(maxsize=256)
def for_epilogue(program: Program) -> str:
    def offset(access: int) -> str:
        varies = _spelt(program.accesses[access].spread is Spread.FULL)
        return f"place.template offset<{varies}>(operands->accesses[{access}])"

    body = []
    for index, step in enumerate(program.steps):
        if step.op == "load":
            access = int(step.detail)
            value = f"{step.kind}({_buffer(program, access)}[{offset(access)}])"
        else:
            names = (f"v{each}" for each in step.arguments)
            value = "sum" if step.op == "product" else _expression(step, names)
        body.append(f"const {step.kind} v{index} = {value};")
    for access, step_index in program.stores:
        target = f"{_buffer(program, access)}, operands->accesses[{access}]"
        body.append(f"place.write(v{step_index}, {target});")
    body.append(f"return v{program.result};")
    return _header(program, "float run(float sum, Where place)", body)


@functools.lru_cache(maxsize=256)
def for_loop(program: Program, walk: str) -> str:
    """`walk` names the file in kernels/loops/."""
    return _header(program, "void run(thread Where& walk)", _LoopBody(program, walk).lines())


def _header(program: Program, signature: str, body: Iterable[str]) -> str:
    written = program.written_buffers
    pointers = [
        f"device {'' if index in written else 'const '}{STORED_AS[dtype]}* buffer{index}"
        for index, dtype in enumerate(program.buffers)
    ]
    names = [f"buffer{index}" for index in range(len(pointers))]
    lines = [
        f"CONSTANT int ACCESSES = {max(len(program.accesses), 1)};",
        f"CONSTANT int REDUCTIONS = {len(program.reductions)};",
        "",
        "struct Operands {",
        "  Access accesses[ACCESSES];",
        f"  float scalars[{max(program.scalar_count, 1)}];",
        "};",
        "",
        f"#define PROGRAM_BUFFERS {', '.join([*pointers, 'constant Operands& operands'])}",
        f"#define PROGRAM_OPERANDS {', '.join([*names, '&operands'])}",
        "",
        "struct Program {",
        *(f"  {pointer};" for pointer in pointers),
        "  constant Operands* operands;",
        "",
        "  template <typename Where>",
        f"  METAL_FUNC {signature} const thread {{",
        *_indented(_indented(body)),
        "  }",
        "};",
    ]
    return "\n".join(lines)


def _expression(step: Instruction, arguments: Iterable[str]) -> str:
    if step.op == "scalar":
        return f"operands->scalars[{step.detail}]"
    if step.op != "literal":
        return OPERATIONS[step.op].metal.format(*arguments)
    value = float(step.detail)
    if math.isfinite(value):
        return f"{value!r}f" if step.kind == "float" else f"{step.kind}({int(value)})"
    return "NAN" if math.isnan(value) else "-" * (value < 0) + "INFINITY"


def _buffer(program: Program, access: int) -> str:
    return f"buffer{program.accesses[access].buffer}"


def _spelt(flag: bool) -> str:
    return "true" if flag else "false"


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _block(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{", *_indented(lines), "}"]


def _steps_for_each_row(program: Program) -> set[int]:
    """The steps that have one value for all of a thread's elements."""
    found: set[int] = set()
    for index, step in enumerate(program.steps):
        is_one = found.issuperset(step.arguments)
        if step.op in ("load", "guard", "position"):
            is_one &= program.accesses[int(step.detail)].spread is Spread.NONE
        if is_one or step.op in REDUCTIONS:
            found.add(index)
    return found


class _LoopBody:
    """A pass through the row for each reduction that waits for another, and one for the stores."""

    def __init__(self, program: Program, walk: str) -> None:
        self._program, self._steps, self._walk = program, program.steps, walk
        self._once = _steps_for_each_row(program)
        self._held: set[int] = set()
        self._ready: list[int] = []  # how many passes must have ended before each step is known
        for step in program.steps:
            ready = [self._ready[each] for each in step.arguments]
            if step.op in REDUCTIONS:
                ready[0] += 1
            self._ready.append(max(ready, default=0))

    def lines(self) -> Iterator[str]:
        program, ready = self._program, self._ready
        reduced = {self._steps_pass(each) for each in program.reductions}
        once = [each for each in program.stores if self._is_for_the_row(each)]
        stores = [each for each in program.stores if each not in once]
        last = max([*reduced, *(ready[each.step] for each in stores)], default=0)
        for number in range(max(ready) + 1):
            for index in sorted(self._once):
                if ready[index] == number:
                    yield from self._for_the_row(index)
            reductions = [each for each in program.reductions if self._steps_pass(each) == number]
            if reductions or (stores and number == last):
                yield from self._pass(reductions, stores if number == last else [])
        for access, index in once:
            method, name = ("write_slice", "r") if self._walk == "columns" else ("write_once", "v")
            yield f"walk.{method}({name}{index}, {_buffer(program, access)}, {access});"

    def _steps_pass(self, reduction: int) -> int:
        return self._ready[self._steps[reduction].arguments[0]]

    def _is_for_the_row(self, store: Store) -> bool:
        if self._walk == "columns":
            return self._steps[store.step].op in REDUCTIONS
        return self._program.accesses[store.access].spread is Spread.NONE

    def _for_the_row(self, index: int) -> Iterator[str]:
        step = self._steps[index]
        if step.op == "load":
            buffer = _buffer(self._program, int(step.detail))
            value = f"{step.kind}(walk.share.read_once({buffer}, {step.detail}))"
            if step.arguments:
                value = f"{' && '.join(map(self._name, step.arguments))} ? {value} : {step.kind}(0)"
        elif step.op == "guard":
            value = f"walk.share.starts[{step.detail}] < operands->accesses[{step.detail}].limit"
        elif step.op == "position":
            value = f"float(walk.share.starts[{step.detail}])"
        elif step.op not in REDUCTIONS:
            value = _expression(step, map(self._name, step.arguments))
        elif self._walk == "columns":
            return
        else:
            own = f"about(v{step.arguments[1]})" if step.arguments[1:] else "value"
            combine, number = REDUCTIONS[step.op].combine, self._program.reductions.index(index)
            value = f"walk.template across_row<{combine}>(r{index}.{own}, {number})"
        yield f"const {step.kind} v{index} = {value};"

    def _pass(self, reductions: list[int], stores: list[Store]) -> Iterator[str]:
        terms = [self._steps[each].arguments[0] for each in reductions]
        results = list(dict.fromkeys([*terms, *(each.step for each in stores)]))
        needed = self._needed_for(results)
        loads = [each for each in needed if self._steps[each].op == "load"]
        fresh = [each for each in loads if each not in self._held]
        self._held.update(fresh)
        for index in fresh:
            yield f"Items<{self._steps[index].kind}> v{index};"
        for index in reductions:
            reducer = REDUCTIONS[self._steps[index].op].reducer
            yield f"{reducer} r{index}{'[Where::COLUMNS]' * (self._walk == 'columns')};"

        guards = [each for each in needed if self._steps[each].op == "guard"]
        body = [f"const Mask v{i} = walk.share.within({self._steps[i].detail});" for i in guards]
        body += map(self._read, fresh)
        if again := [each for each in loads if each not in fresh]:
            body += _block("if (Where::READS_AGAIN)", map(self._read, again))
        body += (f"Items<{self._steps[each].kind}> out{each};" for each in results)
        arithmetic = [self._for_an_item(each) for each in needed if each not in (*loads, *guards)]
        arithmetic += (f"out{each}.at[i] = {self._name(each)};" for each in results)
        body += ["UNROLL", *_block("for (int i = 0; i < Where::Own::OWN_ITEMS; ++i)", arithmetic)]
        body += (f"walk.add(r{r}, out{term});" for r, term in zip(reductions, terms, strict=True))
        for access, index in stores:
            body.append(
                f"walk.share.write(out{index}, {_buffer(self._program, access)}, {access});"
            )
        if self._walk != "pointwise":
            head = "for (uint round = 0; round < walk.rounds(); ++round)"
            body = _block(head, ["walk.seek(round);", *body])
        yield from body

    def _needed_for(self, results: list[int]) -> list[int]:
        needed = set(results) - self._once
        for index in reversed(range(len(self._steps))):
            if index in needed:
                needed.update(set(self._steps[index].arguments) - self._once)
        return sorted(needed)

    def _read(self, index: int) -> str:
        step = self._steps[index]
        access = int(step.detail)
        varies = _spelt(self._program.accesses[access].spread is Spread.FULL)
        masks = (f"Mask(v{i}) * EVERYWHERE" if i in self._once else f"v{i}" for i in step.arguments)
        mask = " & ".join(masks) or "EVERYWHERE"
        buffer = _buffer(self._program, access)
        return f"walk.share.template read<{varies}>(v{index}, {buffer}, {access}, {mask});"

    def _for_an_item(self, index: int) -> str:
        step = self._steps[index]
        if step.op == "position":
            value = f"float(walk.share.position({step.detail}, i))"
        else:
            value = _expression(step, map(self._name, step.arguments))
        return f"const {step.kind} v{index} = {value};"

    def _name(self, index: int) -> str:
        op = self._steps[index].op
        if op == "guard" and index not in self._once:
            return f"walk.share.holds(v{index}, i)"
        return f"v{index}.at[i]" if op == "load" and index not in self._once else f"v{index}"
