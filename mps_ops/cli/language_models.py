"""What the commands that run a transformers language model share."""

import argparse
import contextlib
import importlib
import resource
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from mps_ops.cli.machine import CannotRun
from mps_ops.runtime.device import Device


def positive(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a number from 1 on, not {text!r}")
    return int(text)


@contextlib.contextmanager
def loading() -> Iterator[Any]:
    """Gives mps_ops.hf, and turns what is wrong with a model's name or files into a message."""
    try:
        yield importlib.import_module("mps_ops.hf")
    except (ImportError, OSError, ValueError) as error:
        raise CannotRun(str(error)) from None


class Rates(NamedTuple):
    prompt: float  # tokens a second, up to the first new one
    decoding: float | None  # None if there was no second token


class Clock:
    """A streamer for `generate`, which hands it the prompt and then each token."""

    def __init__(self, other: Any = None) -> None:
        self._other, self._times = other, list[float]()
        self.prompt_length = 0

    def put(self, tokens: torch.Tensor) -> None:
        self._times.append(time.perf_counter())
        self.prompt_length = self.prompt_length or tokens.numel()
        if self._other:
            self._other.put(tokens)

    def end(self) -> None:
        if self._other:
            self._other.end()

    @property
    def new_tokens(self) -> int:
        return len(self._times) - 1

    def rates(self) -> Rates:
        """The first step after the prompt records the model, and is left out if others follow."""
        start, *tokens = self._times
        steady = tokens[1:] if len(tokens) > 2 else tokens
        decoding = (len(steady) - 1) / (steady[-1] - steady[0]) if len(steady) > 1 else None
        return Rates(self.prompt_length / (tokens[0] - start), decoding)


def peak_bytes(device: Device) -> int:
    """torch's allocator gives nothing back by itself. The simulator's memory is the process's."""
    if device.simulated:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return torch.mps.driver_allocated_memory()
