"""Fetches other projects' Metal kernels, as they ship them, for tests and benchmarks."""

import dataclasses
import functools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._cpp_embed_headers import _embed_headers

from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.runtime.integers import cdiv
from tools.wheels import macos_wheel

MLX = "mlx-metal==0.32.5"
MLX_KERNELS = "mlx/backend/metal/kernels"
STEEL_HEADERS = ("bf16.h", "complex.h", "steel/gemm/gemm.h")
# MLX's utils.h has this, but needs Apple's private builtins. Only a batched GEMM would call it.
BATCH_HELPER = "long elem_to_loc(uint, const constant int*, const constant long*, int);"


class PeerLaunch(NamedTuple):
    """The kernel's name is "peer". Bytes are parameters, and None leaves a slot unbound."""

    source: str
    constants: dict[int, int]
    arguments: list[Tensor | bytes | None]
    groups: Sequence[int]
    group_size: Sequence[int]


class SteelTile(NamedTuple):
    m: int
    n: int
    k: int
    simdgroups_m: int
    simdgroups_n: int


class SteelGemm(NamedTuple):
    """Computes x @ w.T. Its buffers are x, w, None, out and the parameters."""

    source: str
    constants: dict[int, int]
    parameters: bytes
    groups: tuple[int, int, int]
    group_size: tuple[int, int, int]


@functools.cache
def with_mlx(*lines: str) -> str:
    """Returns the lines, with every include of an MLX header inlined."""
    spaced = [piece for line in lines for piece in (line, "\n")]
    return _embed_headers(spaced, [macos_wheel(MLX) / "mlx" / "include"], set())


def with_steel(*lines: str) -> str:
    return with_mlx(*(f'#include "{MLX_KERNELS}/{header}"' for header in STEEL_HEADERS), *lines)


def steel_gemm(
    m: int, n: int, k: int, dtype: torch.dtype, tile: SteelTile, swizzle_log: int = 0
) -> SteelGemm:
    kernel = f"gemm<{METAL_TYPES[dtype]}, {', '.join(map(str, tile))}, false, true, float>"
    instantiation = f'template [[host_name("steel")]] [[kernel]] decltype({kernel}) {kernel};'
    entry_point = f'#include "{MLX_KERNELS}/steel/gemm/kernels/steel_gemm_fused.h"'
    across, down = cdiv(n, tile.n), cdiv(m, tile.m)
    no_batch_and_no_addend = {10: 0, 100: 0, 110: 0}
    aligned = {200: m % tile.m == 0, 201: n % tile.n == 0, 202: k % tile.k == 0}
    return SteelGemm(
        with_steel(BATCH_HELPER, entry_point, instantiation),
        {**no_batch_and_no_addend, **aligned},
        # This is the layout of steel::GEMMParams.
        struct.pack(
            "8i3q3i4x", m, n, k, k, k, n, across, down, 0, 0, 0, swizzle_log, k // tile.k, 0
        ),
        (across << swizzle_log, cdiv(down, 1 << swizzle_log), 1),
        (32, tile.simdgroups_n, tile.simdgroups_m),
    )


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
