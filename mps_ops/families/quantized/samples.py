"""Makes random packed weights, for self-tests, the tuner and the benchmarks."""

import torch
from torch import Tensor

from mps_ops.families.quantized.formats import LEVELS, Format, PackedWeight


def sample_weight(
    format: Format, rows: int, columns: int, generator: torch.Generator, scale: float = 1.0
) -> PackedWeight:
    """Returns a weight whose elements are of the order of `scale`, on the generator's device."""
    shapes, middle = format.part_shapes([rows], columns), 2 ** (format.bits - 1)

    def uniform(name: str, low: float, high: float) -> Tensor:
        shape, dtype = shapes[name]
        values = torch.empty(shape, dtype=torch.float32, device=generator.device)
        return values.uniform_(low, high, generator=generator).to(dtype)

    words = torch.empty(shapes["packed"][0], dtype=torch.int32, device=generator.device)
    parts = {"packed": words.random_(-(2**31), 2**31, generator=generator)}
    step = 2 * scale / middle
    if format.is_nested:
        parts["scales"], parts["table"] = uniform("scales", 0, 256), uniform("table", -1, 1)
        parts["block_scales"] = uniform("block_scales", scale / 2, scale)
        parts["table"][LEVELS + 256] = scale
    elif format.mode == "nf4":
        parts["scales"], parts["table"] = uniform("scales", 0, 2 * scale), uniform("table", -1, 1)
    elif format.mode == "q4_k":
        parts["scales"], parts["offsets"] = uniform("scales", 0, 64), uniform("offsets", 0, 64)
        parts["block_scales"] = uniform("block_scales", step / 128, step / 64)
        parts["block_scales"][:, 1::2] *= middle
    elif format.mode == "q6_k":
        parts["scales"] = uniform("scales", -128, 128)
        parts["block_scales"] = uniform("block_scales", step / 256, step / 128)
    else:
        parts["scales"] = uniform("scales", -step, step)
    if format.mode == "affine":
        parts["offsets"] = uniform("offsets", -step, step) - middle * parts["scales"]
    return PackedWeight.of(format, **parts)
