"""Checks a call's operands, whether they are real, fake or planned tensors."""

from collections.abc import Sequence

import torch

from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.runtime.plan import Unsupported
from mps_ops.runtime.tensor_meta import TensorMeta

Operand = torch.Tensor | TensorMeta


def require_metal_type(dtype: torch.dtype) -> None:
    if dtype not in METAL_TYPES:
        raise Unsupported(f"we have no kernel for {dtype}")


def require_alike(label: str, **operands: Operand | None) -> None:
    """Raises unless the operands share a device and a dtype. On mps, integers raise too."""
    present = {name: operand for name, operand in operands.items() if operand is not None}
    (first_name, first), *others = present.items()
    for name, other in others:
        if other.device != first.device:
            raise RuntimeError(
                f"{label}: expected all tensors on the same device, but {first_name} is on "
                f"{first.device} and {name} is on {other.device}"
            )
        if other.dtype != first.dtype:
            raise RuntimeError(
                f"{label}: all tensors should be the same dtype, but {first_name} is "
                f"{first.dtype} and {name} is {other.dtype}"
            )
    if first.device.type == "mps" and not (first.dtype.is_floating_point or first.dtype.is_complex):
        raise RuntimeError(
            f"{label}: expected float32, float16 or bfloat16 tensors, but got {first.dtype}"
        )


def require_broadcast(
    label: str, name: str, addend: Operand | None, shape: Sequence[int], whose: str = "the output's"
) -> None:
    if addend is None:
        return
    pairs = zip(reversed(addend.shape), reversed(shape), strict=False)
    if len(addend.shape) > len(shape) or any(size != 1 and size != goal for size, goal in pairs):
        raise RuntimeError(
            f"{label}: {name} of shape {tuple(addend.shape)} does not broadcast to "
            f"{whose} shape {tuple(shape)}"
        )
