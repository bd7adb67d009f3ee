"""Reads other libraries' packed weights into our layout, without loss.

Their blocks mix scales with codes, and are aligned to as little as 2 bytes. We put the codes in one
order, apart from the scales, so that every kernel can read them 16 bytes at a time.
"""

import json
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from mps_ops.families.quantized.formats import LEVELS, RUN, Format, PackedWeight
from mps_ops.families.quantized.reference import dequantize, pack

_STATE_PREFIX = "weight.quant_state.bitsandbytes__"
_WEIGHTS_AT_ONCE = 2**24

Parts = dict[str, Tensor]


def _nibbles(data: Tensor, run: int) -> Tensor:
    """In GGUF, each `run` of bytes holds that many codes in its low nibbles, and then the next."""
    runs = data.unflatten(-1, (data.shape[-1] // run, 1, run))
    return torch.cat([runs & 15, runs >> 4], -2).flatten(-3)


def _halves(data: Tensor) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _q8_0(blocks: Tensor) -> Parts:
    return {"packed": blocks[..., 2:] ^ 128, "scales": _halves(blocks[..., :2])}


def _q4_0(blocks: Tensor) -> Parts:
    return {"packed": _nibbles(blocks[..., 2:], 16), "scales": _halves(blocks[..., :2])}


def _q4_k(blocks: Tensor) -> Parts:
    """The 6-bit scales and offsets get a byte each."""
    factors, scales, offsets, shared, codes = blocks.split([4, 4, 4, 4, 128], -1)
    return {
        "packed": _nibbles(codes, 32),
        "scales": torch.cat([scales & 63, shared & 15 | scales >> 6 << 4], -1),
        "offsets": torch.cat([offsets & 63, shared >> 4 | offsets >> 6 << 4], -1),
        "block_scales": _halves(factors),
    }


def _q6_k(blocks: Tensor) -> Parts:
    low, high, scales, factor = blocks.split([128, 64, 16, 2], -1)
    pairs = [high.unflatten(-1, (2, 1, 32)) >> shift & 3 for shift in (0, 2, 4, 6)]
    return {
        "packed": _nibbles(low, 64) | torch.cat(pairs, -2).flatten(-3) << 4,
        "scales": scales.view(torch.int8),
        "block_scales": _halves(factor),
    }


# The bytes in a block, and what splits blocks into parts, with a byte for each code.
GGUF_TYPES: dict[str, tuple[int, Callable[[Tensor], Parts]]] = {
    "q8_0": (34, _q8_0),
    "q4_0": (18, _q4_0),
    "q4_k": (144, _q4_k),
    "q6_k": (210, _q6_k),
}


def from_gguf(data: Tensor, type_name: str) -> PackedWeight:
    mode = type_name.lower()
    if mode not in GGUF_TYPES:
        known = ", ".join(name.upper() for name in GGUF_TYPES)
        raise ValueError(f"from_gguf: we read the types {known}, and not {type_name!r}")
    (block_bytes, split), format = GGUF_TYPES[mode], Format.usual(mode, torch.float32)
    if data.dtype != torch.uint8 or data.dim() != 2 or data.shape[1] % block_bytes:
        raise ValueError(
            f"from_gguf: expected a uint8 matrix whose rows hold {type_name} blocks of "
            f"{block_bytes} bytes, but got {data.dtype} of shape {tuple(data.shape)}"
        )
    blocks = data.unflatten(1, (data.shape[1] // block_bytes, block_bytes))
    pieces = []
    for rows in blocks.split(max(_WEIGHTS_AT_ONCE // max(2 * data.shape[1], 1), 1)):
        parts = {name: part.flatten(1) for name, part in split(rows).items()}
        pieces.append(parts | {"packed": pack(parts["packed"], format.bits)})
    whole = {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}
    return PackedWeight.of(format, **whole)


def from_bitsandbytes(state: Mapping[str, Tensor]) -> tuple[PackedWeight | Tensor, torch.dtype]:
    """Returns the weight and its dtype. It is dense if our runs do not divide its rows."""
    try:
        return _from_bitsandbytes(state)
    except KeyError as missing:
        raise ValueError(
            f"from_bitsandbytes: the state of a 4-bit layer has {missing}, but this has only "
            f"{sorted(state)}"
        ) from None


def _from_bitsandbytes(state: Mapping[str, Tensor]) -> tuple[PackedWeight | Tensor, torch.dtype]:
    key = next((key for key in state if key.startswith(_STATE_PREFIX)), f"{_STATE_PREFIX}nf4")
    facts = json.loads(bytes(state[key].tolist()))
    (rows, columns), dtype = facts["shape"], getattr(torch, facts["dtype"])
    parts = {"scales": state["weight.absmax"], "table": state["weight.quant_map"].float()}
    if "nested_offset" in facts:
        offset = parts["table"].new_tensor([facts["nested_offset"]])
        parts["table"] = torch.cat([parts["table"], state["weight.nested_quant_map"], offset])
        parts["block_scales"] = state["weight.nested_absmax"]

    data = state["weight"].detach().flatten().view(torch.uint8)
    if len(data) != (rows * columns + 1) // 2 or len(state["weight.quant_map"]) != LEVELS:
        raise ValueError(
            f"from_bitsandbytes: {len(data)} bytes and {len(state['weight.quant_map'])} levels "
            f"are no 4-bit weight of shape {(rows, columns)}"
        )
    data = data >> 4 | data << 4  # There, an even code has the high nibble.
    shape = (1, -1) if columns % RUN else (rows, columns // 8)
    packed = torch.nn.functional.pad(data, (0, -len(data) % (RUN // 2))).view(torch.int32)
    format = Format("nf4", 4, facts["blocksize"], parts["scales"].dtype)
    weight = PackedWeight.of(format, packed=packed.view(shape), **parts)
    weight.check("from_bitsandbytes")
    if columns % RUN:
        return dequantize(weight, dtype)[0, : rows * columns].view(rows, columns), dtype
    return weight, dtype
