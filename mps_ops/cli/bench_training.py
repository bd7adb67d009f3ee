"""Times a training step as stock and on our kernels, for `bench --model NAME --train`."""

import gc
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mps_ops.cli import bench_decoding
from mps_ops.cli.language_models import peak_bytes
from mps_ops.cli.machine import CannotRun
from mps_ops.frontend.backend import compile_graph
from mps_ops.nn.conversion import convert, revert
from mps_ops.runtime.device import Device
from mps_ops.tuning.models import MODELS, with_lora

_ROUNDS = 3


class Row(NamedTuple):
    way: str
    weights: str
    seconds: float  # a step
    peak_bytes: int | None
    loss: float


class _Way(NamedTuple):
    name: str
    weights: str
    model: Any
    loss: Callable[[], Tensor]

    def stepper(self) -> Callable[[], float]:
        """Its step does both passes and AdamW's work, but changes nothing. It waits for the GPU."""
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=0)

        def step() -> float:
            loss = self.loss()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        return step


def _tokens(device: Device) -> int:
    return 16 if device.simulated else 512


def ways(name: str, dtype: torch.dtype, device: Device) -> Iterator[_Way]:
    """Ours comes first, so that a Mac with too little memory for stock's step still shows it."""
    if name in MODELS and MODELS[name].unit != "tokens":
        return _ways_for_images(name, dtype, device)
    if importlib.util.find_spec("peft") is None:
        raise CannotRun("--train needs peft for a language model: run `pip install peft`.")
    return _ways_for_tokens(name, dtype, device)


def _ways_for_tokens(name: str, dtype: torch.dtype, device: Device) -> Iterator[_Way]:
    with bench_decoding.source_of(name, dtype, device) as source:
        for weights, base in bench_decoding.our_models(source, dtype):
            ids = torch.arange(_tokens(device), device="mps")[None] % base.config.vocab_size
            model = with_lora(base).train()
            for module in model.modules():
                if isinstance(module, torch.nn.Dropout):  # so that the losses can be compared
                    module.p = 0.0

            def loss(model: Any = model, ids: Tensor = ids) -> Any:
                return model(input_ids=ids, labels=ids, use_cache=False).loss

            yield _Way("mps_ops", weights, model, loss)
            if weights not in bench_decoding.PACKED:
                yield _Way("stock", weights, revert(model), loss)
            del model, base, loss


def _ways_for_images(name: str, dtype: torch.dtype, device: Device) -> Iterator[_Way]:
    """The weights are float32, under autocast."""
    model, inputs = MODELS[name].example("mps", torch.float32, small=device.simulated)
    weights = "float32" if dtype == torch.float32 else "autocast"

    def loss_of(forward: Any) -> Callable[[], Any]:
        def loss() -> Any:
            with torch.autocast("mps", dtype, enabled=dtype != torch.float32):
                return forward(**inputs)[0].float().square().mean()

        return loss

    convert(model.train(), channels_last=True)
    yield _Way("mps_ops", weights, model, loss_of(torch.compile(model, backend=compile_graph)))
    yield _Way("stock", weights, revert(model), loss_of(model))


def measure(name: str, dtype: torch.dtype, device: Device) -> Iterator[Row]:
    for way in ways(name, dtype, device):
        step = way.stepper()
        step()  # compiles, and warms up
        gc.collect()
        torch.mps.empty_cache()
        times = []
        for _ in range(_ROUNDS):
            start, loss = time.perf_counter(), step()
            times.append(time.perf_counter() - start)
        peak = None if device.simulated else peak_bytes(device)
        yield Row(way.name, way.weights, statistics.median(times), peak, loss)
        del way, step


def print_table(rows: Iterator[Row], name: str, device: Device) -> None:
    """Prints each row as it comes."""
    is_lora = name not in MODELS or MODELS[name].unit == "tokens"
    print(
        "a training step"
        + f", with LoRA on all linear layers and {_tokens(device)} tokens" * is_lora
    )
    print(f"\n{'':11}{'weights':10}{'s a step':>10}{'peak MB':>9}{'loss':>10}")
    for way, weights, seconds, peak, loss in rows:
        memory = f"{peak / 1e6:.0f}" if peak else "-"
        print(f"{way:11}{weights:10}{seconds:10.4f}{memory:>9}{loss:10.4f}", flush=True)
