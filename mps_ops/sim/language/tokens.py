"""Splits preprocessed Metal into tokens that remember where they came from."""

import re
from typing import NamedTuple

ADDRESS_SPACES = frozenset({"device", "constant", "threadgroup", "thread"})

_LINE_MARKER = re.compile(r'# (\d+) "(.*)"')
_TOKEN = re.compile(
    r"""(?P<string>"(?:\\.|[^"\\])*")
      | (?P<character>'(?:\\.|[^'\\])+')
      | (?P<number>\.?\d(?:[eEpP][-+]|'?[\w.])*)
      | (?P<name>[A-Za-z_]\w*)
      | (?P<symbol>\.\.\.|::|->\*?|\+\+|--|&&|\|\||<<=?|>>=?|[-+*/%&|^!=<>]=
                  |[-+*/%&|^!~=<>?:;,.(){}\[\]])
      | (?P<stray>\S)""",
    re.VERBOSE | re.ASCII,
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


class Token(NamedTuple):
    text: str
    kind: str  # a group of _TOKEN, or "pragma"
    file: str
    line: int


class MetalError(SyntaxError):
    """Metal would refuse this source. It is a SyntaxError, as in torch.mps.compile_shader."""

    @classmethod
    def at(cls, token: Token, message: str) -> "MetalError":
        return cls(f"{token.file}:{token.line}: error: {message}")


def unknown_construct(token: Token, what: str) -> MetalError:
    """Returns the error for source that may be valid Metal, but that the simulator cannot run."""
    return MetalError.at(token, f"the simulator does not know {what}")


def tokenize(preprocessed: str) -> list[Token]:
    tokens = []
    file, line = "", 1
    for text in preprocessed.splitlines():
        if marker := _LINE_MARKER.match(text):
            line, file = int(marker[1]), marker[2]
            continue
        if text.lstrip().startswith("#pragma"):
            tokens.append(Token(text.strip(), "pragma", file, line))
        else:
            for found in _TOKEN.finditer(text):
                tokens.append(Token(found[0], str(found.lastgroup), file, line))
                if found.lastgroup == "stray":
                    raise MetalError.at(tokens[-1], f"stray {found[0]!r}")
        line += 1
    return tokens


class Tokens:
    """Holds a token list and matches its brackets. Everything refers to tokens by index."""

    def __init__(self, tokens: list[Token]) -> None:
        self._tokens = tokens
        self.texts = [token.text for token in tokens]
        self.partner: dict[int, int] = {}
        open_brackets: list[int] = []
        for index, text in enumerate(self.texts):
            if text in _CLOSERS:
                open_brackets.append(index)
            elif text in ")]}":
                if not open_brackets or _CLOSERS[self.texts[open_brackets[-1]]] != text:
                    raise MetalError.at(tokens[index], f"unmatched {text!r}")
                self.partner[index] = open_brackets.pop()
                self.partner[self.partner[index]] = index
        if open_brackets:
            raise MetalError.at(tokens[open_brackets[-1]], "this bracket is never closed")

    def __len__(self) -> int:
        return len(self._tokens)

    def __getitem__(self, index: int) -> Token:
        return self._tokens[index]

    def text(self, index: int) -> str:
        return self.texts[index] if 0 <= index < len(self.texts) else ""

    def is_name(self, index: int) -> bool:
        return 0 <= index < len(self.texts) and self._tokens[index].kind == "name"

    def between(self, span: range) -> list[str]:
        return self.texts[span.start : span.stop]

    def inside(self, bracket: int) -> range:
        return range(bracket + 1, self.partner[bracket])

    def after(self, index: int) -> int:
        """Returns the next index, past the whole group if a bracket opens here."""
        return max(index, self.partner.get(index, index)) + 1

    def outermost(self, span: range) -> list[int]:
        """Returns the indices in the span that no bracket within it encloses."""
        indices = []
        index = span.start
        while index < span.stop:
            indices.append(index)
            index = self.after(index)
        return indices

    def opens_attributes(self, index: int) -> bool:
        return self.text(index) == "[" and self.text(index + 1) == "["

    def after_template_arguments(self, index: int) -> int | None:
        """Returns the index past the `>` that closes the `<` here, or None for a comparison."""
        depth = 0
        while (text := self.text(index)) not in ("", ";", ")", "]", "}"):
            if text == "<" and self.is_name(index - 1):
                depth += 1
            elif text in (">", ">>"):
                depth -= len(text)
            index = self.after(index)
            if depth <= 0:
                return index
        return None

    def split_at_commas(self, span: range) -> list[range]:
        """Splits a declaration at its commas, except those between template arguments."""
        parts = []
        start = index = span.start
        while index < span.stop:
            if self.texts[index] == ",":
                parts.append(range(start, index))
                start = index + 1
            closed = self.after_template_arguments(index) if self.texts[index] == "<" else None
            index = closed or self.after(index)
        return [*parts, range(start, span.stop)] if span else []
