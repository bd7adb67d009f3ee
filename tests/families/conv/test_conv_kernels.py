"""Each family of convolution kernels: every config, the rules that choose it, and its limits."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from conv_support import BCHW, BHWC, check_conv, image, kernel, names, planned_conv
from support import each_dtype, exact, fence, fenced

import mps_ops
from mps_ops.families.conv import tiles as conv_tiles
from mps_ops.families.conv import winograd
from mps_ops.families.conv.configs import WINOGRAD_SCRATCH_LIMIT, DepthwiseConfig, WinogradConfig
from mps_ops.families.conv.problem import ConvPass
from mps_ops.families.conv.shapes import REFERENCE_CONVS
from mps_ops.families.gemm import tiles
from mps_ops.families.gemm.configs import MppConfig
from mps_ops.families.gemm.split_k import SCRATCH_LIMIT
from mps_ops.registry import candidates, override
from mps_ops.sim.chips import CHIPS

conv2d = torch.ops.mps_ops.conv2d


def in_ci_but(usual, configs):
    return [
        pytest.param(each, marks=[pytest.mark.slow] * (each not in usual), id=str(each))
        for each in configs
    ]


@pytest.mark.parametrize(
    "tile",
    in_ci_but(
        (tiles.SQUARE, tiles.MPP_STAGED), conv_tiles.IMPLICIT_TILES + conv_tiles.IMPLICIT_MPP_TILES
    ),
)
def test_every_implicit_tile_in_every_role_around_its_size(tile, request):
    if isinstance(tile, MppConfig):
        request.getfixturevalue("with_mpp")
    for more in -1, 0, 1:
        channels = max(tile.tile_n + 8 * more, 8)
        x = image(1, channels, 1, tile.tile_m + more, dtype=torch.half)
        w = kernel(channels, channels, 1, 3, dtype=torch.half)
        with override(tile):
            ahead, back = check_conv("conv2d", x, w, padding=(0, 1))
        # A weight's gradient gathers whole lines of a tile's rows, which not every tile can.
        forced = (
            3 if tile.threads % (tile.tile_m // 8) == tile.threads % (tile.tile_n // 8) == 0 else 1
        )
        assert [each.config for each in ahead + back][:forced] == [tile] * forced


def test_mpp_is_the_default_on_an_m5_and_takes_any_channels(with_mpp):
    x, w = image(2, 19, 6, 7, margin=1), kernel(21, 19, 3, 3)
    with override(tiles.MPP_SMALL):
        ahead, back = check_conv("conv2d", x, w, fenced(21), stride=2, padding=1)
    assert names(ahead + back).count("mpp") == 3
    for text in "32x256x14x14,o256,k3,p1", "32x1024x14x14,o256,k1":
        assert isinstance(planned_conv(text, CHIPS["M5"]).launches[0].config, MppConfig)


@pytest.mark.parametrize("layout", [BHWC, BCHW])
def test_split_k_in_every_role(layout):
    x, w = image(2, 48, 9, 8, layout=layout), kernel(48, 24, 3, 3, layout=layout)
    with override(replace(tiles.SMALL, splits=4)):
        ahead, back = check_conv("conv2d", x, w, fenced(48), fenced(9, 8), groups=2, padding=1)
        assert "split_k_reduce" in names(ahead)
        assert names(back).count("wide") == 2
        ahead, _ = check_conv("conv_transpose2d", x, w, fenced(24), backward=False, stride=2)
        assert "split_k_reduce" in names(ahead)


class TestDepthwise:
    @pytest.mark.parametrize(
        "tile", in_ci_but((conv_tiles.DEFAULT_DEPTHWISE[0],), conv_tiles.DEPTHWISE_TILES)
    )
    def test_every_block_around_its_size(self, tile):
        for more in -1, 0, 1:
            x = image(2, 36, 2 * tile.tile_m + more, 2 * tile.tile_n + more)
            with override(tile):
                (launch,), _ = check_conv("conv2d", x, kernel(36, 1, 3, 3), padding=1, groups=36)
            assert launch.config == tile

    @pytest.mark.parametrize("stride", [1, 2])
    @pytest.mark.parametrize("taps", in_ci_but((3, 7), (3, 4, 5, 6, 7)))
    def test_the_usual_windows_copy_no_weight(self, taps, stride):
        x = image(2, 36, 11, 10, dtype=torch.half)
        for layout in BHWC, BCHW:
            w = kernel(36, 1, taps, taps, layout=layout, dtype=torch.half)
            ahead, back = check_conv("conv2d", x, w, stride=stride, padding=taps // 2, groups=36)
            assert len(ahead) == 1
            assert names(ahead + back).count("depthwise") == 3
            assert "copy" not in names(back)

    @pytest.mark.parametrize("layout", [BHWC, BCHW])
    def test_odd_channels_a_dilation_and_the_epilogue(self, layout):
        x = image(2, 35, 9, 12, layout=layout, dtype=torch.bfloat16, margin=1)
        w = kernel(35, 1, 3, 2, layout=layout, dtype=torch.bfloat16)
        addends = (fenced(*shape, dtype=torch.bfloat16) for shape in ((35,), (35, 1, 1)))
        window = {"stride": (2, 3), "padding": (3, 1), "dilation": (4, 2), "groups": 35}
        ahead, _ = check_conv("conv2d", x, w, *addends, "gelu", **window)
        assert "depthwise" in names(ahead)

    def test_a_weight_gradient_in_many_slices(self):
        _, back = check_conv("conv2d", image(3, 36, 20, 21), kernel(36, 1, 3, 3), groups=36)
        assert "depthwise" in back[1].kernel
        assert back[2].bytes > 4 * 36 * 9 * 8

    def test_a_window_too_wide_for_registers_goes_to_the_implicit_gemm(self):
        x, w = image(1, 4, 60, spatial_axes=1), kernel(4, 1, 50)
        ahead, _ = check_conv("conv1d", x, w, backward=False, groups=4)
        assert "depthwise" not in names(ahead)


def rms(values):
    return float(values.square().mean().sqrt())


class TestWinograd:
    @pytest.mark.parametrize("layout", [BHWC, BCHW])
    @pytest.mark.parametrize(("channels", "filters", "padding"), [(16, 24, 1), (13, 7, (0, 3))])
    def test_forward_and_transposed(self, channels, filters, padding, layout):
        x, w = (
            image(2, channels, 7, 6, layout=layout),
            kernel(filters, channels, 3, 3, layout=layout),
        )
        with override(conv_tiles.WINOGRAD):
            ahead, back = check_conv(
                "conv2d", x, w, fenced(filters), activation="relu", padding=padding
            )
        assert names(ahead).count("winograd") == names(back).count("winograd") == 3

    @pytest.mark.parametrize("tile", in_ci_but((conv_tiles.WINOGRAD,), conv_tiles.WINOGRAD_TILES))
    @pytest.mark.parametrize("offset", [0, 10])
    def test_the_error_bounds_of_the_manual(self, tile, offset):
        for dtype in torch.float16, torch.float32:
            x = fence((torch.randn(1, 12, 12, 64) + offset).to(dtype), 8).permute(0, 3, 1, 2)
            w = kernel(16, 64, 3, 3, dtype=dtype)
            if tile not in candidates("conv2d", x, w):
                continue
            expected = F.conv2d(exact(x), exact(w))
            with override(tile):
                error = exact(conv2d(x, w)) - expected
            unit = torch.finfo(dtype).eps / 2
            peaks = (
                F.max_pool2d(exact(x).abs(), 4, 2).repeat_interleave(2, 2).repeat_interleave(2, 3)
            )
            mass = F.conv2d(peaks, exact(w).abs().sum((2, 3), keepdim=True))
            bound = 16 * (2 * unit + (64 + 12) * 2**-24) * mass + unit * expected.abs()
            assert (error.abs() <= bound).all()
            assert rms(error) <= tile.error_allowance * rms(exact(conv2d(x, w)) - expected)

    def test_large_inputs_do_not_overflow_in_the_transform(self):
        x = torch.full((1, 16, 6, 6), 60000.0, dtype=torch.half, device="mps")
        w = torch.full((8, 16, 3, 3), 2.0**-8, dtype=torch.half, device="mps")
        with override(conv_tiles.WINOGRAD):
            assert (conv2d(x, w).cpu() == torch.tensor(60000 * 144 / 256).half()).all()

    def test_rounds_reuse_the_scratch(self, monkeypatch):
        monkeypatch.setattr(winograd, "WINOGRAD_SCRATCH_LIMIT", 50_000)
        with override(conv_tiles.WINOGRAD):
            ahead, _ = check_conv(
                "conv2d", image(3, 16, 11, 9), kernel(24, 16, 3, 3), backward=False
            )
        assert names(ahead).count("winograd_sums") == 7

    def test_it_is_not_offered_in_bfloat16(self):
        x, w = (torch.empty(each, dtype=torch.bfloat16) for each in ((1, 8, 8, 8), (8, 8, 3, 3)))
        assert not any(isinstance(each, WinogradConfig) for each in candidates("conv2d", x, w))

    @pytest.mark.slow
    @each_dtype
    def test_the_error_does_not_jump_at_256_channels(self, dtype, simulate):
        simulate(checked=False)
        errors = []
        for channels in 255, 256, 257:
            x = image(2, channels, 48, 48, dtype=dtype)
            w = kernel(channels, channels, 3, 3, dtype=dtype)
            expected = F.conv2d(exact(x), exact(w[:16]), padding=1)
            errors.append(rms(exact(conv2d(x, w, padding=1)[:, :16]) - expected))
        assert max(errors) < 1.1 * min(errors)

    @each_dtype
    def test_aligned_channels_choose_no_other_algorithm(self, dtype):
        for middle in 256, 640:
            texts = (f"2x{middle + more}x48x48,o{middle + more},k3,p1" for more in (-1, 0, 1))
            plans = (planned_conv(text, CHIPS["M1"], dtype=dtype) for text in texts)
            assert len({type(plan.launches[0].config) for plan in plans}) == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("32x96x112x112,o96,k3,s2,p1,g96", DepthwiseConfig),
        ("1x512x128x128,o512,k3,p1", WinogradConfig),
        ("1x128x512x512,o3,k3,p1", conv_tiles.COLUMNS_8),
        ("32x64x56x56,o64,k3,p1", tiles.SQUARE),
        ("1x256x14x14,o256,k3,p1", tiles.SMALL),
    ],
)
def test_the_rules(text, expected):
    config = planned_conv(text, CHIPS["M1"]).launches[0].config
    assert expected in (config, type(config))


@pytest.mark.parametrize("chip", ["M1", "M4 Max", "M5"])
@pytest.mark.parametrize("role", ConvPass, ids=str)
def test_the_reference_convolutions_copy_nothing_and_keep_to_the_scratch_limits(chip, role):
    for _, text in REFERENCE_CONVS:
        plan = planned_conv(text, CHIPS[chip], role)
        kernels = " ".join(each.kernel.name for each in plan.launches)
        assert "copy" not in kernels
        assert "transpose_" not in kernels
        limit = WINOGRAD_SCRATCH_LIMIT if "winograd" in kernels else SCRATCH_LIMIT
        assert sum(each.nbytes for each in plan.allocations[1:]) <= limit
        if role is ConvPass.FORWARD and "winograd" not in kernels:
            assert len(plan.launches) == 1 + (plan.launches[0].config.splits > 1)


def test_a_new_image_size_compiles_few_kernels():
    plans = (planned_conv(f"1x64x{side}x{side},o64,k3,p1", CHIPS["M1"]) for side in range(1, 200))
    assert len({launch.kernel for plan in plans for launch in plan.launches}) <= 5


def test_a_config_for_one_kind_passes_over_the_others():
    x, w = image(1, 8, 5, 5), kernel(8, 8, 3, 3)
    for config in tiles.THIN_8, conv_tiles.DEPTHWISE_TILES[0]:
        with override(config):
            (launch,), _ = check_conv("conv2d", x, w, backward=False)
        assert launch.config == conv_tiles.COLUMNS_8
    with override(conv_tiles.WINOGRAD), mps_ops.trace() as trace:
        mps_ops.functional.linear(fenced(20, 8), fenced(8, 8))
    assert not isinstance(trace.launches[0].config, WinogradConfig)
