"""Rewrites what Metal has and C++ lacks. Every target needs these rewrites."""

import re
from collections.abc import Iterator, Mapping

from mps_ops.sim.language.declarations import Declaration
from mps_ops.sim.language.editor import Editor
from mps_ops.sim.language.program import (
    POSITION_ATTRIBUTES,
    SIMDGROUP_ATTRIBUTES,
    KernelFunction,
    Program,
)
from mps_ops.sim.language.tokens import Tokens, unknown_construct

_REAL = re.compile(r"((?:\d+\.\d*|\.\d+)(?:e[-+]?\d+)?|\d+e[-+]?\d+|0x[\da-f.]+p[-+]?\d+)(f|h|bf)?")
_REAL_FORMS = {None: "{}f", "f": "{}f", "h": "half({}f)", "bf": "bfloat({}f)"}
_SWIZZLE = re.compile(r"[xyzw]{2,4}|[rgba]{1,4}")
_ASSIGNMENTS = frozenset({"=", "+=", "-=", "*=", "/="})


def rewrite_syntax(
    program: Program, editor: Editor, constants: Mapping[int, int], *, unroll: bool
) -> None:
    _rewrite_literals(program, editor)
    _rewrite_swizzles(program, editor)
    _rewrite_attributes(program, editor, constants)
    _rewrite_pragmas(program, editor, unroll=unroll)


def _rewrite_literals(program: Program, editor: Editor) -> None:
    """Types each floating literal. Metal has no double, so 0.5 is a float."""
    for index, text in enumerate(program.tokens.texts):
        if program.tokens[index].kind == "number" and (real := _REAL.fullmatch(text.lower())):
            editor.texts[index] = _REAL_FORMS[real[2]].format(real[1])


def _rewrite_swizzles(program: Program, editor: Editor) -> None:
    """Turns swizzles into calls. Lacking types, we skip any name that some struct has as member."""
    tokens = program.tokens
    members = {
        tokens.texts[index]
        for member in program.declarations
        if member.in_record
        for index in tokens.outermost(member.head)
        if tokens.text(index - 1) != "."
    }
    for index, text in enumerate(tokens.texts):
        is_member_access = tokens.text(index - 1) in (".", "->")
        if not is_member_access or text in members or not _SWIZZLE.fullmatch(text):
            continue
        lanes = ["xyzwrgba".index(letter) % 4 for letter in text]
        method = "assign_swizzle" if tokens.text(index + 1) in _ASSIGNMENTS else "swizzle"
        call = f"template {method}<{', '.join(map(str, lanes))}>()"
        editor.texts[index] = call if len(lanes) > 1 else "xyzw"[lanes[0]]


def _rewrite_attributes(program: Program, editor: Editor, constants: Mapping[int, int]) -> None:
    tokens = program.tokens
    for index in filter(tokens.opens_attributes, range(len(tokens))):
        span = range(index, tokens.after(index))
        number = program.attributes(span).get("function_constant")
        value = ""
        if number is not None and tokens.text(span.stop) == ";":
            key = tokens.texts[number.start]
            if not key.isdecimal() or int(key) not in constants:
                what = f"the value of function constant {key}, and torch cannot set one either"
                raise unknown_construct(tokens[index], what)
            value = f"= {int(constants[int(key)])}"
        editor.replace(span, value)


def _rewrite_pragmas(program: Program, editor: Editor, *, unroll: bool) -> None:
    for index, text in enumerate(program.tokens.texts):
        if text.startswith("#pragma"):
            count = " 1" * bool(re.search("disable|nounroll", text))
            editor.texts[index] = f'_Pragma("unroll{count}")' if unroll and "unroll" in text else ""


def threadgroup_variables(
    tokens: Tokens, function: Declaration
) -> Iterator[tuple[range, list[int]]]:
    """Yields each statement that declares threadgroup variables, and the indices of their names."""
    for index in tokens.inside(function.body) if function.body is not None else ():
        if tokens.texts[index] != "threadgroup":
            continue
        start = index
        while tokens.text(start - 1) in ("volatile", "const"):
            start -= 1
        if tokens.text(start - 1) == ")":
            callee = tokens.partner[start - 1] - 1
            start = callee if tokens.text(callee) == "alignas" else start
        if tokens.text(start - 1) not in (";", "{", "}") and tokens[start - 1].kind != "pragma":
            continue
        statement = range(start, tokens.texts.index(";", index))
        names = [_declared_name(tokens, part) for part in tokens.split_at_commas(statement)]
        if None not in names:
            yield statement, [name for name in names if name is not None]


def _declared_name(tokens: Tokens, declarator: range) -> int | None:
    """Returns the name's index, or None for a pointer or reference, which owns no memory."""
    name = None
    index = declarator.start
    while index < declarator.stop:
        text = tokens.texts[index]
        if text in ("*", "&", "="):
            return None
        if tokens.is_name(index) and tokens.text(index + 1) != "(":
            name = index
        closed = tokens.after_template_arguments(index) if text == "<" else None
        index = closed or tokens.after(index)
    return name


def rewrite_kernel_bodies(program: Program, editor: Editor) -> None:
    """Hands each kernel's thread limit, threadgroup variables and end to the target's macros."""
    tokens = program.tokens
    for kernel in program.kernel_declarations:
        for index in tokens.outermost(kernel.head):
            if tokens.texts[index] == "kernel":
                editor.texts[index] = ""
        if kernel.body is None:
            continue
        editor.prepend(kernel.start, "MSL_KERNEL")
        if limit := program.attributes(kernel.head).get("max_total_threads_per_threadgroup"):
            editor.append(kernel.body, f"MSL_THREAD_LIMIT(({' '.join(tokens.between(limit))}));")
        editor.prepend(tokens.partner[kernel.body], "MSL_REACHED_END();")

        in_scope: list[tuple[int, str]] = []  # (end of its block, name) for each variable
        for statement, names in threadgroup_variables(tokens, kernel):
            if tokens.texts[statement.start] == "alignas":  # Every target aligns to 16 bytes.
                editor.replace(range(statement.start, tokens.after(statement.start + 1)))
            editor.prepend(statement.start, "typedef")
            later = range(statement.stop, len(tokens))
            block_end = next(i for i in later if tokens.partner.get(i, i) < statement.start)
            in_scope = [entry for entry in in_scope if entry[0] > statement.start]
            for name in names:
                variable = tokens.texts[name]
                editor.texts[name] = f"{variable}_msl_type"
                in_scope.append((block_end, variable))
                total = " + ".join(f"sizeof({live}_msl_type)" for _, live in in_scope)
                editor.append(statement.stop, f"MSL_THREADGROUP({variable}, {total});")


def entry_call(program: Program, editor: Editor, kernel: KernelFunction) -> str:
    """Returns a C++ call of the kernel, in terms of `buffers` and `ids`."""
    callee = editor.text(kernel.callee)
    if kernel.instantiation is not None and kernel.instantiation.parameters is not None:
        signature = editor.text(program.tokens.inside(kernel.instantiation.parameters))
        callee = f"static_cast<void (*)({signature})>({callee})"
    sources = []
    for parameter in kernel.parameters:
        if parameter.attribute is None:
            sources.append(f"msl::Buffer{{buffers[{parameter.slot}]}}")
        elif parameter.attribute in POSITION_ATTRIBUTES:
            sources.append(f"msl::Position{{ids.{parameter.attribute}}}")
        elif parameter.attribute in SIMDGROUP_ATTRIBUTES:
            sources.append(f"msl::SimdgroupIndex{{ids.{parameter.attribute}}}")
        else:
            sources.append(f"msl::ThreadIndex{{ids.{parameter.attribute}}}")
    return f"msl::invoke<{callee}>({', '.join(sources)});"


def place_entries(
    program: Program, editor: Editor, entries: list[tuple[KernelFunction, str]]
) -> None:
    """Puts each entry point where its kernel's names are in scope, and drops the other kernels."""
    wanted = [kernel.instantiation or kernel.definition for kernel, _ in entries]
    for declaration in program.kernel_declarations:
        is_plain_definition = declaration.body is not None and not declaration.is_template
        if declaration.body is None or (is_plain_definition and declaration not in wanted):
            editor.replace(declaration.span)
    for declaration, (_, entry) in zip(wanted, entries, strict=True):
        editor.append(declaration.span[-1], entry)
