"""Says how to launch MLX's quantized GEMV, for benchmarks."""

import re
import struct

from torch import Tensor

from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.families.quantized.formats import PackedWeight
from tools.peers import STEEL_HEADERS, PeerLaunch, mlx_source

# These are of other kernels, and the translator does not know them.
_QUADGROUP_ATTRIBUTES = re.compile(r"\[\[\w*quadgroup\w*\]\]")


def qmv(input: Tensor, weight: PackedWeight, out: Tensor) -> PeerLaunch:
    """Takes its fast path, for which 512 must divide K, and 8 must divide N."""
    outputs, inputs = weight.shape
    settings = f"{METAL_TYPES[input.dtype]}, {weight.group_size}, {weight.bits}, false, false"
    kernel = f"affine_qmv_fast<{settings}>"
    source = mlx_source(kernel, *STEEL_HEADERS, "quantized_utils.h", "quantized.h")
    sizes = (struct.pack("i", size) for size in (inputs, outputs))
    return PeerLaunch(
        _QUADGROUP_ATTRIBUTES.sub("", source),
        dict.fromkeys((200, 201, 202), 1),
        [*weight[:3], input, out, *sizes, *[None] * 8],
        (len(input), outputs // 8),
        (32, 2),
    )
