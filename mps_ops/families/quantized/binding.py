"""The host's side of kernels/quantized/decoder.h: its macros and its buffers."""

import math

import torch

from mps_ops.codegen.operations import STORED_AS
from mps_ops.families.gemm.problem import VECTOR_BYTES
from mps_ops.families.loops.copy import dense_and_aligned
from mps_ops.families.quantized.formats import MODES, Format, PackedWeight
from mps_ops.runtime.plan import INDEX_LIMIT, Plan, Unsupported

_LOAD_BYTES = {"packed": VECTOR_BYTES, "block_scales": 4}  # the others are read one by one


def name_of(format: Format) -> str:
    return f"{format}_{STORED_AS[format.scale_dtype]}".replace(" ", "_")


def decoder_macros(format: Format) -> dict[str, str | int]:
    return {
        MODES[format.mode].decoder: True,
        "BITS": format.bits,
        "GROUP_SIZE": format.group_size,
        "SCALE": STORED_AS[format.scale_dtype],
        "NESTED": format.is_nested,
    }


def require_decodable(weight: PackedWeight) -> None:
    if weight.scales.dtype not in STORED_AS:
        raise Unsupported(f"we have no kernel for scales in {weight.scales.dtype}")
    if not 0 < math.prod(weight.shape) < INDEX_LIMIT:
        raise Unsupported(
            f"a weight of shape {weight.shape} is empty, or has 2^31 elements or more"
        )


def readable(plan: Plan, weight: PackedWeight) -> PackedWeight:
    """Copies each part that is not dense and aligned, as the decoders need."""
    parts = weight.parts | {"packed": weight.packed._replace(dtype=torch.int32)}
    return weight.with_parts(
        dense_and_aligned(plan, part, _LOAD_BYTES.get(name, 1)) for name, part in parts.items()
    )
