"""Times a whole model unchanged, converted and compiled, for `mps-ops bench --model`."""

import argparse
import gc
import importlib.util
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

import torch

from mps_ops.cli.machine import CannotRun, open_device, versions
from mps_ops.frontend.backend import compile_graph
from mps_ops.nn.conversion import convert, revert
from mps_ops.runtime.device import Device
from mps_ops.tuning.models import MODELS, Model, error_of

_ROUNDS = 5
_LARGEST_ERROR = {torch.float32: 1e-3, torch.float16: 0.1, torch.bfloat16: 0.5}  # ATen rounds too


class Row(NamedTuple):
    dtype: str
    way: str
    seconds: float  # a step
    rate: float | None  # tokens or images a second
    ratio: float
    peak_bytes: int | None
    error: float
    is_wrong: bool


def run(options: argparse.Namespace) -> int:
    model = MODELS[options.model]
    if options.shapes or options.chart:
        raise CannotRun("--model takes no layers and no --chart.")
    if importlib.util.find_spec(model.library) is None:
        raise CannotRun(
            f"--model {options.model} needs {model.library}: run `pip install {model.library}`."
        )
    device = open_device()
    if device.simulated:
        print(
            "The GPU is simulated, so the model is tiny, and its times say nothing about any Mac.",
            file=sys.stderr,
        )
    rows = [row for name in options.dtype or ["float16"] for row in _measure(model, name, device)]
    if options.json:
        about = {
            "versions": versions(),
            "device": asdict(device),
            "model": model.title,
            "unit": model.unit,
        }
        print(json.dumps({**about, "results": [row._asdict() for row in rows]}, indent=2))
    else:
        print(f"GPU: {device.describe()}; torch {versions()['torch']}\n{model.title}\n")
        _print_table(rows, model.unit)
    return int(any(row.is_wrong for row in rows))


def _ways(network: torch.nn.Module) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Yields each way to run the model. They share it, so peak memory counts its weights once."""

    def compiled() -> Callable[..., Any]:
        torch.compiler.reset()
        return torch.compile(network, backend=compile_graph)

    yield "stock", network
    yield "converted", convert(network, channels_last=True)
    revert(network)
    yield "compiled", compiled()
    convert(network, channels_last=True)
    yield "both", compiled()


@torch.no_grad()
def _measure(model: Model, dtype_name: str, device: Device) -> list[Row]:
    dtype = getattr(torch, dtype_name)
    network, inputs = model.example("mps", dtype, small=device.simulated)
    items = next(iter(inputs.values()))
    count = {"tokens": items.numel(), "images": len(items), None: 0}[model.unit]
    rows: list[Row] = []
    for way, function in _ways(network):
        result = function(**inputs)[0].cpu()  # compiles, and warms up
        if way == "stock":
            expected = result
        gc.collect()
        torch.mps.empty_cache()
        seconds = statistics.median(_seconds_for_a_step(function, inputs) for _ in range(_ROUNDS))
        # torch's allocator gives nothing back by itself, so this is its high-water mark.
        peak = None if device.simulated else torch.mps.driver_allocated_memory()
        ratio, error = rows[0].seconds / seconds if rows else 1.0, error_of(result, expected)
        is_wrong = not error <= _LARGEST_ERROR[dtype]
        rows.append(
            Row(dtype_name, way, seconds, count / seconds or None, ratio, peak, error, is_wrong)
        )
    return rows


def _seconds_for_a_step(function: Callable[..., Any], inputs: dict[str, Any]) -> float:
    start = time.perf_counter()
    function(**inputs)[0].as_strided((1,), (1,)).cpu()  # waits for the GPU, through torch's queue
    return time.perf_counter() - start


def _print_table(rows: list[Row], unit: str | None) -> None:
    rate_title = f"{unit}/s" if unit else ""
    print(
        f"{'':11}{'dtype':10}{'s a step':>10}{rate_title:>11}{'ratio':>8}{'peak MB':>9}{'error':>9}"
    )
    for row in rows:
        rate = f"{row.rate:.1f}" if row.rate else ""
        peak = f"{row.peak_bytes / 1e6:.0f}" if row.peak_bytes else "-"
        print(
            f"{row.way:11}{row.dtype:10}{row.seconds:10.4f}{rate:>11}{row.ratio:7.2f}x{peak:>9}{row.error:9.1e}"
            + "  WRONG" * row.is_wrong
        )
    print("\nratio: stock's time over this one's. error: against stock, as a share of its norm.")
