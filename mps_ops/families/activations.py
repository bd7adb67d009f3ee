"""The fusable activations, in ATen. kernels/activations.h has them in Metal."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Pointwise = Callable[[Tensor], Tensor]


class Activation(NamedTuple):
    metal_name: str
    apply: Pointwise
    slope: Pointwise  # a boolean one is a mask, and can be read off the output too
    curvature: Pointwise
    needs_preactivation: bool = True


def _density(x: Tensor) -> Tensor:
    return torch.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


def _sigmoid_slope(x: Tensor) -> Tensor:
    return torch.sigmoid(x) * torch.sigmoid(-x)


def _sigmoid_curvature(x: Tensor) -> Tensor:
    return _sigmoid_slope(x) * -torch.tanh(x / 2)


def _gate(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """gelu_tanh(x) is x * sigmoid(gate(x)). This is the gate, and its two derivatives."""
    linear = 2 * math.sqrt(2 / math.pi)
    cubic = 0.044715 * linear
    x = x.clamp(-30, 30)  # saturated from here; keeps the cube finite
    return x * (linear + cubic * x * x), linear + 3 * cubic * x * x, 6 * cubic * x


def _gelu_tanh_slope(x: Tensor) -> Tensor:
    gate, slope, _ = _gate(x)
    return torch.sigmoid(gate) + x * _sigmoid_slope(gate) * slope


def _gelu_tanh_curvature(x: Tensor) -> Tensor:
    gate, slope, bend = _gate(x)
    return _sigmoid_slope(gate) * (2 * slope + x * bend) + x * _sigmoid_curvature(gate) * slope**2


ACTIVATIONS = {
    "none": Activation("Identity", lambda x: x, torch.ones_like, torch.zeros_like, False),
    "relu": Activation("Relu", F.relu, lambda x: ~(x <= 0), torch.zeros_like, False),
    "relu6": Activation(
        "Relu6", F.relu6, lambda x: ~((x <= 0) | (x >= 6)), torch.zeros_like, False
    ),
    "gelu": Activation(
        "Gelu",
        F.gelu,
        lambda x: 0.5 * torch.erfc(-x / math.sqrt(2)) + x * _density(x),
        lambda x: 2 * _density(x) - x * (x * _density(x)),
    ),
    "gelu_tanh": Activation(
        "GeluTanh",
        functools.partial(F.gelu, approximate="tanh"),
        _gelu_tanh_slope,
        _gelu_tanh_curvature,
    ),
    "silu": Activation(
        "Silu",
        F.silu,
        lambda x: torch.sigmoid(x) + x * _sigmoid_slope(x),
        lambda x: 2 * _sigmoid_slope(x) + x * _sigmoid_curvature(x),
    ),
    "sigmoid": Activation("Sigmoid", torch.sigmoid, _sigmoid_slope, _sigmoid_curvature),
    "tanh": Activation(
        "Tanh",
        torch.tanh,
        lambda x: 4 * _sigmoid_slope(2 * x),
        lambda x: 8 * _sigmoid_curvature(2 * x),
    ),
}


def require_known_activation(label: str, name: str) -> None:
    if name not in ACTIVATIONS:
        known = ", ".join(ACTIVATIONS)
        raise ValueError(f"{label}: unknown activation {name!r}; expected one of {known}")
