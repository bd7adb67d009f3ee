"""Says what a GPU can do in a cycle, for the cost model. docs/tuning.md has the sources."""

from typing import NamedTuple


class BySize(NamedTuple):
    narrow: float  # for float16 and bfloat16
    wide: float  # for float32

    def of(self, itemsize: int) -> float:
        return self.wide if itemsize == 4 else self.narrow


class Rates(NamedTuple):
    """All are for one core, which has four schedulers. The defaults are an M1's."""

    hertz: float = 1.28e9
    memory_bandwidth: float = 10e9  # bytes a second
    last_cache_bytes: float = 1e6  # its share of the cache in front of memory
    launch_seconds: float = 8e-6
    latency_cycles: float = 400  # of a load. For Apple's GPUs it is our guess
    # One scheduler takes these cycles for an 8 x 8 x 8 product.
    product_cycles: BySize = BySize(16, 16)
    mpp_product_cycles: BySize = BySize(16, 16)
    fragment_instructions: BySize = BySize(1.5, 1.5)  # to fill a simdgroup matrix
    packed_instructions: BySize = BySize(8, 0)  # that an unaligned chunk adds to its load
    sum_registers: BySize = BySize(2, 2)  # for each 8 x 8 block of sums
    # These are bytes a cycle: read on the core, staged there, and read from the GPU's cache.
    on_core_bandwidth: float = 64
    staging_bandwidth: float = 32
    cache_bandwidth: float = 32
    line_cycles: float = 2  # for each cache line that a load touches
    thread_registers: int = 128
    core_registers: int = 208 * 1024 // 4
    core_simdgroups: int = 96
    core_threadgroup_bytes: int = 60 * 1024


# By family. The clock follows from the published peaks, at 256 FLOP a cycle.
APPLE_RATES = {
    7: Rates(),
    8: Rates(hertz=1.4e9),
    9: Rates(hertz=1.5e9, memory_bandwidth=12e9),
    10: Rates(hertz=1.6e9, memory_bandwidth=15e9, mpp_product_cycles=BySize(4, 16)),
}
