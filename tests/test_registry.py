"""The choice of a config, and every config that it could choose."""

import itertools
from dataclasses import replace

import pytest
import torch
from support import check_linear, exact, fence, fenced, needs_simulator, weights

import mps_ops
from mps_ops.registry import candidates, override, tiles


def signs(*shape, margin=1):
    """In bfloat16, whose small sums of these are exact."""
    return fence(torch.randint(-1, 2, shape).bfloat16(), margin)


def check_exactly(x, w):
    with mps_ops.trace() as trace:
        out = torch.ops.mps_ops.linear(x, w)
    assert torch.equal(exact(out), (exact(x) @ exact(w).t()).bfloat16().double())
    return trace.launches


@pytest.mark.parametrize("config", tiles.SIMDGROUP_TILES, ids=str)
def test_every_config_around_its_tile(config):
    tile = config.tile_m, config.tile_n, config.tile_k
    for m, n, k in itertools.product(*((size - 1, size, size + 1) for size in tile)):
        with override(config):
            assert check_exactly(signs(m, k), signs(n, k))[0].config == config


def test_an_override_reaches_backward_nests_and_ends():
    x, w = fenced(30, 20).requires_grad_(), weights(40, 20)
    first, second, third = candidates("linear", x, w)[:3]
    with mps_ops.trace() as trace:
        with override(second):
            with override(third):
                out = torch.ops.mps_ops.linear(x, w)
            out.backward(fenced(30, 40))
        torch.ops.mps_ops.linear(x, w)
    assert [launch.config for launch in trace.launches] == [third, second, first]


def test_a_config_that_cannot_run_is_refused_with_the_reason():
    huge = replace(tiles.SQUARE, tile_k=256)
    with override(huge), pytest.raises(ValueError, match="bytes of threadgroup memory, over"):
        torch.ops.mps_ops.linear(fenced(3, 4), weights(5, 4))


def test_bad_questions():
    x = torch.ones(3, 4)
    with pytest.raises(ValueError, match="no operator 'cosine'"):
        candidates("cosine", x)
    with pytest.raises(RuntimeError, match=r"\(3, 4\) and weight of shape \(4, 3\)"):
        candidates("linear", x, x.t())
    with pytest.raises(TypeError, match="not '64x64'"), override("64x64"):
        pass
    assert candidates("linear", x.double(), x.double()) == []


@needs_simulator
def test_the_choice_depends_on_shape_dtype_and_chip(simulate):
    def favourite(m, dtype=torch.float32):
        x, w = (torch.empty(size, 512, dtype=dtype, device="meta") for size in (m, 512))
        return candidates("linear", x, w.t())[0]

    assert len({favourite(20), favourite(40), favourite(512), favourite(512, torch.half)}) == 4
    on_m1 = favourite(512, torch.half)
    simulate("M1 Max")
    assert favourite(512, torch.half) != on_m1


def test_a_growing_sequence_compiles_few_kernels():
    x, w = fenced(700, 8, margin=8), weights(72, 8, margin=8)
    names = {launch.kernel for m in range(1, 701) for launch in check_linear(x[:m], w)}
    assert 1 < len(names) <= 16
