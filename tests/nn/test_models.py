"""Real models, converted and compiled, against stock."""

import pytest
import torch
import transformers
from model_support import bert, each_way, gpt2, llama, loss_of, moved, on_mps, small, unet
from support import exact, run_python

import mps_ops

slow = pytest.mark.slow
STEPS = 20


@pytest.mark.parametrize(("build", "way"), [(gpt2, "converted"), (llama, "compiled")])
def test_small_language_models(build, way):
    stock, inputs = build()
    ours = on_mps(stock.eval(), way)
    with torch.no_grad(), mps_ops.trace() as trace:
        actual = ours(**moved(inputs)).logits
    assert not trace.fallbacks
    assert sum("HAS_PROGRAM 1" in each.source for each in trace.launches) >= 2
    torch.testing.assert_close(exact(actual), stock.double()(**inputs).logits, rtol=0, atol=1e-5)


def assert_matmuls_went_to_aten(trace, least):
    assert len(trace.fallbacks) >= least
    assert all("has not been measured" in fallback.reason for fallback in trace.fallbacks)
    assert trace.launches
    assert not any(launch.kernel.startswith(("gemm", "conv")) for launch in trace.launches)


@pytest.mark.parametrize(
    ("build", "way"), [(gpt2, "converted"), pytest.param(llama, "compiled", marks=slow)]
)
def test_small_language_models_on_an_untuned_mac(build, way, products_on_stock):
    stock, inputs = build()
    ours = on_mps(stock.eval(), way)
    with torch.no_grad(), mps_ops.trace() as trace:
        actual = ours(**moved(inputs)).logits
    assert_matmuls_went_to_aten(trace, least=9)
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
    trace = check_training(build, autocast, way)
    assert not trace.fallbacks
    assert len(trace.launches) > 40 * STEPS


def resnet():
    model, inputs = small("resnet-50")
    return model, inputs | {"labels": torch.arange(4)}


@slow
@pytest.mark.parametrize(
    ("build", "way", "autocast"),
    [(llama, "converted", True), (resnet, "converted", False), (resnet, "compiled", False)],
)
def test_training_on_an_untuned_mac(build, autocast, way, products_on_stock):
    """With checks on, so that a call that would fail on a Mac fails here."""
    assert_matmuls_went_to_aten(check_training(build, autocast, way), least=20 * STEPS)


def check_training(build, autocast, way):
    """Returns the trace."""
    stock, inputs = build()
    ours = on_mps(stock, way)
    with mps_ops.trace() as trace:
        actual = losses(ours, moved(inputs), autocast)
    expected = losses(stock.to("mps"), moved(inputs), autocast)
    assert expected[-1] < 0.8 * expected[0]
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=float(expected[0]) * (2**-7 if autocast else 1e-4)
    )
    return trace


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
        from benchmarks.model_costs import ALL_OURS, UNTUNED, costs_of, share_on_stock
        from mps_ops.families.gemm.split_k import SCRATCH_LIMIT

        for name, way, all_ours, untuned, on_stock in (
            ("gpt2", "compiled", (0.42, 0.40), (0.56, 0.50), 0.95),
            ("llama-1b", "compiled", (0.33, 0.66), (0.42, 0.73), 0.97),
            ("resnet-50", "both", (0.35, 0.40), (0.55, 0.47), 0.78),
            ("mobilenet-v2", "compiled", (0.40, 0.45), (0.37, 0.36), 0),
            ("sd15-unet", "both", (0.58, 0.80), (0.65, 0.81), 0.68),
        ):
            if name == "llama-1b" and torch.__version__ < "2.12":
                continue  # its Dynamo claims to export, so transformers builds a mask
            tables = costs_of(name, [way, "converted"])
            assert share_on_stock(tables[ALL_OURS][way]) == 0, name
            assert abs(share_on_stock(tables[UNTUNED][way]) - on_stock) < 0.01, name
            for table, (launches, moved) in (ALL_OURS, all_ours), (UNTUNED, untuned):
                costs, case = tables[table], (name, table)
                eager, converted = costs["eager"], costs["converted"]
                assert costs[way].launches.total() <= launches * eager.launches.total(), case
                assert costs[way].bytes.total() <= moved * eager.bytes.total(), case
                assert max(cost.peak for cost in costs.values()) <= eager.peak + SCRATCH_LIMIT, case
                if name in ("gpt2", "llama-1b"):
                    assert converted.launches.total() <= 0.7 * eager.launches.total(), case
        """,
        simulated=False,
    )


@slow
def test_a_training_steps_launches_and_memory_at_real_sizes():
    run_python(
        """
        from benchmarks.training_costs import costs_of

        (lora, _), (qlora, held), (resnet, _) = map(costs_of, ("llama-1b", "llama-8b", "resnet-50"))
        for way in "untuned", "all ours":
            assert lora[way].launches.total() <= 0.25 * lora["eager"].launches.total()
            assert lora[way].peak <= 0.35 * lora["eager"].peak
            assert qlora[way].peak + held < 9e9
            assert resnet[way].bytes.total() <= 1.05 * resnet["eager"].bytes.total()
        """,
        simulated=False,
    )
