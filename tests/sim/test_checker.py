"""Each check of the checking simulator has a planted fault, beside the same kernel without it."""

import pytest
import torch
from support import needs_simulator

pytestmark = needs_simulator

# A fault is switched on at run time, so that one compiled kernel shows both sides.
KERNEL = """#include <metal_stdlib>
using namespace metal;
kernel void probe(device const float* source, device float* target, constant long& faulty,
                  uint i [[thread_index_in_threadgroup]], uint g [[threadgroup_position_in_grid]]) {
  threadgroup float shared[64];
  BODY
}"""
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
SOURCE = "of buffer 0 'source'"
TARGET = "of buffer 1 'target'"
SHARED = "of threadgroup array 'shared'"

FAULTS = {
    "a read past the end": ("target[i] = source[i + faulty];", f"read .* byte 256 {SOURCE}"),
    "a read before the start": ("target[i] = source[i - faulty];", f"read .* byte -4 {SOURCE}"),
    "a write past the end": ("target[i + faulty] = 1;", f"out-of-bounds write .* {TARGET}"),
    "a wild read": ("target[i] = source[faulty << 40];", "out-of-bounds read"),
    "a write to a const buffer": (
        "if (faulty) { ((device float*)source)[i] = 1; }",
        f"write .* {SOURCE}",
    ),
    "an atomic past the end": (
        "atomic_fetch_add_explicit((device atomic_int*)target + i + faulty, 1, "
        "memory_order_relaxed);",
        f"out-of-bounds .* {TARGET}",
    ),
    "a write past an array": (
        f"shared[i + faulty] = 1; {BARRIER} target[i] = shared[1];",
        f"out-of-bounds write .* byte 256 {SHARED}",
    ),
    "a read past an array": (
        f"shared[i] = 1; {BARRIER} target[i] = shared[i + faulty];",
        f"out-of-bounds read .* {SHARED}",
    ),
    "a matrix past the end": (
        "simdgroup_float8x8 m; simdgroup_load(m, source + faulty); simdgroup_store(m, target);",
        f"out-of-bounds read .* {SOURCE}",
    ),
    "a misaligned vector load": (
        "float4 v = *(device const float4*)(source + faulty); target[i] = v.x + v.w;",
        f"misaligned access at program_source:6, which needs 16-byte .* {SOURCE}",
    ),
    "a misaligned vector store": (
        "*(device float2*)(target + faulty) = float2(1);",
        f"misaligned .* {TARGET}",
    ),
    "a read of what nothing wrote": (
        f"if (i >= faulty) {{ shared[i] = 1; }} {BARRIER} target[i] = shared[0];",
        f"nothing wrote.* byte 0 {SHARED}",
    ),
    "a read of what an earlier threadgroup wrote": (
        f"if (g == 0 || !faulty) {{ shared[i] = 1; }} {BARRIER} target[i] = shared[0];",
        r"threadgroup \(1, 0, 0\).*nothing wrote",
    ),
    "a read after a write, with no barrier": (
        f"shared[i] = 1; if (!faulty) {{ {BARRIER} }} target[i] = shared[i % 32];",
        f"race: read of a write by thread 0.* {SHARED}",
    ),
    "a write after a read, with no barrier": (
        f"shared[i] = 1; {BARRIER} target[i] = shared[63 - i]; if (!faulty) {{ {BARRIER} }}"
        "if (i >= 32) { shared[i] = 2; }",
        f"race: write over what another thread read.* {SHARED}",
    ),
    "two writes": (
        f"shared[i >> faulty] = i; {BARRIER} target[i] = shared[0];",
        f"race: write over a write.* {SHARED}",
    ),
    "a barrier that orders no memory": (
        "shared[i] = 1;"
        "threadgroup_barrier(faulty ? mem_flags::mem_none : mem_flags::mem_threadgroup);"
        "target[i] = shared[63 - i];",
        f"race.* {SHARED}",
    ),
    "a simdgroup barrier between simdgroups": (
        "shared[i] = 1; simdgroup_barrier(mem_flags::mem_threadgroup);"
        "target[i] = shared[faulty ? i % 32 : i ^ 1];",
        f"race.* {SHARED}",
    ),
    "a skipped barrier": (
        f"if (i >= faulty) {{ {BARRIER} }} target[i] = 1;",
        "thread 0 skips the barrier at program_source:6",
    ),
    "two different barriers": (
        f"if (i >= 32 * faulty) {{ {BARRIER} }} else {{\n{BARRIER} }}",
        "skips the barrier",
    ),
    "a skipped reduction": (
        "if (i >= faulty) { target[i] = simd_sum(source[i]); }",
        "lane 0 of simdgroup 0 skips the simdgroup call at program_source:6",
    ),
    "a matmul without a lane": (
        "if (i < faulty) { return; } simdgroup_float8x8 m(1.0f); simdgroup_multiply(m, m, m);",
        "lane 0 of simdgroup 0 skips",
    ),
}


def compiled(body):
    return torch.mps.compile_shader(KERNEL.replace("BODY", body)).probe


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fires_and_the_next_launch_works(fault):
    body, message = FAULTS[fault]
    kernel = compiled(body)
    source, target = (torch.ones(72, device="mps")[4:68] for _ in range(2))
    with pytest.raises(RuntimeError, match=f"kernel probe, .*{message}"):
        kernel(source, target, 1, threads=128, group_size=64)
    kernel(source, target, 0, threads=128, group_size=64)


def test_the_gaps_of_a_strided_tensor_are_outside_it():
    kernel = compiled("target[i] = source[2 * i + faulty];")
    source, target = torch.arange(128.0, device="mps")[::2], torch.zeros(64, device="mps")
    kernel(source, target, 0, threads=64)
    assert torch.equal(target.cpu(), source.cpu())
    with pytest.raises(RuntimeError, match=f"read .* byte 4 {SOURCE}"):
        kernel(source, target, 1, threads=64)


def test_a_thread_that_has_returned_does_not_count_at_a_barrier():
    kernel = compiled(f"if (i > 2) {{ return; }} shared[i] = i; {BARRIER} target[i] = shared[2];")
    target = torch.zeros(3, device="mps")
    kernel(target.clone(), target, 0, threads=64)
    assert target.tolist() == [2, 2, 2]


def test_unchecked_threadgroup_memory_starts_as_nan(simulate):
    simulate(checked=False)
    target = torch.zeros(64, device="mps")
    compiled("target[i] = shared[i];")(target.clone(), target, 0)
    assert target.isnan().all()


def test_a_constant_buffer_must_start_on_four_bytes():
    kernel = torch.mps.compile_shader("kernel void probe(constant half* x) {}").probe
    x = torch.zeros(8, dtype=torch.half, device="mps")
    kernel(x[2:])
    with pytest.raises(RuntimeError, match=r"buffer 0 'x' .* multiple of 4 bytes"):
        kernel(x[1:])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: x.double(), "float64"),
        (lambda x: x + torch.ones(2), "same device"),
        (lambda x: x.numpy(), "mps"),
    ],
    ids=["float64", "mixed devices", "numpy"],
)
def test_the_device_refuses_what_a_mac_refuses(action, message):
    with pytest.raises((TypeError, RuntimeError), match=message):
        action(torch.ones(2, device="mps"))
