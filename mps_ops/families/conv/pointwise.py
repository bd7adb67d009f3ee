"""Plans a 1 x 1 convolution as a plain GEMM, in either layout and with no copy."""

from typing import Any

from mps_ops.families.axes import merged
from mps_ops.families.conv.geometry import Conv
from mps_ops.families.conv.problem import ConvPass
from mps_ops.families.gemm.geometry import Gemm
from mps_ops.runtime.tensor_meta import TensorMeta


def as_gemm(conv: Conv) -> Gemm | None:
    """Returns the convolution as a GEMM, or None if its window or its strides forbid that."""
    if not conv.shape.is_pointwise:
        return None
    if conv.role is ConvPass.WEIGHT_GRAD:
        source, grad, out = merged(conv.source, 0, 3), merged(conv.other, 0, 3), _matrix(conv.out)
        return source and grad and Gemm.of(grad.transposed(), source, out)

    weight = _matrix(conv.other)
    weight = weight.transposed() if conv.role is ConvPass.FORWARD else weight
    if conv.out.strides[3] == 1:
        return Gemm.of(conv.source, weight, conv.out, fused=conv.epilogue)

    # The output's pixels are adjacent, so they are the columns.
    views = conv.epilogue.views if conv.epilogue else ()
    if any(_planes(image) is None for image in (conv.source, conv.out, *views)):
        return None
    epilogue = conv.epilogue and conv.epilogue.rearranged(_planes)
    return Gemm.of(weight.transposed(), _planes(conv.source), _planes(conv.out), fused=epilogue)


def _planes(image: TensorMeta) -> Any:
    """Returns the image as (batch, channels, pixels), or None if its pixels do not merge."""
    return merged(image.permuted(0, 3, 1, 2), 2, 4)


def _matrix(weight: TensorMeta) -> TensorMeta:
    return weight.permuted(0, 3)
