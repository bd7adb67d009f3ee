"""Holds our declarations of Apple's frameworks to pyobjc's metadata, which comes from the SDK."""

import ast
import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from macholib.MachO import MachO

from tools.macos.cross_build import cross_compile
from tools.wheels import macos_wheel

_PYOBJC = "13.1"
_FRAMEWORKS = {"Metal": "Metal", "Foundation": "Cocoa", "CoreFoundation": "Cocoa"}
_METHOD = re.compile(r"^- \((.+?)\)(\w+)(?::\((.+?)\)\w+)?;", re.MULTILINE)


class Metadata:
    """Parsed, and never executed."""

    def __init__(self) -> None:
        wheels = {
            name: macos_wheel(f"pyobjc-framework-{wheel}=={_PYOBJC}")
            for name, wheel in _FRAMEWORKS.items()
        }
        self.text = "\n".join(
            (at / name / "_metadata.py").read_text() for name, at in wheels.items()
        )
        self.enums = dict(re.findall(r"\$(\w+)@(\d+)(?=\$)", self.text))
        self.methods: dict[str, list[list[str]]] = {}  # the result's encoding, then the arguments'
        self.symbols: set[str] = set()
        for node in ast.walk(ast.parse(self.text)):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "r":
                with contextlib.suppress(ValueError):
                    self._add_method(*map(ast.literal_eval, node.args[1:3]))
            elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "functions":
                assert isinstance(node.value, ast.Dict)
                self.symbols |= {f"_{ast.literal_eval(key)}" for key in node.value.keys if key}

    def _add_method(self, selector: bytes, facts: dict[str, Any]) -> None:
        parts = [facts.get("retval", {}), *facts.get("arguments", {}).values()]
        types = [part.get("type", b"?") for part in parts]
        self.methods.setdefault(selector.decode(), []).append(
            [each.decode() if isinstance(each, bytes) else each for each in types]
        )


def selectors_in(binary: Path) -> set[str]:
    (header,) = MachO(binary).headers
    sections = (each for *_, data in header.commands if isinstance(data, list) for each in data)
    names = (
        each for each in sections if getattr(each, "sectname", b"").startswith(b"__objc_methname")
    )
    content = binary.read_bytes()
    texts = (content[each.offset : each.offset + each.size].decode() for each in names)
    return set(filter(None, "".join(texts).split("\0")))


def selector_faults(objects: Sequence[Path], torch_wheel: Path, sdk: Metadata) -> list[str]:
    """pyobjc leaves out methods that need no help. Those must be ones that torch sends too."""
    sent = set().union(*map(selectors_in, objects))
    known = {*sdk.methods, *selectors_in(torch_wheel / "torch/lib/libtorch_cpu.dylib")}
    faults = [f"no framework is known to answer {name}" for name in sorted(sent - known)]
    return faults if sent else ["found no selector at all"]


def declaration_faults(text: str, sdk: Metadata, folder: Path) -> Iterator[str]:
    """`text` is our headers: their enums, their structs, and the methods of their protocols."""
    for name, value in re.findall(r"\b((?:MTL|kCF)\w+) = (\d+)", text):
        if sdk.enums.get(name) != value:
            yield f"we declare {name} as {value}, and the SDK as {sdk.enums.get(name)}"

    structs = re.findall(r"^struct (\w+) {", text, re.MULTILINE)
    methods = _METHOD.findall("".join(re.findall(r"@protocol.*?@end", text, re.DOTALL)))
    types = {*structs, *(each for result, _, argument in methods for each in (result, argument))}
    encodings = _encodings(sorted(types - {""}), folder)
    for name in structs:
        if f'b"{encodings[name]}"' not in sdk.text:
            yield f"the SDK has no struct {encodings[name]}"
    for result, name, argument in methods:
        selector = name + ":" * bool(argument)
        ours = [encodings[each] for each in (result, argument) if each]
        if ours not in sdk.methods.get(selector, []):
            yield f"we declare {selector} as {ours}, and the SDK as {sdk.methods.get(selector)}"


def _encodings(types: Sequence[str], folder: Path) -> dict[str, str]:
    """As clang encodes them, but for BOOL, which pyobjc calls Z."""
    lines = [
        f'extern const char type{index}[2][96] = {{"<{name}>", @encode({name})}};'
        for index, name in enumerate(types)
    ]
    source = folder / "encodings.mm"
    source.write_text("\n".join(["#import <Metal/Metal.h>", *lines]))
    content = cross_compile(source, [], folder / "encodings.o").read_bytes().decode("latin-1")
    return {**dict(re.findall(r"<([\w*]+)>\0+([^\0]+)", content)), "BOOL": "Z"}
