"""The plan cache, traces, the debug dial and threads."""

import inspect
import re
import sys

import pytest
import torch
from support import check_linear, fenced, needs_simulator, run_python, weights

import mps_ops
from mps_ops import _C
from mps_ops.codegen import parameters
from mps_ops.codegen.assembly import assemble
from mps_ops.runtime import keys, settings
from mps_ops.runtime.device import required_device

linear = torch.ops.mps_ops.linear


def misses():
    return _C.plan_cache_statistics()["misses"]


def test_a_repeated_call_is_not_planned_again():
    x, w = fenced(3, 4), weights(5, 4)
    linear(x, w)
    before = misses()
    check_linear(fenced(3, 4), weights(5, 4))
    assert misses() == before


def test_the_cache_is_bounded_and_keeps_what_is_in_use():
    x, w = fenced(0, 4), weights(5, 4)
    linear(x, w)
    before = misses()
    for size in range(2, 10_002):
        linear(x.expand(size, 0, 4), w)
        linear(x, w)
    assert misses() - before == 10_000
    assert _C.plan_cache_statistics()["plans"] <= 8192


def test_a_call_keeps_no_reference_to_its_tensors():
    operands = fenced(3, 4), weights(5, 4), fenced(5), fenced(3, 5)
    counts = [each._use_count() for each in operands]
    out = linear(*operands, "relu")
    with pytest.raises(ValueError, match="activation"):
        linear(*operands, "unknown")
    assert [each._use_count() for each in operands] == counts
    assert out._use_count() == 1


def test_dtype_numbers_are_torchs():
    for dtype in torch.uint8, torch.int16, torch.bool, torch.uint32, torch.uint64:
        x = torch.empty(1, 1, dtype=dtype, device="mps")
        with pytest.raises(RuntimeError, match=f"got {dtype}$"):
            linear(x, x)
    assert keys.DTYPE_CODES[torch.bfloat16] == 15


def test_the_devices_facts_are_plausible():
    device = required_device()
    assert device.name.startswith("Apple")
    assert device.simulated == (sys.platform != "darwin")
    assert device.macos_version >= (14,)
    assert device.max_threadgroup_bytes >= 32768


def test_traces_nest_see_cached_calls_and_end():
    x, w = fenced(3, 4), weights(5, 4)
    with mps_ops.trace() as outer:
        linear(x, w)
        with mps_ops.trace() as inner:
            linear(x, w)
    linear(x, w)
    assert (len(outer.launches), len(inner.launches)) == (2, 1)
    launch = inner.launches[0]
    assert launch.bytes == 4 * (12 + 20 + 15)
    assert launch.config == mps_ops.registry.candidates("linear", x, w)[0]
    assert launch.kernel in launch.source
    header, row, total = str(outer).splitlines()
    assert header.split() == ["calls", "MFLOP", "MB", "op", "config", "kernel"]
    assert row.split()[0] == "2"
    assert total == "launches: 2, fallbacks: 0"


@pytest.mark.parametrize("level", range(4))
def test_each_debug_level_adds_to_the_last(level):
    code = "torch.ops.mps_ops.linear(*torch.ones(2, 40, 4, device='mps'))"
    output = run_python(code, MPS_OPS_DEBUG=str(level)).stderr
    shown = [text in output for text in ("linear launched gemm", "chose", "kernels/gemm/")]
    assert shown == [level >= 1, level >= 2, level >= 3]


def test_no_grad_skips_the_python_kernel_every_time_and_leaves_autograd_on(monkeypatch):
    from mps_ops.runtime import private_torch

    x, w = fenced(3, 4).requires_grad_(), weights(5, 4)
    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(private_torch, "transform_is_active", lambda: pytest.fail("it ran"))
        for _ in range(3):
            mps_ops.functional.linear(x, w)
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            mps_ops.functional.linear(x, w.t())
    assert mps_ops.functional.linear(x, w).requires_grad


def test_threads_on_cold_caches():
    run_python("""
        import sys
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)

        def work(offset):
            generator = torch.Generator().manual_seed(offset)
            for i in range(100):
                dtype = [torch.float32, torch.float16, torch.bfloat16][(i + offset) % 3]
                x, w = (torch.randint(-2, 3, (n, 16), generator=generator) for n in (i + 1, 8))
                weight = w.to("mps", dtype).requires_grad_()
                out = torch.ops.mps_ops.linear(x.to("mps", dtype), weight)
                assert torch.equal(out.cpu().long(), x @ w.t())
                if i % 25 == 0:
                    out.sum().backward()
                    assert torch.equal(weight.grad.cpu().long(), x.sum(0).expand(8, 16))

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(work, range(2)))
    """)


@needs_simulator
def test_a_forked_child_inherits_no_held_lock():
    run_python("""
        import os, signal, threading, time
        x = torch.ones(64, 64, device="mps")
        torch.ops.mps_ops.linear(x, x)
        stop = threading.Event()

        def spin():
            while not stop.is_set():
                torch.ops.mps_ops.linear(x, x)

        thread = threading.Thread(target=spin)
        thread.start()
        statuses = []
        for _ in range(5):
            time.sleep(0.01)
            if (child := os.fork()) == 0:
                signal.alarm(20)
                torch.ops.mps_ops.linear(x, x)
                os._exit(0)
            statuses.append(os.waitpid(child, 0)[1])
        stop.set()
        thread.join()
        assert statuses == [0] * 5, statuses
    """)


def test_importing_loads_neither_the_simulator_nor_dynamo():
    run_python(
        """
        import sys
        assert "mps_ops.sim" not in sys.modules and "torch._dynamo" not in sys.modules
        """,
        simulated=False,
    )


@pytest.mark.parametrize(
    ("texts", "is_strict"), [("0 n N no No f False off", False), ("1 y YES true t on", True)]
)
def test_the_spellings_of_strict(texts, is_strict, monkeypatch, recwarn):
    for text in texts.split():
        monkeypatch.setenv("MPS_OPS_STRICT", f"{text} ")
        assert settings.is_strict() == is_strict, text
    assert not recwarn
    monkeypatch.setenv("MPS_OPS_STRICT", "maybe")
    with pytest.warns(UserWarning, match="'maybe' means 1"):
        assert settings.is_strict()


@needs_simulator
@pytest.mark.parametrize("chip", ["M1", "M5"])
def test_the_simulator_answers_each_question_of_torch_backends_mps(chip, simulate):
    simulate(chip)
    asked = set(re.findall(r"torch\._C\.(\w+)", inspect.getsource(torch.backends.mps)))
    assert {name for name in asked if not hasattr(torch._C, name)} == set()
    assert torch._C._mps_has_mpp() == (chip == "M5")  # torch.backends.mps asks it from 2.16


def test_a_macro_cannot_carry_code():
    with pytest.raises(ValueError, match="must be a name or a number"):
        assemble("copy.metal", ELEMENT="float; oops")


def test_parameters_follow_the_metal_struct():
    packed = parameters.pack("copy.metal", "CopyParams", count=7, source=(2, (3, 4), (5, 6)))
    assert list(memoryview(packed).cast("I")) == [7, 2, 3, 4, *[0] * 6, 5, 6, *[0] * 6]
    with pytest.raises(TypeError, match="no field size"):
        parameters.pack("copy.metal", "CopyParams", size=7)
