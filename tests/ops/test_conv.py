"""What a convolution computes, under every argument, and what it launches."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from conv_support import BCHW, BHWC, check_conv, image, kernel, order_of
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import assert_matches, each_dtype, exact, fence, fenced, opinfo_samples

import mps_ops
from mps_ops.runtime.tensor_meta import is_channels_last

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

conv2d = torch.ops.mps_ops.conv2d
each_layout = pytest.mark.parametrize("layout", [BHWC, BCHW])
IN_CI = pytest.mark.slow


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        pytest.param(torch.float16, marks=IN_CI),
        pytest.param(torch.bfloat16, marks=IN_CI),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["conv1d", "conv2d", "conv_transpose2d"])
def test_pytorchs_samples(name, dtype):
    samples = opinfo_samples(f"nn.functional.{name}", dtype)
    assert len(samples) >= 10
    for sample, layout in itertools.product(samples, (BHWC, BCHW)):
        weight, bias = sample.args
        x, w = (
            fence(each / 8, 1, order_of(layout, each.dim(), weight.dim() - 2))
            for each in (sample.input, weight)
        )
        check_conv(name, x, w, None if bias is None else fence(bias / 8), **sample.kwargs)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=120)
@given(
    name=st.sampled_from(["conv2d", "conv_transpose2d"]),
    batch=st.sampled_from([(), (0,), (1,), (3,)]),
    groups=st.integers(1, 3),
    per_group=st.tuples(st.integers(2, 8), st.integers(1, 8)),
    sizes=pairs(1, 9),
    taps=pairs(1, 4),
    stride=pairs(1, 4),
    padding=pairs(0, 5) | st.sampled_from(["same", "valid"]),
    dilation=pairs(1, 3),
    output_padding=pairs(0, 3),
    layouts=st.tuples(*[st.sampled_from([BHWC, BCHW])] * 2),
    margin=st.sampled_from([0, 1, 8]),
)
def test_any_arguments(name, batch, groups, per_group, sizes, taps, layouts, margin, **window):
    channels, filters = (groups * each for each in per_group)
    if name == "conv2d":
        del window["output_padding"]
        window["stride"] = 1 if window["padding"] == "same" else window["stride"]
        shape = (filters, per_group[0], *taps)
    else:
        assume(not isinstance(window["padding"], str))
        limits = map(max, window["stride"], window["dilation"])
        window["output_padding"] = tuple(map(int.__mod__, window["output_padding"], limits))
        shape = (channels, per_group[1], *taps)
    x = image(*batch, channels, *sizes, layout=layouts[0], margin=margin)
    w = kernel(*shape, layout=layouts[1])
    try:
        # With an empty batch, stock checks less.
        one = torch.zeros(1, channels, *sizes, dtype=torch.float64)
        getattr(F, name)(one, exact(w), groups=groups, **window)
    except RuntimeError:
        with pytest.raises(RuntimeError, match="input of shape"):
            getattr(mps_ops.functional, name)(x, w, groups=groups, **window)
    else:
        check_conv(name, x, w, groups=groups, **window)


@each_dtype
def test_channels_last_is_one_launch_with_the_whole_epilogue(dtype):
    x, w = image(2, 16, 9, 7, dtype=dtype), kernel(24, 16, 3, 3, dtype=dtype)
    bias, residual = fenced(24, dtype=dtype, margin=8), image(2, 24, 9, 7, dtype=dtype)
    ahead, back = check_conv("conv2d", x, w, bias, residual, "silu", padding=1)
    assert [(each.op, each.flops) for each in ahead] == [("conv2d", 2 * 2 * 63 * 24 * 144)]
    assert [each.op for each in back] == [
        "fuse",
        "conv_transpose2d",
        "conv2d_weight_grad",
        "sum",
    ]


@each_layout
@pytest.mark.parametrize("taps", [1, 3])
def test_the_residual_broadcasts(layout, taps):
    x, w = image(2, 8, 5, 6, layout=layout, margin=0), kernel(7, 8, taps, taps, layout=layout)
    for shape in (2, 7, 5, 6), (7, 1, 1), (2, 1, 5, 1), (6,), ():
        check_conv("conv2d", x, w, fenced(7), fenced(*shape), "relu", padding="same")


def test_conv1d_has_the_epilogue_and_stocks_layout():
    x, w = image(2, 8, 30, spatial_axes=1), kernel(7, 8, 4, layout=BCHW)
    check_conv("conv1d", x, w, fenced(7), fenced(7, 30), "relu", padding="same")
    assert mps_ops.functional.conv1d(x, w).is_contiguous()


def test_transposes_show_in_the_trace_and_the_output_needs_none():
    x, w = image(2, 40, 6, 7, layout=BCHW, margin=0), kernel(8, 40, 3, 3, layout=BCHW)
    ahead, _ = check_conv("conv2d", x, w, backward=False)
    assert [each.kernel.split("_")[0] for each in ahead] == ["transpose", "copy", "conv"]
    assert conv2d(x, w).is_contiguous()


@each_layout
def test_1x1_is_a_plain_gemm_with_no_copy(layout):
    x, w = image(2, 24, 5, 4, layout=layout, margin=0), kernel(20, 24, 1, 1, layout=layout)
    (launch,), back = check_conv("conv2d", x, w)
    assert launch.kernel.startswith("gemm")
    assert layout == BCHW or all(each.kernel.startswith("gemm") for each in back)


def test_a_patch_embedding_reads_whole_vectors():
    (launch,), _ = check_conv("conv2d", image(2, 3, 16, 20, margin=0), kernel(8, 3, 4, 4), stride=4)
    assert "nvtv" in launch.kernel


def test_a_transposed_stride_of_more_phases_than_one_launch_takes():
    ahead, _ = check_conv(
        "conv_transpose2d", image(1, 8, 2, 3), kernel(8, 4, 10, 3), stride=(9, 20)
    )
    assert len(ahead) == 2 * 3


def test_a_write_through_data_is_seen():
    x, w = image(1, 8, 5, 5), kernel(8, 8, 3, 3, layout=BCHW)
    assert conv2d(x, w).any()
    w.data.zero_()
    assert not conv2d(x, w).any()


@given(
    shape=st.tuples(*[st.integers(1, 3)] * 4),
    order=st.permutations(range(4)),
    steps=st.tuples(*[st.integers(0, 2)] * 4),
)
@settings(max_examples=500)
def test_we_read_a_layout_as_torch_does(shape, order, steps):
    strides, covered = [0] * 4, 1
    for axis, step in zip(order, steps, strict=True):
        strides[axis] = covered * step
        covered *= shape[axis] * max(step, 1)
    tensor = torch.empty_strided(shape, strides, device="meta")
    theirs = torch._prims_common.suggest_memory_format(tensor) == torch.channels_last
    assert is_channels_last(tensor) == theirs


def test_the_same_call_gives_the_same_bits():
    x, w = image(4, 8, 24, 24), kernel(8, 8, 3, 3).requires_grad_()
    first, second = (torch.autograd.grad(conv2d(x, w, padding=1).sum(), w)[0] for _ in range(2))
    assert torch.equal(first.cpu(), second.cpu())


class TestFaultsThatOthersHaveHad:
    def test_channels_past_65536(self):
        w = torch.arange(65540.0).view(-1, 1, 1, 1).to("mps")
        out = conv2d(torch.ones(1, 1, 2, 2, device="mps"), w)
        assert torch.equal(out.cpu(), w.cpu().view(1, -1, 1, 1).expand(1, -1, 2, 2))

    def test_a_long_axis(self):
        x, w = image(1, 2, 1, 70001, layout=BCHW), kernel(3, 2, 1, 5, layout=BCHW)
        check_conv("conv2d", x, w, backward=False, padding=(0, 2))

    def test_a_tall_grouped_kernel(self):
        x, w = image(3, 4, 260, 5, layout=BCHW), kernel(8, 1, 257, 1, layout=BCHW)
        check_conv("conv2d", x, w, backward=False, groups=4)
        alone = torch.stack([conv2d(each, w, groups=4) for each in x])
        assert torch.equal(conv2d(x, w, groups=4).cpu(), alone.cpu())

    @pytest.mark.parametrize(
        "layouts", list(itertools.product((BHWC, BCHW), repeat=3)), ids="-".join
    )
    def test_gradients_have_their_operands_layouts(self, layouts):
        x = image(2, 8, 5, 6, layout=layouts[0], margin=0).requires_grad_()
        w = kernel(12, 8, 3, 3, layout=layouts[1]).requires_grad_()
        upstream = image(2, 12, 3, 4, layout=layouts[2], margin=0, scale=0.25)
        precise = [exact(each).requires_grad_() for each in (x, w)]
        out, expected = conv2d(x, w), F.conv2d(*precise)
        assert out.stride() == expected.stride()
        grads = torch.autograd.grad(out, (x, w), upstream)
        wanted = torch.autograd.grad(expected, precise, exact(upstream))
        for got, goal, operand in zip(grads, wanted, (x, w), strict=True):
            assert_matches(got, goal)
            assert got.stride() == operand.stride()

    def test_batch_norm_after_a_channels_last_output(self):
        x, w = image(3, 8, 6, 8), kernel(5, 8, 3, 3).requires_grad_()
        precise, upstream = exact(w).requires_grad_(), image(3, 5, 4, 6, scale=0.1)
        F.batch_norm(conv2d(x, w), None, None, training=True).backward(upstream)
        F.batch_norm(F.conv2d(exact(x), precise), None, None, training=True).backward(
            exact(upstream)
        )
        assert_matches(w.grad, precise.grad)

    def test_an_output_past_2_to_the_31_is_refused_before_it_is_allocated(self):
        x = torch.ones(1, 1, 1, 1, dtype=torch.half, device="mps").expand(1, 1, 4097, 4096)
        with pytest.raises(RuntimeError, match=r"forbids falling back.*2\^31"):
            conv2d(x, torch.ones(128, 1, 1, 1, dtype=torch.half, device="mps"))

    @pytest.mark.parametrize("groups", [1, 8])
    def test_an_infinity_reaches_only_the_windows_that_hold_it(self, groups):
        x = image(1, 8, 5, 5).clone()
        x[0, 0, 4, 4] = math.inf
        w = kernel(8, 8 // groups, 3, 3)
        out = torch.ops.mps_ops.conv_transpose2d(x, w, stride=2, groups=groups).cpu()
        assert out[:, :, :8].isfinite().all()
        assert out[:, :, :, :8].isfinite().all()
        assert out[0, 0, 8:, 8:].isinf().all()
