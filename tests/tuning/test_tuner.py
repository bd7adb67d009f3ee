"""Timings here are scripted: what is under test is what the tuner does with them."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from support import (
    assert_matches,
    cause_for_aten,
    check_linear,
    exact,
    fenced,
    needs_simulator,
    weights,
)

import mps_ops
from mps_ops.codegen import assembly
from mps_ops.families.gemm import tiles
from mps_ops.registry import candidates, measurements, selection
from mps_ops.registry.measurements import Measurement
from mps_ops.runtime import device, kernels
from mps_ops.runtime.causes import Cause
from mps_ops.sim import executor
from mps_ops.tuning import timing
from mps_ops.tuning.timing import Timing
from mps_ops.tuning.tuner import tune_each

FEW_TILES = (tiles.SMALL, tiles.TINY, tiles.SHORT_32)
RIVAL = str(tiles.SHORT_32)


@pytest.fixture(autouse=True)
def _few_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "TILES", FEW_TILES)
    yield
    measurements.reload()


@pytest.fixture
def operands():
    return fenced(30, 20), weights(40, 20)


@pytest.fixture
def script(monkeypatch):
    """Samples by contender. The rest take a second. `races` lists who was timed."""

    def race(contenders, to_the_end):
        samples["races"].append(list(contenders))
        return {name: Timing(samples.get(name, [1.0] * 7)) for name in contenders}

    samples = {"races": []}
    monkeypatch.setattr(timing, "race", race)
    return samples


@pytest.fixture
def as_if_real(monkeypatch, fallbacks_allowed):
    monkeypatch.setattr(device, "_current", replace(device.current_device(), simulated=False))
    measurements.reload()


def tune(*operands, **options):
    with mps_ops.tune():
        mps_ops.functional.linear(*operands, **options)


def chosen(*operands):
    return str(check_linear(*operands)[0].config)


def stored():
    return json.loads(measurements.path().read_text())["machines"]


def test_a_real_run_times_forward_and_backward_against_stock(operands, capsys):
    x, w = operands
    check_linear(x, w)  # already cached when the block begins
    state = torch.get_rng_state()
    with mps_ops.tune():
        check_linear(x, w)
        torch.ops.mps_ops.linear(x, w.requires_grad_(), activation="gelu").sum().backward()
        torch.ops.mps_ops.matmul(x.view(2, 15, 20), w.t().detach().view(20, 2, 20).transpose(0, 1))
    assert torch.equal(state, torch.get_rng_state())
    assert "tuning" not in capsys.readouterr().err  # it is no terminal
    (entry,) = stored()
    assert len(entry["results"]) == 4
    for result in entry["results"].values():
        assert {"stock", *map(str, FEW_TILES)} <= set(result["microseconds"])
        assert all(time > 0 for time in result["microseconds"].values())


@pytest.mark.parametrize(
    ("samples", "wins"),
    [([0.9] * 7, True), ([0.98] * 7, False), ([0.5, 0.6, 0.7, 0.9, 1.1, 1.2, 1.3], False)],
    ids=["clearly", "barely", "noisily"],
)
def test_a_rival_must_win_by_more_than_the_noise(samples, wins, operands, script):
    by_rule = chosen(*operands)
    script[RIVAL] = samples
    tune(*operands)
    assert by_rule != RIVAL
    assert chosen(*operands) == (RIVAL if wins else by_rule)
    assert str(candidates("linear", *operands)[0]) == chosen(*operands)


def test_a_result_holds_for_its_bucket_and_yields_to_an_override(operands, script):
    x, w = operands
    script[RIVAL] = [0.5] * 7
    tune(x, w)
    tune(x[:17], w)
    assert len(script["races"]) == 1
    assert chosen(x[:17], w) == RIVAL != chosen(fenced(33, 20), w)
    with mps_ops.registry.override(tiles.SMALL):
        assert chosen(x, w) == str(tiles.SMALL)


def test_rounds_are_interleaved(monkeypatch):
    monkeypatch.setattr(timing, "_HOPELESS", 1e9)
    calls = []
    timings = timing.race({name: lambda _, name=name: calls.append(name) for name in "ab"}, ())
    assert "".join(calls[-14:]) == "abbaabbaabbaab"
    assert [len(each.samples) for each in timings.values()] == [7, 7]


@needs_simulator
def test_a_candidate_that_writes_nothing_is_never_timed(operands, script):
    tune(*operands)  # the kernels pass their first-use self-tests, and fail only afterwards
    measurements.path().unlink()
    measurements.reload()
    script[RIVAL] = [0.1] * 7
    fault = executor.planted_fault("dispatch", "", kernel=RIVAL.replace(" ", "_"))
    with fault, pytest.warns(RuntimeWarning, match=f"will not time {RIVAL}.*not finite"):
        tune(*operands)
    assert [RIVAL in names for names in script["races"]] == [True, False]


@needs_simulator
def test_a_tile_past_the_pipelines_limit_never_wins(
    operands, script, untried_kernels, fallbacks_allowed
):
    script[str(tiles.SMALL)] = [0.1] * 7
    with executor.pipeline_thread_limit(64), pytest.warns(RuntimeWarning, match="exceeds 64"):
        tune(*operands)
    assert str(tiles.SMALL) not in script["races"][0]


def test_stock_takes_the_call_where_it_measured_faster(operands, script, as_if_real, monkeypatch):
    x, w = operands
    script["stock"] = [0.5] * 7
    tune(x, w)
    with mps_ops.trace() as trace:
        assert_matches(torch.ops.mps_ops.linear(x, w), exact(x) @ exact(w).t())
    assert "measured faster" in trace.fallbacks[0].reason
    assert trace.fallbacks[0].cause is Cause.MEASURED_FASTER
    assert check_linear(x, w, activation="relu")  # a fused call is another race
    monkeypatch.setenv("MPS_OPS_STRICT", "1")
    measurements.reload()
    assert check_linear(x, w)


@needs_simulator
def test_simulator_timings_are_never_a_chips(operands, script, request):
    script.update({"stock": [0.1] * 7, RIVAL: [0.5] * 7})
    tune(*operands)
    assert stored()[0]["machine"]["chip"] == "simulator as Apple M1"
    assert chosen(*operands) == RIVAL
    request.getfixturevalue("as_if_real")
    assert chosen(*operands) != RIVAL


@pytest.mark.parametrize("fact", [None, "chip", "cores", "macos", "torch", "family", "kernels"])
def test_a_copied_file_holds_on_the_same_kind_of_mac(fact, operands, script):
    script[RIVAL] = [0.5] * 7
    tune(*operands)
    (entry,) = stored()
    entry["machine"].update({fact: "other"} if fact else {})
    measurements.path().write_text(json.dumps({"format": 2, "machines": [entry]}))
    measurements.reload()
    assert (chosen(*operands) == RIVAL) == (fact is None)
    tune(*operands)
    assert entry in stored()


@pytest.mark.parametrize(
    ("file", "addition", "kept"),
    [
        ("conv/depthwise.metal", "CONSTANT int ADDED = 1;", {"linear"}),
        ("conv/window.h", "CONSTANT int ADDED = 1;", {"linear"}),
        ("gemm/staged_tile.h", "// A remark.", {"linear", "conv2d"}),
        ("gemm/staged_tile.h", "CONSTANT int ADDED = 1;", set()),
        ("epilogue.h", "CONSTANT int ADDED = 1;", set()),
    ],
)
def test_only_an_edit_of_its_own_code_retires_a_familys_results(
    file, addition, kept, operands, monkeypatch, tmp_path, request
):
    calls = {"linear": operands, "conv2d": (torch.empty(1, 8, 6, 6), torch.empty(32, 8, 3, 3))}
    for op, tensors in calls.items():
        problem, winner = selection.read_problem(op, *tensors), str(candidates(op, *tensors)[-1])
        measurements.store(problem, device.current_device(), Measurement(winner, winner, "", {}))
    tuned = {op: candidates(op, *tensors)[0] for op, tensors in calls.items()}
    monkeypatch.setattr(assembly, "KERNELS", shutil.copytree(assembly.KERNELS, tmp_path / "edited"))
    with (assembly.KERNELS / file).open("a") as edited:
        print(addition, file=edited)
    for cache in assembly.digest_of, assembly.with_includes:
        cache.cache_clear()
        request.addfinalizer(cache.cache_clear)
    assert {op for op, tensors in calls.items() if candidates(op, *tensors)[0] == tuned[op]} == kept


def test_format_1_is_upgraded_with_nothing_lost(operands, script):
    results = {"float32 NT old": {"winner": "a"}, "float32 conv forward old": {"winner": "b"}}
    facts = {"chip": "other", "cores": 8, "macos": "14.0", "torch": "2.11.0", "kernels": "unknown"}
    entry = {"machine": facts, "results": results, "note": "mine"}
    rewrite({"format": 1, "machines": [entry, "damaged"], "note": "ours"})
    with pytest.warns(RuntimeWarning, match="damaged"):
        tune(*operands)
    document = json.loads(measurements.path().read_text())
    assert (document["format"], document["note"]) == (2, "ours")
    assert document["machines"][:3] == [
        {**entry, "machine": facts | {"family": family}, "results": {bucket: results[bucket]}}
        for family, bucket in zip(("gemm", "conv"), results, strict=True)
    ] + ["damaged"]


def test_an_interruption_keeps_what_was_measured(operands, script, monkeypatch):
    scripted = timing.race

    def interrupted(*arguments, **options):
        if script["races"]:
            raise KeyboardInterrupt
        return scripted(*arguments, **options)

    monkeypatch.setattr(timing, "race", interrupted)
    with pytest.raises(KeyboardInterrupt), mps_ops.tune():  # noqa: PT012
        check_linear(*operands)
        check_linear(fenced(70, 20), operands[1])
    assert len(stored()[0]["results"]) == 1


def test_a_block_that_raises_measures_nothing(operands, script):
    with pytest.raises(ZeroDivisionError), mps_ops.tune():
        len(check_linear(*operands)) / 0
    assert not script["races"]
    assert not selection.LISTENERS


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b"[]",
        b"\xff\0",
        b'{"format": "1"}',
        b'{"format": 1, "machines": 7}',
    ],
)
def test_a_corrupt_file_is_moved_aside(damage, operands, script):
    measurements.path().write_bytes(damage)
    measurements.reload()
    with pytest.warns(RuntimeWarning, match="has moved it to"):
        tune(*operands)
    (aside,) = measurements.path().parent.glob("*.corrupt-*")
    assert aside.read_bytes() == damage
    assert len(stored()) == 1


def rewrite(document):
    measurements.path().write_text(json.dumps(document))
    measurements.reload()


def test_unknown_fields_are_passed_over_and_kept(operands, script, recwarn):
    script[RIVAL] = [0.5] * 7
    tune(*operands)
    (entry,) = stored()
    (bucket,) = entry["results"]
    document = {"format": 2, "machines": [entry]}
    for level in document, entry, entry["machine"], entry["results"][bucket]:
        level["note"] = ["mine"]
    rewrite(document)
    assert chosen(*operands) == RIVAL
    list(tune_each([selection.read_problem("linear", *operands)], again=True))
    assert len(script["races"]) == 2
    assert json.loads(measurements.path().read_text()) == document
    assert not recwarn


@pytest.mark.parametrize("bad", [1, None, {}, {"machine": {}, "results": []}, {"winner": 3}])
def test_a_damaged_entry_is_named_and_loses_no_other(bad, operands, script):
    script[RIVAL] = [0.5] * 7
    tune(*operands)
    (entry,) = stored()
    entry["results"]["odd"] = bad
    rewrite({"format": 2, "machines": [bad, entry]})
    with pytest.warns(RuntimeWarning, match=r"machines\[0\], machines\[1\].results\['odd'\]"):
        assert chosen(*operands) == RIVAL
    tune(fenced(70, 20), operands[1])
    first, second = stored()
    assert first == bad
    assert second["results"].items() > entry["results"].items()


@pytest.mark.filterwarnings("ignore:mps_ops could not read")
@pytest.mark.parametrize("text", [None, '{"format": 1, "machines": []}', "corrupt"])
def test_a_linked_file_is_written_through_its_link(text, operands, script, tmp_path):
    target = tmp_path / "dotfiles" / "shared.json"
    target.parent.mkdir()
    if text:
        target.write_text(text)
    measurements.path().symlink_to("dotfiles/shared.json")
    measurements.reload()
    tune(*operands)
    assert measurements.path().is_symlink()
    assert len(json.loads(target.read_text())["machines"]) == 1


def test_a_file_from_a_newer_release_is_left_alone(operands, script):
    measurements.path().write_text('{"format": 3}')
    measurements.reload()
    with pytest.warns(RuntimeWarning, match="newer mps_ops"):
        tune(*operands)
    assert measurements.path().read_text() == '{"format": 3}'


def test_a_cache_that_cannot_be_written_still_tunes_this_process(operands, script, monkeypatch):
    in_the_way = measurements.path()
    in_the_way.write_text("a file, where the folder should be")
    monkeypatch.setattr(measurements, "path", lambda: in_the_way / "tuning.json")
    script[RIVAL] = [0.5] * 7
    with pytest.warns(RuntimeWarning, match="for this process only"):
        tune(*operands)
    assert chosen(*operands) == RIVAL


def test_a_winner_that_is_no_config_is_passed_over(operands):
    problem = selection.read_problem("linear", *operands)
    text = "1x1x1 sg9x9\n#define TILE_M 0"
    measurements.store(problem, device.current_device(), Measurement(text, text, "", {}))
    assert chosen(*operands) in map(str, FEW_TILES)


WRITER = """if True:
    import sys, torch
    from mps_ops.registry import selection
    from mps_ops.registry import measurements
    from mps_ops.runtime.device import set_device
    from mps_ops.sim.chips import CHIPS

    set_device(CHIPS["M1"])
    w = torch.empty(2 ** int(sys.argv[1]), 8, device="meta")
    for power in range(20):
        problem = selection.read_problem("linear", w.new_empty(2**power, 8), w)
        measurements.store(problem, CHIPS["M1"], measurements.Measurement("a", "a", "", {}))
"""


@pytest.mark.slow
def test_processes_merge_their_results(tmp_path, monkeypatch):
    monkeypatch.setenv("MPS_OPS_CACHE", str(tmp_path))
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, power]) for power in "345"]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert len(stored()[0]["results"]) == 60


class TestLayersPreferAtenUntilTuned:
    @pytest.fixture
    def step(self, monkeypatch):
        """One step of training on a large layer. Returns what fell back."""
        monkeypatch.setattr(kernels, "is_usable", lambda kernel: pytest.fail("ours was tried"))
        layer = mps_ops.convert(torch.nn.Linear(1024, 1024, bias=False, device="mps"))
        x = torch.randn(1024, 1024, device="mps", requires_grad=True)

        def run():
            with mps_ops.trace() as trace:
                layer(x).sum().backward()
            return trace.fallbacks

        return run

    def test_a_large_layer_is_left_to_stock_in_both_directions(self, as_if_real, step):
        fallbacks = step()
        assert [each.op for each in fallbacks] == ["linear", "linear", "weight_grad"]
        assert all("has not been measured" in each.reason for each in fallbacks)

    def test_nothing_else_is(self, as_if_real):
        def reason(m=1024, k=1024, until_tuned=True, **facts):
            x, w = (torch.empty(rows, k, device="meta") for rows in (m, 1024))
            gpu = replace(device.current_device(), **facts)
            return cause_for_aten(selection.read_problem("linear", x, w), gpu, until_tuned)

        assert reason() is Cause.UNTUNED
        assert not reason(until_tuned=False)
        assert not reason(simulated=True)
        assert not reason(m=1023)
        assert not reason(m=255, k=8192)
        assert reason(k=32766, family=7)
        assert not reason(k=32767, family=7)
        x = torch.empty(1024, 1024, device="meta")
        ours = Measurement(RIVAL, RIVAL, "", {})
        measurements.store(selection.read_problem("linear", x, x), device.current_device(), ours)
        assert not reason()

    def test_a_small_call_of_a_large_layer_is_ours(self, as_if_real):
        layer = mps_ops.nn.Linear(256, 256, device="mps")
        x = fenced(20, 256, margin=0)
        with mps_ops.trace() as trace:
            out = torch.compile(layer, backend="aot_eager", fullgraph=True)(x)
        assert_matches(out, exact(x) @ exact(layer.weight).t() + exact(layer.bias))
        assert len(trace.launches) == 1
        targets = [node.target for node in torch.export.export(layer, (x,)).graph.nodes]
        assert torch.ops.mps_ops.linear.default in targets
