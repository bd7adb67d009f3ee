"""Builds one self-contained shader from a file in kernels/ and the macros that specialise it."""

import functools
import hashlib
import re
from pathlib import Path

import torch

METAL_TYPES = {torch.float32: "float", torch.float16: "half", torch.bfloat16: "bfloat"}

_PACKAGE = Path(__file__).resolve().parents[1]
_CHECKOUT = _PACKAGE.parent
KERNELS = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _CHECKOUT / "kernels"

_OUR_INCLUDE = re.compile(r'#include "(.+)"')
_SYSTEM_INCLUDE = re.compile(r"^#include <.+>$", re.MULTILINE)
_PROGRAM_INCLUDE = '#include "program.h"'
_WORD = re.compile(r"\w+", re.ASCII)


def assemble(file: str, program: str = "", /, **macros: str | int) -> str:
    """Returns the shader's source. `program` is the generated text that stands for program.h."""
    body = with_includes(file).replace(_PROGRAM_INCLUDE, f'#line 1 "program.h"\n{program}')
    # System headers go first, where our macros cannot reach into them.
    lines = _SYSTEM_INCLUDE.findall(body)
    for name, value in macros.items():
        text = value if isinstance(value, str) else str(int(value))
        if not _WORD.fullmatch(text):
            raise ValueError(f"macro {name} must be a name or a number, not {value!r}")
        lines.append(f"#define {name} {text}")
    return "\n".join([*lines, _SYSTEM_INCLUDE.sub("", body), ""])


@functools.cache
def with_includes(file: str) -> str:
    """Returns the file with our headers inlined. #line keeps errors pointing into kernels/."""
    return "\n".join(_paste(file, set()))


@functools.cache
def digest_of(patterns: tuple[str, ...]) -> str:
    """Digests these files of kernels/ with their includes, ignoring comments and whitespace."""
    files = sorted(path for pattern in patterns for path in KERNELS.glob(pattern))
    text = "\n".join(with_includes(path.relative_to(KERNELS).as_posix()) for path in files)
    code = re.sub(r"//.*|/\*(?s:.*?)\*/|(?m:^#line .*)", "", text)
    return hashlib.sha256(" ".join(re.findall(r"\w+|\S", code)).encode()).hexdigest()[:16]


def _paste(file: str, seen: set[str]) -> list[str]:
    if file in seen:
        return []
    seen.add(file)
    lines = [f'#line 1 "kernels/{file}"']
    for number, line in enumerate((KERNELS / file).read_text("ascii").splitlines(), start=1):
        if included := _OUR_INCLUDE.fullmatch(line):
            pasted = [line] if line == _PROGRAM_INCLUDE else _paste(included[1], seen)
            lines += [*pasted, f'#line {number + 1} "kernels/{file}"']
        else:
            lines.append("" if line == "#pragma once" else line)
    return lines
