"""Prints the GEMM tables of benchmarks/README.md: python -m benchmarks.nvidia.gemm

Every contender's result is compared with float64 before it is timed. "Ours" is the fastest of
`registry.candidates`, as the tuner would choose, and "by rule" is the first.
"""

import functools
import math
import statistics
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.nvidia import cases, contenders
from benchmarks.nvidia.contenders import (
    Contender,
    in_turn,
    operands,
    our_candidates,
    ours,
    require_right,
)
from benchmarks.nvidia.rules import race
from benchmarks.nvidia.tables import Table, Times, log, main
from benchmarks.nvidia.timing import ceiling, time_all
from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.families.gemm.configs import GemmConfig
from mps_ops.families.gemm.shapes import REFERENCE_SHAPES, Shape
from mps_ops.registry import candidates
from mps_ops.sim.nvidia import widened_products

_SHAPES = {shape.label: shape for shape in REFERENCE_SHAPES}
_LLAMA = [shape for shape in REFERENCE_SHAPES if shape.label.startswith("llama")]
_LARGE_WEIGHTS = [(4096, 4096), (4096, 11008), (8192, 2048)]  # K, N
_UNALIGNED = {  # the orientation, the batch, M, K and N
    "ViT, weights times values": ("NN", 96, 197, 197, 64),
    "Whisper, weights times values": ("NN", 12, 1500, 1500, 64),
    "GPT-2's head, input's gradient": ("NN", 1, 1024, 50257, 768),
    "GPT-2's head, weight's gradient": ("TN", 1, 50257, 1024, 768),
    "1 x 1 in NCHW, 14 x 14": ("NN", 32, 256, 1024, 196),
}
_BYTES_PAST_THE_CACHE = 400e6


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _race(title: str, entrants: dict[str, Contender], x: Tensor, w: Tensor) -> Times:
    require_right(entrants, x.double() @ w.double().T)
    log[title] = time_all(entrants)
    return log[title]


@functools.cache
def _our_times(shape: Shape, dtype: torch.dtype) -> Times:
    """The rules' choice first, and cuBLAS last."""
    x, w = operands(*shape[1:], dtype)
    entrants = our_candidates(x, w)
    entrants["cuBLAS"] = functools.partial(F.linear, x, w)
    return _race(f"{shape.label} {_name(dtype)}", entrants, x, w)


def _best(times: Times) -> str:
    return min((name for name in times if name != "cuBLAS"), key=times.__getitem__)


def _best_rate(shape: Shape, dtype: torch.dtype) -> float:
    times = _our_times(shape, dtype)
    return shape.flops / times[_best(times)]


def reference() -> Table:
    """TFLOP/s on the reference shapes, and the share of the ceiling"""
    yield ["shape", "dtype", "ceiling", "cuBLAS", "ours", "share", "by rule", "best config"]
    for dtype in METAL_TYPES:
        for shape in REFERENCE_SHAPES:
            times = _our_times(shape, dtype)
            best, by_rule = _best_rate(shape, dtype), shape.flops / next(iter(times.values()))
            rates = (ceiling(dtype), shape.flops / times["cuBLAS"], best)
            shares = (f"{rate / ceiling(dtype):.0%}" for rate in (best, by_rule))
            cells = (f"{rate / 1e12:.1f}" for rate in rates)
            yield [shape.label, _name(dtype), *cells, *shares, _best(times)]


def _against_peers(dtype: torch.dtype) -> Table:
    yield ["shape", "ours", "MLX", "tinygrad", "ratio", "by rule"]
    ratios = []
    for shape in REFERENCE_SHAPES:
        x, w = operands(*shape[1:], dtype)
        groups = [our_candidates(x, w), contenders.mlx(x, w), contenders.tinygrad(x, w)]
        entrants = {name: entrant for group in groups for name, entrant in group.items()}
        times = _race(f"{shape.label} {_name(dtype)} peers", entrants, x, w)
        best = [min(times[name] for name in group) for group in groups]
        ratios.append([min(best[1:]) / time for time in (best[0], next(iter(times.values())))])
        cells = (f"{time * 1e6:.1f}" for time in best)
        yield [shape.label, *cells, *(f"{ratio:.2f}x" for ratio in ratios[-1])]
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    yield ["geometric mean", "", "", "", *(f"{mean:.2f}x" for mean in means)]


def peers() -> Table:
    """Microseconds in float32, against MLX and tinygrad, each at its best"""
    yield from _against_peers(torch.float32)


def peers_in_16_bits() -> Table:
    """The same in float16, with every contender's products widened as MLX widens its own"""
    with widened_products():
        yield from _against_peers(torch.float16)


def unaligned() -> Table:
    """The rate with odd lines, over that with aligned ones: at best, and by rule"""
    yield ["layer", "orientation", "float32", "float16"]
    for label, (orientation, *sizes) in _UNALIGNED.items():
        cells = []
        for dtype in torch.float32, torch.float16:
            even = [sizes[0], *(size // 8 * 8 for size in sizes[1:])]
            odd_times, even_times = (
                _matmul_times(own, orientation, dtype) for own in (sizes, even)
            )
            work = math.prod(sizes) / math.prod(even)
            ratios = (work * pick(even_times) / pick(odd_times) for pick in (min, _first))
            cells.append(", ".join(f"{ratio:.2f}x" for ratio in ratios))
        yield [label, orientation, *cells]


def _first(times: Sequence[float]) -> float:
    return times[0]


def _matmul_times(sizes: Sequence[int], orientation: str, dtype: torch.dtype) -> list[float]:
    call = cases.gemm(*sizes, orientation, dtype)  # type: ignore[call-arg,arg-type]
    times = race(call, candidates(call.operator, *call.arguments))
    log[f"{sizes} {orientation} {_name(dtype)}"] = times
    return list(times.values())


def ragged() -> Table:
    """The rate on a ragged shape, over that on its aligned neighbour"""
    yield ["shape", *map(_name, METAL_TYPES)]
    for label, rounded in ("seq-1023", {"m": 1024}), ("vocab-32001", {"n": 32000}):
        odd = _SHAPES[label]
        even = odd._replace(label=f"{label} aligned", **rounded)
        ratios = (_best_rate(odd, dtype) / _best_rate(even, dtype) for dtype in METAL_TYPES)
        yield [label, *(f"{ratio:.2f}x" for ratio in ratios)]


def _decode_times(m: int, k: int, n: int, dtype: torch.dtype, orientation: str) -> Times:
    """For one call. Each contender goes through more weights than the cache holds."""
    x, w = operands(m, k, n, dtype)
    w = w if orientation == "NT" else w.T.contiguous().T
    copies = [w.clone() for _ in range(1 + int(_BYTES_PAST_THE_CACHE / w.nbytes))]
    first, *others = candidates("linear", x, w)
    entrants = {}
    for config in first, *(x for x in others if isinstance(x, GemmConfig) and x.tile_m <= 16):
        plan = ours(x, w, config=config)
        entrants[str(config)] = in_turn([plan.on_copies({w: copy}) for copy in copies])
    entrants["cuBLAS"] = in_turn([functools.partial(F.linear, x, copy) for copy in copies])
    times = _race(f"M={m} K={k} N={n} {orientation} {_name(dtype)}", entrants, x, w)
    return {name: time / len(copies) for name, time in times.items()}


def decode() -> Table:
    """A few rows, with the cache defeated: M=1 against cuBLAS, and more rows' time over M=1's"""
    more_rows = (2, 4, 8, 16)
    yield ["K x N", "weight", "TB/s", "to cuBLAS", "by rule", *(f"M={m}" for m in more_rows)]
    for dtype, orientation in (torch.half, "NT"), (torch.half, "NN"), (torch.float32, "NT"):
        for k, n in _LARGE_WEIGHTS:
            one, *more = (_decode_times(m, k, n, dtype, orientation) for m in (1, *more_rows))
            best = one[_best(one)]
            ratios = [one["cuBLAS"] / time for time in (best, next(iter(one.values())))]
            ratios += [times[_best(times)] / best for times in more]
            bandwidth = f"{k * n * dtype.itemsize / best / 1e12:.2f}"
            cells = (f"{ratio:.2f}x" for ratio in ratios)
            yield [f"{k} x {n}", f"{orientation} {_name(dtype)}", bandwidth, *cells]


def fusion() -> Table:
    """The time that bias, GELU and residual add to the plain GEMM, each with its best config"""
    yield ["shape", *map(_name, METAL_TYPES)]
    for shape in _LLAMA:
        yield [shape.label, *(f"{_cost_of_fusing(shape, dtype):+.1%}" for dtype in METAL_TYPES)]


def _cost_of_fusing(shape: Shape, dtype: torch.dtype) -> float:
    x, w = operands(*shape[1:], dtype)
    bias, residual = x.new_empty(shape.n).normal_(), x.new_empty(shape.m, shape.n).normal_()
    known = _our_times(shape, dtype)
    leaders = sorted(candidates("linear", x, w), key=lambda config: known[str(config)])[:6]
    plain: dict[str, Contender] = {str(config): ours(x, w, config=config) for config in leaders}
    fused: dict[str, Contender] = {
        f"{config} fused": ours(x, w, bias, residual, "gelu", config) for config in leaders
    }
    require_right(fused, F.gelu(x.double() @ w.double().T + bias + residual))
    times = log[f"{shape.label} {_name(dtype)} fused"] = time_all(plain | fused, rounds=15)
    return min(times[name] for name in fused) / min(times[name] for name in plain) - 1


if __name__ == "__main__":
    main(__doc__, reference, ragged, unaligned, fusion, decode, peers, peers_in_16_bits)
