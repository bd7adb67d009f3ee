"""Checks our declarations of Apple's frameworks against pyobjc's metadata from the SDK."""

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
    """Holds pyobjc's metadata, which is parsed and never executed."""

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
            [code.decode() if isinstance(code, bytes) else code for code in types]
        )


def selectors_in(binary: Path) -> set[str]:
    (header,) = MachO(binary).headers
    parts = (part for *_, data in header.commands if isinstance(data, list) for part in data)
    names = (
        part for part in parts if getattr(part, "sectname", b"").startswith(b"__objc_methname")
    )
    content = binary.read_bytes()
    texts = (content[section.offset : section.offset + section.size].decode() for section in names)
    return set(filter(None, "".join(texts).split("\0")))


def selector_faults(objects: Sequence[Path], torch_wheel: Path, sdk: Metadata) -> list[str]:
    """Reports unknown selectors. pyobjc omits simple methods, so those that torch sends count."""
    sent = set().union(*map(selectors_in, objects))
    known = {*sdk.methods, *selectors_in(torch_wheel / "torch/lib/libtorch_cpu.dylib")}
    faults = [f"no framework is known to answer {name}" for name in sorted(sent - known)]
    return faults if sent else ["found no selector at all"]


def declaration_faults(text: str, sdk: Metadata, folder: Path) -> Iterator[str]:
    """Yields each enum, struct or protocol method in `text` that differs from the SDK's."""
    for name, value in re.findall(r"\b((?:MTL|kCF)\w+) = (\d+)", text):
        if sdk.enums.get(name) != value:
            yield f"we declare {name} as {value}, and the SDK as {sdk.enums.get(name)}"

    structs = re.findall(r"^struct (\w+) {", text, re.MULTILINE)
    methods = _METHOD.findall("".join(re.findall(r"@protocol.*?@end", text, re.DOTALL)))
    types = {*structs, *(name for result, _, argument in methods for name in (result, argument))}
    encodings = _encodings(sorted(types - {""}), folder)
    for name in structs:
        if f'b"{encodings[name]}"' not in sdk.text:
            yield f"the SDK has no struct {encodings[name]}"
    for result, name, argument in methods:
        selector = name + ":" * bool(argument)
        ours = [encodings[type_name] for type_name in (result, argument) if type_name]
        if ours not in sdk.methods.get(selector, []):
            yield f"we declare {selector} as {ours}, and the SDK as {sdk.methods.get(selector)}"


def _encodings(types: Sequence[str], folder: Path) -> dict[str, str]:
    """Returns clang's encoding of each type, except for BOOL, which pyobjc calls Z."""
    lines = [
        f'extern const char type{index}[2][96] = {{"<{name}>", @encode({name})}};'
        for index, name in enumerate(types)
    ]
    source = folder / "encodings.mm"
    source.write_text("\n".join(["#import <Metal/Metal.h>", *lines]))
    content = cross_compile(source, [], folder / "encodings.o").read_bytes().decode("latin-1")
    return {**dict(re.findall(r"<([\w*]+)>\0+([^\0]+)", content)), "BOOL": "Z"}
