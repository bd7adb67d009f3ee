"""Runs a convolution forward and backward, against stock in float64."""

import math

import torch
import torch.nn.functional as F
from support import ACTIVATIONS, assert_matches, exact, fence, fenced

import mps_ops
from mps_ops.families.conv.args import ConvArgs
from mps_ops.families.conv.problem import ConvPass
from mps_ops.families.conv.shapes import parse_conv
from mps_ops.ops.operator import OPERATORS
from mps_ops.registry.overrides import override_id_of
from mps_ops.runtime.plan import Plan
from mps_ops.runtime.tensor_meta import TensorMeta

BHWC, BCHW = "BHWC", "BCHW"


def order_of(layout, axes=4, spatial_axes=2):
    order = list(range(axes))
    if layout == BHWC:
        order.append(order.pop(-1 - spatial_axes))
    return order


def image(*shape, layout=BHWC, dtype=torch.float32, scale=1.0, margin=8, spatial_axes=2):
    order = order_of(layout, len(shape), spatial_axes)
    return fenced(*shape, dtype=dtype, scale=scale, margin=margin, order=order)


def kernel(*shape, layout=BHWC, dtype=torch.float32):
    """Dense, as a layer's is, between two filters of NaN. Scaled for results of order 1."""
    values = torch.randn(shape) * math.prod(shape[1:]) ** -0.5
    nans = torch.full((1, *shape[1:]), math.nan)
    whole = torch.cat([nans, values, nans]).to(dtype)
    return fence(whole, 0, order_of(layout, len(shape), len(shape) - 2))[1:-1]


def check_conv(name, x, w, bias=None, residual=None, activation="none", backward=True, **window):
    """Returns the forward launches, and the backward ones."""
    extras = {} if "transpose" in name else {"activation": activation}
    ours = [
        None if each is None else each.detach().requires_grad_(backward)
        for each in (x, w, bias, residual)
    ]
    # Contiguous, as stock's float64 weight gradient is wrong for some channels_last strides.
    precise = [None if each is None else exact(each).contiguous().requires_grad_() for each in ours]
    if residual is not None:
        extras["residual"] = ours[3]
    with mps_ops.trace() as ahead:
        actual = getattr(mps_ops.functional, name)(*ours[:3], **window, **extras)
    summed = getattr(F, name)(*precise[:3], **window)
    expected = ACTIVATIONS[activation](summed if residual is None else summed + precise[3])
    assert_matches(actual, expected.detach())
    assert actual.shape == expected.shape
    assert not ahead.fallbacks
    if not backward:
        return ahead.launches, []

    layout = BHWC if actual.dim() == 4 and actual.stride(1) == 1 else BCHW
    upstream = image(*actual.shape, layout=layout, dtype=actual.dtype, spatial_axes=w.dim() - 2)
    inputs = [each for each in ours if each is not None]
    with mps_ops.trace() as back:
        grads = torch.autograd.grad(actual, inputs, upstream)
    wanted = torch.autograd.grad(
        expected, [each for each in precise if each is not None], exact(upstream)
    )
    for got, goal in zip(grads, wanted, strict=True):
        # A power of two brings each to order 1, and changes no rounding.
        scale = (
            2.0 ** -math.ceil(math.log2(max(goal.square().mean().sqrt(), 1))) if goal.numel() else 1
        )
        assert_matches(got * scale, goal * scale, roundings=1 if activation == "none" else 3)
    assert not back.fallbacks
    return ahead.launches, back.launches


def names(launches):
    return " ".join(each.kernel for each in launches)


def planned_conv(text, device, role=ConvPass.FORWARD, dtype=torch.float16, config=None):
    """The plan for a channels_last convolution of any size, without running it."""
    shape = parse_conv(text)
    empty = (torch.empty(shape.of(name), dtype=dtype, device="meta") for name in role.operands)
    metas = (
        TensorMeta.of(each.to(memory_format=torch.channels_last), i) for i, each in enumerate(empty)
    )
    plan = Plan(device, 2, override_id_of(config))
    OPERATORS[f"_conv_{role}"].plan(plan, *ConvArgs.on(role, shape, *metas)[1:])
    return plan
