"""Edits a token list, and renders it so that a compiler's errors point at the original lines."""

from mps_ops.sim.language.tokens import Tokens


class Editor:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self.texts = list(tokens.texts)
        self.files = [tokens[index].file for index in range(len(tokens))]

    def replace(self, span: range, text: str = "") -> None:
        self.texts[span.start : span.stop] = [text] + [""] * (len(span) - 1)

    def append(self, index: int, text: str) -> None:
        self.texts[index] += f" {text}"

    def prepend(self, index: int, text: str) -> None:
        self.texts[index] = f"{text} {self.texts[index]}"

    def text(self, span: range) -> str:
        return " ".join(filter(None, self.texts[span.start : span.stop]))

    def render(self) -> str:
        pieces = []
        file, line = "", 0
        for index, text in enumerate(self.texts):
            if not text:
                continue
            token = self._tokens[index]
            if self.files[index] != file or not line <= token.line <= line + 4:
                pieces.append(f'\n#line {token.line} "{self.files[index]}"\n')
            else:
                pieces.append("\n" * (token.line - line) or " ")
            pieces.append(text)
            file, line = self.files[index], token.line
        return "".join(pieces) + "\n"
