"""Checks the normalisations' arguments. Programs match on ATen's phrases, so we keep them."""

from collections.abc import Sequence

import torch

from mps_ops.compiler.ir.nodes import Node
from mps_ops.families.activations import require_known_activation
from mps_ops.runtime.tensor_meta import TensorMeta

TensorLike = torch.Tensor | TensorMeta | Node


def check_trailing(
    label: str, input: TensorLike, normalized_shape: Sequence[int], **parameters: TensorLike | None
) -> None:
    wanted = tuple(normalized_shape)
    if not wanted:
        raise RuntimeError(f"{label}: Expected normalized_shape to be at least 1-dimensional")
    _check_parameters(label, input, wanted, parameters)
    if tuple(input.shape[-len(wanted) :]) != wanted:
        raise RuntimeError(
            f"{label}: Given normalized_shape={list(wanted)}, expected input with shape "
            f"[*, {', '.join(map(str, wanted))}], but got input of size {list(input.shape)}"
        )


def check_groups(
    input: TensorLike,
    groups: int,
    weight: TensorLike | None,
    bias: TensorLike | None,
    activation: str,
) -> None:
    require_known_activation("group_norm", activation)
    if len(input.shape) < 2:
        raise RuntimeError(
            "group_norm: Expected at least 2 dimensions for input tensor but received "
            f"{len(input.shape)}"
        )
    if groups < 1 or input.shape[1] % groups:
        raise RuntimeError(
            f"group_norm: Expected number of channels in input to be divisible by num_groups, but "
            f"got input of shape {list(input.shape)} and num_groups={groups}"
        )
    _check_parameters("group_norm", input, (input.shape[1],), {"weight": weight, "bias": bias})


def _check_parameters(
    label: str, input: TensorLike, shape: Sequence[int], parameters: dict[str, TensorLike | None]
) -> None:
    device = getattr(input, "device", None)  # A node has no device.
    if not input.dtype.is_floating_point:
        raise RuntimeError(f"{label}: expected a floating-point input, but got {input.dtype}")
    for name, tensor in parameters.items():
        if tensor is None:
            continue
        if tuple(tensor.shape) != tuple(shape):
            raise RuntimeError(
                f"{label}: Expected {name} to be of same shape as normalized_shape, or to have one "
                f"value for each channel: {list(shape)}; but it has shape {list(tensor.shape)}"
            )
        if tensor.dtype not in (input.dtype, torch.float32):
            raise RuntimeError(
                f"{label}: {name} must be float32 or of the input's dtype, {input.dtype}, "
                f"but it is {tensor.dtype}"
            )
        if (other_device := getattr(tensor, "device", None)) != device:
            raise RuntimeError(
                f"{label}: expected all tensors on the same device, but input is on "
                f"{device} and {name} is on {other_device}"
            )
