"""Lists kernels that MLX runs on an M1, to show how far the estimate can be trusted."""

from collections.abc import Iterator

import torch

from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.families.quantized.formats import PackedWeight
from tools import mlx_attention, mlx_gemm, mlx_quantized
from tools.registers.estimate import Source


def mlx_kernels() -> Iterator[tuple[str, Source]]:
    for dtype, element in METAL_TYPES.items():
        for label, source in *_gemms(dtype), *_decoding_and_prefill(dtype):
            yield f"{label}, {element}", source


def _gemms(dtype: torch.dtype) -> Iterator[tuple[str, Source]]:
    """A base chip gets the last tile only in 16 bits."""
    tiles = (64, 64, 16, 2, 2), (64, 32, 32, 2, 2), (64, 64, 16, 1, 2)
    for tile in tiles[: 3 if dtype.itemsize == 2 else 2]:
        for edges, side in ("whole", 1024), ("ragged", 1023):
            x = torch.empty(side, side, dtype=dtype, device="meta")
            gemm = mlx_gemm.steel(x, x, x, mlx_gemm.SteelTile(*tile))
            label = "steel GEMM {}x{}x{} sg{}x{}".format(*tile)
            yield f"{label}, {edges}", Source(gemm.source, "peer", gemm.constants)


def _decoding_and_prefill(dtype: torch.dtype) -> Iterator[tuple[str, Source]]:
    def blank(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    launches = {}
    for size, keys in (64, 32), (128, 16):
        x = blank(1, 8, 1024, size)
        launches[f"steel attention, heads of {size}"] = mlx_attention.steel(
            x, x, x, x, (32, keys, 1), True
        )
        launches[f"sdpa_vector, heads of {size}"] = mlx_attention.vector(x, x, x, x)[0]
    packed = torch.empty(4096, 512, dtype=torch.int32, device="meta")
    weight = PackedWeight(packed, blank(4096, 64), blank(4096, 64))
    launches["qmv"] = mlx_quantized.qmv(blank(1, 4096), weight, blank(1, 4096))
    for label, launch in launches.items():
        yield label, Source(launch.source, "peer", launch.constants)
