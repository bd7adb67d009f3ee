"""Lists quantized layers to benchmark, and parses their notation."""

import re

import torch

from mps_ops.families.quantized.formats import Format
from mps_ops.registry.family import BenchmarkShape

EXAMPLE = "1x4096x14336,q4"
_SIZES = r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)"
_NOTATION = re.compile(rf"{_SIZES},(?:q(\d+)|(nf4|q\d_\w))(?:,g(\d+))?", re.ASCII)

# K and N of each distinct layer.
LLAMA_LAYERS = {
    "llama-1b q": (2048, 2048),
    "llama-1b kv": (2048, 512),
    "llama-1b up": (2048, 8192),
    "llama-1b down": (8192, 2048),
    "llama-1b head": (2048, 128256),
    "llama-8b q": (4096, 4096),
    "llama-8b kv": (4096, 1024),
    "llama-8b up": (4096, 14336),
    "llama-8b down": (14336, 4096),
    "llama-8b head": (4096, 128256),
}


def is_ours(text: str) -> bool:
    return ",q" in text or ",nf4" in text


def parse(text: str, label: str | None = None) -> BenchmarkShape:
    """Takes M x K x N, then q4, q8 or another mode, and the group's size if it is not 64."""
    if not (found := _NOTATION.fullmatch(text)):
        raise ValueError(f"expected a quantized layer like {EXAMPLE} or 8x512x64,q8,g32: {text!r}")
    (m, k, n), mode = map(int, found.groups()[:3]), found[5] or "affine"
    settings = int(found[4] or 4), int(found[6] or 64)
    format = Format.usual(mode, torch.float32, *settings, label=text)
    if k % format.row_multiple:
        raise ValueError(f"in {text}, K must be a multiple of {format.row_multiple}")

    def arguments(dtype: torch.dtype) -> list[object]:
        shapes = Format.usual(mode, dtype, *settings).part_shapes([n], k)
        get = {name: torch.empty(s, dtype=d, device="meta") for name, (s, d) in shapes.items()}.get
        return [
            *map(get, ("packed", "scales", "offsets", "bias")),
            *(
                format.bits,
                format.group_size,
                None,
                "none",
                mode,
                get("block_scales"),
                get("table"),
            ),
        ]

    largest = max(m * k, n * k, m * n)
    return BenchmarkShape(
        label or text, 2 * m * k * n, largest, "quantized_linear", [(m, k)], arguments
    )


BENCHMARK_SHAPES = {
    "quantized": [
        *(parse(f"1x{k}x{n},q4", f"{name} q4") for name, (k, n) in LLAMA_LAYERS.items()),
        parse("8x4096x4096,q4", "llama-8b q q4, 8 rows"),
        parse("2048x4096x4096,q4", "llama-8b q q4 prefill"),
        parse("1x128x32,q4", "tiny q4"),
    ]
}
