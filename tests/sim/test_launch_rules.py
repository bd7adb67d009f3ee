"""The simulator's shim holds the launcher to torch's rules, and can fail at any call."""

import ctypes

import pytest
import torch
from support import check_linear, fenced, needs_simulator, weights

from mps_ops import _C
from mps_ops.registry import selection
from mps_ops.runtime import self_tests
from mps_ops.runtime.native import NativeLaunch, NativePlan
from mps_ops.sim import executor
from mps_ops.tuning.runner import Runner

pytestmark = needs_simulator

SOURCE = """
[[kernel, max_total_threads_per_threadgroup(64)]]
void probe(device const float* source, device float* target, constant uchar& step,
           uint i [[thread_position_in_grid]]) {
  target[i] = source[i] + step;
}"""


@pytest.fixture
def handle():
    return _C.compile_kernel(SOURCE, "probe")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"buffers": [0]}, "buffer 2 'step' is not bound"),
        ({"buffers": [0, 1, *[0] * 29]}, "buffer index 31 is past 30"),
        ({"buffers": [1, 1]}, "'target' and 'source' overlap"),
        ({"buffers": [2, 1]}, "buffer 0 is empty"),
        ({"buffers": [3, 1]}, "buffer 0 is not on mps"),
        ({"parameters": b""}, "0 bytes"),
        ({"parameters": bytes(4097)}, "4097 bytes"),
        ({"threads": (48, 1, 1)}, "not a whole number of threadgroups"),
        ({"threads": (2**32, 1, 1)}, r"under 2\^32"),
        ({"group_size": (0, 1, 1)}, "cannot be empty"),
        ({"group_size": (32, 4, 1)}, "Threadgroup size 128 exceeds 64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_launch_is_refused(change, message, handle):
    slots = [*torch.zeros(2, 64, device="mps"), torch.zeros(0, device="mps"), torch.zeros(64)]
    sound = NativeLaunch(handle, [0, 1], b"\3", (64, 1, 1), (32, 1, 1))
    self_tests.replay(NativePlan([sound]), slots)  # its bindings must not linger
    assert slots[1].tolist() == [3] * 64
    with pytest.raises(RuntimeError, match=f"kernel probe: .*{message}"):
        self_tests.replay(NativePlan([sound._replace(**change)]), slots)


def in_command_block(handle, action):
    """Returns the text of the error that the action met."""
    errors = []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
    def block(*_):
        try:
            action()
        except RuntimeError as error:
            errors.append(str(error))

    executor.native().aoti_torch_mps_run_command_block(ctypes.c_void_p(handle), block, None)
    return "".join(errors)


def test_the_queue_cannot_be_entered_twice(handle):
    x = torch.zeros(4, device="mps")
    host = torch.zeros(4)
    assert "would hang" in in_command_block(handle, lambda: torch.empty(4, device="mps"))
    assert "would hang" in in_command_block(handle, lambda: x.copy_(host))

    def nest():
        shim = executor.native().aoti_torch_mps_run_command_block
        executor.check_status(shim(ctypes.c_void_p(handle), None, None))

    assert "from within another" in in_command_block(handle, nest)


def test_encoding_needs_a_command_block_and_an_encoder(handle):
    shim, kernel = executor.native(), ctypes.c_void_p(handle)
    with pytest.raises(RuntimeError, match="outside a command block"):
        executor.check_status(shim.aoti_torch_mps_start_encoding(kernel))

    def dispatch():
        status = shim.aoti_torch_mps_dispatch_array_with_group_size(kernel, None, 0, None, 0)
        executor.check_status(status)

    assert "start_encoding was not called" in in_command_block(handle, dispatch)


@pytest.mark.parametrize("call", executor.SHIM_CALLS)
def test_a_failure_of_any_shim_call_is_an_error_and_the_next_call_works(call):
    x, w = fenced(3, 4), weights(5, 4)
    check_linear(x, w)

    def compile_and_launch():
        _C.compile_kernel(SOURCE, "probe")
        torch.ops.mps_ops.linear(x, w)

    with executor.planted_fault(call, "no luck"), pytest.raises(RuntimeError, match="no luck"):
        compile_and_launch()
    check_linear(x, w)


def commits_during(work):
    before = executor.native().sim_commit_count()
    work()
    return executor.native().sim_commit_count() - before


def test_the_command_buffer_is_committed_once_in_16_launches(handle):
    slots = list(torch.zeros(2, 64, device="mps"))
    launch = NativeLaunch(handle, [0, 1], b"\3", (64, 1, 1), (32, 1, 1))

    def replay(launches, calls=1):
        for _ in range(calls):
            self_tests.replay(NativePlan([launch] * launches), slots)

    replay(16)
    assert commits_during(lambda: replay(64)) == 4
    assert commits_during(lambda: replay(1, calls=48)) == 3
    executor.native().sim_use_side_stream(True)
    try:
        assert commits_during(lambda: replay(32)) == 0
    finally:
        executor.native().sim_use_side_stream(False)
    replay(1)


def test_the_tuners_race_commits_our_launches_as_it_goes():
    problem = selection.read_problem("linear", fenced(3, 4), weights(5, 4))
    workload = Runner(problem)
    contender = workload.ours(workload.candidates()[0])
    contender(16)
    assert commits_during(lambda: contender(64)) == 4
