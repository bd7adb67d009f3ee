"""Lists attention layers to benchmark, and parses their notation."""

import re

from mps_ops.registry.family import BenchmarkShape

EXAMPLE = "1x32x512x64,kv8,causal"
_SIZE = r"([1-9]\d*)"
_NOTATION = re.compile(rf"{_SIZE}x{_SIZE}x{_SIZE}x{_SIZE},kv{_SIZE}(?:,s{_SIZE})?(,causal)?", re.A)


def parse(text: str, label: str | None = None) -> BenchmarkShape | None:
    """Takes the query's B x H x L x D, the key's heads, and its length if that is not L."""
    if not (found := _NOTATION.fullmatch(text)):
        if ",kv" in text:
            raise ValueError(f"expected attention like {EXAMPLE} or 1x32x1x64,kv8,s4096: {text!r}")
        return None
    batch, heads, queries, size, key_heads = map(int, found.groups()[:5])
    keys = int(found[6] or queries)
    if heads % key_heads:
        raise ValueError(f"in {text}, {key_heads} key heads do not divide {heads}")
    query, key = (batch, heads, queries, size), (batch, key_heads, keys, size)
    return BenchmarkShape(
        label or text,
        flops=4 * batch * heads * queries * keys * size,
        largest_numel=batch * size * max(heads * queries, key_heads * keys),
        operator="_attention",
        tensor_shapes=[query, key, key],
        other_arguments=(None, None, None, bool(found[7]), None, None, None, True),
    )


REFERENCE_SHAPES = {
    "llama-1b prefill": "1x32x2048x64,kv8,causal",
    "llama-8b prefill": "1x32x2048x128,kv8,causal",
    "llama-1b decode": "1x32x1x64,kv8,s1024",
    "llama-8b decode": "1x32x1x128,kv8,s8192",
    "gpt2 attention": "4x12x1024x64,kv12,causal",
    "vit attention": "8x12x197x64,kv12",
    "sd15 self": "2x8x4096x40,kv8",
    "sd15 cross": "2x8x4096x40,kv8,s77",
    "tiny attention": "1x2x24x32,kv1",
}
BENCHMARK_SHAPES = {
    "attention": [shape for name, text in REFERENCE_SHAPES.items() if (shape := parse(text, name))]
}
