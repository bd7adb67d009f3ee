"""Says how to launch MLX's quantized GEMV, for benchmarks."""

import re
import struct

from torch import Tensor

from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.families.quantized.formats import PackedWeight
from tools.peers import BATCH_HELPER, MLX_KERNELS, PeerLaunch, with_mlx

# These are of other kernels, and the translator does not know them.
_QUADGROUP_ATTRIBUTES = re.compile(r"\[\[\w*quadgroup\w*\]\]")


def qmv(input: Tensor, weight: PackedWeight, out: Tensor) -> PeerLaunch:
    """Takes its fast path, for which 512 must divide K, and 8 must divide N."""
    outputs, inputs = weight.shape
    settings = f"{METAL_TYPES[input.dtype]}, {weight.group_size}, {weight.bits}, false, false"
    kernel = f"affine_qmv_fast<{settings}>"
    instantiation = f'template [[host_name("peer")]] [[kernel]] decltype({kernel}) {kernel};'
    headers = "bf16.h", "complex.h", "steel/gemm/gemm.h", "quantized_utils.h", "quantized.h"
    includes = (f'#include "{MLX_KERNELS}/{header}"' for header in headers)
    sizes = (struct.pack("i", size) for size in (inputs, outputs))
    return PeerLaunch(
        _QUADGROUP_ATTRIBUTES.sub("", with_mlx(BATCH_HELPER, *includes, instantiation)),
        dict.fromkeys((200, 201, 202), 1),
        [*weight[:3], input, out, *sizes, *[None] * 8],
        (len(input), outputs // 8),
        (32, 2),
    )
