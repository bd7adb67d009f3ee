"""Small configurations of real architectures, and the ways to put a model on our kernels."""

import copy

import pytest
import torch

import mps_ops
from mps_ops.tuning.models import MODELS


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


def small(name):
    model, inputs = MODELS[name].build(True)
    return model, inputs | ({"labels": inputs["input_ids"]} if "input_ids" in inputs else {})


def llama():
    return small("llama-1b")


def gpt2():
    model, inputs = small("gpt2")
    return model.eval(), inputs


def unet():
    return small("sd15-unet")


def bert():
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64}
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    ids = torch.randint(64, (2, 12))
    model = BertForMaskedLM(BertConfig(**sizes, num_attention_heads=4, **dropouts))
    return model, {"input_ids": ids, "labels": ids}


def loss_of(model, inputs):
    output = model(**inputs)
    return output.loss if "labels" in inputs else (output.sample - inputs["sample"]).square().mean()
