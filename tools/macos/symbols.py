"""Checks that every symbol that our object files need is in a macOS torch wheel or in macOS."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import ziglang
from macholib.mach_o import N_EXT, N_PEXT, N_TYPE, N_UNDF
from macholib.MachO import MachO
from macholib.SymbolTable import SymbolTable

_OF_TORCH = re.compile(r"_(aoti_)?torch_|__ZN?K?(2at|3c10|5torch)")
_OF_PYTHON_OR_CXX = re.compile(
    r"__?Py|__Z(NK?|T[VIST]N?)?St|__Z(dl|da|nw|na)|___cxa_|___dso_|__ZT[IV]"
)
_LOOKED_UP = re.compile(rb"(?<=\0)(?:(?:aoti_)?torch_|_ZN2at|_ZN5torch)\w+(?=\0)")
_ONE_IS_ENOUGH = {
    "_torch_mps_set_arg_bytes",
    "__ZN2at6native3mps19MetalKernelFunction6setArgEjPKvy",
}
# The launcher does without these in a torch that is older than their first release.
_FIRST_RELEASES = {
    "_torch_exception_get_what_without_backtrace": (2, 13),
    "__ZN2at3mps9MPSStream14commitIfNeededEv": (2, 16),
}


class Symbols(NamedTuple):
    exported: set[str]
    hidden: set[str]
    imported: set[str]


@functools.cache
def symbols_of(binary: Path) -> Symbols:
    symbols = Symbols(set(), set(), set())
    for entry, name in SymbolTable(MachO(binary)).nlists:
        if entry.n_type & N_TYPE == N_UNDF:
            symbols.imported.add(name.decode())
        else:
            is_exported = entry.n_type & (N_EXT | N_PEXT) == N_EXT
            (symbols.exported if is_exported else symbols.hidden).add(name.decode())
    return symbols


def needs_of(objects: Sequence[Path]) -> set[str]:
    """Returns the symbols that the objects link to or look up by name."""
    tables = [symbols_of(path) for path in objects]
    linked = set().union(*(table.imported for table in tables))
    own = set().union(*(table.exported | table.hidden for table in tables))
    texts = (text for path in objects for text in _LOOKED_UP.findall(path.read_bytes()))
    return linked - own | {f"_{text.decode()}" for text in texts}


def symbol_faults(needs: set[str], torch_wheel: Path, vouched_for: set[str]) -> list[str]:
    """Reports symbols that are not in torch, its imports, libSystem or `vouched_for`."""
    torch = symbols_of(torch_wheel / "torch/lib/libtorch_cpu.dylib")
    of_torch = set(filter(_OF_TORCH.match, needs))
    missing = of_torch - torch.exported
    if not missing >= _ONE_IS_ENOUGH:
        missing -= _ONE_IS_ENOUGH
    release = tuple(map(int, re.findall(r"\d+", torch_wheel.name)))
    missing -= {name for name, first in _FIRST_RELEASES.items() if release < first}

    stub = Path(ziglang.__file__).parent / "lib/libc/darwin/libSystem.tbd"
    known = torch.imported | vouched_for | set(re.findall(r"\b_\w+", stub.read_text()))
    unknown = (name for name in needs - of_torch - known if not _OF_PYTHON_OR_CXX.match(name))
    return [
        *(f"{torch_wheel.name} does not export {name}" for name in sorted(missing)),
        *(f"nothing that we know provides {name}" for name in sorted(unknown)),
    ]
