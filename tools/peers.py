"""Fetches other projects' Metal kernels, as they ship them, for tests and benchmarks."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._cpp_embed_headers import _embed_headers

from tools.wheels import macos_wheel

MLX = "mlx-metal==0.32.5"
MLX_KERNELS = "mlx/backend/metal/kernels"
STEEL_HEADERS = ("complex.h", "steel/gemm/gemm.h")
# MLX's utils.h has these, but needs Apple's private builtins. Only a batch calls elem_to_loc.
_UTILS = """#define MLX_MTL_PRAGMA_UNROLL _Pragma("clang loop unroll(full)")
long elem_to_loc(uint, const constant int*, const constant long*, int);
template <typename T> struct Limits {
  static constexpr constant float min = -INFINITY;
  static constexpr constant float finite_min = -FLT_MAX;
};
inline int ceildiv(int a, int b) { return (a + b - 1) / b; }"""


class PeerLaunch(NamedTuple):
    """The kernel's name is "peer". Bytes are parameters, and None leaves a slot unbound."""

    source: str
    constants: dict[int, int]
    arguments: list[Tensor | bytes | None]
    groups: Sequence[int]
    group_size: Sequence[int]


@functools.cache
def with_mlx(*lines: str) -> str:
    """Returns the lines, with every include of an MLX header inlined."""
    spaced = [piece for line in lines for piece in (line, "\n")]
    folder = macos_wheel(MLX) / "mlx" / "include"
    return _embed_headers(spaced, [folder], {str(folder / MLX_KERNELS / "utils.h")})


def includes(*headers: str) -> list[str]:
    return [f'#include "{MLX_KERNELS}/{header}"' for header in headers]


def mlx_source(kernel: str, *headers: str) -> str:
    """Returns a source whose one kernel, "peer", is this instance of a template of MLX's."""
    instantiation = f'template [[host_name("peer")]] [[kernel]] decltype({kernel}) {kernel};'
    return with_mlx(*includes("bf16.h"), _UTILS, *includes(*headers), instantiation)


class TinygradKernel(NamedTuple):
    source: str
    name: str
    buffers: list[Any]  # tinygrad's, in the kernel's order
    groups: tuple[int, ...]
    group_size: tuple[int, ...]


def tinygrad_kernels(result: Any, opts: tuple[Any, ...] | None = None) -> list[TinygradKernel]:
    """Returns what tinygrad would launch on an M1 for this Tensor, by its heuristics or `opts`."""
    from tinygrad.codegen import to_program
    from tinygrad.codegen.opt import tc
    from tinygrad.helpers import Target
    from tinygrad.renderer.cstyle import CStyleLanguage, MetalRenderer

    # Its constructor would also load Apple's compiler.
    renderer = MetalRenderer.__new__(MetalRenderer)
    CStyleLanguage.__init__(renderer, Target("METAL", arch="Apple7"))
    renderer.tensor_cores = tc.metal

    kernels = []
    for call in result.schedule_linear().src:
        ast, *buffers = call.src
        if opts is not None:
            ast = ast.replace(arg=dataclasses.replace(ast.arg, opts_to_apply=opts))
        program = to_program(ast, renderer)
        source = next(uop.arg for uop in program.src if uop.op.name == "SOURCE")
        info = program.arg
        used = [buffers[index].buffer for index in info.globals]
        kernels.append(TinygradKernel(source, info.function_name, used, *info.launch_dims({})))
    return kernels
