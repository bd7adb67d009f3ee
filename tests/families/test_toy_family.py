"""A family that lives wholly in tests/ runs, fuses and tunes like our own."""

import json

import pytest
import torch
from fusion_support import assert_near
from support import check_linear, exact, fenced, weights
from toy_family import CONFIGS, ToyFamily, ToyPrimitive, toy_matmul

import mps_ops
from mps_ops.registry import family, measurements
from mps_ops.runtime.plan import Unsupported
from mps_ops.tuning import timing


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setattr(family, "FAMILIES", dict(family.FAMILIES))
    monkeypatch.setattr(family, "KERNEL_SETS", list(family.KERNEL_SETS))
    family.register(ToyFamily())


def step(x, codes, counts, position):
    before = counts * 2
    out, decoded = toy_matmul(x * 2, codes, counts, position)
    return torch.relu(out) * 2, decoded * 2, before + counts


def operands():
    codes = torch.randint(256, (8, 12), dtype=torch.uint8)
    return fenced(5, 8), codes.to("mps"), torch.zeros(6, device="mps")


def check(function, positions):
    x, codes, counts = operands()
    expected_counts = exact(counts)
    with mps_ops.trace() as trace:
        for position in positions:
            actual = function(x, codes, counts, position)
            expected = step(exact(x), codes.cpu(), expected_counts, position)
            for got, wanted in zip([*actual, counts], [*expected, expected_counts], strict=True):
                assert_near(got, wanted)
    assert counts._version
    return trace


def own_launches(trace):
    return [launch for launch in trace.launches if launch.op == "toy"]


def test_it_runs_eagerly():
    assert [launch.kernel for launch in own_launches(check(step, [3, 0]))] == ["toy"] * 2


def test_it_fuses_with_its_epilogue():
    trace = check(mps_ops.fuse(step), [3, 3, 0])
    assert ["relu_mul" in launch.kernel for launch in own_launches(trace)] == [True] * 3
    assert len(trace.launches) == 3 * 5


def test_the_tuner_times_it_and_both_paths_take_the_winner(monkeypatch):
    race, winner = timing.race, CONFIGS[-1]

    def rigged(contenders, to_the_end):
        names = race(contenders, to_the_end)
        return {name: timing.Timing([0.5 if name == str(winner) else 1.0] * 7) for name in names}

    monkeypatch.setattr(timing, "race", rigged)
    fused = mps_ops.fuse(step)
    with mps_ops.tune():
        assert own_launches(check(fused, [3]))[0].config == CONFIGS[0]
    (entry,) = json.loads(measurements.path().read_text())["machines"]
    assert entry["machine"]["family"] == "toy"
    assert set(entry["results"]["K=8 N=12"]["microseconds"]) == {"stock", *map(str, CONFIGS)}
    for function in step, fused:
        assert own_launches(check(function, [3]))[0].config == winner


def test_an_override_reaches_it_and_skips_other_families():
    with mps_ops.registry.override(CONFIGS[1]):
        assert own_launches(check(step, [3]))[0].config == CONFIGS[1]
        assert check_linear(fenced(30, 20), weights(40, 20))[0].config != CONFIGS[1]


def test_one_plan_serves_every_position(monkeypatch):
    planned, plan = [], ToyPrimitive.plan
    monkeypatch.setattr(ToyPrimitive, "plan", lambda *args: planned.append(plan(*args)))
    torch.compiler.reset()
    compiled = torch.compile(step, backend="mps_ops", dynamic=True, fullgraph=True)
    check(compiled, [2, 5, 3, 4])
    assert len(planned) == 1
    with pytest.raises(RuntimeError, match="position must be from 0 to 5, but is 6"):
        compiled(*operands(), 6)


def test_its_reference_runs_when_it_has_no_kernel(monkeypatch, fallbacks_allowed):
    def refuse(*args):
        raise Unsupported("the test has no kernel")

    monkeypatch.setattr(ToyPrimitive, "plan", refuse)
    trace = check(mps_ops.fuse(lambda *args: step(*args)), [1])
    assert [fallback.op for fallback in trace.fallbacks] == ["toy"]


def test_it_may_write_to_a_temporary():
    def function(x, codes, counts):
        doubled = counts * 2
        toy_matmul(x, codes, doubled, 4)
        return doubled

    x, codes, counts = operands()
    assert mps_ops.fuse(function)(x, codes, counts + 1).tolist() == [2, 2, 2, 2, 3, 2]


def test_its_vjp_gives_the_gradient():
    x, codes, _ = operands()
    out = mps_ops.fuse(lambda x, codes: toy_matmul(x, codes, None, 0)[0])(x.requires_grad_(), codes)
    upstream = fenced(5, 12)
    assert_near(
        torch.autograd.grad(out, x, upstream)[0], exact(upstream) @ (codes.cpu() / 256).double().T
    )
