"""Timing on the GPU, and the ceiling that a translated kernel is held to."""

import functools
import statistics
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import torch

from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.sim.nvidia import CudaLaunch, this_gpu

Key = TypeVar("Key")
Work = Callable[[], object]

_SECONDS_OF_A_ROUND = 1e-3  # for each contender


def time_all(contenders: Mapping[Key, Work], rounds: int = 3) -> dict[Key, float]:
    """The median seconds a call. They take turns, each as a graph, which leaves out the host."""
    graphs = {}
    for key, work in contenders.items():
        work()
        once = _seconds(_graph(work, 1).replay)  # or a slow host would get too few repeats
        repeats = max(1, min(100, round(_SECONDS_OF_A_ROUND / once)))
        graph = _graph(work, repeats)
        graph.replay()
        graphs[key] = graph, repeats
    samples = [
        {key: _seconds(graph.replay) / repeats for key, (graph, repeats) in graphs.items()}
        for _ in range(rounds)
    ]
    return {key: statistics.median(sample[key] for sample in samples) for key in contenders}


def _graph(work: Work, repeats: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(capture_stream()):
        graph.capture_begin()
        for _ in range(repeats):
            work()
        graph.capture_end()
    return graph


@functools.cache
def capture_stream() -> torch.cuda.Stream:
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):  # cuBLAS cannot set itself up during a capture
        torch.ones(8, 8, device="cuda") @ torch.ones(8, 8, device="cuda")
    torch.cuda.synchronize()
    return stream


def _seconds(work: Work) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


@functools.cache
def copy_bandwidth() -> float:
    """The bytes a second that a large copy reads and writes, in the faster of two ways."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    ways = {0: lambda: target.copy_(source), 1: lambda: torch.mul(source, 1, out=target)}
    return 2 * source.nbytes / min(time_all(ways).values())


@functools.cache
def ceiling(dtype: torch.dtype) -> float:
    """FLOP/s of the best of several loops that only multiply."""
    text = Path(__file__).with_name("ceiling.metal").read_text()
    groups, threads, rounds = 16 * this_gpu().cores, 128, 2048
    values = torch.randn(1024, device="cuda").to(dtype)
    out = torch.empty(groups * threads, device="cuda")
    loops = {
        side: CudaLaunch(
            f"#define ELEMENT {METAL_TYPES[dtype]}\n#define SIDE {side}\n{text}",
            "ceiling",
            [values, out, struct.pack("I", rounds)],
            [groups],
            [threads],
        )
        for side in (2, 3, 4, 6)
    }
    products = groups * threads // 32 * rounds
    return max(2 * 8**3 * side**2 * products / time for side, time in time_all(loops).items())
