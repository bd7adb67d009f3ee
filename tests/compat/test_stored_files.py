"""What each released commit has stored still opens. The two scripts here made the folders."""

import json
import pickle
import sys
from pathlib import Path

import pytest
import torch
from fusion_support import assert_near
from write_fixtures import TUNED, AllOperators
from write_quantized_fixtures import IDS, AllModes

import mps_ops
from mps_ops.registry import measurements

FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("*/tuning.json"))
each_release = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def run_on_mps(module, *inputs):
    with torch.no_grad(), mps_ops.trace() as trace:
        result = module.to("mps")(*(tensor.to("mps") for tensor in inputs))
    assert trace.launches
    assert not trace.fallbacks
    return result


def having(name):
    files = sorted(Path(__file__).parent.glob(f"*/{name}"))
    assert files
    return pytest.mark.parametrize("file", files, ids=lambda file: file.parent.name)


@having("models.pt")
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["converted", "fused", "compiled"])
def test_pickled_models_run(file, kind):
    stored = torch.load(file, weights_only=False)
    model = stored[kind]
    if kind == "compiled" and torch.__version__ >= "2.12":
        # It holds torch 2.11's Dynamo objects, which a later torch loads but cannot run.
        backend = sys.modules["mps_ops.fusion.backend"].compile_graph
        model = torch.compile(model._orig_mod, backend=backend)
    assert_near(run_on_mps(model, stored["input"]), stored["expected"], roundings=4)


@having("models.pt")
def test_a_pickled_model_is_still_converted(file):
    stored = torch.load(file, weights_only=False)
    model = stored["converted"]
    assert {type(module) for module in model.modules()} >= {
        getattr(mps_ops.nn, name) for name in mps_ops.nn.__all__ if "Quantized" not in name
    }
    assert all(tensor.is_contiguous() for tensor in model.state_dict().values())
    assert not model[0][0].weight.is_contiguous()
    mps_ops.revert(model)
    assert all(type(module).__module__.startswith("torch.") for module in model.modules())
    torch.testing.assert_close(model(stored["input"]), stored["expected"])


@having("fx_modules.pt")
def test_fx_modules_run(file):
    for module, values, expected in torch.load(file, weights_only=False):
        assert "torch.ops.mps_ops._" in module.code
        assert_near(run_on_mps(module, values), expected)


@having("program.pt2")
@pytest.mark.slow
def test_an_exported_program_runs(file):
    program = torch.export.load(file)
    inputs, _ = program.example_inputs
    assert len({node.target for node in program.graph.nodes if "mps_ops" in str(node.target)}) == 7
    expected = AllOperators()(*(tensor.double() for tensor in inputs))
    assert_near(run_on_mps(program.module(), *inputs), expected, roundings=4)


@having("state.safetensors")
def test_a_quantized_state_dict_loads(file):
    from safetensors.torch import load_file

    model, state = AllModes(), load_file(file)
    expected = state.pop("expected")
    torch.testing.assert_close(
        *({k: v * 0 for k, v in x.items()} for x in (model.state_dict(), state))
    )
    model.load_state_dict(state)
    assert_near(run_on_mps(model, IDS), expected)


@having("quantized.pt")
def test_pickled_quantized_models_run(file):
    for model, expected in torch.load(file, weights_only=False):
        assert_near(run_on_mps(model, IDS), expected)


@having("quantized.pt2")
@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 exported it")
def test_an_exported_quantized_model_runs(file):
    from safetensors.torch import load_file

    expected = load_file(file.with_name("state.safetensors"))["expected"]
    torch.testing.assert_close(torch.export.load(file).module()(IDS), expected)


@having("objects.pickle")
def test_pickled_functions_and_configs(file):
    functions, configs = pickle.loads(file.read_bytes())
    assert functions == (mps_ops.fuse, mps_ops.convert, mps_ops.revert)
    assert len(configs) == 6
    for config, name in configs:
        with mps_ops.registry.override(config):
            assert str(config) == name


@each_release
@pytest.mark.skipif(not mps_ops.runtime.device.required_device().simulated, reason="another chip")
def test_tuning_results_pick_the_same_configs(folder, simulate):
    """An edit of a kernel retires its family's results, and so fails this test."""
    simulate("M5")
    calls = [(op, *(torch.empty(size) for size in sizes)) for op, *sizes in TUNED]

    def chosen():
        return [str(mps_ops.registry.candidates(*call)[0]) for call in calls]

    by_rule = chosen()
    document = json.loads((folder / "tuning.json").read_text())
    for entry in document["machines"]:
        entry["machine"]["torch"] = str(torch.__version__)
    measurements.path().write_text(json.dumps(document))
    measurements.reload()
    assert chosen() == json.loads((folder / "chosen.json").read_text()) != by_rule


def test_inductor_does_not_load_the_graphs_that_an_earlier_release_cached():
    from torch._inductor.codecache import FxGraphHashDetails

    module = torch.fx.symbolic_trace(torch.nn.ReLU())
    assert "mps_ops" in FxGraphHashDetails(module, [], {}, []).cache_key_tag


@torch.no_grad()
def test_an_optimized_model_its_cache_and_its_checkpoint():
    import write_hf_fixtures

    import mps_ops.hf

    folder, ids = Path(__file__).with_name("hf_1"), write_hf_fixtures.IDS.to("mps")
    model, cache, expected = torch.load(folder / "optimized.pt", weights_only=False)
    with mps_ops.trace() as trace:
        loaded = mps_ops.hf.load(folder / "checkpoint")(ids).logits
    last = model(ids[:, 2:].cpu(), cache=cache).logits
    assert "projections" in [launch.op for launch in trace.launches]
    for actual, wanted in (
        (loaded, expected),
        (model.to("mps")(ids).logits, expected),
        (last, expected[:, 2:]),
    ):
        torch.testing.assert_close(actual.cpu(), wanted, rtol=1e-4, atol=1e-4)
