"""Runs the strict pass, in which clang checks a program with Metal's address spaces as real types.

Apple's compiler is a clang too, and gives these types the same meaning. Where it allows more, such
as copying a struct out of device memory, we drop clang's error.
"""

import re
import warnings
from collections.abc import Mapping

from mps_ops.sim import toolchain
from mps_ops.sim.language import erasure, rewrites, rules
from mps_ops.sim.language.editor import Editor
from mps_ops.sim.language.program import Program
from mps_ops.sim.language.tokens import ADDRESS_SPACES, MetalError

_FLAGS = (
    "-fsyntax-only",
    "-std=c++23",  # Our headers need it. The warnings below hold the program to Metal's C++.
    "-ferror-limit=0",
    "-fno-caret-diagnostics",
    "-fno-show-column",
    "-fno-spell-checking",
    "-Wno-everything",
    "-Werror=c++11-narrowing",
    "-Werror=pre-c++20-compat",
    "-Werror=pre-c++23-compat",
    "-Werror=vla",
    "-Wc++98-compat",
)
_DIAGNOSTIC = re.compile(r"^(?=\S.*?:\d+: (?:fatal error|error|warning): )", re.MULTILINE)
_METAL_ALLOWS = re.compile(
    r"the implicit (copy|move) [\w ]+\) not viable: .*address space"
    r"|cannot be used to construct an object in address space"
    r"|incompatible operand types \('(?:const )?([^']+)'.* and '(?:const )?\2'"
)
# Our bfloat and vectors declare every copy that Metal allows, so a complaint about them is real.
_COPIES_A_BUILTIN = re.compile(r"/(?:scalars|vectors)\.h:\d+: note: .*the implicit \w+ assignment")
_SPACE = re.compile(r"__attribute__\(\(address_space\(\d\)\)\) |\b(?:device|constant|threadgroup) ")
_FOLLOWS_FROM_EARLIER = re.compile(r"substitution failure \[with .*\]$", re.MULTILINE)
_METHOD_ON_OTHER_SPACE = re.compile(
    r"cannot initialize object parameter|'this' object is in address"
)


def check(program: Program, constants: Mapping[int, int], *, pedantic: bool = False) -> None:
    """Raises MetalError if Metal would refuse the program. Without a clang, only rules.py applies.

    A dropped error can hide a real one behind it, so `pedantic` drops none.
    """
    rules.check_tokens(program, pedantic=pedantic)
    if toolchain.clang() is None:
        return
    editor = Editor(program.tokens)
    has_methods_for_other_spaces = _erase_method_spaces(program, editor)
    flags = [
        *_FLAGS,
        f"-D__METAL_VERSION__={program.metal_version}",
        f"-DMSL_PEDANTIC={int(pedantic)}",
        "-Wpre-c++17-compat" if program.metal_version < 400 else "-Wno-pre-c++17-compat",
    ]

    errors = []
    too_new = []
    dropped_one = False
    output = toolchain.run_clang(_as_cxx(program, editor, constants), flags)
    for diagnostic in _DIAGNOSTIC.split(output):
        place, _, message = diagnostic.partition(": ")
        if message.startswith("warning: lambda expressions") and program.metal_version < 320:
            errors.append(f"{place}: error: lambdas need Metal 3.2, and macOS 14 has 3.1\n")
        elif "[-Wpre-c++17-compat]" in message:
            too_new.append(f"{place}: C++17 needs Metal 4.0: {message.splitlines()[0]}")
        elif not message.startswith(("error", "fatal error")):
            continue
        elif not pedantic and (
            _is_allowed_copy(message)
            or (has_methods_for_other_spaces and _METHOD_ON_OTHER_SPACE.search(message))
            or (dropped_one and _FOLLOWS_FROM_EARLIER.search(message))
        ):
            dropped_one = True
        else:
            errors.append(diagnostic)
    if errors or (too_new and pedantic):
        raise MetalError(("".join(errors[:3]) or too_new[0]).strip())
    if too_new:  # Apple's compiler only warns, and MLX relies on that.
        warnings.warn(too_new[0], SyntaxWarning, stacklevel=1)


def _is_allowed_copy(message: str) -> bool:
    crosses_spaces = _METAL_ALLOWS.search(_SPACE.sub("", message)) is not None
    return crosses_spaces and not _COPIES_A_BUILTIN.search(message)


def _as_cxx(program: Program, editor: Editor, constants: Mapping[int, int]) -> str:
    rewrites.rewrite_syntax(program, editor, constants, unroll=False)
    erasure.merge_colliding_overloads(program, editor)
    _place_strings_in_constant_space(program, editor)
    _guard_casts(program, editor)
    rewrites.rewrite_kernel_bodies(program, editor)
    entries = [
        (kernel, f"MSL_ENTRY({number}, {rewrites.entry_call(program, editor, kernel)})")
        for number, kernel in enumerate(program.kernels.values())
    ]
    rewrites.place_entries(program, editor, entries)
    return f"#include <backend_strict.h>\n{program.stand_in_includes}{editor.render()}"


def _erase_method_spaces(program: Program, editor: Editor) -> bool:
    """Erases the space in `float get() device`. Returns whether any was other than thread."""
    tokens = program.tokens
    found = False
    for method in program.declarations:
        if method.in_record and method.parameters is not None:
            index = tokens.after(method.parameters)
            while tokens.text(index) in ADDRESS_SPACES | {"const", "volatile"}:
                if tokens.texts[index] in ADDRESS_SPACES:
                    found = found or tokens.texts[index] != "thread"
                    editor.texts[index] = ""
                index += 1
    return found


def _place_strings_in_constant_space(program: Program, editor: Editor) -> None:
    tokens = program.tokens
    index = 0
    while index < len(tokens):
        starts_string = tokens[index].kind == "string" and tokens[index - 1].kind != "string"
        if tokens.texts[index] == "static_assert":
            index = tokens.partner.get(index + 1, index)
        elif editor.texts[index] and (starts_string or tokens.texts[index] == "__func__"):
            editor.prepend(index, "(constant char*)")
        index += 1


def _guard_casts(program: Program, editor: Editor) -> None:
    """Makes a C-style cast that changes the address space an error, as it is in Metal."""
    tokens = program.tokens
    for closing, text in enumerate(tokens.texts):
        if text != ")" or tokens.text(closing - 1) != "*":
            continue
        opening = tokens.partner[closing]
        is_cast = not tokens.is_name(opening - 1) or tokens.text(opening - 1) == "return"
        has_operand = tokens.is_name(closing + 1) or tokens.text(closing + 1) in ("(", "&", "*")
        words = tokens.between(tokens.inside(opening))
        if is_cast and has_operand and ADDRESS_SPACES.intersection(words):
            editor.append(closing, f"(msl::WithinSpace<{editor.text(tokens.inside(opening))}>)")
