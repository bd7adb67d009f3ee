"""Gives a problem that was never measured what the measured ones near it agree on."""

import functools
import math
import re

from mps_ops.registry import measurements
from mps_ops.registry.family import Problem, family_of
from mps_ops.registry.measurements import ATEN, Measurement
from mps_ops.runtime.device import Device

_SIZE = re.compile(r" (\w+)<=(\d+)")
_FEWEST, _MOST = 2, 3  # that are asked
# Past these sizes every core is full, so a larger problem only takes longer.
_SATURATED = {"M": 1024, "N": 1024, "K": 1024, "L": 1024, "S": 1024, "heads": 8}


def agreed(problem: Problem, device: Device, *, is_large: bool) -> Measurement | None:
    """A large problem is stock's until it is measured, and so takes advice from further away."""
    family = family_of(problem)
    place_of = functools.partial(_place, incidental=family.incidental if is_large else None)
    kind, sizes = place_of(family.bucket(problem))
    near = []
    for bucket, measurement in measurements.all_like(problem, device).items():
        other_kind, others = place_of(bucket)
        if other_kind == kind and sizes and others.keys() == sizes.keys():
            octaves = [abs(sizes[name] - others[name]) for name in sizes]
            if max(octaves) <= (2 if is_large else 1):
                near.append((sum(octaves), bucket, measurement))
    asked = [measurement for *_, measurement in sorted(near)[:_MOST]]
    if len(asked) < _FEWEST or len({own.winner == ATEN for own in asked}) > 1:
        return None
    # Where ours won with different tiles, a large problem still needs one of them, to beat stock.
    is_one_choice = len({_tile_of(own.winner) for own in asked}) == 1
    if not (is_large or is_one_choice):
        return None
    return asked[0]._replace(problem=" and ".join(own.problem for own in asked))


@functools.lru_cache(maxsize=4096)
def _place(bucket: str, incidental: str | None) -> tuple[str, dict[str, float]]:
    """Returns the bucket's other words, and the logarithm of each of its sizes."""
    limits = {} if incidental is None else _SATURATED
    sizes = {
        name: math.log2(max(min(int(size[:18]), limits.get(name, math.inf)), 1))
        for name, size in _SIZE.findall(bucket)
    }
    return re.sub(incidental or "", "", _SIZE.sub("", bucket)), sizes


def _tile_of(config: str) -> str:
    return re.sub(r" (split|swizzle)\d+", "", config)
