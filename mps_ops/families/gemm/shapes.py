"""Lists linear layers to benchmark, from a PyTorch maintainer's public script for tuning MPP."""

from typing import NamedTuple

from mps_ops.registry.family import BenchmarkShape


class Shape(NamedTuple):
    label: str
    m: int
    k: int
    n: int

    @property
    def flops(self) -> int:
        return 2 * self.m * self.k * self.n

    def for_benchmarks(self) -> BenchmarkShape:
        label, m, k, n = self
        return BenchmarkShape(
            label, self.flops, max(m * k, n * k, m * n), "linear", [(m, k), (n, k)]
        )


REFERENCE_SHAPES = (
    Shape("llama-7b qkv", 2048, 4096, 4096),
    Shape("llama-7b ffn-up", 2048, 4096, 11008),
    Shape("llama-7b ffn-dn", 2048, 11008, 4096),
    Shape("gpt2-sm qkv", 1024, 768, 2304),
    Shape("gpt2-sm ffn", 1024, 768, 3072),
    Shape("bert proj", 4096, 768, 768),
    Shape("batched-sm", 4096, 512, 512),
    Shape("small-2d", 64, 256, 128),
    Shape("vit patch", 197, 768, 768),
    Shape("clip-img", 257, 1024, 4096),
    Shape("seq-33", 33, 4096, 4096),
    Shape("seq-1023", 1023, 4096, 4096),
    Shape("vocab-32001", 1024, 4096, 32001),
    Shape("both-odd", 197, 513, 195),
    Shape("tiny", 1, 64, 32),
)
BENCHMARK_SHAPES = {"linear": [shape.for_benchmarks() for shape in REFERENCE_SHAPES]}
