"""The packages are layers. These tests read every import, also those inside functions."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# From the top. A module may import from its own layer and from those after it.
# The simulator stands in for the GPU and plugs itself in, so nothing below may know of it.
LAYERS = """__main__ cli hf __init__ sim _compat nn functional frontend tuning ops compiler
    families registry codegen runtime requirements _C""".split()
SHARED_FAMILIES = {"gemm", "loops", "quantized"}


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


FILES = {name_of(path): path for path in sorted((ROOT / "mps_ops").rglob("*.py"))}


def imported_by(path, *, for_types=True):
    tree = ast.parse(path.read_text())
    if not for_types:
        tree.body = [node for node in tree.body if "if TYPE_CHECKING:" not in ast.unparse(node)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in FILES or name == "mps_ops._C" else node.module


EDGES = [
    (source, target)
    for source, path in FILES.items()
    for target in imported_by(path)
    if target.split(".")[0] == "mps_ops"
]


def layer_of(module):
    return [*module.split("."), "__init__"][1]


def family_of(module):
    folder = FILES[module].parent if module in FILES else ROOT
    return folder.name if folder.parent.name == "families" else None


def test_imports_point_down():
    depth = {module: LAYERS.index(layer_of(module)) for edge in EDGES for module in edge}
    assert [(source, target) for source, target in EDGES if depth[target] < depth[source]] == []


def test_no_modules_import_each_other_in_a_circle():
    """An import that only type checkers make does not count."""
    imports = {name: set(imported_by(path, for_types=False)) for name, path in FILES.items()}
    graphlib.TopologicalSorter(imports).prepare()


def test_families_share_only_a_few_of_their_kind():
    crossings = [
        (source, target)
        for source, target in EDGES
        if source.startswith("mps_ops.families.")
        and family_of(target) not in (None, family_of(source), *SHARED_FAMILIES)
    ]
    assert crossings == []


def test_only_the_command_line_loads_the_simulator():
    """`mps_ops` itself imports it for type checkers, and otherwise on first use."""
    importers = {layer_of(source) for source, target in EDGES if layer_of(target) == "sim"}
    assert importers == {"cli", "sim", "__init__"}
    assert "sim" not in map(layer_of, imported_by(FILES["mps_ops"], for_types=False))


@pytest.mark.parametrize("package", ["compiler/scheduling", "registry", "tuning"])
def test_shared_code_never_names_convolution(package):
    lines = [
        f"{path.name}: {line}"
        for path in (ROOT / "mps_ops" / package).rglob("*.py")
        for line in path.read_text().splitlines()
        if re.search("conv(?!er|en)|winograd|depthwise", line, re.IGNORECASE)
    ]
    assert lines == []
