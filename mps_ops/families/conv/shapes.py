"""Lists convolutions to benchmark, from public models, and parses their notation."""

import math
import re

from mps_ops.families.conv.problem import ConvPass, ConvShape, WindowAxis
from mps_ops.registry.family import BenchmarkShape

NOTATION = "NxCxHxW,oFILTERS,kKERNEL[,sSTRIDE][,pPADDING][,dDILATION][,gGROUPS]"

_SIZE = r"([1-9]\d{0,9})"
_PAIR = rf"{_SIZE}(?:x{_SIZE})?"
_PATTERN = (
    rf"{_SIZE}x{_SIZE}x{_SIZE}x{_SIZE},o{_SIZE},k{_PAIR}(?:,s{_PAIR})?"
    rf"(?:,p(\d{{1,9}})(?:x(\d{{1,9}}))?)?(?:,d{_PAIR})?(?:,g{_SIZE})?"
)

# (model, convolution)
REFERENCE_CONVS = (
    ("resnet50", "32x3x224x224,o64,k7,s2,p3"),
    ("resnet50", "32x64x56x56,o64,k3,p1"),
    ("resnet50", "32x64x56x56,o256,k1"),
    ("resnet50", "32x128x56x56,o128,k3,s2,p1"),
    ("resnet50", "32x256x56x56,o512,k1,s2"),
    ("resnet50", "32x1024x14x14,o256,k1"),
    ("resnet50", "32x256x14x14,o256,k3,p1"),
    ("resnet50", "1x256x14x14,o1024,k1"),
    ("resnet50", "1x256x14x14,o256,k3,p1"),
    ("resnet50", "1x512x7x7,o512,k3,p1"),
    ("mobilenetv2", "1x16x112x112,o96,k1"),
    ("mobilenetv2", "1x96x112x112,o96,k3,s2,p1,g96"),
    ("mobilenetv2", "1x384x14x14,o384,k3,p1,g384"),
    ("mobilenetv2", "1x960x7x7,o160,k1"),
    ("convnext", "1x96x56x56,o96,k7,p3,g96"),
    ("convnext", "1x96x56x56,o192,k2,s2"),
    ("convnext", "1x384x14x14,o384,k7,p3,g384"),
    ("vit", "1x3x224x224,o768,k16,s16"),
    ("whisper", "1x80x1x3000,o768,k1x3,p0x1"),
    ("whisper", "1x768x1x3000,o768,k1x3,s1x2,p0x1"),
    ("sd-unet", "2x4x64x64,o320,k3,p1"),
    ("sd-unet", "2x320x64x64,o320,k3,p1"),
    ("sd-unet", "2x320x64x64,o320,k1"),
    ("sd-unet", "2x640x32x32,o640,k3,p1"),
    ("sd-unet", "2x1280x16x16,o1280,k3,p1"),
    ("sd-unet", "2x1280x8x8,o1280,k3,p1"),
    ("sd-vae", "1x512x128x128,o512,k3,p1"),
    ("sd-vae", "1x256x256x256,o256,k3,p1"),
    ("sd-vae", "1x128x512x512,o128,k3,p1"),
    ("sd-vae", "1x128x512x512,o3,k3,p1"),
)


def parse_conv(text: str) -> ConvShape:
    """Parses NOTATION. A kernel, stride, padding or dilation is one number, or two as in 1x3."""
    found = re.fullmatch(_PATTERN, text, re.ASCII)
    if not found:
        raise ValueError(f"expected {NOTATION}, not {text!r}")
    images, channels, height, width, filters, *pairs, groups = found.groups()
    down = [int(given or default) for given, default in zip(pairs[::2], "1101", strict=True)]
    across = [int(given or default) for given, default in zip(pairs[1::2], down, strict=True)]
    window_axes = [
        WindowAxis(int(size), taps, stride, dilation, padding, padding)
        for size, (taps, stride, padding, dilation) in ((height, down), (width, across))
    ]
    shape = ConvShape(int(images), int(channels), int(filters), int(groups or 1), *window_axes)
    if shape.channels % shape.groups or shape.filters % shape.groups:
        raise ValueError(f"the groups of {text!r} must divide its channels and its filters")
    if any(axis.travel < 0 for axis in window_axes):
        raise ValueError(f"the kernel of {text!r} is larger than its padded input")
    return shape


def for_benchmarks(label: str, text: str) -> BenchmarkShape:
    """Describes the forward pass of a convolution, in channels_last."""
    shape = parse_conv(text)
    sizes = [shape.of(name) for name in ConvPass.FORWARD.value]
    _, _, stride, dilation, padding, _ = zip(*shape.window_axes, strict=True)
    others = None, stride, padding, dilation, shape.groups
    largest = max(map(math.prod, sizes))
    return BenchmarkShape(label, shape.flops, largest, "conv2d", sizes[:2], others, True)


BENCHMARK_SHAPES: dict[str, list[BenchmarkShape]] = {"conv": []}
for _model, _text in REFERENCE_CONVS:
    BENCHMARK_SHAPES["conv"].append(for_benchmarks(f"{_model} {_text}", _text))
    BENCHMARK_SHAPES.setdefault(_model, []).append(BENCHMARK_SHAPES["conv"][-1])
