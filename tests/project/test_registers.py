"""The register check itself. `./run registers` applies it to all the chosen kernels."""

from dataclasses import replace

import pytest
from support import needs_simulator

from mps_ops.registry.family import KERNEL_SETS
from mps_ops.sim.chips import CHIPS
from tools.registers import budget, calibration, layers
from tools.registers.__main__ import count_over_budget
from tools.registers.estimate import Source, estimate

pytestmark = needs_simulator


def holding(sums, threads):
    text = f"""
    #include <metal_stdlib>
    [[max_total_threads_per_threadgroup({threads})]]
    kernel void hold(device float* x, uint lane [[thread_position_in_grid]]) {{
      float sums[{sums}] = {{}};
      for (uint step = 0; step < uint(x[0]); ++step) {{
        const float term = x[step + lane];
        #pragma clang loop unroll(full)
        for (int i = 0; i < {sums}; ++i) {{
          sums[i] = sums[i] * term + i;
        }}
      }}
      #pragma clang loop unroll(full)
      for (int i = 0; i < {sums}; ++i) {{
        x[{sums} * lane + i] = sums[i];
      }}
    }}
    """
    return Source(text, "hold")


def test_a_register_is_counted_for_each_value():
    fewer, found = estimate(holding(60, 128)), estimate(holding(100, 128))
    assert 40 <= found.registers - fewer.registers <= 44  # the compiler's temporaries vary
    assert (found.limit, found.spilled_bytes) == (128, 0)


def test_a_large_threadgroup_leaves_fewer():
    found = estimate(holding(120, 512))
    assert found.limit == 104
    assert found.spilled_bytes >= 4 * (120 - 104)


def test_a_planted_spill_fails_the_check(capsys):
    assert count_over_budget({"lean": holding(100, 128), "greedy": holding(180, 128)}) == 1
    printed = capsys.readouterr().out
    assert "greedy" in printed
    assert "lean" not in printed


@pytest.mark.slow
def test_the_allowance_is_what_mlx_needs():
    """Its tile of two simdgroups has so many sums that ragged edges leave it no room."""
    spills = {label: estimate(x).spilled_bytes for label, x in calibration.mlx_kernels()}
    others = [size for label, size in spills.items() if "sg1x2, ragged" not in label]
    assert max(others) == budget.ALLOWANCE


@pytest.mark.slow
def test_the_layers_reach_every_kind_of_kernel():
    reached = set(map(type, layers.chosen_kernels(replace(CHIPS["M2 Ultra"], simulated=False))))
    kinds = {type(kernel) for each in KERNEL_SETS for kernel in each.samples()}
    assert kinds <= reached


def test_a_loop_that_must_stay_rolled_does():
    def registers(pragma):
        text = f"""
        kernel void probe(device float* x, uint i [[thread_position_in_grid]]) {{
          float held[8];
          _Pragma("clang loop unroll({pragma})")
          for (int j = 0; j < 8; ++j) {{ held[j] = x[i * j]; }}
          x[i] = held[3] * held[7];
        }}"""
        return estimate(Source(text, "probe")).registers

    assert registers("disable") > registers("full")
