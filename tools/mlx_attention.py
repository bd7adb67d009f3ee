"""Says how to launch MLX's attention kernels, for tests and benchmarks.

The tensors are contiguous (B, H, L, D). MLX's causal mask ends in the bottom right corner.
"""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.runtime.integers import cdiv
from tools.peers import PeerLaunch, mlx_source


def steel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    tile: tuple[int, int, int] = (32, 32, 1),
    is_causal: bool = False,
    window: int = 0,
    sinks: Tensor | None = None,
) -> PeerLaunch:
    """The tile is its queries, its keys, and the simdgroups that share a head's columns."""
    (batch, heads, queries, size), keys, (down, across, sharing) = query.shape, key.shape[2], tile
    sizes = down, across, size, value.shape[3], down // 8, sharing
    kernel = f"attention<{METAL_TYPES[query.dtype]}, {', '.join(map(str, sizes))}, float, float>"
    # This is the layout of steel::AttnParams.
    parameters = struct.pack(
        "6if7i12q",
        *(batch, heads, size, queries, keys, heads // key.shape[1], size**-0.5),
        *(cdiv(queries, down), cdiv(keys, across), queries // down, keys // across),
        *(queries % down, keys % across, keys - queries),
        *(stride for tensor in (query, key, value, out) for stride in tensor.stride()[:3]),
    )
    aligned = {200: queries % down == 0, 201: keys % across == 0}
    return PeerLaunch(
        mlx_source(kernel, "steel/attn/kernels/steel_attention.h"),
        {**aligned, 300: 0, 301: is_causal, 302: sinks is not None, 303: 0, 304: window},
        [query, key, value, out, parameters, None, None, sinks, None],
        (cdiv(queries, down), heads, batch),
        (32, down // 8, sharing),
    )


def vector(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, blocks: int = 0, heads_at_once: int = 0
) -> list[PeerLaunch]:
    """Decodes one query, in one pass or in so many `blocks`, whose heads may share their loads."""
    (batch, heads, _, size), (_, key_heads, keys, _) = query.shape, key.shape
    group, element = heads // key_heads, METAL_TYPES[query.dtype]
    constants = {**dict.fromkeys(range(20, 28), 0), 26: blocks}
    strides = [struct.pack("q", step) for x in (key, value) for step in x.stride()[1:3]]
    shared = [struct.pack("i", keys), *strides, struct.pack("f", size**-0.5), *[None] * 7]

    def launch(
        kernel: str, arguments: Sequence[Tensor | bytes | None], *shape: Sequence[int]
    ) -> PeerLaunch:
        return PeerLaunch(mlx_source(kernel, "sdpa_vector.h"), constants, [*arguments], *shape)

    if not blocks:
        arguments = query, key, value, out, struct.pack("i", group), *shared
        return [launch(f"sdpa_vector<{element}, {size}>", arguments, [batch * heads], [1024])]
    parts = [query.new_empty(batch * heads, blocks, size)]
    parts += query.new_empty(2, batch * heads, blocks, dtype=torch.float32)
    first = f"sdpa_vector_2pass_1<{element}, {size}>"
    if heads_at_once:
        first = f"sdpa_vector_2pass_1_gqa<{element}, {size}, {size}, {group}, {heads_at_once}>"
    second = f"sdpa_vector_2pass_2<{element}, {size}>"
    grid = key_heads, batch, blocks
    return [
        launch(first, [query, key, value, *parts, None, *shared], grid, (32, group)),
        launch(second, [*parts, out, struct.pack("i", blocks)], [batch * heads], [1024]),
    ]
