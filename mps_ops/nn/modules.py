"""Defines layers that keep their torch.nn parent's name and state, but run our kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mps_ops import functional
from mps_ops.families.gemm import heuristics
from mps_ops.nn.weight_layout import WeightLayout
from mps_ops.ops import conv_entry
from mps_ops.ops.linear import layer_linear
from mps_ops.ops.operator import fast_call
from mps_ops.runtime import private_torch

_cautious_linear = fast_call(layer_linear)


def cautious_linear(input: Tensor, weight: Tensor, bias: Tensor | None, *sides: int) -> Tensor:
    """Leaves a large product to stock until it has been measured."""
    is_small = not heuristics.may_be_left_to_aten(min(sides))
    if is_small or torch.compiler.is_exporting():  # An exported program needs public ops.
        return functional.linear(input, weight, bias)
    return _cautious_linear(input, weight, bias, None, "none")


class Linear(torch.nn.Linear):
    """Runs torch.nn.Linear on our kernels."""

    __module__ = "mps_ops.nn"  # Pickles store this path, so it must not follow the file.

    def forward(self, input: Tensor) -> Tensor:
        return cautious_linear(input, self.weight, self.bias, self.in_features, self.out_features)


def _convolve(
    layer: torch.nn.Conv1d | torch.nn.Conv2d, input: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """Serves as _conv_forward, so that a user's patch of that method still takes effect."""
    padding = layer.padding
    if layer.padding_mode != "zeros":
        input = F.pad(input, private_torch.padding_for_pad(layer), mode=layer.padding_mode)
        padding = "valid"
    window = layer.stride, padding, layer.dilation, layer.groups
    return conv_entry.forward(
        len(layer.kernel_size), input, weight, bias, *window, prefer_aten_until_tuned=True
    )


class Conv1d(torch.nn.Conv1d):
    """Runs torch.nn.Conv1d on our kernels."""

    __module__ = "mps_ops.nn"
    _conv_forward = _convolve


class Conv2d(torch.nn.Conv2d, WeightLayout):
    """Runs torch.nn.Conv2d on our kernels."""

    __module__ = "mps_ops.nn"
    _conv_forward = _convolve


class ConvTranspose2d(torch.nn.ConvTranspose2d, WeightLayout):
    """Runs torch.nn.ConvTranspose2d on our kernels."""

    __module__ = "mps_ops.nn"

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros" or isinstance(self.padding, str):
            raise ValueError(
                "ConvTranspose2d pads only with a number of zeros, not with "
                f"padding={self.padding!r} and padding_mode={self.padding_mode!r}"
            )
        output_padding = private_torch.output_padding_for(self, input, output_size)
        window = self.stride, self.padding, output_padding, self.groups, self.dilation
        return conv_entry.transposed(
            input, self.weight, self.bias, *window, prefer_aten_until_tuned=True
        )


class LayerNorm(torch.nn.LayerNorm):
    """Runs torch.nn.LayerNorm on our kernels."""

    __module__ = "mps_ops.nn"

    def forward(self, input: Tensor) -> Tensor:
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(torch.nn.RMSNorm):
    """Runs torch.nn.RMSNorm on our kernels."""

    __module__ = "mps_ops.nn"

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(torch.nn.GroupNorm):
    """Runs torch.nn.GroupNorm on our kernels."""

    __module__ = "mps_ops.nn"

    def forward(self, input: Tensor) -> Tensor:
        return functional.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


REPLACEMENTS: dict[type[torch.nn.Module], type[torch.nn.Module]] = {
    torch.nn.Linear: Linear,
    torch.nn.Conv1d: Conv1d,
    torch.nn.Conv2d: Conv2d,
    torch.nn.ConvTranspose2d: ConvTranspose2d,
    torch.nn.LayerNorm: LayerNorm,
    torch.nn.RMSNorm: RMSNorm,
    torch.nn.GroupNorm: GroupNorm,
}
