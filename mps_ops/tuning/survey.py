"""Lists the few problems whose results decide the large products of all models."""

import itertools
from collections.abc import Iterable

import torch

from mps_ops.registry.family import FAMILIES, Problem
from mps_ops.registry.selection import read_problem
from mps_ops.runtime.device import Device

CANDIDATES = 2  # for each problem. Compiling them takes most of the time.


def problems(dtypes: Iterable[torch.dtype], device: Device) -> list[Problem]:
    """Each kind comes in two sizes, which then must agree. On the simulator they are tiny."""
    unit = 8 if device.simulated else 256
    cases = itertools.product(dtypes, FAMILIES.values(), (1, 2))
    return [
        read_problem(*call)
        for dtype, family, scale in cases
        for call in family.large_calls(dtype, unit, scale)
    ]
