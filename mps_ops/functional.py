"""The operators as typed functions, with torch's argument names and the extras keyword-only."""

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from mps_ops.ops.linear import linear as _linear
from mps_ops.runtime import private_torch as _private_torch

__all__ = ["linear"]

_bare_linear = _private_torch.bare_call(_linear)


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
    out: Tensor
    if is_grad_enabled() or is_compiling() or _private_torch.transform_is_active():
        out = _linear(input, weight, bias, residual, activation)
    else:
        with _private_torch.below_autograd():  # no derivative can be wanted: skip that kernel
            out = _bare_linear(input, weight, bias, residual, activation)
    return out
