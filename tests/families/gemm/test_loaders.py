"""Unaligned operands in packed vectors, and every way through the prefetching loop."""

import itertools
from dataclasses import replace

import pytest
import torch
from support import check_linear, fenced, weights

from mps_ops.families.gemm import tiles
from mps_ops.registry import override

PREFETCHING = replace(tiles.SMALL, prefetch=True)
ROWS, COLUMNS = (0, 1), (1, 0)
each_size = pytest.mark.parametrize("dtype", [torch.half, torch.float32], ids=["16", "32"])


@each_size
@pytest.mark.parametrize(
    ("tile", "m", "order", "layouts"),
    [
        (PREFETCHING, 35, ROWS, "nptp"),
        (PREFETCHING, 35, COLUMNS, "tpnp"),
        (tiles.THIN_8_WIDE, 3, COLUMNS, "np"),
        (tiles.THIN_8, 3, ROWS, "nptp"),
        (tiles.GEMV_ACROSS, 1, COLUMNS, "npnp"),
        (tiles.GEMV_DEEP, 1, ROWS, "nptp"),
    ],
    ids=str,
)
def test_a_line_may_end_anywhere_in_a_chunk(tile, m, order, layouts, dtype):
    for more in range(9):
        rows, n, k = m + more * (m > 8), 32 + more + 1, 32 + more
        x = fenced(rows, k, dtype=dtype, order=order if m > 1 else ROWS)
        w = weights(n, k, dtype=dtype, order=order)
        with override(tile):
            (launch,) = check_linear(x, w)
        assert launch.kernel.endswith(layouts)


@each_size
def test_a_last_slice_that_is_shorter_than_a_chunk(dtype):
    with override(replace(tiles.GEMV_DEEP, splits=2)):
        launches = check_linear(fenced(1, 65, dtype=dtype), weights(9, 65, dtype=dtype))
    assert [launch.kernel.endswith("nptp_wide") for launch in launches] == [True, False]


def test_lines_that_have_gaps_or_are_short_go_element_by_element():
    for x, w in (fenced(35, 40)[:, ::2], weights(33, 40)[:, ::2]), (fenced(35, 3), weights(33, 3)):
        with override(PREFETCHING):
            assert check_linear(x, w)[0].kernel.endswith("_nt")


def test_prefetching_takes_any_number_of_steps():
    for steps, more in itertools.product(range(6), (0, 1)):
        k = steps * PREFETCHING.tile_k + more
        with override(PREFETCHING):
            check_linear(fenced(35, k), weights(33, k))
