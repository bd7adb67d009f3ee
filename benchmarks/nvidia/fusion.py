"""Fused kernels beside the device's copy, and beside torch.compile. In float16."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor

import mps_ops
from benchmarks.fusion_cases import CASES, Case
from benchmarks.nvidia import tables, wide_loads
from benchmarks.nvidia.contenders import peer, require_right
from benchmarks.nvidia.timing import Work, capture_stream, copy_bandwidth, time_all
from mps_ops.compiler.scheduling.schedule import retargeted
from mps_ops.compiler.trees import leaves
from mps_ops.sim.nvidia import CudaGroups
from tools import mlx_softmax

_TOLERANCE = 1e-3  # of the error's norm: float16 rounds by 3e-4


def _passes(
    function: Callable[..., Any], case: Case, operands: Sequence[Tensor], seeds: Sequence[Tensor]
) -> tuple[Work, Work]:
    """Inference; and the backward half of a training step."""
    trained = [
        tensor.detach().requires_grad_(index < case.trained)
        for index, tensor in enumerate(operands)
    ]
    outputs = leaves(Tensor, function(*trained))
    backward = functools.partial(
        torch.autograd.grad, outputs, trained[: case.trained], seeds, retain_graph=True
    )
    return functools.partial(torch.no_grad()(function), *operands), backward


def _require_right(
    name: str, ours: Sequence[Work], exact: Sequence[Work], eager: Sequence[Work]
) -> None:
    """Before a step that jumps we round as eager does, so there eager's result is the right one."""
    for works in zip(ours, exact, eager, strict=True):
        for got, *wanted in zip(*(leaves(Tensor, work()) for work in works), strict=True):
            error = min(float((got.double() - x).norm() / x.double().norm()) for x in wanted)
            assert error < _TOLERANCE, f"{name}: the error is {error:.1e}"


def _measure(name: str, case: Case) -> tuple[dict[str, float], int]:
    operands = case.operands("cuda")
    outputs = leaves(Tensor, case.function(*operands))
    seeds = [torch.randn_like(operands[0]) for _ in outputs]
    ours = _passes(mps_ops.fuse(case.function), case, operands, seeds)
    precise = ([tensor.double() for tensor in tensors] for tensors in (operands, seeds))
    eager = _passes(case.function, case, operands, seeds)
    _require_right(name, ours, _passes(case.function, case, *precise), eager)
    del eager
    torch.compiler.reset()
    theirs = _passes(torch.compile(case.function, dynamic=False), case, operands, seeds)
    contenders = dict(
        zip(("ours", "ours back", "theirs", "theirs back"), (*ours, *theirs), strict=True)
    )
    return time_all(contenders), sum(tensor.nbytes for tensor in (*operands, *outputs))


def fusion() -> tables.Table:
    """Microseconds, the share of a copy's bandwidth, and speeds over torch.compile's."""
    yield ["Work", "Time", "Share", "Forward", "Time backward", "Backward"]
    torch._functorch.config.donated_buffer = False  # so that backward can run again
    ratios = []
    # Backward runs on the stream of its forward, and that must be the one that is captured.
    with retargeted("cuda", CudaGroups()), torch.cuda.stream(capture_stream()):
        for name, case in CASES.items():
            times, moved = _measure(name, case)
            tables.log[name] = times
            ratios.append(
                (times["theirs"] / times["ours"], times["theirs back"] / times["ours back"])
            )
            forward = [
                f"{1e6 * times['ours']:.1f}",
                f"{moved / copy_bandwidth() / times['ours']:.0%}",
                f"{ratios[-1][0]:.2f}x",
            ]
            yield [name, *forward, f"{1e6 * times['ours back']:.1f}", f"{ratios[-1][1]:.2f}x"]
    forwards, backwards = (
        statistics.geometric_mean(column) for column in zip(*ratios, strict=True)
    )
    yield ["geometric mean", "", "", f"{forwards:.2f}x", "", f"{backwards:.2f}x"]


def softmax() -> tables.Table:
    """Microseconds for 128 MB of rows, against MLX's softmax at its best"""
    yield ["Row", "Ours", "MLX", "Ratio"]
    for length in 128, 1024, 4096, 32768:
        x = torch.randn(2**26 // length, length, device="cuda", dtype=torch.half) * 4
        out, entrants = torch.full_like(x, torch.nan), {}
        for threads in [None] * (length <= mlx_softmax.LONGEST_SINGLE_ROW) + [1024]:
            launch = mlx_softmax.softmax(x, out, threads)
            wide = launch._replace(source=wide_loads.in_softmax(launch.source))
            entrants[f"MLX {threads}"] = peer([wide], out)
        with retargeted("cuda", CudaGroups()):
            entrants["ours"] = functools.partial(mps_ops.fuse(CASES["softmax"].function), x)
            require_right(entrants, x.double().softmax(-1))
            times = tables.log[f"softmax {length}"] = time_all(entrants)
        ours, theirs = times["ours"], min(times[name] for name in times if name != "ours")
        yield [str(length), f"{1e6 * ours:.1f}", f"{1e6 * theirs:.1f}", f"{theirs / ours:.2f}x"]


if __name__ == "__main__":
    tables.main(__doc__, fusion, softmax)
