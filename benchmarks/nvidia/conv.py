"""Prints the convolution tables of benchmarks/README.md: python -m benchmarks.nvidia.conv

In float16 and channels_last. Every contender's result is compared with float64 before it is timed.
"Best" is the fastest of the candidates, as the tuner would choose.
"""

import functools
import statistics
from collections.abc import Callable

import torch

from benchmarks.nvidia.contenders import Contender, operands, our_candidates, require_right
from benchmarks.nvidia.tables import Table, Times, log, main
from benchmarks.nvidia.timing import time_all
from mps_ops.families.conv.args import ConvArgs
from mps_ops.families.conv.problem import ConvPass, ConvShape
from mps_ops.families.conv.reference import convolve, convolve_exactly
from mps_ops.families.conv.self_test import unit_scale
from mps_ops.families.conv.shapes import REFERENCE_CONVS, parse_conv
from mps_ops.ops.operator import OPERATORS
from mps_ops.registry import candidates
from mps_ops.sim.nvidia import CudaPlan

_CASES = [(model, text, parse_conv(text)) for model, text in REFERENCE_CONVS]
_PEER = "cuDNN"


@functools.cache
def _times(shape: ConvShape, role: ConvPass = ConvPass.FORWARD) -> Times:
    """The rules' choice first, and cuDNN last."""
    source, other = (
        (torch.randn(shape.of(name), device="cuda") * scale).to(
            torch.half, memory_format=torch.channels_last
        )
        for name, scale in zip(role.operands, (1, unit_scale(role, shape)), strict=True)
    )
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        expected = convolve_exactly(role, shape, source, other)
    call = ConvArgs.on(role, shape, source, other)
    planner = OPERATORS[f"_conv_{role}"].plan
    configs = candidates(f"_conv_{call.role}", *call[1:])
    entrants: dict[str, Contender] = {
        str(config): CudaPlan(planner, *call[1:], config=config) for config in configs
    }
    for config in configs:
        require_right({str(config): entrants[str(config)]}, expected, config.error_allowance)
    entrants[_PEER] = functools.partial(convolve, role, shape, source, other)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        times = log[f"{role} {shape}"] = time_all(entrants)
    return times


@functools.cache
def _gemm_time(shape: ConvShape) -> float:
    images, filters, height, width = shape.of("output")
    m = images * height * width
    x, w = operands(m, shape.flops // (2 * m * filters), filters, torch.half)
    entrants = our_candidates(x, w)
    require_right(entrants, x.double() @ w.double().T)
    times = log[f"GEMM for {shape}"] = time_all(entrants)
    return min(times.values())


def _best(times: Times, wanted: Callable[[str], bool] = lambda name: True) -> str:
    return min((name for name in times if name != _PEER and wanted(name)), key=times.__getitem__)


def _implicit_time(times: Times) -> float:
    return times[_best(times, lambda name: "winograd" not in name)]


def _microseconds(*times: float) -> list[str]:
    return [f"{time * 1e6:.1f}" for time in times]


def forward() -> Table:
    """Microseconds without Winograd, and the share of our GEMM's rate at the same M, N and K"""
    yield ["model", "convolution", _PEER, "by rule", "best", "GEMM", "share", "best config"]
    for model, text, shape in _CASES:
        if not shape.is_depthwise:
            times, gemm = _times(shape), _gemm_time(shape)
            by_rule = next(time for name, time in times.items() if "winograd" not in name)
            best = _best(times, lambda name: "winograd" not in name)
            cells = _microseconds(times[_PEER], by_rule, times[best], gemm)
            yield [model, text, *cells, f"{gemm / times[best]:.0%}", best]


def winograd() -> Table:
    """Winograd's speed over that of our implicit GEMM, each at its best"""
    yield ["model", "convolution", "chosen by rule", "microseconds", "ratio"]
    for model, text, shape in _CASES:
        times = _times(shape)
        if ours := [time for name, time in times.items() if "winograd" in name]:
            chosen = "yes" if "winograd" in next(iter(times)) else "no"
            ratio = _implicit_time(times) / min(ours)
            yield [model, text, chosen, *_microseconds(min(ours)), f"{ratio:.2f}x"]


def depthwise() -> Table:
    """Microseconds at a batch of 32, and the speed over cuDNN's"""
    yield ["model", "convolution", _PEER, "best", "ratio", "by rule", "best config"]
    ratios = []
    for model, text, shape in _CASES:
        if shape.is_depthwise:
            times = _times(shape._replace(images=32))
            best = times[_best(times)]
            ratios.append([times[_PEER] / time for time in (best, next(iter(times.values())))])
            cells = [*_microseconds(times[_PEER], best), *(f"{ratio:.2f}x" for ratio in ratios[-1])]
            yield [model, "32" + text.removeprefix("1"), *cells, _best(times)]
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    yield ["geometric mean", "", "", "", *(f"{mean:.2f}x" for mean in means), ""]


def gradients() -> Table:
    """Each gradient's time over the forward time, each at its best; then the same for cuDNN"""
    yield ["convolution", "input", "weight", f"{_PEER} input", f"{_PEER} weight"]
    for model, text, shape in _CASES:
        if model == "resnet50":
            ahead, *back = (_times(shape, role) for role in ConvPass)
            ratios = [times[_best(times)] / ahead[_best(ahead)] for times in back]
            ratios += [times[_PEER] / ahead[_PEER] for times in back]
            yield [text, *(f"{ratio:.2f}x" for ratio in ratios)]


if __name__ == "__main__":
    main(__doc__, forward, winograd, depthwise, gradients)
