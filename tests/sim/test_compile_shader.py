"""torch.mps.compile_shader, as a script written for a Mac uses it."""

import pytest
import torch
from support import assert_matches, each_dtype, exact, fenced

from mps_ops.codegen.assembly import METAL_TYPES

HEADER = "#include <metal_stdlib>\nusing namespace metal;\n"


@pytest.fixture(scope="module")
def library():
    return torch.mps.compile_shader(
        HEADER
        + """
        kernel void fill(device float* out, constant float& value, constant long& step,
                         uint i [[thread_position_in_grid]]) {
          out[i] = value + step * i;
        }
        kernel void pick(device int* out, constant int* values,
                         uint i [[thread_position_in_grid]]) {
          out[i] = values[i];
        }
        kernel void sizes(device uint2* out, uint2 i [[thread_position_in_grid]],
                          uint2 n [[threads_per_threadgroup]]) {
          out[5 * i.y + i.x] = n.yx;
        }
        [[max_total_threads_per_threadgroup(96)]]
        kernel void total(device atomic_int* out, uint i [[thread_index_in_threadgroup]],
                          uint lane [[thread_index_in_simdgroup]]) {
          threadgroup int shared[96];
          shared[i] = i;
          threadgroup_barrier(mem_flags::mem_threadgroup);
          const int sum = simd_sum(shared[95 - i]);
          if (lane == 0) {
            atomic_fetch_add_explicit(out, sum, memory_order_relaxed);
          }
        }"""
    )


def test_the_grid_defaults_to_the_first_tensor_and_views_keep_their_offset(library):
    whole = torch.zeros(2004, device="mps")
    library.fill(whole[2:-2], 0.5, 2)
    assert whole.tolist() == [0, 0, *(0.5 + 2 * i for i in range(2000)), 0, 0]


def test_lists_and_casts(library):
    out = torch.zeros(3, dtype=torch.int32, device="mps")
    library.pick(out, [7, -8, 9], arg_casts="int32")
    assert out.tolist() == [7, -8, 9]


def test_threadgroups_shrink_at_the_edges(library):
    out = torch.zeros(3, 5, 2, dtype=torch.int32, device="mps")
    library.sizes(out, threads=(5, 3), group_size=(4, 2))
    assert out[0, 0].tolist() == [2, 4]
    assert out[2, 4].tolist() == [1, 1]


def test_properties_barriers_and_atomics(library):
    kernel = library.total
    assert kernel.thread_execution_width == 32
    assert kernel.max_threads_per_threadgroup == 96
    assert kernel.static_thread_group_memory_length == 384
    out = torch.zeros(1, dtype=torch.int32, device="mps")
    kernel(out, threads=192, group_size=96)
    assert out.item() == 2 * sum(range(96))


def test_bad_calls(library):
    out = torch.zeros(4, device="mps")
    assert {"fill", "total"} <= set(dir(library))
    with pytest.raises(RuntimeError, match="Failed to create function state object"):
        library.absent(out)
    with pytest.raises(RuntimeError, match="CPU tensor"):
        library.fill(out.cpu(), 1.0, 1)
    with pytest.raises(RuntimeError, match="Unsupported argument type"):
        library.fill(out, "one", 1)
    with pytest.raises(ValueError, match="Threadgroup size exceeds"):
        library.fill(out, 1.0, 1, threads=2048, group_size=2048)


@each_dtype
def test_a_template_with_a_host_name(dtype):
    source = """
        template <typename T>
        kernel void scale(device T* x, uint i [[thread_position_in_grid]]) {
          x[i] = T(precise::exp(float(x[i])) / 4.0);
        }
        template [[host_name("scale_it")]] kernel void scale<TYPE>(device TYPE*, uint);"""
    x = fenced(77, dtype=dtype)
    expected = exact(x).exp() / 4
    torch.mps.compile_shader(HEADER + source.replace("TYPE", METAL_TYPES[dtype])).scale_it(x)
    assert_matches(x, expected)


def test_a_packed_vector_is_aligned_only_as_its_elements_are():
    library = torch.mps.compile_shader(
        HEADER
        + """
        kernel void reverse(device packed_half4* out, device const packed_half4* in,
                            uint i [[thread_position_in_grid]]) {
          static_assert(sizeof(packed_float3) == 12 && alignof(packed_float4) == 4, "");
          out[i] = packed_half4(half4(in[i]).wzyx);
        }"""
    )
    x, out = (fenced(12, dtype=torch.half) for _ in range(2))
    library.reverse(out, x, threads=3)
    assert torch.equal(out.cpu(), x.cpu().view(3, 4).flip(1).flatten())
