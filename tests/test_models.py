"""Real models, converted and compiled, against stock."""

import pytest
import torch
import transformers
from model_support import bert, each_way, gpt2, llama, loss_of, moved, on_mps, unet
from support import exact, run_python

import mps_ops

slow = pytest.mark.slow
STEPS = 20


@pytest.fixture
def unchecked(simulate):
    simulate(checked=False)


@pytest.mark.parametrize(("build", "way"), [(gpt2, "converted"), (llama, "compiled")])
def test_small_language_models(build, way):
    stock, inputs = build()
    ours = on_mps(stock.eval(), way)
    with torch.no_grad(), mps_ops.trace() as trace:
        actual = ours(**moved(inputs)).logits
    assert not trace.fallbacks
    assert sum("HAS_PROGRAM 1" in each.source for each in trace.launches) >= 2
    torch.testing.assert_close(exact(actual), stock.double()(**inputs).logits, rtol=0, atol=1e-5)


def losses(model, inputs, autocast):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    found = []
    for _ in range(STEPS):
        with torch.autocast("mps", torch.bfloat16, enabled=autocast):
            loss = loss_of(model, inputs)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return torch.tensor(found)


@slow
@pytest.mark.parametrize(("way", "autocast"), [("converted", False), ("compiled", True)])
@pytest.mark.parametrize("build", [llama, bert, unet])
def test_training_gives_stocks_losses(build, autocast, way, unchecked):
    stock, inputs = build()
    ours = on_mps(stock, way)
    with mps_ops.trace() as trace:
        actual = losses(ours, moved(inputs), autocast)
    expected = losses(stock.to("mps"), moved(inputs), autocast)
    assert not trace.fallbacks
    assert len(trace.launches) > 40 * STEPS
    assert expected[-1] < 0.8 * expected[0]
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=float(expected[0]) * (2**-7 if autocast else 1e-4)
    )


@slow
@each_way
def test_distilgpt2_generates_the_same_tokens(way, unchecked):
    name = "distilbert/distilgpt2"
    stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(name)(
        "The kernel runs on", return_tensors="pt"
    )
    options = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    expected = stock.generate(**prompt, **options)
    if way == "compiled":
        torch.compiler.reset()
        stock.to("mps").compile(backend="mps_ops")
    else:
        mps_ops.convert(stock.to("mps"))
    with mps_ops.trace() as trace:
        actual = stock.generate(**prompt.to("mps"), **options)
    assert actual.tolist() == expected.tolist()
    assert not trace.fallbacks
    assert sum(each.kernel.startswith("gemm") for each in trace.launches) >= 8 * 25


PRETRAINED = {
    "openai/whisper-tiny": ("input_features", (1, 80, 3000)),
    "google/vit-base-patch16-224": ("pixel_values", (1, 3, 224, 224)),
    "microsoft/resnet-50": ("pixel_values", (1, 3, 224, 224)),
}


@slow
@each_way
@pytest.mark.parametrize("name", PRETRAINED)
def test_pretrained_encoders(name, way, unchecked):
    if "whisper" in name:
        stock = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).encoder
    else:
        stock = transformers.AutoModelForImageClassification.from_pretrained(
            name, dtype=torch.float32
        )
    argument, shape = PRETRAINED[name]
    values = torch.randn(shape) * 0.5
    ours = on_mps(stock.eval(), way)
    with torch.no_grad(), mps_ops.trace() as trace:
        actual = ours(**{argument: values.to("mps")})[0]
        expected = stock.double()(**{argument: values.double()})[0]
    assert not trace.fallbacks
    assert sum(each.flops for each in trace.launches) > 8e9
    torch.testing.assert_close(
        exact(actual), expected, rtol=0, atol=1e-4 * float(expected.abs().max())
    )


@slow
def test_launches_bytes_and_memory_at_real_sizes():
    """In a process of its own, as it plans for another chip."""
    run_python(
        """
        from benchmarks.model_costs import costs_of
        from mps_ops.registry.ranking import SCRATCH_LIMIT
        from mps_ops.sim.chips import CHIPS

        mps_ops.runtime.device.set_device(CHIPS["M4 Pro"])
        for name, way, launches, moved in (
            ("gpt2", "compiled", 0.52, 0.42),
            ("llama-1b", "compiled", 0.45, 0.70),
            ("resnet-50", "both", 0.35, 0.40),
            ("mobilenet-v2", "compiled", 0.40, 0.45),
            ("sd15-unet", "both", 0.70, 0.82),
        ):
            costs = costs_of(name, [way, "converted"])
            eager = costs["eager"]
            assert costs[way].launches.total() <= launches * eager.launches.total(), name
            assert costs[way].bytes.total() <= moved * eager.bytes.total(), name
            assert all(each.peak <= eager.peak + SCRATCH_LIMIT for each in costs.values()), name
            if name in ("gpt2", "llama-1b"):
                assert costs["converted"].launches.total() <= 0.7 * eager.launches.total(), name
        """,
        simulated=False,
    )
