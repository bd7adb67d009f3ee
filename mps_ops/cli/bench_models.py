"""Times a whole model unchanged, converted and compiled, for `mps-ops bench --model`."""

import argparse
import gc
import importlib.util
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mps_ops.cli import bench_decoding, bench_training
from mps_ops.cli.machine import CannotRun, open_device, versions
from mps_ops.frontend.backend import compile_graph
from mps_ops.nn.conversion import convert, revert
from mps_ops.registry.family import Problem
from mps_ops.runtime.device import Device
from mps_ops.tuning.models import MODELS, Model, error_of, plain_name
from mps_ops.tuning.tuner import recording_problems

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


def add_argument(parser: argparse.ArgumentParser, help: str) -> None:
    names = ", ".join(MODELS)
    help = f"{help}: {names}, with random weights; or a language model's Hub name or folder"
    parser.add_argument("--model", type=_model_name, metavar="NAME", help=help)
    parser.add_argument("--train", action="store_true", help="take a training step of that model")


def is_asked_for(options: argparse.Namespace) -> bool:
    if options.train and not options.model:
        raise CannotRun("--train needs --model.")
    return bool(options.model)


def _model_name(text: str) -> str:
    if name := next((name for name in MODELS if plain_name(name) == plain_name(text)), None):
        return name
    if "/" not in text and not Path(text).exists():
        raise argparse.ArgumentTypeError(
            f"expected one of {', '.join(MODELS)}, a folder, or a Hub name such as "
            f"openai-community/gpt2; not {text!r}"
        )
    return text


def open_for(options: argparse.Namespace) -> tuple[Model | None, Device]:
    """Returns the model if it is one of our own, and the device."""
    model = MODELS.get(options.model)
    library = model.library if model else "transformers"
    if options.shapes or getattr(options, "chart", None):
        raise CannotRun("--model takes no layers and no --chart.")
    if importlib.util.find_spec(library) is None:
        raise CannotRun(f"--model {options.model} needs {library}: run `pip install {library}`.")
    device = open_device()
    if device.simulated:
        size = "the model is tiny" if model else "the text is short"
        print(
            f"The GPU is simulated, so {size}, and its times say nothing about any Mac.",
            file=sys.stderr,
        )
    return model, device


def run(options: argparse.Namespace) -> int:
    model, device = open_for(options)
    title, unit = (model.title, model.unit) if model else (options.model, "tokens")
    about = {"versions": versions(), "device": asdict(device), "model": title, "unit": unit}
    if options.train:
        return _run_training(options, device, about | {"model": title.partition(", prefill")[0]})
    rows, decoding = list[Row](), []
    for name in _dtypes(options):
        rows += _measure(model, name, device) if model else []
        if model is None or model.unit == "tokens":
            decoding += bench_decoding.measure(options.model, getattr(torch, name), device)
    if options.json:
        tables = {
            "results": [row._asdict() for row in rows],
            "decoding": [row._asdict() for row in decoding],
        }
        print(json.dumps(about | tables, indent=2))
    else:
        print(f"GPU: {device.describe()}; torch {versions()['torch']}\n{title}\n")
        if rows:
            _print_table(rows, unit)
        if decoding:
            print(end="\n" * bool(rows))
            bench_decoding.print_table(decoding, device)
    return int(any(row.is_wrong for row in rows))


def _dtypes(options: argparse.Namespace) -> list[str]:
    return options.dtype or ["bfloat16" if options.train else "float16"]


def _run_training(options: argparse.Namespace, device: Device, about: dict[str, Any]) -> int:
    dtypes = (getattr(torch, name) for name in _dtypes(options))
    rows = (row for own in dtypes for row in bench_training.measure(options.model, own, device))
    if options.json:
        print(json.dumps(about | {"training": [row._asdict() for row in rows]}, indent=2))
    else:
        print(f"GPU: {device.describe()}; torch {versions()['torch']}\n{about['model']}\n")
        bench_training.print_table(rows, options.model, device)
    return 0


def problems(options: argparse.Namespace) -> list[Problem]:
    """Runs once all that `run` times on our kernels, and returns the problems in that."""
    model, device = open_for(options)
    with recording_problems() as found, torch.set_grad_enabled(options.train):
        for dtype in (getattr(torch, name) for name in _dtypes(options)):
            if options.train:
                for way in bench_training.ways(options.model, dtype, device):
                    if way.name != "stock":
                        way.stepper()()
                continue
            if model:
                network, inputs = model.example("mps", dtype, small=device.simulated)
                for _, function in itertools.islice(_ways(network), 1, None):
                    function(**inputs)
                del network, function
            if model is None or model.unit == "tokens":
                with bench_decoding.source_of(options.model, dtype, device) as source:
                    for _, own in bench_decoding.our_models(source, dtype):
                        bench_decoding.generate(own, device)
    return found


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
