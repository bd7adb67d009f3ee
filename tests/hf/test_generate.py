"""transformers' own generate, after `optimize`, beside the same model on the CPU."""

import copy
import functools
import io

import pytest
import torch
from hf_support import FAMILIES, OTHERS, PADDED, PROMPT, check_generation, generate, optimized, tiny
from quantized_support import dense_twin
from support import python_calls

import mps_ops

slow = pytest.mark.slow


@pytest.fixture
def llamas():
    stock = tiny("llama")
    return optimized(stock), stock


def for_a_token(measure, model, inputs=PROMPT):
    """Each is measured twice, as what an earlier test has left may be finalized in a run."""
    generate(model, inputs)
    runs = [functools.partial(generate, model, inputs, max_new_tokens=count) for count in (4, 3)]
    longer, shorter = (min(measure(run), measure(run)) for run in runs)
    return longer - shorter


def kernels(work):
    with mps_ops.trace(stock=True) as trace:
        work()
    return len(trace.launches) + len(trace.stock)


def check_what_a_layer_costs(family, model, prepared):
    deeper = {"n_layer": 4} if family == "gpt2" else {"num_hidden_layers": 4}
    deeper |= {"layer_types": model.config.layer_types * 2} if family == "gemma3_text" else {}
    deep = prepared(tiny(family, **deeper))
    added = [
        for_a_token(count, deep) - for_a_token(count, model) for count in (kernels, python_calls)
    ]
    assert added == [2 * (8 if family == "gemma3_text" else 6), 0]


@pytest.mark.parametrize(
    "family", [pytest.param(x, marks=[slow] * (x != "llama")) for x in FAMILIES]
)
def test_greedy_tokens_and_what_a_layer_costs(family):
    stock = tiny(family)
    ours = optimized(stock)
    check_generation(ours, stock)
    check_generation(ours, stock, PADDED)
    check_what_a_layer_costs(family, ours, optimized)


@slow
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi3", "gpt2"])
def test_a_quantized_model_takes_as_few_kernels(family):
    ours = mps_ops.quantize(optimized(tiny(family)))
    check_generation(ours, mps_ops.revert(dense_twin(ours)).float(), PADDED)
    check_what_a_layer_costs(family, ours, lambda own: mps_ops.quantize(optimized(own)))


@slow
@pytest.mark.parametrize("family", OTHERS)
def test_other_models_give_the_right_tokens(family):
    stock = tiny(family)
    check_generation(optimized(stock), stock, PADDED)


@slow
def test_a_rotary_embedding_that_changes_with_the_length():
    factors = {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8, "rope_theta": 100.0}
    for rope in {"rope_type": "longrope", **factors}, {"rope_type": "dynamic", "factor": 2.0}:
        rope |= {"original_max_position_embeddings": 7} if "long_factor" in rope else {}
        stock = tiny("llama", rope_parameters=rope, max_position_embeddings=8)
        check_generation(optimized(stock), stock)


@slow
def test_whisper():
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    sides = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sides.items()}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "decoder_start_token_id"), 1)
    config = WhisperConfig(
        **sizes | {"encoder_layers": 3},
        **tokens,
        eos_token_id=49,
        vocab_size=50,
        d_model=32,
        num_mel_bins=8,
        max_source_positions=10,
        init_std=0.3,
        begin_suppress_tokens=None,
    )
    stock = WhisperForConditionalGeneration(config).eval()
    ours, sound = optimized(stock), {"input_features": torch.randn(2, 8, 20)}
    for beams in 1, 2:
        tokens = [generate(model, sound, num_beams=beams).cpu() for model in (ours, stock)]
        assert torch.equal(*tokens)
    assert for_a_token(kernels, ours, sound) < 0.6 * for_a_token(kernels, stock.to("mps"), sound)


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2, "num_return_sequences": 2},
        {"repetition_penalty": 2.0, "no_repeat_ngram_size": 1},
        pytest.param({"prefill_chunk_size": 2}, marks=slow),
        pytest.param({"use_cache": False}, marks=slow),
        pytest.param({"cache_implementation": "static"}, marks=slow),
    ],
    ids=lambda options: next(iter(options)),
)
def test_generates_options(llamas, options):
    check_generation(*llamas, PADDED, **options)


@slow
def test_guesses_that_are_taken_back(llamas):
    check_generation(*llamas, PROMPT.repeat(1, 2), prompt_lookup_num_tokens=2)
    ours, stock = llamas
    with_assistant = generate(ours, assistant_model=optimized(tiny("llama")))
    assert torch.equal(with_assistant.cpu(), generate(stock))


def test_a_streamer_and_an_early_end(llamas):
    class Streamer(list):
        put, end = list.append, list.reverse

    ours, stock = llamas
    end, streamed = int(generate(stock)[0, -3]), Streamer()
    actual, expected = check_generation(ours, stock, eos_token_id=end)
    assert actual.cache.get_seq_length() == expected.cache.get_seq_length() < 10
    generate(ours, eos_token_id=end, streamer=streamed)
    assert torch.equal(torch.cat([x.flatten() for x in streamed[::-1]]), expected.sequences[0])


def test_the_host_never_waits_for_a_token(llamas):
    def waits(work):
        with mps_ops.trace(stock=True) as trace:
            work()
        return sum(
            each.op in ("_local_scalar_dense", "is_nonzero", "equal") for each in trace.stock
        )

    ours, _ = llamas
    assert waits(lambda: generate(ours, PADDED)) > 0
    assert for_a_token(waits, ours, PADDED) == 0


def test_sampling_follows_the_seed(llamas):
    def sample(model, seed):
        torch.manual_seed(seed)
        return generate(model, do_sample=True, temperature=2.0).tolist()

    ours, stock = llamas
    assert sample(ours, 1) == sample(ours, 1) == sample(stock.to("mps"), 1) != sample(ours, 2)


@slow
@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("first_turn_is_ours", [True, False])
def test_the_next_turn_of_a_chat(family, first_turn_is_ours):
    stock = tiny(family)
    ours = optimized(stock)
    first = ours if first_turn_is_ours else copy.deepcopy(stock).to("mps")
    with torch.inference_mode():
        turn = generate(first, return_dict_in_generate=True)
    prompt = torch.cat([turn.sequences.cpu(), PROMPT[:, 1:]], 1)
    for cache in copy.deepcopy(turn.cache), turn.cache:
        assert torch.equal(generate(ours, prompt, cache=cache).cpu(), generate(stock, prompt))


def test_the_cache_grows_in_steps_and_is_written_in_place(llamas, monkeypatch):
    from mps_ops.hf import cache

    monkeypatch.setattr(cache, "_SMALLEST", 8)
    for inputs in PROMPT, PADDED:
        actual, expected = check_generation(*llamas, inputs)
        layer = actual.cache.layers[1]
        assert (layer.length, layer.key_buffer.shape[2]) == (10, 16)
        torch.testing.assert_close(layer.keys.cpu(), expected.cache.layers[1].keys)


def test_a_loop_of_the_users_own(llamas):
    results = []
    for model in llamas:
        with torch.no_grad():
            out = model(PROMPT.to(model.device))
            for token in 4, 9:
                out = model(torch.tensor([[token]], device=model.device), cache=out.cache)
        results.append(out.logits.cpu())
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


CHANGES = {
    "a weight's values": lambda model: model.model.norm.weight.data.neg_(),
    "a weight": lambda model: setattr(
        mlp := model.model.layers[1].mlp.up_proj, "weight", torch.nn.Parameter(-mlp.weight)
    ),
    "an attribute": lambda model: setattr(model.model.layers[1].self_attn, "scaling", 2.0),
    "the config": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "a module": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "a hook": lambda model: model.model.layers[1].mlp.register_forward_hook(lambda *x: -x[2]),
    "a forward": lambda model: setattr(model.model.layers[0].mlp, "forward", torch.neg),
}


@slow
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_noticed(llamas, change):
    before, _ = check_generation(*llamas)
    for model in llamas:
        CHANGES[change](model)
    after, _ = check_generation(*llamas)
    assert not torch.allclose(before.logits[1], after.logits[1], atol=1e-2)


def test_the_order_of_a_set_costs_no_replay(llamas):
    """A module's set of buffer names has such an order under some hash seeds."""
    before = for_a_token(python_calls, llamas[0])
    llamas[0].model.marks = marks = set(range(7, 16, 8))
    assert list(set(iter(marks))) != list(marks)
    assert for_a_token(python_calls, llamas[0]) == before


def test_hidden_states_come_and_cost_nothing_afterwards(llamas):
    before = for_a_token(python_calls, llamas[0])
    results = check_generation(*llamas, output_hidden_states=True)
    states = (torch.stack(result.hidden_states[-1]).cpu() for result in results)
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-4)
    assert for_a_token(python_calls, llamas[0]) == before


@slow
def test_an_adapter_that_is_switched_off_and_on():
    from peft import LoraConfig, get_peft_model

    stock = get_peft_model(tiny("llama"), LoraConfig(r=8, init_lora_weights=False)).eval()
    ours = optimized(stock)
    check_generation(ours, stock)
    with ours.disable_adapter(), stock.disable_adapter():
        check_generation(ours, stock)
    check_generation(ours, stock)


@slow
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_it_can_be_copied_saved_moved_and_reverted(family, tmp_path):
    from transformers import AutoModelForCausalLM

    stock = tiny(family)
    ours = optimized(stock)
    check_generation(ours, stock)
    assert all(tensor.is_contiguous() for tensor in ours.state_dict().values())
    torch.save(ours, file := io.BytesIO())
    check_generation(torch.load(io.BytesIO(file.getvalue()), weights_only=False), stock)
    ours.save_pretrained(tmp_path)
    check_generation(AutoModelForCausalLM.from_pretrained(tmp_path), stock)
    check_generation(ours.cpu(), stock, PADDED)

    mps_ops.revert(ours.to("mps"))
    assert list(map(type, ours.modules())) == list(map(type, stock.modules()))
    assert all(parameter.is_contiguous() for parameter in ours.parameters())
    with mps_ops.trace() as trace:
        check_generation(ours, stock)
    assert not trace.launches


def test_the_attention_alone():
    import mps_ops.hf

    stock = tiny("mistral")
    ours = copy.deepcopy(stock).to("mps")
    ours.set_attn_implementation("mps_ops")
    with mps_ops.trace() as trace:
        check_generation(ours, stock, PADDED)
    assert {launch.op for launch in trace.launches} == {"attention"}


def test_a_prompt_is_traced_once_for_all_equal_layers(monkeypatch):
    from mps_ops.hf.recording import State

    traces, record = [], State._record
    monkeypatch.setattr(State, "_record", lambda *args: traces.append(1) or record(*args))
    generate(optimized(tiny("llama", num_hidden_layers=5)), max_new_tokens=1)
    assert len(traces) == 1


def test_an_untuned_mac(untuned_mac):
    stock = tiny("llama", head_dim=32)
    ours = optimized(stock)
    with mps_ops.trace() as trace:
        check_generation(ours, stock, PROMPT.repeat(1, 2))
    assert [fallback.op for fallback in trace.fallbacks] == ["attention"] * 2 * (
        torch.__version__ >= "2.13"
    )


def test_what_is_refused(monkeypatch):
    import importlib.metadata

    import mps_ops.hf

    with pytest.raises(TypeError, match="not a Linear"):
        mps_ops.hf.optimize(torch.nn.Linear(2, 2))
    for version in "4.57.1", "6.0.0.dev0":
        monkeypatch.setattr(importlib.metadata, "version", lambda _, version=version: version)
        with pytest.raises(ImportError, match=f"transformers {version}: run"):
            mps_ops.hf.requirements.enforce()
