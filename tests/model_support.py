"""Small configurations of real architectures, and the ways to put a model on our kernels."""

import copy

import pytest
import torch

import mps_ops


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="mps_ops")


WAYS = {"converted": lambda model: mps_ops.convert(model, channels_last=True), "compiled": compiled}
each_way = pytest.mark.parametrize("way", WAYS)


def on_mps(model, way):
    return WAYS[way](copy.deepcopy(model).to("mps"))


def moved(inputs):
    return {
        name: each.to("mps") if torch.is_tensor(each) else each for name, each in inputs.items()
    }


def _tokens():
    ids = torch.randint(64, (2, 12))
    return {"input_ids": ids, "labels": ids}


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64}
    config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, use_cache=False)
    return LlamaForCausalLM(config), _tokens()


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    tokens = {"vocab_size": 64, "bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(
        GPT2Config(n_embd=32, n_layer=2, n_head=4, **tokens, **dropouts)
    ), _tokens()


def bert():
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64}
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return BertForMaskedLM(BertConfig(**sizes, num_attention_heads=4, **dropouts)), _tokens()


def unet():
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        block_out_channels=(16, 16),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=16,
        attention_head_dim=2,
    )
    inputs = {"sample": torch.randn(2, 4, 4, 4), "timestep": torch.tensor([3, 70])}
    return model, inputs | {"encoder_hidden_states": torch.randn(2, 3, 16)}


def loss_of(model, inputs):
    output = model(**inputs)
    return output.loss if "labels" in inputs else (output.sample - inputs["sample"]).square().mean()
