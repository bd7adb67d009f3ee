"""Ranks the configs for a problem, as a pure function of the problem and the device.

The rules follow what MLX, PyTorch and Apple's own library choose. We have measured none of them.
"""

import math
from typing import NamedTuple

from mps_ops.registry import configs
from mps_ops.registry.configs import Config
from mps_ops.registry.problems import GemmProblem
from mps_ops.runtime.device import Device


class Ranking(NamedTuple):
    configs: list[Config]  # the legal ones, best first
    reason: str  # for the first
    rejections: dict[Config, str]


def rank(problem: GemmProblem, device: Device) -> Ranking:
    favourite, reason = _favourite(problem, device)
    legal = []
    rejections = {}
    for config in dict.fromkeys([favourite, *configs.CONFIGS]):
        if rejection := config.rejection(problem, device):
            rejections[config] = rejection
        else:
            legal.append(config)
    return Ranking(legal, reason, rejections)


def _favourite(problem: GemmProblem, device: Device) -> tuple[Config, str]:
    config, reason = _by_shape(problem, device)
    # Apple's library shrinks its tile, down to 16 x 16, until every core has one.
    for smaller in configs.SMALL, configs.TINY:
        if math.prod(config.tiles(problem)) < device.cores and smaller.tile_m <= config.tile_m:
            config, reason = smaller, f"larger tiles would leave some of {device.cores} cores idle"
    return config, reason


def _by_shape(problem: GemmProblem, device: Device) -> tuple[Config, str]:
    if problem.m <= 24:
        return configs.SHORT_16, "PyTorch's tile for M up to 24"
    if problem.m <= 48:
        return configs.SHORT_32, "PyTorch's tile for M up to 48"
    if device.cores > 10:
        return configs.SQUARE, "MLX's tile on Pro and Max chips"
    if problem.orientation == "NT":
        return configs.NARROW, "MLX's tile for NT on base chips"
    if problem.dtype.itemsize == 2:
        return configs.SQUARE_TWO_SIMDGROUPS, "MLX's tile for 16-bit types on base chips"
    return configs.SQUARE, "MLX's tile for float32 on base chips"
