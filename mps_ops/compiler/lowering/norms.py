"""Lowers the normalisations, both in fused functions and for our own norm operators."""

from collections.abc import Sequence

import torch

from mps_ops.compiler.ir import nodes, shaping
from mps_ops.compiler.ir.nodes import Node, Unfusable, pointwise, scalar
from mps_ops.compiler.ir.split_reductions import spread_for
from mps_ops.compiler.lowering import norm_checks
from mps_ops.compiler.lowering.activations import FORMULAS
from mps_ops.compiler.lowering.promotion import Argument, operand
from mps_ops.compiler.lowering.reductions import contiguous_as, floating, moments
from mps_ops.compiler.lowering.rules import Changed, lowers, operator_checks


def _affine(value: Node, weight: Node | None, bias: Node | None, shape: Sequence[int]) -> Node:
    value = value if weight is None else value * shaping.reshape(weight, shape)
    return value if bias is None else value + shaping.reshape(bias, shape)


def _inverse_std(value: Node, eps: Argument) -> Node:
    return pointwise("rsqrt", value + operand(eps))


def _trailing(input: Node, normalized_shape: Sequence[int]) -> list[int]:
    return list(range(input.rank - len(normalized_shape), input.rank))


@lowers("layer_norm")
def layer_norm(
    input: Node,
    normalized_shape: Sequence[int],
    weight: Node | None = None,
    bias: Node | None = None,
    eps: Argument = 1e-5,
    cudnn_enable: bool = True,
) -> Node:
    with operator_checks():
        norm_checks.check_trailing("layer_norm", input, normalized_shape, weight=weight, bias=bias)
    variance, mean = moments(floating(input), _trailing(input, normalized_shape))
    normal = (input - mean) * _inverse_std(variance, eps)
    return contiguous_as(_affine(normal, weight, bias, normalized_shape), input.dtype)


@lowers("rms_norm")
def rms_norm(
    input: Node,
    normalized_shape: Sequence[int],
    weight: Node | None = None,
    eps: Argument | None = None,
) -> Node:
    with operator_checks():
        norm_checks.check_trailing("rms_norm", input, normalized_shape, weight=weight)
    power = shaping.mean(floating(input) * input, _trailing(input, normalized_shape))
    normal = input * _inverse_std(power, torch.finfo(torch.float32).eps if eps is None else eps)
    return contiguous_as(_affine(normal, weight, None, normalized_shape), input.dtype)


@lowers("group_norm")
def _group_norm_rule(
    input: Node,
    num_groups: int,
    weight: Node | None = None,
    bias: Node | None = None,
    eps: Argument = 1e-5,
    cudnn_enabled: bool = True,
) -> Node:
    return group_norm(input, num_groups, weight, bias, eps)


def group_norm(
    input: Node,
    groups: int,
    weight: Node | None,
    bias: Node | None,
    eps: Argument,
    activation: str = "none",
) -> Node:
    with operator_checks():
        norm_checks.check_groups(input, groups, weight, bias, activation)
    images, channels, *pixels = input.shape
    split = [groups, channels // groups]
    if is_bhwc := shaping.lies_channels_last(input):
        terms = shaping.reshape(shaping.permute(input, [0, 2, 3, 1]), [images, *pixels, *split])
        axes, per_channel = [1, 2, 4], split
    else:
        terms = shaping.reshape(input, [images, *split, *pixels])
        axes, per_channel = list(range(2, terms.rank)), [*split, *[1] * len(pixels)]
    variance, mean = moments(floating(terms), axes)
    reduction, rstd = shaping.reduce("sum", terms, axes), _inverse_std(variance, eps)
    if spread_for(reduction, mean) is mean:
        normal = _affine((terms - mean) * rstd, weight, bias, per_channel)
    else:
        # Each channel gets one scale and one shift, as on the CPU, so backward needs only two sums.
        scale = spread_for(reduction, _affine(rstd, weight, None, per_channel))
        scaled = terms * scale
        normal = scaled + spread_for(reduction, _affine(-mean * scale, None, bias, per_channel))
    value = contiguous_as(FORMULAS[activation](normal), input.dtype)
    if is_bhwc:
        value = shaping.permute(shaping.reshape(value, [images, *pixels, channels]), [0, 3, 1, 2])
    return nodes.copy(shaping.reshape(value, input.shape))


@lowers("F.batch_norm")
def _batch_norm(
    input: Node,
    running_mean: Node | None,
    running_var: Node | None,
    weight: Node | None = None,
    bias: Node | None = None,
    training: bool = False,
    momentum: Argument = 0.1,
    eps: Argument = 1e-5,
) -> Changed:
    if input.rank < 2:
        raise Unfusable(f"a tensor of shape {input.shape} has no channels")
    per_channel = [floating(input).shape[1], *[1] * (input.rank - 2)]
    updates = []
    if training:
        axes = [0, *range(2, input.rank)]
        count = shaping.count_along(input, axes)
        if count < 2:
            raise Unfusable(
                f"batch_norm needs more than one value for each channel of {input.shape}"
            )
        variance, mean = moments(input, axes)
        unbiased = variance * scalar(count / (count - 1))
        for running, new in (running_mean, mean), (running_var, unbiased):
            if running is not None:
                gap = shaping.reshape(shaping.detach(new), running.shape) - running
                updates.append((running, running + gap * operand(momentum)))
    elif running_mean is None or running_var is None:
        raise Unfusable("batch_norm needs running_mean and running_var unless it is training")
    else:
        mean = shaping.reshape(running_mean, per_channel)
        variance = shaping.reshape(running_var, per_channel)
    scale = _affine(_inverse_std(variance, eps), weight, None, per_channel)
    value = _affine((input - mean) * scale, None, bias, per_channel)
    strides = nodes.copy(input).strides
    return Changed(nodes.copy(value, input.dtype, strides), updates)
