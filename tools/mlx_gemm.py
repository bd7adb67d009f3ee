"""Says how to launch MLX's kernels for x @ w.T, for tests and benchmarks. All are contiguous."""

import struct
from typing import NamedTuple

from torch import Tensor

from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.runtime.integers import cdiv
from tools.peers import STEEL_HEADERS, PeerLaunch, mlx_source


class SteelTile(NamedTuple):
    m: int
    n: int
    k: int
    simdgroups_m: int
    simdgroups_n: int

    def __str__(self) -> str:
        return ", ".join(map(str, self))

    @property
    def group_size(self) -> tuple[int, int, int]:
        return 32, self.simdgroups_n, self.simdgroups_m


# These are the ones that MLX ships.
TILES = [
    SteelTile(64, 64, 16, 2, 2),
    SteelTile(64, 64, 16, 1, 2),
    SteelTile(64, 32, 32, 2, 2),
    SteelTile(32, 64, 16, 1, 2),
    SteelTile(32, 32, 16, 2, 2),
    SteelTile(64, 32, 8, 4, 1),
]
SPLIT_K_TILES = [SteelTile(m, n, 16, 2, 2) for m in (16, 32) for n in (16, 32)]
# Simdgroups, then lanes, then a lane's elements; each across the outputs, and then along K.
GEMV_TILES = [
    (*simdgroups, *lanes, outputs, 4)
    for simdgroups, lanes in (((1, 1), (8, 4)), ((1, 8), (1, 32)), ((4, 1), (1, 32)))
    for outputs in (1, 4)
] + [(8, 1, 1, 32, 4, 4)]


def steel(x: Tensor, w: Tensor, out: Tensor, tile: SteelTile, swizzle_log: int = 0) -> PeerLaunch:
    (m, k), n = x.shape, len(w)
    across, down = cdiv(n, tile.n), cdiv(m, tile.m)
    kernel = f"gemm<{METAL_TYPES[x.dtype]}, {tile}, false, true, float>"
    no_batch_and_no_addend = {10: 0, 100: 0, 110: 0}
    aligned = {200: m % tile.m == 0, 201: n % tile.n == 0, 202: k % tile.k == 0}
    # This is the layout of steel::GEMMParams.
    parameters = struct.pack(
        "8i3q3i4x", m, n, k, k, k, n, across, down, 0, 0, 0, swizzle_log, k // tile.k, 0
    )
    return PeerLaunch(
        mlx_source(kernel, *STEEL_HEADERS, "steel/gemm/kernels/steel_gemm_fused.h"),
        {**no_batch_and_no_addend, **aligned},
        [x, w, None, out, parameters, None, None, None],
        (across << swizzle_log, cdiv(down, 1 << swizzle_log), 1),
        tile.group_size,
    )


def split_k(x: Tensor, w: Tensor, out: Tensor, tile: SteelTile, splits: int) -> list[PeerLaunch]:
    (m, k), n, element = x.shape, len(w), METAL_TYPES[x.dtype]
    across, down, steps = cdiv(n, tile.n), cdiv(m, tile.m), k // tile.k // splits
    aligned = f"{int(m % tile.m == n % tile.n == 0)}, {int(k % tile.k == 0)}"
    headers = *STEEL_HEADERS, "steel/gemm/kernels/steel_gemm_splitk.h"
    multiply = mlx_source(f"gemm_splitk<{element}, float, {tile}, 0, 1, {aligned}>", *headers)
    add = mlx_source(f"gemm_splitk_accum<float, {element}>", *headers)
    # This is the layout of steel::GEMMSpiltKParams.
    parameters = struct.pack(
        "13i", m, n, k, k, k, n, across, down, splits, m * n, steps * tile.k, 0, steps
    )
    slices = out.new_empty(splits, m, n).float()
    # MLX launches one thread for each output, and we can launch only whole threadgroups.
    threads = max(count for count in range(1, 257) if m * n % count == 0)
    sizes = (struct.pack("i", size) for size in (splits, m * n, n))
    return [
        PeerLaunch(
            multiply, {}, [x, w, slices, parameters], (across, down, splits), tile.group_size
        ),
        PeerLaunch(add, {}, [slices, out, *sizes], (m * n // threads,), (threads,)),
    ]


def gemv(x: Tensor, w: Tensor, out: Tensor, tile: tuple[int, ...]) -> PeerLaunch:
    (n, k), (simdgroups_n, simdgroups_k, lanes_n, _, outputs, _) = w.shape, tile
    kernel = f"gemv<{METAL_TYPES[x.dtype]}, {', '.join(map(str, tile))}, false, false>"
    sizes, zeros = (struct.pack("i", size) for size in (k, n, k)), [bytes(8)] * 8
    return PeerLaunch(
        mlx_source(kernel, "complex.h", "gemv.h"),
        dict.fromkeys(range(2), 0),  # of other kernels
        [w, x, None, out, *sizes, *zeros],
        (cdiv(n, simdgroups_n * lanes_n * outputs), 1, 1),
        (32, simdgroups_k, simdgroups_n),
    )
