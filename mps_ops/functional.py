"""The operators as typed functions, with torch's argument names and the extras keyword-only."""

from torch import Tensor

from mps_ops.ops.linear import linear as _linear
from mps_ops.ops.matmul import matmul as _matmul
from mps_ops.runtime.private_torch import fast_call as _fast_call

__all__ = ["linear", "matmul"]

_call_linear = _fast_call(_linear)
_call_matmul = _fast_call(_matmul)


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    activation: str = "none",
) -> Tensor:
    """activation(input @ weight.T + bias + residual), in one launch. The residual broadcasts.

    The activation is "none", "relu", "relu6", "gelu", "gelu_tanh", "silu", "sigmoid" or "tanh".
    """
    return _call_linear(input, weight, bias, residual, activation)


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """torch.matmul, with its batching and broadcasting."""
    return _call_matmul(input, other)
