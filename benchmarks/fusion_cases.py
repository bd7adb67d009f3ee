"""What the fusion benchmarks time. Each has an operand of 128 MB or more in float16."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_ROWS, _WIDTH = 16384, 4096
_TOKENS = _ROWS, _WIDTH
_IMAGES = 52, 320, 64, 64  # as in Stable Diffusion's UNet


class Case(NamedTuple):
    function: Callable[..., Any]
    shapes: list[tuple[int, ...]]
    trained: int  # the first so many operands need gradients
    channels_last: bool = False

    def operands(self, device: str) -> list[Tensor]:
        made = [torch.randn(shape, device=device, dtype=torch.float16) for shape in self.shapes]
        if self.channels_last:
            made[0] = made[0].contiguous(memory_format=torch.channels_last)
        return made


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias)


def ten_ops(x: Tensor, y: Tensor) -> Tensor:
    mixed = torch.sigmoid(x * 1.5 + y) * x
    return torch.where(mixed > 0.25, mixed, mixed * y).clamp(-2, 2).abs() - 0.5


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def residual_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return F.rms_norm(total, weight.shape, weight, 1e-6), total


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def group_norm_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, 32, weight, bias))


def scale_shift_relu(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.relu(x * scale + shift)


CASES = {
    "SwiGLU": Case(swiglu, [_TOKENS, _TOKENS], 2),
    "bias-GELU": Case(bias_gelu, [_TOKENS, (_WIDTH,)], 2),
    "ten ops": Case(ten_ops, [_TOKENS, _TOKENS], 2),
    "rotary": Case(rotary, [(8, 32, 2048, 128), (2048, 128), (2048, 128)], 1),
    "scale, shift, ReLU in BHWC": Case(
        scale_shift_relu, [_IMAGES, (320, 1, 1), (320, 1, 1)], 3, True
    ),
    "softmax": Case(softmax, [_TOKENS], 1),
    "residual + RMSNorm": Case(residual_rms_norm, [_TOKENS, _TOKENS, (_WIDTH,)], 3),
    "LayerNorm": Case(layer_norm, [_TOKENS, (_WIDTH,), (_WIDTH,)], 3),
    "GroupNorm + SiLU in NCHW": Case(group_norm_silu, [_IMAGES, (320,), (320,)], 3),
    "GroupNorm + SiLU in BHWC": Case(group_norm_silu, [_IMAGES, (320,), (320,)], 3, True),
}
