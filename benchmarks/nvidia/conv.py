"""Prints the convolution tables of benchmarks/README.md: python -m benchmarks.nvidia.conv

In float16 and channels_last. Every contender's result is compared with float64 before it is timed.
"Best" is the fastest of the candidates, as the tuner would choose.
"""

import functools
import statistics
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.nvidia import cases, contenders, wide_loads
from benchmarks.nvidia.contenders import Contender, operands, our_candidates, peer, require_right
from benchmarks.nvidia.rules import checked_plans
from benchmarks.nvidia.tables import Table, Times, log, main
from benchmarks.nvidia.timing import time_all
from mps_ops.families.conv.problem import ConvPass, ConvShape
from mps_ops.families.conv.reference import convolve
from mps_ops.families.conv.shapes import REFERENCE_CONVS, parse_conv
from mps_ops.registry import candidates
from tools import mlx_conv

_CASES = [(model, text, parse_conv(text)) for model, text in REFERENCE_CONVS]
_PEER = "cuDNN"


def _checked_candidates(call: cases.Call) -> dict[str, Contender]:
    return dict(checked_plans(call, candidates(call.operator, *call.arguments)))


@functools.cache
def _times(shape: ConvShape, role: ConvPass = ConvPass.FORWARD) -> Times:
    """The rules' choice first, and cuDNN last."""
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        call = cases.conv_of(shape, role, torch.half)
    entrants = _checked_candidates(call)
    entrants[_PEER] = functools.partial(convolve, role, shape, *call.arguments[:2])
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
    """Microseconds; and without Winograd, the share of our GEMM's rate at the same M, N and K"""
    yield ["model", "convolution", _PEER, "by rule", "best", "share", "best config"]
    for model, text, shape in _CASES:
        if not shape.is_depthwise:
            times = _times(shape)
            cells = _microseconds(times[_PEER], next(iter(times.values())), times[_best(times)])
            share = _gemm_time(shape) / _implicit_time(times)
            yield [model, text, *cells, f"{share:.0%}", _best(times)]


def _mlx(shape: ConvShape, input: Tensor, weight: Tensor) -> dict[str, Contender]:
    """MLX's implicit GEMM in each tile. A 1 x 1 convolution may also be a plain GEMM."""
    entrants = {}
    for tile in mlx_conv.TILES:
        out = torch.full(shape.of("output"), torch.nan, device="cuda")
        out = out.to(input.dtype, memory_format=torch.channels_last)
        launch = mlx_conv.implicit(shape, input, weight, out, tile)
        if shape.channels % 16 == 0:
            launch = launch._replace(source=wide_loads.in_conv(launch.source))
        entrants[f"MLX ({tile})"] = peer([launch], out)
    if shape.is_pointwise:
        x, w = input.permute(0, 2, 3, 1).flatten(0, 2), weight.flatten(1)
        for name, run in contenders.mlx(x, w).items():
            entrants[f"MLX {name}"] = functools.partial(_as_images, run, shape)
    return entrants


def _as_images(run: Contender, shape: ConvShape) -> Tensor:
    images, filters, height, width = shape.of("output")
    return run().view(images, height, width, filters).permute(0, 3, 1, 2)


def mlx() -> Table:
    """Microseconds in float32, against MLX at its best, where it would not take Winograd"""
    yield ["convolution", "ours", "MLX", "ratio", "by rule"]
    ratios = []
    for _, text, shape in _CASES:
        if shape.is_depthwise or mlx_conv.takes_winograd(shape):
            continue
        call = cases.conv(text, ConvPass.FORWARD, torch.float32)
        ours, theirs = _checked_candidates(call), _mlx(shape, *call.arguments[:2])
        require_right(theirs, call.expected)
        times = log[f"MLX {text}"] = time_all(ours | theirs)
        best, peers_best = (min(times[name] for name in group) for group in (ours, theirs))
        ratios.append([peers_best / time for time in (best, next(iter(times.values())))])
        yield [text, *_microseconds(best, peers_best), *(f"{x:.2f}x" for x in ratios[-1])]
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    yield ["geometric mean", "", "", *(f"{mean:.2f}x" for mean in means)]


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
    main(__doc__, forward, mlx, winograd, depthwise, gradients)
