"""Tiny transformers models of each family, and their greedy tokens on the CPU."""

import copy

import torch

_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
_TOKENS = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
_ALTERNATING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": _SIZES | {"tie_word_embeddings": True},
    "qwen2": _SIZES,
    "qwen3": _SIZES,
    "gemma3_text": _SIZES | _ALTERNATING,
    "mistral": _SIZES | {"sliding_window": 4},
    "phi3": _SIZES,
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4},
}
OTHERS = {
    "mixtral": _SIZES | {"num_local_experts": 2, "num_experts_per_tok": 1},
    "mamba": {"hidden_size": 16, "state_size": 4, "num_hidden_layers": 2},
    "gemma2": _SIZES | _ALTERNATING | {"attn_logit_softcapping": 0.5},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
}
PROMPT = torch.tensor([[1, 7, 21, 3, 40]])
PADDED = {
    "input_ids": torch.tensor([[0, 0, 1, 9, 4], [1, 7, 21, 3, 40]]),
    "attention_mask": torch.tensor([[0, 0, 1, 1, 1], [1] * 5]),
}


def tiny(family, **changes):
    """Its weights are large enough for each token to depend on all before it."""
    import transformers

    options = (FAMILIES | OTHERS)[family] | _TOKENS | {"initializer_range": 0.2} | changes
    config = transformers.AutoConfig.for_model(family, **options)
    implementation = "eager" if family in OTHERS else "sdpa"
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=implementation
    )
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += torch.randn_like(parameter) / 8
    return model.eval()


def optimized(model):
    import mps_ops.hf

    return mps_ops.hf.optimize(copy.deepcopy(model).to("mps"))


def generate(model, inputs=PROMPT, **options):
    inputs = inputs if isinstance(inputs, dict) else {"input_ids": inputs}
    on_device = {name: value.to(model.device) for name, value in inputs.items()}
    return model.generate(**on_device, **{"max_new_tokens": 6, "do_sample": False, **options})


def check_generation(ours, stock, inputs=PROMPT, **options):
    """Compares the tokens and the logits. Returns both results."""
    options |= {"return_dict_in_generate": True, "output_logits": True}
    actual, expected = (generate(model, inputs, **options) for model in (ours, stock))
    assert torch.equal(actual.sequences.cpu(), expected.sequences)
    logits = (torch.stack(own.logits).cpu() for own in (actual, expected))
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)
    return actual, expected
