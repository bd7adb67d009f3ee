"""Says how to launch MLX's softmax on a contiguous matrix, for tests and benchmarks."""

import struct

from torch import Tensor

from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.runtime.integers import cdiv, round_up
from tools.peers import PeerLaunch, mlx_source

LONGEST_SINGLE_ROW = 4096


def softmax(input: Tensor, out: Tensor, threads: int | None = None) -> PeerLaunch:
    """With `threads`, a row is read twice in a loop. Without, each thread holds 4 elements."""
    rows, length = input.shape
    kernel = f"softmax_{'looped' if threads else 'single_row'}<{METAL_TYPES[input.dtype]}, float>"
    return PeerLaunch(
        mlx_source(kernel, "defines.h", "softmax.h"),
        {},
        [input, out, struct.pack("i", length)],
        (rows,),
        (threads or round_up(cdiv(length, 4), 32),),
    )
