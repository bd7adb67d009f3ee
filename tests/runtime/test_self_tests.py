"""A kernel is trusted only after its self-test, and one that fails is disabled."""

import ctypes
import itertools
import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from support import assert_matches, check_linear, exact, fenced, needs_simulator, weights

import mps_ops
from mps_ops import _C
from mps_ops.registry.family import KERNEL_SETS
from mps_ops.runtime import device, kernels, self_test_results, self_tests, settings
from mps_ops.runtime.planned_call import PlannedCall
from mps_ops.sim import executor

pytestmark = [needs_simulator, pytest.mark.usefixtures("untried_kernels")]

FAULTS = {
    "it does not compile": ("create_shader_library", "no such builtin", "no such builtin"),
    "it has no pipeline": ("get_kernel_function", "out of registers", "out of registers"),
    "it is refused": ("dispatch", "too many threads", "too many threads"),
    "it silently does nothing": ("dispatch", "", "wrong result.*nan"),
}


@pytest.fixture
def operands():
    return fenced(70, 20), weights(300, 20)


@pytest.fixture
def favourite(operands):
    """Part of the name of the kernel that the rules choose."""
    return str(mps_ops.registry.candidates("linear", *operands)[0]).replace(" ", "_")


@pytest.fixture
def tried(monkeypatch):
    """The kernels that have had a self-test."""
    seen = []
    find_fault = self_tests.find_fault
    monkeypatch.setattr(self_tests, "find_fault", lambda *a: seen.append(a[0]) or find_fault(*a))
    return seen


@pytest.mark.parametrize("fault", FAULTS)
def test_the_next_candidate_takes_over_with_one_warning(
    fault, operands, favourite, fallbacks_allowed
):
    call, message, expected = FAULTS[fault]
    x, w = operands
    with executor.planted_fault(call, message, kernel=favourite):
        with pytest.warns(RuntimeWarning, match=f"{favourite}.*doctor --json.*{expected}") as heard:
            launches = [check_linear(x[:rows], w)[0] for rows in (70, 69, 70)]
        assert len(heard) == 1
    assert launches[0].config == mps_ops.registry.candidates("linear", x, w)[1]


@pytest.mark.parametrize("fault", FAULTS)
def test_strict_raises_every_time(fault, operands, favourite):
    call, message, expected = FAULTS[fault]
    with executor.planted_fault(call, message, kernel=favourite):
        for _ in range(2):
            with pytest.raises(RuntimeError, match=f"disabled.*{expected}"):
                torch.ops.mps_ops.linear(*operands)


def test_stock_takes_over_when_no_kernel_is_left(operands, fallbacks_allowed):
    x, w = operands
    fault = executor.planted_fault("create_shader_library")
    with fault, pytest.warns(RuntimeWarning, match="disabled"), mps_ops.trace() as trace:
        out = torch.ops.mps_ops.linear(x, w)
    assert not trace.launches
    assert "no kernel is left" in trace.fallbacks[0].reason
    assert_matches(out, exact(x) @ exact(w).t())


def test_a_tile_above_the_pipelines_thread_limit_is_never_used(operands, fallbacks_allowed):
    with executor.pipeline_thread_limit(64), pytest.warns(RuntimeWarning, match="exceeds 64"):
        (launch,) = check_linear(*operands)
    assert launch.config.threads <= 64


def test_threads_share_one_trial_and_one_warning(operands, favourite, tried, fallbacks_allowed):
    x, w = operands
    fault = executor.planted_fault("dispatch", "", kernel=favourite)
    with fault, warnings.catch_warnings(record=True) as heard, ThreadPoolExecutor(4) as pool:
        warnings.simplefilter("always")
        outputs = list(pool.map(lambda rows: torch.ops.mps_ops.linear(x[:rows], w), range(66, 70)))
    assert len(heard) == 1
    assert len(tried) == len(set(tried)) == 2
    for out in outputs:
        assert_matches(out, exact(x)[: len(out)] @ exact(w).t())


def test_a_fault_that_is_first_met_in_backward(operands, fallbacks_allowed):
    x, w = (each.requires_grad_() for each in operands)
    out = torch.ops.mps_ops.linear(x, w, activation="tanh")
    fault = executor.planted_fault("dispatch", "", kernel="pointwise")
    with fault, pytest.warns(RuntimeWarning, match="pointwise"), mps_ops.trace() as trace:
        out.sum().backward()
    assert [fallback.op for fallback in trace.fallbacks] == ["fuse"]
    assert_matches(x.grad, (1 - (exact(x) @ exact(w).t()).tanh() ** 2) @ exact(w))


def test_a_trial_leaves_no_mark_and_ignores_the_callers_modes(operands, tried):
    states = torch.get_rng_state(), torch.mps.get_rng_state()
    with torch.device("meta"), torch.inference_mode(), mps_ops.trace() as trace:
        torch.ops.mps_ops.linear(*operands)
    assert len(tried) == len(trace.launches) == 1
    assert torch.equal(states[0], torch.get_rng_state())
    assert torch.equal(states[1], torch.mps.get_rng_state())


def test_a_bad_verdict_outlives_the_process_until_a_new_trial(operands, favourite, tried):
    fault = executor.planted_fault("dispatch", "", kernel=favourite)
    with fault, pytest.raises(RuntimeError, match="wrong result"):
        check_linear(*operands)
    kernels.forget_all()
    with pytest.raises(RuntimeError, match=r"wrong result.*delete"):
        check_linear(*operands)
    assert kernels.run_self_test(tried[0]) is None
    kernels.forget_all()
    check_linear(*operands)
    assert len(tried) == 2


@pytest.mark.parametrize("change", ["nothing", "chip", "macos", "torch", "source"])
def test_a_verdict_holds_for_one_source_chip_macos_and_torch(change, operands, tried, monkeypatch):
    check_linear(*operands)
    gpu = device.required_device()
    source = tried[0].source
    patches = {
        "nothing": (device, "_current", gpu),
        "chip": (device, "_current", replace(gpu, name="Apple M9")),
        "macos": (device, "_current", replace(gpu, macos_build="99A1")),
        "torch": (torch, "__version__", "2.99.0"),
        "source": (type(tried[0]), "source", source + "// edited"),
    }
    monkeypatch.setattr(*patches[change])
    kernels.forget_all()
    check_linear(*operands)
    assert len(tried) == (1 if change == "nothing" else 2)


@pytest.mark.parametrize(
    ("variable", "value", "release", "is_new"),
    [
        ("PYTORCH_MPS_FAST_MATH", "1", "2.11.0", True),
        ("PYTORCH_MPS_FAST_MATH", "0", "2.11.0", False),
        ("PYTORCH_MPS_METAL_VERSION", "3.1", "2.15.0", True),
        ("PYTORCH_MPS_METAL_VERSION", "3.1", "2.14.0", False),
    ],
)
def test_a_verdict_holds_for_one_way_of_compiling(
    variable, value, release, is_new, operands, tried, monkeypatch
):
    monkeypatch.setattr(settings, "shader_options", settings.shader_options.__wrapped__)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(release))
    check_linear(*operands)
    monkeypatch.setenv(variable, value)
    kernels.forget_all()
    check_linear(*operands)
    assert len(tried) == 1 + is_new


def fail_calls(monkeypatch, owner, name, error, numbers):
    """Makes the calls with these numbers raise, counting from 0."""
    original = getattr(owner, name)
    counter = itertools.count()

    def failing(*args):
        if next(counter) in numbers:
            raise error
        return original(*args)

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize(
    ("owner", "name", "number", "error"),
    [
        (self_tests, "moved_whole", 0, torch.AcceleratorError("index 9 is out of bounds")),
        (torch.Tensor, "cpu", 0, torch.AcceleratorError("pending before the launch")),
        (torch.Tensor, "cpu", 1, torch.AcceleratorError("another thread's, meanwhile")),
        (self_tests, "moved_whole", 0, RuntimeError("MPS backend out of memory")),
        (self_tests, "replay", 0, torch.OutOfMemoryError("no room")),
        (self_tests, "fault_in", 0, RuntimeError("DefaultCPUAllocator: can't allocate memory")),
        (_C, "compile_kernel", 0, RecursionError("too deep")),
        (_C, "compile_kernel", 0, KeyboardInterrupt()),
    ],
)
def test_the_callers_error_is_raised_and_sets_no_kernel_aside(
    owner, name, number, error, operands, favourite, monkeypatch
):
    fail_calls(monkeypatch, owner, name, error, {number})
    with pytest.raises(type(error)) as caught:
        torch.ops.mps_ops.linear(*operands)
    assert caught.value is error
    assert favourite in check_linear(*operands)[0].kernel


def test_a_gpu_error_that_follows_each_launch_is_the_kernels(operands, monkeypatch):
    fail_calls(monkeypatch, torch.Tensor, "cpu", torch.AcceleratorError("page fault"), {1, 3})
    with pytest.raises(RuntimeError, match=r"disabled.*page fault"):
        torch.ops.mps_ops.linear(*operands)


@pytest.mark.parametrize("family", KERNEL_SETS, ids=lambda family: family.name)
def test_a_trial_launches_the_largest_threadgroup_that_its_kernel_allows(family, simulate):
    simulate("M5" if "MPP" in family.name else "M1")
    for kernel in family.samples()[: family.typical]:
        self_test = kernel.self_test(torch.Generator())
        plan = PlannedCall(self_test.plan, *self_test.inputs).plan
        handle = ctypes.c_void_p(kernels.compile_kernel(kernel))
        largest = max(launch.group_size for launch in plan.launches)
        allowed = executor.native().sim_max_threads(handle)
        assert max(largest, 64) == allowed, kernel.name  # no kernel declares under 64


@pytest.mark.parametrize("damage", [b"", b"[]", b'{"fault": null}', b"\xff\0"])
def test_a_damaged_verdict_is_earned_again(damage, operands, tried):
    check_linear(*operands)
    path = self_test_results.path_of(tried[0])
    path.write_bytes(damage)
    kernels.forget_all()
    check_linear(*operands)
    assert len(tried) == 2
    assert json.loads(path.read_text())["fault"] is None


def test_a_cache_that_cannot_be_written(operands, untried_kernels):
    (untried_kernels / "verdicts").write_text("a file, where the folder should be")
    assert check_linear(*operands)


@pytest.mark.parametrize("family", KERNEL_SETS, ids=lambda family: family.name)
def test_every_trial_notices_slightly_wrong_numbers(family, simulate, monkeypatch):
    simulate("M5")
    kernel = family.samples()[0]
    assert kernels.run_self_test(kernel) is None
    self_test = type(kernel).self_test

    def with_one_input_off(self, generator):
        problem = self_test(self, generator)
        first_not_normalized = int(family.name == "projections")
        next(filter(torch.is_floating_point, problem.inputs[first_not_normalized:])).mul_(1.01)
        return problem

    monkeypatch.setattr(type(kernel), "self_test", with_one_input_off)
    assert "values are off" in kernels.run_self_test(kernel)
