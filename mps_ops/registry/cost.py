"""Estimates how long a launch takes, from what it does and from the GPU's rates.

A core is busy for as long as its most loaded unit is. Each threadgroup also spends time waiting,
which the others that fit on that core can fill. docs/tuning.md says how good the estimate is.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple

from mps_ops.registry.family import SomeConfig
from mps_ops.runtime.device import Device
from mps_ops.runtime.integers import cdiv

# These are instructions, as fitted to the kernels' times.
LOAD = 8  # with its address
STORE = 26  # of a pair of results, with their epilogue
SETUP = 110
_STEP = 22

_SCHEDULERS = 4
_DEPENDENT_ISSUE = 3  # the cycles from one instruction of a simdgroup to its next
_SLOWDOWN_OF_A_SPILL = 0.005  # for each register
_SPLITS = 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256
_THREADS_OF_A_PASS = 128
_GAIN_TO_LEAVE_A_RULE = 1.15  # less is within the model's error


class Work(NamedTuple):
    """Describes a launch."""

    threadgroups: int
    simdgroups: int  # in each
    registers: float  # of a thread
    threadgroup_bytes: int
    steps: float  # of a threadgroup's loop
    memory_bytes: float = 0  # that all of it must move
    # These are for one simdgroup in one step.
    product_cycles: float = 0
    instructions: float = 0
    on_core_cycles: float = 0
    cache_cycles: float = 0
    waits: float = 1  # for memory, one after another
    prefetch: bool = False  # whether it computes during those
    # These are for one simdgroup outside its loop.
    other_instructions: float = 0
    other_waits: float = 1
    imbalance: float = 1  # the longest threadgroup over the mean
    step_depth: int = 1  # how far along K a threadgroup gets in a step
    # Each row of tiles, which has `across` threadgroups, reads the same matrix of `shared_bytes`.
    shared_bytes: float = 0
    across: int = 1

    def splits_worth_trying(self, device: Device, most: int) -> list[int]:
        """More would only add waves."""
        room = 3 * device.cores * self._resident(device)
        return [n for n in _SPLITS if n <= min(most, self.steps) and self.threadgroups * n <= room]

    def seconds(self, device: Device) -> float:
        rates = device.rates
        slowdown = 1 + _SLOWDOWN_OF_A_SPILL * max(self.registers - rates.thread_registers, 0)
        products, instructions = (
            slowdown * self.product_cycles,
            slowdown * (self.instructions + _STEP),
        )
        setup = SETUP + self.other_instructions

        step = max((products + instructions) / _SCHEDULERS, self.on_core_cycles, self.cache_cycles)
        busy = self.simdgroups * (self.steps * step + setup / _SCHEDULERS)

        own, wait = products + _DEPENDENT_ISSUE * instructions, self.waits * rates.latency_cycles
        alone = self.steps * (max(own, wait) if self.prefetch else own + wait)
        alone += _DEPENDENT_ISSUE * setup + self.other_waits * rates.latency_cycles

        on_a_core = cdiv(self.threadgroups, device.cores)
        resident = self._resident(device)
        waves = max(on_a_core / resident, 1)
        cycles = max(
            math.hypot(on_a_core * busy, waves * alone), self.imbalance * math.hypot(busy, alone)
        )
        moved = self.memory_bytes
        if self.shared_bytes > rates.last_cache_bytes * device.cores:
            readings = self.threadgroups / max(resident * device.cores, self.across)
            moved = max(moved, readings * self.shared_bytes)
        moving = moved / (rates.memory_bandwidth * device.cores)
        return rates.launch_seconds + math.hypot(cycles / rates.hertz, moving)

    def _resident(self, device: Device) -> int:
        """Returns how many threadgroups a core holds at once."""
        rates = device.rates
        registers = 8 * math.ceil(min(self.registers, rates.thread_registers) / 8)
        simdgroups = min(rates.core_registers // (32 * registers), rates.core_simdgroups)
        by_memory = rates.core_threadgroup_bytes // max(self.threadgroup_bytes, 1)
        return max(min(simdgroups // self.simdgroups, by_memory), 1)


def summing(results: int, slices: float, device: Device) -> Work:
    """Describes a pass in which each thread adds up the float32 slices of one result."""
    return Work(
        cdiv(results, _THREADS_OF_A_PASS),
        _THREADS_OF_A_PASS // 32,
        registers=32,
        threadgroup_bytes=0,
        memory_bytes=4 * results * slices,
        steps=slices / 4,  # Four loads go together.
        instructions=LOAD,
        cache_cycles=4 * 128 / device.rates.cache_bandwidth,
        waits=0.2,
    )


class Estimator(Generic[SomeConfig]):
    """Compares the configs for one problem."""

    def __init__(self, work_of: Callable[[SomeConfig], Sequence[Work]], device: Device) -> None:
        self._work_of, self._device = work_of, device
        self._known: dict[object, float] = {}

    def seconds(self, config: SomeConfig) -> float:
        if config not in self._known:
            self._known[config] = sum(work.seconds(self._device) for work in self._work_of(config))
        return self._known[config]

    def spills(self, config: SomeConfig) -> bool:
        most = self._device.rates.thread_registers
        is_over = any(work.registers > most for work in self._work_of(config))
        return self._device.has_fixed_registers and is_over

    def in_order(self, by_tile: Iterable[Iterable[SomeConfig]]) -> Iterator[SomeConfig]:
        """Takes each tile whole and then split. Yields all once before any comes twice."""
        tiles = [(configs[0], sorted(configs, key=self.seconds)) for configs in map(list, by_tile)]
        tiles.sort(key=lambda tile: self.seconds(tile[1][0]))
        yield from (best for _, (best, *_) in tiles)
        for whole, configs in tiles:
            yield from (*configs[1:3], whole)

    def improved(
        self, rule: SomeConfig, reason: str, rivals: Iterable[SomeConfig]
    ) -> tuple[SomeConfig, str]:
        """Keeps the rule's config, unless it would spill or a rival is clearly faster."""
        ordered = sorted([rule, *rivals], key=self.seconds)
        best = next((config for config in ordered if not self.spills(config)), ordered[0])
        if self.spills(rule) and not self.spills(best):
            return best, f"{rule} ({reason}) would spill registers"
        gain = self.seconds(rule) / self.seconds(best)
        if gain < _GAIN_TO_LEAVE_A_RULE:
            return rule, reason
        load = f"{self._work_of(rule)[0].threadgroups} threadgroups on {self._device.cores} cores"
        return best, f"{rule} ({reason}) would take {gain:.1f}x as long by estimate, with {load}"
