"""Writes an optimized, quantized language model in each of the ways that users may store it.

python write_hf_fixtures.py FOLDER
"""

import sys
from pathlib import Path

import torch

import mps_ops

IDS = torch.tensor([[1, 5, 2]])


def write(folder):
    import transformers

    import mps_ops.hf

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 8}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, initializer_range=0.2)
    model = transformers.LlamaForCausalLM(config).eval()
    mps_ops.hf.optimize(mps_ops.quantize(model, group_size=32))
    model.save_pretrained(folder / "checkpoint")
    with torch.no_grad():
        expected = model(IDS).logits
        cache = transformers.DynamicCache(config=config)
        model(IDS[:, :2], cache=cache)
    for layer in cache.layers:  # what lies past the length is whatever the memory held
        layer.key_buffer[..., 2:, :] = layer.value_buffer[..., 2:, :] = 0
    torch.save((model, cache, expected), folder / "optimized.pt")


if __name__ == "__main__":
    mps_ops.sim.enable()
    torch.manual_seed(0)
    write(Path(sys.argv[1]))
