"""Renders a Program as Metal, which kernels/loops/ and epilogue.h include as program.h.

Every name in the text is ours and every number is a float's repr, so no user's string gets in.
"""

import functools
import hashlib
import json
import math
from collections.abc import Iterable, Iterator

from mps_ops.codegen.operations import OPERATIONS, REDUCTIONS, STORED_AS
from mps_ops.codegen.program import Instruction, Program, Spread, Store

_OPERATIONS_IN_A_NAME = 4


def name_of(program: Program) -> str:
    """Returns the program's part of a kernel name: its last few operations and a digest."""
    last = list(dict.fromkeys(reversed(program.computed)))[:_OPERATIONS_IN_A_NAME]
    # JSON holds only the values, so renaming a class or a field renames no kernel.
    text = json.dumps(program, default=lambda v: v.value if isinstance(v, Spread) else str(v))
    digest = hashlib.sha256(text.encode()).hexdigest()[:8]
    return "_".join([*reversed(last or ["copy"]), digest])


@functools.lru_cache(maxsize=256)
def for_epilogue(program: Program) -> str:
    body, pairs = [], []
    for index, instruction in enumerate(program.instructions):
        op, kind, arguments, detail = instruction
        if op == "load":
            which = f"{detail}, {_varies(program, int(detail))}"
            source = f"{_buffer(program, int(detail))}, params->accesses"
            value = f"place.template read<{kind}, {which}>({source})"
            if kind == "float":
                pairs.append(f"pairs[{detail}] = place.template read_pair<{which}>({source});")
        elif op == "accumulator":
            value = "sum"
        else:
            value = _expression(instruction, (f"v{argument}" for argument in arguments))
        body.append(f"const {kind} v{index} = {value};")
    for access, index, _ in program.stores:
        target = f"{_buffer(program, access)}, params->accesses"
        body.append(f"place.template write<{access}>(v{index}, {target});")
    body.append(f"return v{program.result};")
    read_pairs = _method("void read_pairs(thread float2* pairs, Where place)", pairs)
    return _header(program, [*read_pairs, *_method("float run(float sum, Where place)", body)])


@functools.lru_cache(maxsize=256)
def for_loop(program: Program, walk: str) -> str:
    """Returns program.h for the kernel in kernels/loops/ that `walk` names."""
    body = _LoopBody(program, walk).lines()
    return _header(program, _method("void run(thread Where& walk)", body))


def _method(signature: str, body: Iterable[str]) -> list[str]:
    head = "template <typename Where>", f"METAL_FUNC {signature} const thread {{"
    return ["", *_indented([*head, *_indented(body), "}"])]


def _header(program: Program, methods: Iterable[str]) -> str:
    written = program.written_buffers
    pointers = [
        f"device {'' if index in written else 'const '}{STORED_AS[dtype]}* buffer{index}"
        for index, dtype in enumerate(program.buffers)
    ]
    names = [f"buffer{index}" for index in range(len(pointers))]
    params = "constant ProgramParams& program_params"
    lines = [
        f"CONSTANT int ACCESSES = {max(len(program.accesses), 1)};",
        f"CONSTANT int REDUCTIONS = {len(program.reductions)};",
        "",
        "struct ProgramParams {",
        "  Access accesses[ACCESSES];",
        f"  float scalars[{max(program.scalar_count, 1)}];",
        "};",
        "",
        f"#define PROGRAM_BUFFERS {', '.join([*pointers, params])}",
        f"#define PROGRAM_OPERANDS {', '.join([*names, '&program_params'])}",
        "",
        "struct Program {",
        *(f"  {pointer};" for pointer in pointers),
        "  constant ProgramParams* params;",
        *methods,
        "};",
    ]
    return "\n".join(lines)


def _expression(instruction: Instruction, arguments: Iterable[str]) -> str:
    op, kind, _, detail = instruction
    if op == "scalar":
        return f"params->scalars[{detail}]"
    if op == "shift":
        place = next(iter(arguments))
        last, stride = (f"long(params->accesses[{detail}].{f})" for f in ("limit", "start"))
        return f"({place} < 0 ? long(0) : {place} > {last} ? {last} : {place}) * {stride}"
    if op == "move":
        place, access = next(iter(arguments)), f"params->accesses[{detail}]"
        narrow = f"({place} >> 31 != 0 ? ~0u : uint({place}))"
        return f"{narrow} <= {access}.limit ? {place} * long({access}.start) : long(-1)"
    if op == "column_sum":
        return next(iter(arguments))
    if op != "literal":
        return OPERATIONS[op].metal.format(*arguments)
    value = float(detail)
    if math.isfinite(value):
        return f"{value!r}f" if kind == "float" else f"{kind}({int(value)})"
    return "NAN" if math.isnan(value) else "-" * (value < 0) + "INFINITY"


def _buffer(program: Program, access: int) -> str:
    return f"buffer{program.accesses[access].buffer}"


def _varies(program: Program, access: int) -> str:
    return "true" if program.accesses[access].spread is Spread.FULL else "false"


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _block(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{", *_indented(lines), "}"]


def _used_by(stores: Iterable[Store]) -> list[int]:
    return [index for _, *used in stores for index in used if index is not None]


def _loop_invariants(program: Program) -> set[int]:
    """Returns the instructions that have one value for all of a thread's elements."""
    found: set[int] = set()
    for index, (op, _, arguments, detail) in enumerate(program.instructions):
        is_invariant = found.issuperset(arguments) and op != "column_sum"
        if op in ("load", "guard", "position", "gather"):
            is_invariant &= program.accesses[int(detail)].spread is Spread.NONE
        if is_invariant or op in REDUCTIONS:
            found.add(index)
    return found


class _LoopBody:
    """Renders a pass over the row for each level of dependent reductions, and one for stores."""

    def __init__(self, program: Program, walk: str) -> None:
        self._program, self._code, self._walk = program, program.instructions, walk
        self._invariant = _loop_invariants(program)
        self._loaded: set[int] = set()
        self._level: list[int] = []  # how many passes must end before each value is known
        for op, _, arguments, _ in self._code:
            levels = [self._level[argument] for argument in arguments]
            if op in REDUCTIONS:
                levels[0] += 1
            self._level.append(max(levels, default=0))

    def lines(self) -> Iterator[str]:
        program, levels = self._program, self._level
        pass_of = {index: levels[self._code[index].arguments[0]] for index in program.reductions}
        row_stores = [store for store in program.stores if self._is_once_per_row(store)]
        stores = [store for store in program.stores if store not in row_stores]
        last = max([*pass_of.values(), *(levels[index] for index in _used_by(stores))], default=0)
        for level in range(max(levels) + 1):
            for index in sorted(self._invariant):
                if levels[index] == level:
                    yield from self._per_row(index)
            reductions = [index for index in pass_of if pass_of[index] == level]
            if reductions or (stores and level == last):
                yield from self._pass(reductions, stores if level == last else [])
        for access, index, _ in row_stores:
            method, name = ("write_slice", "r") if self._walk == "columns" else ("write_once", "v")
            yield f"walk.{method}({name}{index}, {_buffer(program, access)}, {access});"

    def _is_once_per_row(self, store: Store) -> bool:
        if self._walk == "columns":
            return self._code[store.instruction].op in REDUCTIONS
        return self._program.accesses[store.access].spread is Spread.NONE and store.shift is None

    def _per_row(self, index: int) -> Iterator[str]:
        op, kind, arguments, detail = self._code[index]
        if op == "load":
            value = f"{kind}(walk.share.read_once({_buffer(self._program, int(detail))}, {detail}))"
            if arguments:
                value = f"{' && '.join(map(self._name, arguments))} ? {value} : {kind}(0)"
        elif op == "guard":
            value = f"walk.share.starts[{detail}] < params->accesses[{detail}].limit"
        elif op == "position":
            value = f"float(walk.share.starts[{detail}])"
        elif op == "gather":
            buffer = _buffer(self._program, int(detail))
            value = f"{kind}(walk.share.read_once({buffer} + v{arguments[0]}, {detail}))"
        elif op not in REDUCTIONS:
            value = _expression(self._code[index], map(self._name, arguments))
        elif self._walk == "columns":
            return
        else:
            partial = f"about(v{arguments[1]})" if arguments[1:] else "value"
            combine, number = REDUCTIONS[op].combine, self._program.reductions.index(index)
            value = f"walk.template across_row<{combine}>(r{index}.{partial}, {number})"
        yield f"const {kind} v{index} = {value};"

    def _pass(self, reductions: list[int], stores: list[Store]) -> Iterator[str]:
        code = self._code
        terms = [code[index].arguments[0] for index in reductions]
        fixed = [store for store in stores if store.shift is None]
        results = list(dict.fromkeys([*terms, *_used_by(fixed)]))
        needed = self._needed_for([*terms, *_used_by(stores)])
        loads = [index for index in needed if code[index].op == "load"]
        first_loads = [index for index in loads if index not in self._loaded]
        self._loaded.update(first_loads)
        for index in first_loads:
            yield f"Items<{code[index].kind}> v{index};"
        for index in reductions:
            reducer = REDUCTIONS[code[index].op].reducer
            yield f"{reducer} r{index}{'[Where::COLUMNS]' * (self._walk == 'columns')};"

        guards = [index for index in needed if code[index].op == "guard"]
        body = [f"const Mask v{i} = walk.share.within({code[i].detail});" for i in guards]
        body += map(self._read, first_loads)
        if reloads := [index for index in loads if index not in first_loads]:
            body += _block("if (Where::READS_AGAIN)", map(self._read, reloads))
        body += (f"Items<{code[index].kind}> out{index};" for index in results)
        arithmetic = [self._per_item(index) for index in needed if index not in (*loads, *guards)]
        arithmetic += (f"out{index}.at[i] = {self._name(index)};" for index in results)
        for access, index, shift in stores:
            arithmetic += [] if shift is None else self._shifted_store(access, index, shift)
        body += ["UNROLL", *_block("for (int i = 0; i < Where::Own::OWN_ITEMS; ++i)", arithmetic)]
        body += (f"walk.add(r{r}, out{term});" for r, term in zip(reductions, terms, strict=True))
        for access, index, _ in fixed:
            buffer = _buffer(self._program, access)
            if index in (summed := self._program.column_sums):
                which = summed.index(index)
                body.append(f"walk.add_to_columns(out{index}, {which}, {buffer}, {access});")
            else:
                body.append(f"walk.share.write(out{index}, {buffer}, {access});")
        if self._walk != "pointwise":
            head = "for (uint round = 0; round < walk.rounds(); ++round)"
            body = _block(head, ["walk.seek(round);", *body])
        yield from body

    def _needed_for(self, results: list[int]) -> list[int]:
        needed = set(results) - self._invariant
        for index in reversed(range(len(self._code))):
            if index in needed:
                needed.update(set(self._code[index].arguments) - self._invariant)
        return sorted(needed)

    def _read(self, index: int) -> str:
        guards, access = self._code[index].arguments, int(self._code[index].detail)
        masks = (f"Mask(v{i}) * EVERYWHERE" if i in self._invariant else f"v{i}" for i in guards)
        mask = " & ".join(masks) or "EVERYWHERE"
        varies, buffer = _varies(self._program, access), _buffer(self._program, access)
        return f"walk.share.template read<{varies}>(v{index}, {buffer}, {access}, {mask});"

    def _per_item(self, index: int) -> str:
        op, kind, arguments, detail = self._code[index]
        if op == "position":
            value = f"float(walk.share.position({detail}, i))"
        elif op == "gather":
            value = f"{kind}({self._shifted(int(detail), arguments[0])})"
        else:
            value = _expression(self._code[index], map(self._name, arguments))
        return f"const {kind} v{index} = {value};"

    def _shifted(self, access: int, shift: int) -> str:
        offset = f"walk.share.position({access}, i) + uint({self._name(shift)})"
        return f"{_buffer(self._program, access)}[{offset}]"

    def _shifted_store(self, access: int, index: int, shift: int) -> list[str]:
        """Stores element by element, since nothing is known of a shift's alignment."""
        element = STORED_AS[self._program.buffers[self._program.accesses[access].buffer or 0]]
        piece = "i * Where::Own::PIECES / Where::Own::OWN_ITEMS"
        assignment = f"{self._shifted(access, shift)} = {element}({self._name(index)});"
        return _block(
            f"if (walk.share.is_there[{piece}] && {self._name(shift)} >= 0)", [assignment]
        )

    def _name(self, index: int) -> str:
        op = self._code[index].op
        if op == "guard" and index not in self._invariant:
            return f"walk.share.holds(v{index}, i)"
        return f"v{index}.at[i]" if op == "load" and index not in self._invariant else f"v{index}"
