"""Times one layer on our kernels, on ATen and on MLX."""

import math
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from mps_ops.registry.family import Config, Problem
from mps_ops.tuning import timing
from mps_ops.tuning.runner import Runner

OURS = "mps_ops"
MLX = "MLX"


class Row(NamedTuple):
    shape: str
    m: int | None  # these three are None for a problem that is no GEMM
    k: int | None
    n: int | None
    dtype: str
    library: str
    config: str | None
    microseconds: float
    spread: float
    gflops: float
    gbps: float
    error: float | None  # None if it is not finite
    ratio: float
    fault: str | None


class _Entrant(NamedTuple):
    library: str
    contender: timing.Contender
    error: float
    fault: str | None


def compare(label: str, problem: Problem, max_configs: int | None) -> list[Row]:
    runner = Runner(problem)
    baseline, aten_result = runner.workload.baseline, runner.aten_result()

    def entrant(
        library: str, contender: timing.Contender, result: Tensor, config: Config | None = None
    ) -> _Entrant:
        fault = runner.fault_in(result, config)
        return _Entrant(library, contender, runner.error_in(result), fault)

    entrants = {baseline: entrant(baseline, runner.aten(), aten_result)}
    if on_mlx := _on_mlx(runner):
        entrants[MLX] = entrant(MLX, *on_mlx)
    for config in runner.candidates()[:max_configs]:
        if (result := runner.result_of(config)) is not None:
            entrants[str(config)] = entrant(OURS, runner.ours(config), result, config)

    timings = timing.race({name: entry.contender for name, entry in entrants.items()}, entrants)
    m, k, n = (getattr(problem, side, None) for side in "mkn")
    return [
        Row(
            label,
            m,
            k,
            n,
            str(problem.dtype).removeprefix("torch."),
            library,
            config=None if name == library else name,
            microseconds=1e6 * timings[name].seconds,
            spread=timings[name].spread,
            gflops=problem.flops / timings[name].seconds / 1e9,
            gbps=runner.bytes_for(aten_result) / timings[name].seconds / 1e9,
            error=error if math.isfinite(error) else None,
            ratio=timings[baseline].seconds / timings[name].seconds,
            fault=fault,
        )
        for name, (library, _, error, fault) in entrants.items()
    ]


def _on_mlx(runner: Runner) -> tuple[timing.Contender, Tensor] | None:
    try:
        import mlx.core as mx
    except ImportError:
        return None
    dtype = runner.problem.dtype
    element = getattr(mx, str(dtype).removeprefix("torch."))

    def array(tensor: Tensor) -> Any:
        made = mx.array(tensor.float().contiguous().numpy()).astype(element)
        mx.eval(made)
        return made

    call = runner.workload.on_mlx(mx, array)
    if call is None:
        return None
    result = torch.from_numpy(numpy.array(call().astype(mx.float32))).to(dtype)
    return lambda repeats: mx.eval([call() for _ in range(repeats)]), result
