"""Finds the declarations in a token list. It never looks into expressions or function bodies."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from mps_ops.sim.language.tokens import MetalError, Tokens

RECORD_KEYWORDS = frozenset({"struct", "class", "union"})
_NOT_FUNCTIONS = frozenset({"decltype", "alignas", "__attribute__", "static_assert", "sizeof"})
_ACCESS = frozenset({"public", "private", "protected"})


@dataclass
class Declaration:
    kind: str  # "namespace", "record", "function" (with or without a body) or "other"
    span: range
    start: int  # the first token after any `template <...>`
    scope: tuple[str, ...]  # the namespaces around it
    in_record: bool
    parameters: int | None = None  # a function's opening parenthesis
    body: int | None = None  # the opening brace
    members: list["Declaration"] = field(default_factory=list)

    @property
    def head(self) -> range:
        return range(self.span.start, self.span.stop if self.body is None else self.body)

    @property
    def is_template(self) -> bool:
        return self.start > self.span.start


def parse(
    tokens: Tokens, span: range, scope: tuple[str, ...] = (), in_record: bool = False
) -> list[Declaration]:
    declarations = []
    index = span.start
    while index < span.stop:
        if tokens[index].kind == "pragma" or tokens.texts[index] == ";":
            index += 1
        elif tokens.texts[index] in _ACCESS:
            index += 2
        else:
            declarations.append(_parse_one(tokens, range(index, span.stop), scope, in_record))
            index = declarations[-1].span.stop
    return declarations


def walk(declarations: list[Declaration]) -> Iterator[Declaration]:
    for declaration in declarations:
        yield declaration
        yield from walk(declaration.members)


def _parse_one(tokens: Tokens, rest: range, scope: tuple[str, ...], in_record: bool) -> Declaration:
    index = rest.start
    while tokens.text(index) == "template" and tokens.text(index + 1) == "<":
        index = tokens.after_template_arguments(index + 1) or index + 1
    found = Declaration("other", rest, index, scope, in_record)

    def ending_at(stop: int) -> Declaration:
        found.span = range(rest.start, stop)
        return found

    keyword = ""
    in_initializer = False
    while index < rest.stop:
        text = tokens.texts[index]
        if text == ";":
            return ending_at(index + 1)
        if in_initializer:
            pass
        elif text == "<":
            index = (tokens.after_template_arguments(index) or index + 1) - 1
        elif text == "operator":
            index = tokens.texts.index("(", index + 2) - 1
            found.kind, found.parameters = "function", index + 1
        elif text == "=":
            in_initializer = True
        elif text in RECORD_KEYWORDS or text in ("namespace", "enum"):
            keyword = keyword or text
        elif text == "(" and found.kind == "other" and tokens.text(index - 1) not in _NOT_FUNCTIONS:
            found.kind, found.parameters = "function", index
        elif text == "{" and found.kind == "function":
            if not _initializes_a_member(tokens, index):
                found.body = index
                return ending_at(tokens.after(index))
        elif text == "{" and keyword == "namespace":
            names = [tokens.texts[i] for i in range(found.start, index) if tokens.is_name(i)]
            inner = (*scope, *names[names.index("namespace") + 1 :])
            found.kind, found.body = "namespace", index
            found.members = parse(tokens, tokens.inside(index), inner)
            return ending_at(tokens.after(index))
        elif text == "{" and keyword in RECORD_KEYWORDS:
            found.kind, found.body = "record", index
            found.members = parse(tokens, tokens.inside(index), scope, in_record=True)
        index = tokens.after(index)
    raise MetalError.at(tokens[rest.start], "expected ';' at the end of this declaration")


def _initializes_a_member(tokens: Tokens, brace: int) -> bool:
    """Returns whether the brace opens an initializer, as in `Pair(int a) : first{a} {}`."""
    return tokens.is_name(brace - 1) and tokens.text(brace - 2) in (":", ",")
