"""Plain PEFT on quantized models, beside the same on their dense twins."""

import copy

import pytest
import torch
from quantized_support import dense_twin
from support import exact

import mps_ops

IDS = torch.arange(12).view(2, 6) * 3


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 40}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True))


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    tokens = {"vocab_size": 40, "bos_token_id": 0, "eos_token_id": 0, "n_positions": 8}
    return GPT2LMHeadModel(GPT2Config(n_embd=64, n_layer=1, n_head=2, **tokens, **dropouts))


def adapted(base, **options):
    from peft import LoraConfig, get_peft_model

    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **options}
    return get_peft_model(base, LoraConfig(**options))


def pair(build=llama, **options):
    """Returns a quantized model on mps with an adapter, and the same in float64."""
    base = mps_ops.quantize(build().to("mps"))
    twin = adapted(dense_twin(base), **options)
    model = adapted(base, **options)
    twin.load_state_dict({k: v for k, v in model.state_dict().items() if "lora" in k}, strict=False)
    return model, twin.double()


def logits(model):
    with torch.no_grad():
        return exact(model(IDS.to(model.device)).logits)


def assert_close(actual, expected, tolerance=1e-4):
    assert (exact(actual) - expected).norm() <= tolerance * expected.norm()


def check_step(model, twin, tolerance=1e-4):
    with mps_ops.trace() as trace:
        for own in model, twin:
            ids = IDS.to(own.device)
            own.train()(ids, labels=ids).loss.backward()
    trained = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    assert trained.keys() == {name for name, p in twin.named_parameters() if p.requires_grad}
    for name, grad in trained.items():
        assert_close(grad, twin.get_parameter(name).grad, tolerance)
    return {launch.op for launch in trace.launches}


@pytest.mark.parametrize("build", [llama, gpt2])
def test_a_step(build):
    ran = check_step(*pair(build))
    assert ran == {"quantized_embedding", "quantized_linear", "quantized_input_grad"}


def test_dora():
    check_step(*pair(use_dora=True))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant):
    model, twin = pair()
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    model.enable_input_require_grads()
    check_step(model, twin)


def test_autocast():
    model, twin = pair()
    with torch.autocast("mps", torch.bfloat16):
        check_step(model, twin, tolerance=2**-4)


def test_a_half_model_that_peft_has_prepared():
    from peft import prepare_model_for_kbit_training

    base = mps_ops.quantize(gpt2().half().to("mps"))
    expected = logits(dense_twin(base))
    assert_close(logits(prepare_model_for_kbit_training(base)), expected, 2**-7)


def test_an_adapter_saves_and_loads(tmp_path):
    from peft import PeftModel

    base = mps_ops.quantize(llama().to("mps"))
    model = adapted(copy.deepcopy(base))
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(PeftModel.from_pretrained(base, tmp_path)), logits(model))


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"use_dora": True}, {"target_modules": ["embed_tokens", "q_proj"]}],
    ids=["lora", "dora", "embedding"],
)
def test_a_merge_keeps_all_of_the_adapter(options, safe_merge):
    model, _ = pair(**options)
    expected = logits(model)
    with model.disable_adapter():
        without = logits(model)
    model.merge_adapter()
    model.unmerge_adapter()
    with model.disable_adapter():
        assert_close(logits(model), without)
    assert_close(logits(model.merge_and_unload(safe_merge=safe_merge)), expected)


@pytest.mark.parametrize("safe_merge", [False, True])
def test_a_merged_conv1d_saves_as_one(safe_merge):
    model, _ = pair(gpt2)
    expected, merged = logits(model), model.merge_and_unload(safe_merge=safe_merge)
    assert_close(logits(merged), expected)
    state = dense_twin(merged).state_dict()
    for other in gpt2().double(), dense_twin(merged):
        other.load_state_dict(state)
        assert_close(logits(other), expected)
    assert_close(logits(mps_ops.quantize(merged, bits=8)), expected, 2**-5)


def test_unloading_leaves_the_base_packed():
    base = pair()[0].unload()
    assert type(base.model.layers[0].mlp.up_proj) is mps_ops.nn.QuantizedLinear


def test_quantizing_afterwards_leaves_the_adapter_to_train():
    model = adapted(llama(), r=32)
    trained = [name for name, p in model.named_parameters() if p.requires_grad]
    mps_ops.quantize(model)
    assert [name for name, p in model.named_parameters() if p.requires_grad] == trained
    assert model.base_model.model.model.layers[0].mlp.up_proj.base_layer.packed.shape == (96, 8)
