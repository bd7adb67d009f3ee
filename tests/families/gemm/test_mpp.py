"""Our MPP kernel."""

import itertools

import pytest
import torch
from support import (
    assert_matches,
    check_linear,
    each_dtype,
    exact,
    fenced,
    needs_simulator,
    planned,
    weights,
)

import mps_ops
from mps_ops.families.gemm import tiles
from mps_ops.families.gemm.configs import MppConfig, SimdgroupConfig
from mps_ops.registry import override
from mps_ops.sim import executor
from mps_ops.sim.chips import CHIPS

pytestmark = pytest.mark.usefixtures("with_mpp")


@each_dtype
@pytest.mark.parametrize(
    ("x_order", "w_order"), list(itertools.product([(0, 1), (1, 0)], repeat=2))
)
def test_either_orientation_with_the_whole_epilogue(x_order, w_order, dtype):
    x, w = fenced(45, 21, dtype=dtype, order=x_order), weights(67, 21, dtype=dtype, order=w_order)
    with override(tiles.MPP_SMALL):
        (launch,) = check_linear(x, w, fenced(67, dtype=dtype), fenced(45, 1, dtype=dtype), "gelu")
    assert launch.config == tiles.MPP_SMALL


@pytest.mark.parametrize(("m", "aligned"), [(64, True), (65, False)])
def test_an_aligned_problem_has_no_edge_path(m, aligned):
    with override(tiles.MPP_SMALL):
        (launch,) = check_linear(fenced(m, 9), weights(32, 9))
    assert f"#define ALIGNED {int(aligned)}" in launch.source


def test_training():
    x, w = fenced(40, 33).requires_grad_(), weights(35, 33).requires_grad_()
    upstream = fenced(40, 35, scale=0.2)
    with override(tiles.MPP_SMALL), mps_ops.trace() as trace:
        torch.ops.mps_ops.linear(x, w, activation="tanh").backward(upstream)
    assert sum("mpp" in each.kernel for each in trace.launches) == 3
    inner = exact(upstream) * (1 - (exact(x) @ exact(w).t()).tanh() ** 2)
    assert_matches(x.grad, inner @ exact(w))
    assert_matches(w.grad, inner.t() @ exact(x))


@pytest.mark.parametrize(
    "x",
    [lambda: fenced(40, 18)[:, ::2], lambda: fenced(1, 9).expand(40, 9), lambda: fenced(40, 0)],
    ids=["gaps", "broadcast", "empty"],
)
def test_what_mpp_cannot_read_goes_to_the_simdgroup_core(x):
    x = x()
    (launch,) = check_linear(x, weights(33, x.shape[1]))
    assert isinstance(launch.config, SimdgroupConfig)


def test_no_panel_reaches_2_gb():
    def chosen(transposed):
        plan = planned(512, 20_000, 60_000, CHIPS["M5"], transposed=transposed)
        return plan.launches[0].config

    assert isinstance(chosen(transposed=False), MppConfig)  # each panel has its own base
    assert isinstance(chosen(transposed=True), SimdgroupConfig)


@pytest.mark.parametrize(("k", "kind"), [(65535, MppConfig), (65536, SimdgroupConfig)])
def test_a_very_long_stride_is_not_trusted(k, kind):
    assert isinstance(planned(512, k, 512, CHIPS["M5"]).launches[0].config, kind)


@needs_simulator
def test_a_failed_probe_sets_all_of_mpp_aside_with_one_warning(untried_kernels, fallbacks_allowed):
    fault = executor.planted_fault("create_shader_library", "no such header", kernel="mpp")
    with fault, pytest.warns(RuntimeWarning, match="mpp.*no such header") as heard:
        launches = [check_linear(fenced(m, 9), weights(300, 9))[0] for m in (20, 70, 300)]
    assert len(heard) == 1
    assert all(isinstance(each.config, SimdgroupConfig) for each in launches)
