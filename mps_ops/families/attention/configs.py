"""Defines attention's tile, which kernels/attention/tiling.h explains, and what one costs."""

from dataclasses import dataclass, replace

from mps_ops.families.attention.problem import AttentionProblem, Variant
from mps_ops.families.gemm.configs import SIMDGROUP_WIDTH
from mps_ops.families.gemm.problem import VECTOR_BYTES
from mps_ops.registry.family import Config
from mps_ops.runtime.device import Device
from mps_ops.runtime.integers import cdiv


@dataclass(frozen=True)
class AttentionConfig(Config):
    rows: int  # that a simdgroup owns
    block: int  # the rows that it walks at a time
    row_shares: int = 1
    walk_shares: int = 1
    head_shares: int = 1
    staged: bool = False
    prefetch: bool = False
    splits: int = 1  # of the keys, in the forward pass. It is read at run time

    def __str__(self) -> str:
        shares = f"sg{self.row_shares}x{self.walk_shares}x{self.head_shares}"
        options = " staged" * self.staged + " prefetch" * self.prefetch
        return f"{self.rows}x{self.block} {shares}{options}" + f" split{self.splits}" * (
            self.splits > 1
        )

    def unsplit(self) -> "AttentionConfig":
        return replace(self, splits=1)

    @property
    def simdgroups(self) -> int:
        return self.row_shares * self.walk_shares * self.head_shares

    @property
    def threads(self) -> int:
        return SIMDGROUP_WIDTH * self.simdgroups

    @property
    def tile(self) -> int:
        return self.rows * self.row_shares

    @property
    def step(self) -> int:
        return self.block * self.walk_shares

    def tile_count(self, problem: AttentionProblem) -> int:
        return cdiv(problem.owned_rows, self.tile) * problem.key_heads * problem.batch

    def resident_registers(self, variant: Variant) -> int:
        """Counts the 32-bit registers in which a lane keeps its operands and sums."""
        held = sum(map(self.columns, variant.held_sizes)) * variant.dtype.itemsize
        summed = sum(map(self.columns, variant.summed_sizes)) * 4
        return (held + summed) * self.rows // (4 * SIMDGROUP_WIDTH)

    def staging_registers(self, variant: Variant) -> int:
        """Counts those through which it stages a step. A lone element takes one, and an offset."""
        elements = self.step * (variant.head_size + variant.value_size) // self.threads
        return self.staged * (
            elements * variant.dtype.itemsize // 4 if variant.vectorized else 2 * elements
        )

    def threadgroup_bytes(self, variant: Variant) -> int:
        length = self.head_shares * sum(map(self.columns, variant[2:4]))
        staged = self.step * (length * variant.dtype.itemsize + 2 * VECTOR_BYTES)
        exchanged = 4 * max(self.block * self.rows // SIMDGROUP_WIDTH, 8) * self.threads
        is_shared = self.walk_shares * self.head_shares > 1
        return (staged if self.staged else 2 * VECTOR_BYTES) + (exchanged if is_shared else 4)

    def rejection(self, variant: Variant, device: Device) -> str | None:
        """Says why the device cannot run this config, if it cannot."""
        if self.threads > device.max_threads_per_threadgroup:
            return f"needs {self.threads} threads, over {device.max_threads_per_threadgroup}"
        if (needed := self.threadgroup_bytes(variant)) > (limit := device.max_threadgroup_bytes):
            return f"needs {needed} bytes of threadgroup memory, over {limit}"
        return None

    def columns(self, size: int) -> int:
        """Returns a simdgroup's share of a head's columns."""
        return 8 * cdiv(size, 8 * self.head_shares)
