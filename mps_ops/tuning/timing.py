"""Times contenders in interleaved rounds, so that throttling and load affect all alike."""

import statistics
import time
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

Contender = Callable[[int], object]  # does its work this many times, and waits for the GPU

_ROUNDS = 7
_ROUNDS_FOR_ALL = 2
_HOPELESS = 1.5  # a contender that is this many times slower than the best drops out
_ROUND_SECONDS = 0.01  # far above the cost of waiting for the GPU
_MAX_REPEATS = 1000
_MIN_NOISE = 0.03


class Timing(NamedTuple):
    samples: list[float]  # seconds a call, one for each round

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """Returns the interquartile range, as a share of the median."""
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return (high - low) / self.seconds

    def beats(self, other: "Timing") -> bool:
        """Returns whether it is faster by more than the noise."""
        return self.seconds * (1 + max(_MIN_NOISE, self.spread, other.spread)) < other.seconds


def race(contenders: Mapping[str, Contender], to_the_end: Collection[str]) -> dict[str, Timing]:
    """Times each contender. One that is far behind drops out, unless it is in `to_the_end`."""
    repeats = {name: _repeats_for(contender) for name, contender in contenders.items()}
    timings = {name: Timing([]) for name in contenders}
    running = list(contenders)
    for finished in range(1, _ROUNDS + 1):
        for name in running:
            timings[name].samples.append(_seconds_per_call(contenders[name], repeats[name]))
        running.reverse()
        if finished == _ROUNDS_FOR_ALL:
            bests = {name: min(timing.samples) for name, timing in timings.items()}
            leader = min((bests[n] for n in running if n not in to_the_end), default=0.0)
            running = [n for n in running if n in to_the_end or bests[n] <= _HOPELESS * leader]
    return timings


def _repeats_for(contender: Contender) -> int:
    """Warms the contender up, and returns how many calls fill a round."""
    repeats = 1
    for _ in range(3):
        wanted = round(_ROUND_SECONDS / _seconds_per_call(contender, repeats))
        repeats = max(1, min(wanted, _MAX_REPEATS))
    return repeats


def _seconds_per_call(contender: Contender, repeats: int) -> float:
    start = time.perf_counter()
    contender(repeats)
    return (time.perf_counter() - start) / repeats
