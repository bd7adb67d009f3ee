"""Packed weights for the tests, and the float64 reference of a product with one."""

import copy

import pytest
import torch
from support import assert_matches, exact, reference_linear

import mps_ops
from mps_ops.families.quantized import reference
from mps_ops.families.quantized.family import sample_formats
from mps_ops.families.quantized.formats import Format
from mps_ops.families.quantized.samples import sample_weight

FORMATS = sample_formats(torch.float16)
each_format = pytest.mark.parametrize("format", FORMATS, ids=str)


def affine(dtype=torch.float32, bits=4, group_size=64):
    return Format("affine", bits, group_size, dtype)


def packed(format, rows, columns, scale=None):
    """Returns a weight on mps, and the dense one in float64. Products with it are of order 1."""
    weight = sample_weight(format, rows, columns, torch.default_generator, scale or columns**-0.5)
    on_mps = weight.with_parts(part.to("mps") for part in weight.parts.values())
    return on_mps, reference.dequantize(weight, torch.float64)


def arguments(input, weight, bias=None, residual=None, activation="none"):
    options = weight.bits, weight.group_size, residual, activation, weight.mode
    return input, *weight[:3], bias, *options, *weight[3:5]


def multiply(*args, **kwargs):
    return torch.ops.mps_ops.quantized_linear(*arguments(*args, **kwargs))


def check_product(input, weights, bias=None, residual=None, activation="none"):
    """Returns the launches. The matrix kernels round each weight, and then the result."""
    weight, dense = weights
    with mps_ops.trace() as trace:
        actual = multiply(input, weight, bias, residual, activation)
    assert not trace.fallbacks
    assert actual.dtype == input.dtype
    expected = reference_linear(exact(input), dense, exact(bias), exact(residual), activation)
    assert_matches(actual, expected, roundings=1 if input.dtype == torch.float32 else 2)
    return trace.launches


def check_input_grad(upstream, weights):
    weight, dense = weights
    input = upstream.new_zeros(*upstream.shape[:-1], dense.shape[1]).requires_grad_()
    out = multiply(input, weight)
    with mps_ops.trace() as trace:
        out.backward(upstream)
    assert not trace.fallbacks
    roundings = 1 if input.dtype == torch.float32 else 2
    assert_matches(input.grad, exact(upstream) @ dense, roundings)
    return trace.launches


def dense_twin(model):
    """Returns a copy on the CPU, in float64, with the weights that the packed ones stand for."""
    twin = copy.deepcopy(model).cpu()
    for layer in twin.modules():
        if isinstance(layer, mps_ops.nn.QuantizedLinear | mps_ops.nn.QuantizedEmbedding):
            layer.weight = torch.nn.Parameter(layer.dequantize(), requires_grad=False)
    return twin.double()
