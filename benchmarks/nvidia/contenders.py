"""Ways to compute x @ w.T on the GPU: ours and our peers', each under all of its settings."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from benchmarks.nvidia import wide_loads
from mps_ops.ops.operator import OPERATORS
from mps_ops.registry import candidates
from mps_ops.registry.family import Config
from mps_ops.runtime.integers import cdiv
from mps_ops.runtime.self_tests import compare
from mps_ops.sim.nvidia import CudaLaunch, CudaPlan, workers
from tools import mlx_gemm, peers

Contender = Callable[[], Tensor]

_MOST_OUTPUTS_TO_SPLIT = 2**21  # four times the most that MLX splits
# At most this many fragments for a simdgroup, down and across; then simdgroups, down and across.
_TINYGRAD_SHAPES = [
    (*fragments, *simdgroups)
    for fragments in ((2, 2), (4, 4), (5, 5), (8, 4), (4, 8))
    for simdgroups in ((1, 4), (2, 2))
]


def operands(m: int, k: int, n: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """For results of order 1."""
    x, w = torch.randn(m, k, device="cuda"), torch.randn(n, k, device="cuda") * k**-0.5
    return x.to(dtype), w.to(dtype)


def require_right(contenders: dict[str, Contender], expected: Tensor, allowance: int = 1) -> None:
    for name, contender in contenders.items():
        result = contender()
        if fault := compare(result, expected, allowance):
            raise AssertionError(f"{name}, for an output of {tuple(expected.shape)}: {fault}")
        result.fill_(torch.nan)


def ours(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str = "none",
    config: Config | None = None,
) -> CudaPlan:
    return CudaPlan(OPERATORS["linear"].plan, x, w, bias, residual, activation, config=config)


def our_candidates(x: Tensor, w: Tensor) -> dict[str, Contender]:
    """The rules' choice comes first."""
    return {str(config): ours(x, w, config=config) for config in candidates("linear", x, w)}


def in_turn(runs: Sequence[Contender]) -> Contender:
    """Runs the same work on copies of its operands, so that the cache holds none of them."""
    return lambda: [run() for run in runs][-1]


def _returning(out: Tensor, *launches: CudaLaunch) -> Contender:
    def run() -> Tensor:
        for launch in launches:
            launch()
        return out

    return run


def peer(launches: Sequence[peers.PeerLaunch], out: Tensor) -> Contender:
    bound = [
        CudaLaunch(source, "peer", arguments, groups, group_size, constants)
        for source, constants, arguments, groups, group_size in launches
    ]
    return _returning(out, *bound)


def mlx(x: Tensor, w: Tensor) -> dict[str, Contender]:
    """Steel in each tile and two orders; its split-K, where that may pay; and its GEMV."""
    (m, k), n = x.shape, len(w)
    contenders: dict[str, Contender] = {}

    def enter(name: str, widen: Callable[[str], str], *launches: peers.PeerLaunch) -> None:
        first, *others = launches
        if k * x.dtype.itemsize % 16 == 0:
            first = first._replace(source=widen(first.source))
        contenders[name] = peer([first, *others], out)

    out = x.new_full((m, n), torch.nan)  # shared, as require_right() blanks it again
    for tile, swizzle_log in itertools.product(mlx_gemm.TILES, (0, 2)):
        launch = mlx_gemm.steel(x, w, out, tile, swizzle_log)
        enter(f"steel ({tile}) swizzle{1 << swizzle_log}", wide_loads.in_steel, launch)
    for tile, splits in itertools.product(mlx_gemm.SPLIT_K_TILES, (2, 4, 8, 16, 32)):
        if m * n <= _MOST_OUTPUTS_TO_SPLIT and splits * tile.k <= k:
            launches = mlx_gemm.split_k(x, w, out, tile, splits)
            enter(f"steel ({tile}) split{splits}", wide_loads.in_steel, *launches)
    for shape in mlx_gemm.GEMV_TILES if m == 1 else ():
        enter(f"gemv {shape}", wide_loads.in_gemv, mlx_gemm.gemv(x, w, out, shape))
    return contenders


def tinygrad(x: Tensor, w: Tensor) -> dict[str, Contender]:
    """Its own search needs a Mac to time on, so we search a grid of its options instead."""
    (m, k), n = x.shape, len(w)
    settings = [None, *dict.fromkeys(_fitted(m, n, *shape) for shape in _TINYGRAD_SHAPES)]
    jobs = [workers().submit(_render_tinygrad, m, k, n, x.dtype, setting) for setting in settings]
    contenders = {}
    for setting, job in zip(settings, jobs, strict=True):
        if kernel := job.result():
            out = x.new_full((m, n), torch.nan)
            arguments = [{"x": x, "w": w, "out": out}[name] for name in kernel.buffers]
            launch = CudaLaunch(
                kernel.source, kernel.name, arguments, kernel.groups, kernel.group_size
            )
            contenders[f"tinygrad {setting or 'default'}"] = _returning(out, launch)
    return contenders


def _fitted(m: int, n: int, *limits: int) -> tuple[int, ...]:
    """tinygrad can only divide an axis evenly."""
    left = [cdiv(m, 8), cdiv(n, 8)]
    factors = []
    for index, limit in enumerate(limits):
        factors.append(
            max(factor for factor in range(1, limit + 1) if left[index % 2] % factor == 0)
        )
        left[index % 2] //= factors[-1]
    return tuple(factors)


def _render_tinygrad(
    m: int, k: int, n: int, dtype: torch.dtype, factors: tuple[int, ...] | None
) -> peers.TinygradKernel | None:
    import tinygrad
    from tinygrad.codegen.opt import KernelOptError, Opt, OptOps

    opts = None
    if factors is not None:
        kinds = itertools.product((OptOps.UPCAST, OptOps.LOCAL), (0, 1))
        splits = [Opt(*kind, by) for kind, by in zip(kinds, factors, strict=True) if by > 1]
        opts = (Opt(OptOps.TC, 0, (-1, 2, 1)), *splits)  # tensor cores, padding where needed
    element = getattr(tinygrad.dtypes, str(dtype).removeprefix("torch."))
    x, w = (tinygrad.Tensor.empty(rows, k, dtype=element, device="NULL") for rows in (m, n))
    names = {x.uop.buffer: "x", w.uop.buffer: "w"}
    try:
        with tinygrad.Context(DEV="NULL"):
            (kernel,) = peers.tinygrad_kernels((x @ w.T).contiguous(), opts)
    except KernelOptError:
        return None
    return kernel._replace(buffers=[names.get(buffer, "out") for buffer in kernel.buffers])
