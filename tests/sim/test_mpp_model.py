"""The simulator's model of MPP: it runs what runs on a Mac, and refuses what does not."""

import pytest
import torch
from support import assert_matches, each_dtype, exact, fenced, needs_simulator, weights
from torch.utils._cpp_embed_headers import _embed_headers

from tools.wheels import NEWEST_TORCH, macos_wheel

pytestmark = [needs_simulator, pytest.mark.usefixtures("with_mpp")]

SHADER = """
#include <metal_stdlib>
#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>
using namespace metal;
using namespace mpp::tensor_ops;
using Extents = dextents<int, 2>;

kernel void product(device {element}* x, device {element}* w, device float* out,
                    uint index [[thread_position_in_grid]]) {{
  using Operand = tensor<device {element}, Extents, tensor_inline>;
  Operand a(x, Extents({k}, 13), array<int, 2>{{{step}, 32}});
  Operand b(w, Extents({k}, 16), array<int, 2>{{1, 32}});
  tensor<device float, Extents, tensor_inline> c(out, Extents(16, 13));
  constexpr auto shape = matmul2d_descriptor({tile}, false, true, {options});
  matmul2d<shape, execution_simdgroups<{scope}>> op;
  auto sums = op.get_destination_cooperative_tensor<decltype(a), decltype(b), float>();
  {body}
}}
"""
SOUND = {
    "element": "float",
    "k": 32,
    "step": 1,
    "tile": "16, 16, static_cast<int>(dynamic_extent)",
    "options": "false",
    "scope": 2,
    "body": "op.run(a, b, sums); sums.store(c);",
}
ACCUMULATES = "false, matmul2d_descriptor::mode::multiply_accumulate"


def run(**changes):
    """The output, which starts as ones, and the true product."""
    x, w = fenced(13, 32, margin=0), weights(16, 32, margin=0)
    out = torch.ones(13, 16, device="mps")
    library = torch.mps.compile_shader(SHADER.format(**SOUND | changes))
    library.product(x, w, out, threads=64, group_size=64)
    return out, exact(x) @ exact(w).t()


def test_a_cooperative_destination():
    assert_matches(*run())


def test_a_plain_destination_is_overwritten_or_added_to():
    assert_matches(*run(body="op.run(a, b, c);"))
    out, product = run(body="op.run(a, b, c);", options=ACCUMULATES)
    assert_matches(out, product + 1)


def test_a_loop_over_k():
    body = """sums.load(c);
        for (int k = 0; k < 32; k += 16) {
          auto left = a.slice<16, dynamic_extent>(k, 0);
          auto right = b.slice<16, 16>(k, 0);
          op.run(left, right, sums);
        }
        sums.store(c);"""
    out, product = run(body=body, tile="16, 16, 16", options=ACCUMULATES)
    assert_matches(out, product + 1)


def test_nothing_is_zeroed_for_you():
    assert run(k=0)[0].isnan().all()
    assert run(options=ACCUMULATES)[0].isnan().all()


def test_relaxed_float_loses_bits():
    out, product = run(options="true")
    assert 1e-5 < (exact(out) - product).abs().max() < 1e-2


def test_the_layout_varies():
    body = """for (ushort i = 0; i < 3; ++i) {
        out[3 * index + i] = sums.is_valid_element(i) ? sums.get_multidimensional_index(i)[0] : -1;
    }"""
    layouts = {tuple(run(body=body)[0].flatten().tolist()) for _ in range(4)}
    assert len(layouts) == 4
    assert any(-1 in layout for layout in layouts)


REFUSED_BY_THE_COMPILER = {
    "m or n must be a multiple of 16": {"tile": "8, 8, 16"},
    "1, 4 or a multiple of 8": {"tile": "16, 2, 16"},
    "k must be dynamic or a multiple of 16": {"tile": "16, 16, 8"},
    "no tensor of const elements": {"element": "const float"},
    "no product of these element types": {"element": "short"},
    "no matching member function for call to 'run'": {"body": "op.run(a.slice(0, 0), b, sums);"},
    "no member named 'static_slice'": {"body": "a.static_slice(0, 0);"},
    "no member named 'get_mask'": {"body": "sums.get_mask(0);"},
    "static extent cannot become dynamic": {"body": "b.slice<16, 16>(0, 0).slice(0, 0);"},
    "store cannot change the element type": {
        "body": "op.get_destination_cooperative_tensor<decltype(a), decltype(b), half>().store(c);"
    },
    "no matching constructor": {"body": "float own[4]; decltype(c) d(own, Extents(2, 2));"},
}
REFUSED_AT_RUN_TIME = {
    "innermost stride must be 1": {"step": 2},
    "lines must not overlap": {"k": 33},
    "differs from the launch": {"scope": 4},
    "not every thread reaches": {"body": "if (index == 40) { return; } op.run(a, b, sums);"},
    "slice reaches past its tensor": {"body": "a.slice<16, 16>(0, 0);"},
    "2 GB or more from its base": {
        "body": "decltype(c)(out, Extents(1 << 20, 999)).slice(0, 512);"
    },
    "invalid element has no index": {
        "body": "for (ushort i = 0; i < 5; ++i) { sums.get_multidimensional_index(i); }"
    },
}


@pytest.mark.parametrize("message", REFUSED_BY_THE_COMPILER | REFUSED_AT_RUN_TIME)
def test_a_planted_fault_fires(message):
    error = SyntaxError if message in REFUSED_BY_THE_COMPILER else RuntimeError
    with pytest.raises(error, match=message):
        run(**(REFUSED_BY_THE_COMPILER | REFUSED_AT_RUN_TIME)[message])


def test_an_older_macos_has_no_mpp(simulate):
    simulate("M4")
    with pytest.raises(SyntaxError, match=r"needs Metal 4\.0"):
        run()


PYTORCHS_KERNEL = """
kernel void product(device const TYPE* x, device const TYPE* w, device TYPE* out,
                    constant MatmulParams<uint64_t>& params) {
  const MatmulTile<TYPE> tile = {x, w, out, 27, 45, 19};
  matmul_mpp_gemm<TYPE, 32, 64, false, true>(tile, params);
}
"""


@each_dtype
def test_pytorchs_own_mpp_gemm(dtype):
    from mps_ops.codegen.assembly import METAL_TYPES

    lines = ["#include <ATen/native/mps/kernels/Matmul.h>", "\n"]
    header = _embed_headers(lines, [macos_wheel(NEWEST_TORCH) / "torch/include"], set())
    library = torch.mps.compile_shader(header + PYTORCHS_KERNEL.replace("TYPE", METAL_TYPES[dtype]))
    x, w = fenced(27, 19, dtype=dtype), weights(45, 19, dtype=dtype)
    out = torch.full((27, 45), torch.nan, dtype=dtype, device="mps")
    sizes = [0, 0]  # this function takes them from the tile
    library.product(
        x, w, out, [*sizes, *x.stride(), *w.t().stride(), 45, 1], threads=64, group_size=64
    )
    assert_matches(out, exact(x) @ exact(w).t())
