"""Times `generate` as stock, optimized at 16 and 4 bits, and in mlx-lm, for `bench --model`."""

import contextlib
import gc
import importlib.util
import itertools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mps_ops.cli.language_models import Clock, Rates, loading, peak_bytes
from mps_ops.nn.conversion import revert
from mps_ops.nn.quantized import QuantizedLayer
from mps_ops.runtime.device import Device
from mps_ops.tuning.models import MODELS

PACKED = "4 bits", "as stored"


class Row(NamedTuple):
    way: str
    weights: str
    prompt_rate: float
    decoding_rate: float | None
    peak_bytes: int | None


def _lengths(device: Device) -> tuple[int, int]:
    """Returns the tokens of the prompt, and the new ones."""
    return (8, 4) if device.simulated else (512, 128)


@contextlib.contextmanager
def source_of(name: str, dtype: torch.dtype, device: Device) -> Iterator[str]:
    """One of our own models has random weights, which are saved for `load` and for mlx-lm."""
    if name not in MODELS:
        yield name
        return
    with tempfile.TemporaryDirectory() as folder:
        MODELS[name].example("cpu", dtype, small=device.simulated).model.save_pretrained(folder)
        yield folder


def our_models(source: str, dtype: torch.dtype) -> Iterator[tuple[str, Any]]:
    """Yields the model and its weights' name: dense, then at 4 bits; or only as it is stored."""
    for bits in None, 4:
        with loading() as hf:
            model = hf.load(source, bits=bits, dtype=dtype)
        is_packed = any(isinstance(layer, QuantizedLayer) for layer in model.modules())
        if is_packed and not bits:
            yield "as stored", model
            return
        yield "4 bits" if bits else str(dtype).removeprefix("torch."), model
        del model


def generate(model: Any, device: Device) -> Rates:
    prompt, new = _lengths(device)
    ids, clock = torch.arange(prompt, device="mps")[None] % model.config.vocab_size, Clock()
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, "streamer": clock}
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, **options)
    return clock.rates()


def measure(name: str, dtype: torch.dtype, device: Device) -> list[Row]:
    rows = []

    def add(way: str, weights: str, model: Any) -> None:
        generate(model, device)  # compiles, and warms up
        gc.collect()
        torch.mps.empty_cache()
        rates = generate(model, device)
        rows.append(Row(way, weights, *rates, None if device.simulated else peak_bytes(device)))

    with source_of(name, dtype, device) as source:
        for weights, model in our_models(source, dtype):
            add("mps_ops", weights, model)
            if weights not in PACKED:
                add("stock", weights, revert(model))
            del model
        if importlib.util.find_spec("mlx_lm"):
            try:
                rows += _on_mlx(source, dtype, device)
            except (ValueError, OSError, KeyError, TypeError) as error:
                print(f"mlx-lm cannot run this model: {error}"[:300], file=sys.stderr)
    return rows


def _on_mlx(source: str, dtype: torch.dtype, device: Device) -> Iterator[Row]:
    import mlx.core as mx
    import mlx.nn
    import mlx_lm.utils

    dtype_name, (prompt, new) = str(dtype).removeprefix("torch."), _lengths(device)
    is_local = Path(source).is_dir()
    model = mlx_lm.utils.load_model(Path(source))[0] if is_local else mlx_lm.load(source)[0]
    model.set_dtype(getattr(mx, dtype_name))
    steps = importlib.import_module("mlx_lm.generate").generate_step
    is_packed = any("scales" in layer for layer in model.modules())
    for weights in ["as stored"] if is_packed else [dtype_name, "4 bits"]:
        if weights == "4 bits":
            mlx.nn.quantize(model, bits=4, class_predicate=_suits_mlx)
        for _ in range(2):  # the first warms up
            mx.reset_peak_memory()
            clock = Clock()
            clock.put(torch.empty(prompt))
            for _ in itertools.islice(steps(mx.arange(prompt), model, max_tokens=new), new):
                clock.put(torch.empty(1))
        yield Row(
            "mlx-lm", weights, *clock.rates(), None if device.simulated else mx.get_peak_memory()
        )


def _suits_mlx(path: str, layer: Any) -> bool:
    return hasattr(layer, "to_quantized") and layer.weight.shape[-1] % 64 == 0


def print_table(rows: list[Row], device: Device) -> None:
    print("generate, with {} tokens in and {} out\n".format(*_lengths(device)))
    print(f"{'':11}{'weights':10}{'prompt tokens/s':>17}{'decoding tokens/s':>19}{'peak MB':>9}")
    for way, weights, prompt, decoding, peak in rows:
        memory = f"{peak / 1e6:.0f}" if peak else "-"
        print(f"{way:11}{weights:10}{prompt:17.1f}{decoding or 0:19.1f}{memory:>9}")
