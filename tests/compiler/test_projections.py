"""Products on a few rows join each other, their norm and their gate; cache writes join rotary."""

import pytest
import torch
import torch.nn.functional as F
from fusion_support import assert_near
from quantized_support import FORMATS, arguments, packed
from support import assert_matches, each_dtype, exact, fenced, weights

import mps_ops
from mps_ops import registry
from mps_ops.families.projections.family import DENSE_TILES


def rms(x, gain):
    wide = x.float() if x.dtype != torch.float64 else x
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-3)).to(x.dtype)


def check(function, *operands, ops=("projections",), roundings=1):
    with mps_ops.trace() as trace, torch.no_grad():
        results = mps_ops.fuse(function)(*operands)
    for result, expected in zip(results, function(*map(exact, operands)), strict=True):
        assert_matches(result, expected, roundings)
    assert [launch.op for launch in trace.launches] == list(ops)
    return trace.launches


@each_dtype
@pytest.mark.parametrize("rows", [1, 3])
def test_a_norm_and_three_products(rows, dtype):
    def project(x, gain, bias, q, k, v):
        normal = rms(x, gain)
        return F.linear(normal, q, bias), F.linear(normal, k), normal @ v.T

    lines = [fenced(n, dtype=dtype, margin=8) for n in (72, 21)]
    matrices = [weights(n, 72, dtype=dtype, margin=0) for n in (21, 6, 9)]
    check(project, fenced(rows, 1, 72, dtype=dtype, margin=0), *lines, *matrices)


NORMS = {
    "rms_norm": lambda x, gain, shift: F.rms_norm(x, [40], gain, 1e-3),
    "layer_norm": lambda x, gain, shift: F.layer_norm(x + 100, [40], gain, shift),
    "one plus": lambda x, gain, shift: rms(x, 1.0 + gain),
}


@pytest.mark.parametrize("norm", NORMS)
def test_a_norm_with_one_product_and_its_epilogue(norm):
    def project(x, gain, shift, weight):
        return (torch.tanh(F.linear(NORMS[norm](x, gain, shift), weight)),)

    operands = fenced(2, 40, margin=0), fenced(40, margin=8), fenced(40, margin=8)
    ops = ["fuse"] * (norm == "layer_norm") + ["projections"]
    check(project, *operands, weights(7, 40, margin=0), ops=ops, roundings=4)


GATES = {
    "silu": lambda first, second: F.silu(first) * second,
    "gelu_tanh": lambda first, second: second * F.gelu(first, approximate="tanh"),
}


@pytest.mark.parametrize("gate", GATES)
def test_a_gate_of_two_products_or_of_two_halves(gate):
    def of_two(x, first, second, bias):
        return (GATES[gate](F.linear(x, first, bias), F.linear(x, second)),)

    def of_halves(x, both, bias):
        return (GATES[gate](*F.linear(x, both, bias).chunk(2, -1)[::-1]),)

    x, dense = fenced(2, 24, margin=0), lambda n: weights(n, 24, margin=0)
    check(of_two, x, dense(7), dense(7), fenced(7, margin=8))
    check(of_halves, x, dense(14), fenced(14, margin=8))


@pytest.mark.parametrize(
    "format", [FORMATS[0], *(pytest.param(x, marks=pytest.mark.slow) for x in FORMATS[1:])], ids=str
)
def test_packed_weights(format):
    (first, second), dense = zip(*(packed(format, 19, 256) for _ in range(2)), strict=True)
    x, gain = fenced(1, 256, margin=0), fenced(256, margin=0, scale=0.5)
    both = [arguments(None, weight)[1:] for weight in (first, second)]

    def gated(x, gain):
        normal = rms(x, gain)
        gate, up = (torch.ops.mps_ops.quantized_linear(normal, *own) for own in both)
        return F.silu(gate) * up

    with mps_ops.trace() as trace:
        out = mps_ops.fuse(gated)(x, gain)
    normal = rms(exact(x), exact(gain))
    assert_matches(out, F.silu(normal @ dense[0].T) * (normal @ dense[1].T))
    assert len(trace.launches) == 1


def test_many_products_on_one_activation():
    def project(x, *matrices):
        return [F.linear(F.silu(x), weight) for weight in matrices]

    operands = fenced(2, 16, margin=0), *weights(20, 16, margin=0).chunk(5)
    check(project, *operands, ops=["fuse", "projections", "projections"])


def test_strided_operands_are_copied():
    def project(x, gain, q, k):
        normal = rms(x, gain)
        return F.linear(normal, q), F.linear(normal, k)

    unaligned = fenced(5 * 16, scale=0.25).view(5, 16)
    operands = fenced(2, 16), fenced(16), unaligned, weights(3, 16, margin=0)
    launches = check(project, *operands, ops=["projections"] * 4)
    assert ["copy" in launch.kernel for launch in launches] == [True] * 3 + [False]


def test_what_is_read_elsewhere_is_still_stored():
    def project(x, gain, first, second):
        normal = rms(x, gain)
        gate = F.linear(normal, first)
        return F.silu(gate) * F.linear(normal, second), normal, gate

    operands = fenced(1, 16, margin=0), fenced(16, margin=8), *weights(10, 16, margin=0).chunk(2)
    check(project, *operands, ops=["fuse", "projections", "fuse"])


def test_an_input_that_is_written_in_between():
    def project(x, gain, weight):
        normal = rms(x, gain)
        x.zero_()
        return (F.linear(normal, weight),)

    x, others = fenced(1, 16, margin=0), (fenced(16, margin=8), weights(5, 16, margin=0))
    (expected,) = project(exact(x), *map(exact, others))
    assert_near(mps_ops.fuse(project)(x, *others)[0], expected)


def test_more_rows_and_training_take_the_usual_kernels():
    def project(x, q, k):
        return F.linear(x, q), F.linear(x, k)

    matrices = weights(10, 16, margin=0).chunk(2)
    check(project, fenced(5, 16, margin=0), *matrices, ops=["linear"] * 2)
    with mps_ops.trace() as trace:
        mps_ops.fuse(project)(fenced(1, 16, margin=0).requires_grad_(), *matrices)
    assert [launch.op for launch in trace.launches] == ["linear"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("tile", DENSE_TILES, ids=str)
def test_every_dense_tile(tile):
    def project(x, gain, q, k):
        normal = rms(x, gain)
        return F.linear(normal, q), F.linear(normal, k)

    operands = (
        fenced(3, 1048, margin=0),
        fenced(1048, margin=8),
        *weights(22, 1048, margin=0).chunk(2),
    )
    with registry.override(tile):
        assert check(project, *operands)[0].config == tile


def test_without_our_kernels_stock_does_it(no_kernels):
    def project(x, gain, first, second):
        normal = rms(x, gain)
        return (F.silu(F.linear(normal, first)) * F.linear(normal, second),)

    operands = fenced(1, 16, margin=0), fenced(16), *weights(10, 16, margin=0).chunk(2)
    check(project, *operands, ops=[])


@pytest.mark.parametrize(("batch", "queries"), [(1, 1), (3, 2)])
def test_a_smaller_cache_write_joins_the_queries_kernel(batch, queries):
    def joined(x, weight, keys, places):
        query, key = F.linear(x, weight).view(batch, queries, 8, 4).transpose(1, 2).split([6, 2], 1)
        query = query * 2
        keys.index_copy_(2, places, key * 3)
        return query

    x, weight = fenced(batch, queries, 8, margin=0), weights(32, 8, margin=0)
    keys, places = fenced(batch, 2, 5, 4), torch.tensor([3, 1])[:queries]
    expected_keys = exact(keys)
    expected = joined(exact(x), exact(weight), expected_keys, places)
    with mps_ops.trace() as trace:
        query = mps_ops.fuse(joined)(x, weight, keys, places.to("mps"))
    assert_matches(query, expected)
    assert_matches(keys, expected_keys)
    assert len(trace.launches) == 2
