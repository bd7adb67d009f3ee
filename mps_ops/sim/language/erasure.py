"""Erases address spaces, for compilers that have none."""

from mps_ops.sim.language.declarations import Declaration
from mps_ops.sim.language.editor import Editor
from mps_ops.sim.language.program import Program
from mps_ops.sim.language.tokens import ADDRESS_SPACES, Tokens, unknown_construct

_ALREADY_CONST = ("const", "constexpr")


def erase_address_spaces(program: Program, editor: Editor) -> None:
    tokens = program.tokens
    after_constructors = {
        tokens.after(member.parameters)
        for record in program.declarations
        for member in record.members
        if member.parameters and tokens.text(member.parameters - 1) == tokens.text(record.start + 1)
    }
    for index, text in enumerate(tokens.texts):
        if text in ADDRESS_SPACES and editor.texts[index] == text:
            read_only = text == "constant" and not _is_const(tokens, index)
            editor.texts[index] = "const" if read_only and index not in after_constructors else ""


def _is_const(tokens: Tokens, index: int) -> bool:
    """Returns whether the run of names around this token has const or constexpr."""
    for step in -1, 1:
        neighbour = index + step
        while tokens.is_name(neighbour):
            if tokens.texts[neighbour] in _ALREADY_CONST:
                return True
            neighbour += step
    return False


def merge_colliding_overloads(program: Program, editor: Editor) -> None:
    """Keeps the first of the overloads that differed only in address space, and so now collide."""
    scopes = [program.top_level, *(outer.members for outer in program.declarations)]
    for scope in scopes:
        first_with_head: dict[str, Declaration] = {}
        for declaration in scope:
            if declaration.kind not in ("function", "record") or declaration.body is None:
                continue
            first = first_with_head.setdefault(editor.text(declaration.head), declaration)
            if program.tokens.between(first.head) == program.tokens.between(declaration.head):
                continue  # It is the first itself, or a redefinition that the compiler will report.
            if editor.text(first.span) != editor.text(declaration.span):
                what = "overloads that differ only in address space, yet have different bodies"
                raise unknown_construct(program.tokens[declaration.start], what)
            editor.replace(declaration.span)
