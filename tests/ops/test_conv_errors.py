import pytest
import torch
from conv_support import check_conv, image, kernel
from support import assert_matches, exact

import mps_ops
from mps_ops import functional


def ones(*shape, dtype=torch.float32, device="mps"):
    return torch.ones(shape, dtype=dtype, device=device)


@pytest.mark.parametrize("device", ["mps", "cpu"])
@pytest.mark.parametrize("name", ["conv1d", "conv2d"])
def test_pytorchs_error_inputs(name, device):
    from torch.testing._internal.common_methods_invocations import op_db

    def moved(tensor):
        narrower = {torch.float64: torch.float32, torch.complex128: torch.complex64}
        return tensor.to(narrower.get(tensor.dtype, tensor.dtype)).to(device)

    (info,) = [each for each in op_db if each.name == f"nn.functional.{name}"]
    errors = list(info.error_inputs("cpu"))
    assert len(errors) >= 10
    for error in errors:
        sample = error.sample_input
        with pytest.raises(error.error_type, match=error.error_regex):
            getattr(functional, name)(*map(moved, (sample.input, *sample.args)), **sample.kwargs)


@pytest.mark.parametrize(
    ("name", "x", "w", "options", "message"),
    [
        ("conv2d", (1, 3, 4, 4), (2, 4, 3, 3), {}, "to have 4 channels, but it has 3"),
        ("conv2d", (1, 3, 4, 4), (2, 3, 3, 3), {"dilation": 2}, r"\(5, 5\), is larger.*\(4, 4\)"),
        ("conv2d", (1, 4, 4, 4), (3, 2, 1, 1), {"groups": 2}, "divisible by 2"),
        ("conv2d", (4, 4), (2, 4, 1, 1), {}, "Expected 4-dimensional input"),
        ("conv2d", (1, 3, 4), (2, 3, 1), {}, "should have 4 dimensions"),
        ("conv2d", (1, 3, 0, 4), (2, 3, 1, 1), {"padding": 1}, "only the batch may be empty"),
        ("conv1d", (1, 3, 4), (2, 3, 5), {}, r"\(5,\), is larger.*\(4,\)"),
        ("conv1d", (1, 3, 4), (2, 3, 1), {"stride": (1, 2)}, "one value for each spatial axis"),
        ("conv1d", (1, 3, 4, 4), (2, 3, 1, 1), {}, "should have 3 dimensions"),
        ("conv_transpose2d", (1, 3, 2, 2), (2, 3, 1, 1), {}, "to have 2 channels"),
        ("conv_transpose2d", (1, 2, 2, 2), (2, 3, 1, 1), {"padding": 1}, r"size \(0, 0\)"),
        ("conv_transpose2d", (1, 2, 2, 2), (2, 3, 1, 1), {"output_padding": 1}, "must be smaller"),
    ],
)
def test_impossible_geometry_names_the_shapes(name, x, w, options, message):
    with pytest.raises(RuntimeError, match=message) as caught:
        getattr(functional, name)(ones(*x), ones(*w), **options)
    assert str(caught.value).startswith(f"{name}: input of shape {x} and weight of shape {w}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bias": (3,)}, r"the bias has shape \(3,\), not \(2,\)"),
        ({"residual": (2, 3, 3)}, r"residual of shape \(2, 3, 3\).*\(1, 2, 4, 4\)"),
        ({"padding": "full"}, "'full'"),
        ({"padding": "same", "stride": 2}, r"strided.*\(2,\)"),
        ({"padding": "same", "dilation": (1, 1, 1)}, "dilation needs one value"),
        ({"activation": "swish"}, "'swish'"),
    ],
)
def test_other_bad_arguments_and_the_next_call_works(options, message):
    tensors = {name: ones(*options[name]) for name in options.keys() & {"bias", "residual"}}
    with pytest.raises((RuntimeError, ValueError), match=message):
        functional.conv2d(ones(1, 3, 4, 4), ones(2, 3, 1, 1), **(options | tensors))
    check_conv("conv2d", image(1, 8, 4, 4), kernel(8, 8, 3, 3), backward=False)


def test_mixed_devices_and_integers():
    with pytest.raises(RuntimeError, match=r"input is on mps.* weight is on cpu"):
        functional.conv2d(ones(1, 1, 2, 2), ones(1, 1, 1, 1, device="cpu"))
    with pytest.raises(RuntimeError, match=r"torch\.int32"):
        functional.conv2d(ones(1, 1, 2, 2, dtype=torch.int32), ones(1, 1, 1, 1, dtype=torch.int32))


@pytest.mark.parametrize(
    ("name", "size", "stride"), [("conv2d", 3, 2**31), ("conv_transpose2d", 2, 200)]
)
def test_a_stride_past_our_limits_is_a_traced_fallback(name, size, stride, fallbacks_allowed):
    x, w = image(1, 2, size, size), kernel(2, 2, 2, 2)
    with mps_ops.trace() as trace:
        out = getattr(functional, name)(x, w, stride=stride)
    assert [each.op for each in trace.fallbacks] == [name]
    assert_matches(out, getattr(torch.nn.functional, name)(exact(x), exact(w), stride=stride))
