"""Run a small model on mps, and compare it with the CPU."""

import argparse
import copy

import torch
import torch.nn.functional as F

import mps_ops
from mps_ops.cli.machine import open_device

_TOLERANCE = 1e-4


class _Block(torch.nn.Module):
    """This is a transformer's feed-forward block."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = torch.nn.LayerNorm(width)
        self.up = torch.nn.Linear(width, 4 * width)
        self.down = torch.nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        branch: torch.Tensor = self.down(F.gelu(self.up(self.norm(x))))
        return x + branch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The demo takes no arguments."""


def run(options: argparse.Namespace) -> int:
    device = open_device()
    torch.manual_seed(0)
    original = torch.nn.Sequential(_Block(128), _Block(128), torch.nn.Linear(128, 10))
    tokens = torch.randn(2, 50, 128)
    model = mps_ops.convert(copy.deepcopy(original).to("mps"))

    with torch.inference_mode(), mps_ops.trace() as trace:
        logits = model(tokens.to("mps")).cpu()
        error = float((logits - original.double()(tokens.double())).abs().max())

    print(f"GPU: {device.describe()}")
    print(f"Model: two feed-forward blocks and a classifier, on input {tuple(tokens.shape)}\n")
    print(trace)
    print(f"\nLargest error against stock PyTorch on the CPU in float64: {error:.1e}")
    if not error < _TOLERANCE or trace.fallbacks:
        print("That is not as it should be. `mps-ops doctor` will say more.")
        return 1
    return 0
