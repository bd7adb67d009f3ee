"""Prints the quantized tables of benchmarks/README.md: python -m benchmarks.nvidia.quantized

The input is float16. Few rows go through copies of the weight in turn, so that none is in the
cache. "Ours" is the fastest of `registry.candidates`, and each is first compared with float64.
"""

import functools
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarks.nvidia import wide_loads
from benchmarks.nvidia.cases import packed_weight, quantized_arguments
from benchmarks.nvidia.contenders import Contender, in_turn, our_candidates, peer, require_right
from benchmarks.nvidia.tables import Table, Times, log, main
from benchmarks.nvidia.timing import copy_bandwidth, time_all
from mps_ops.families.gemm.configs import ThinConfig
from mps_ops.families.quantized import reference
from mps_ops.families.quantized.formats import MODES, PackedWeight
from mps_ops.families.quantized.shapes import LLAMA_LAYERS
from mps_ops.ops.operator import OPERATORS
from mps_ops.registry import candidates
from mps_ops.registry.family import Config
from mps_ops.runtime.integers import cdiv
from mps_ops.sim.nvidia import CudaPlan
from tools import mlx_quantized

_PAST_THE_CACHE = 160_000_000  # bytes
_LARGE_LAYERS = "llama-8b up", "llama-8b down", "llama-1b head"
_CHECKED_ROWS = 8


def _weight(layer: str, mode: str = "affine", bits: int = 4) -> PackedWeight:
    return packed_weight(*LLAMA_LAYERS[layer][::-1], mode, bits)


def _bytes(weight: PackedWeight) -> int:
    return sum(part.nbytes for part in weight.parts.values())


def _ours(operator: str, config: Config, input: Tensor, weight: PackedWeight) -> CudaPlan:
    return CudaPlan(OPERATORS[operator].plan, *quantized_arguments(input, weight), config=config)


def _qmv(is_wide: bool, input: Tensor, weight: PackedWeight) -> Contender:
    out = input.new_full((len(input), weight.shape[0]), torch.nan)
    launch = mlx_quantized.qmv(input, weight, out)
    source = wide_loads.in_qmv(launch.source) if is_wide else launch.source
    return peer([launch._replace(source=source)], out)


@functools.cache
def _few_rows(layer: str, rows: int, mode: str = "affine", bits: int = 4) -> tuple[Times, int]:
    """Returns the seconds for one weight, the rules' choice first, and that weight's bytes."""
    weight = _weight(layer, mode, bits)
    input = torch.randn(rows, weight.shape[1], device="cuda").half()
    parts = list(weight.parts.values())
    copies = [{x: x.clone() for x in parts} for _ in range(cdiv(_PAST_THE_CACHE, _bytes(weight)))]
    first, *others = candidates("quantized_linear", *quantized_arguments(input, weight))
    entrants = {}
    for config in first, *(x for x in others if isinstance(x, ThinConfig) and x.tile_m <= 8 * rows):
        plan = _ours("quantized_linear", config, input, weight)
        entrants[str(config)] = in_turn(list(map(plan.on_copies, copies)))
    for is_wide in (False, True) if rows == 1 and mode == "affine" else ():
        weights = (weight.with_parts(copy.values()) for copy in copies)
        entrants[f"qmv {is_wide}"] = in_turn([_qmv(is_wide, input, own) for own in weights])
    require_right(entrants, input.double() @ reference.dequantize(weight, torch.float64).T)
    times = {name: time / len(copies) for name, time in time_all(entrants).items()}
    log[f"{layer} M={rows} {weight.format}"] = times
    return times, _bytes(weight)


def _best(times: Times) -> float:
    return min(time for name, time in times.items() if not name.startswith("qmv"))


def _by_rule(times: Times) -> float:
    return next(iter(times.values()))


def _one_row(layers: Sequence[str], bits: int) -> Table:
    yield ["layer", "MB", "us", "of a copy's bandwidth", "by rule", "qmv us", "ratio", "by rule"]
    ratios = []
    for layer in layers:
        times, size = _few_rows(layer, 1, "affine", bits)
        ours, theirs = (_best(times), _by_rule(times)), min(times["qmv False"], times["qmv True"])
        shares = (f"{size / time / copy_bandwidth():.0%}" for time in ours)
        ratios.append([theirs / time for time in ours])
        against = f"{theirs * 1e6:.1f}", *(f"{ratio:.2f}x" for ratio in ratios[-1])
        yield [layer, f"{size / 1e6:.1f}", f"{ours[0] * 1e6:.1f}", *shares, *against]
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    yield ["geometric mean", *[""] * 5, *(f"{mean:.2f}x" for mean in means)]


def four_bits() -> Table:
    """One row at 4 bits in groups of 64, against a copy and MLX's qmv"""
    return _one_row(list(LLAMA_LAYERS), 4)


def eight_bits() -> Table:
    """One row at 8 bits"""
    return _one_row(_LARGE_LAYERS, 8)


def formats() -> Table:
    """One row in each other format: its time for a byte, over that of affine at 4 bits"""
    modes = [mode for mode in MODES if mode != "affine"]
    yield ["layer", *modes]
    for layer in _LARGE_LAYERS:
        found = (_few_rows(layer, 1, mode, 4) for mode in MODES)
        affine, *others = (_best(times) / size for times, size in found)
        yield [layer, *(f"{other / affine:.2f}" for other in others)]


def few_rows() -> Table:
    """A few rows at 4 bits: the time over that of one row, at best and by rule"""
    counts = 2, 4, 8
    yield ["layer", *(f"{count} rows" for count in counts)]
    for layer in "llama-1b up", "llama-8b q", *_LARGE_LAYERS:
        one, *others = (_few_rows(layer, count, "affine", 4)[0] for count in (1, *counts))
        ratios = ([pick(times) / pick(one) for pick in (_best, _by_rule)] for times in others)
        yield [layer, *("{:.2f}, {:.2f}".format(*pair) for pair in ratios)]


def many_rows() -> Table:
    """2048 rows at 4 bits: the rate over our dense GEMM's, at best and by rule"""
    yield ["layer", "forward TFLOP/s", "of dense", "input's gradient TFLOP/s", "of dense"]
    for layer in "llama-1b up", "llama-8b q", "llama-8b down":
        weight, cells = _weight(layer), []
        for operator in "quantized_linear", "_quantized_input_grad":
            dense = reference.dequantize(weight, torch.half)
            dense = dense if operator == "quantized_linear" else dense.T
            input = torch.randn(2048, dense.shape[1], device="cuda").half()
            configs = candidates(operator, *quantized_arguments(input, weight))
            ours = {str(config): _ours(operator, config, input, weight) for config in configs}
            firsts = {name: lambda run=run: run()[:_CHECKED_ROWS] for name, run in ours.items()}
            require_right(dict(firsts), input[:_CHECKED_ROWS].double() @ dense.double().T)
            times = log[f"{layer} {operator}"] = time_all(ours)
            theirs = log[f"{layer} {operator} dense"] = time_all(our_candidates(input, dense))
            shares = (f"{pick(theirs) / pick(times):.0%}" for pick in (_best, _by_rule))
            cells += [f"{2 * 2048 * dense.numel() / _best(times) / 1e12:.0f}", ", ".join(shares)]
        yield [layer, *cells]


if __name__ == "__main__":
    main(__doc__, four_bits, eight_bits, formats, few_rows, many_rows)
