from dataclasses import replace

import pytest
import torch
from quantized_support import FORMATS, affine, arguments, check_input_grad, check_product, packed
from support import cause_for_aten, fenced, needs_simulator

from mps_ops import registry
from mps_ops.families.gemm import tiles as dense_tiles
from mps_ops.families.quantized import tiles
from mps_ops.families.quantized.formats import PackedWeight
from mps_ops.registry.selection import read_problem
from mps_ops.sim.chips import CHIPS


def check_tile(tile):
    """Each tile meets another format, so that together they cover the decoders' lengths."""
    format = FORMATS[tiles.TILES.index(tile) % len(FORMATS)]
    rows, outputs, inputs = tile.tile_m + 1, tile.tile_n + 3, 3 * format.row_multiple
    weights = packed(format, outputs, inputs, scale=max(outputs, inputs) ** -0.5)
    with registry.override(tile):
        launches = check_product(fenced(rows, inputs, dtype=torch.half, margin=8), weights)
        if tile in tiles.TILED:
            launches += check_input_grad(fenced(rows, outputs, dtype=torch.half), weights)
    assert {str(launch.config) for launch in launches} == {str(tile)}


@pytest.mark.slow
@pytest.mark.parametrize("tile", tiles.TILES[: -len(tiles.MPP_TILES)], ids=str)
def test_every_tile(tile):
    check_tile(tile)


@pytest.mark.parametrize("tile", tiles.MPP_TILES, ids=str)
def test_every_mpp_tile(tile, with_mpp):
    check_tile(tile)


def test_a_dense_tile_that_is_forced_is_passed_over():
    with registry.override(dense_tiles.GEMV_DEEP):
        (launch,) = check_product(fenced(1, 64, margin=8), packed(affine(), 4, 64))
    assert str(launch.config) == str(tiles.GEMV_DEEP)


def llama_call(rows):
    shapes = affine(torch.half).part_shapes([4096], 4096)
    parts = {name: torch.empty(s, dtype=d, device="meta") for name, (s, d) in shapes.items()}
    return arguments(
        torch.empty(rows, 4096, dtype=torch.half, device="meta"), PackedWeight(**parts)
    )


@needs_simulator
@pytest.mark.parametrize(
    ("chip", "rows", "tile"),
    [
        ("M1", 1, tiles.GEMV_DEEP),
        ("M1", 3, tiles.GEMV_4),
        ("M1", 8, tiles.THIN_8),
        ("M1", 2048, dense_tiles.NARROW),
        ("M5", 1, tiles.GEMV_DEEP),
        ("M5", 2048, tiles.MPP_SQUARE),
    ],
    ids=str,
)
def test_an_untuned_mac_runs_our_kernels(chip, rows, tile, simulate, fallbacks_allowed):
    simulate(chip)
    assert registry.candidates("quantized_linear", *llama_call(rows))[0] == tile
    problem = read_problem("quantized_linear", *llama_call(rows))
    assert cause_for_aten(problem, replace(CHIPS[chip], simulated=False), until_tuned=False) is None
