"""Prints the perplexity table of docs/quantization.md: python -m benchmarks.perplexity

It needs mlx-lm. Each library quantizes the bfloat16 weights itself, and then computes in float32.
"""

import math
from pydoc_data.topics import topics

import mlx.core as mx
import mlx.nn
import mlx_lm
import torch
import transformers

import mps_ops

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENS = 256
_SETTINGS = (8, 64), (4, 32), (4, 64)


def _ours(ids: list[int], *setting: int) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(_MODEL).to("mps")
    if setting:
        mps_ops.quantize(model, bits=setting[0], group_size=setting[1])
    inputs = torch.tensor([ids], device="mps")
    with torch.no_grad():
        return math.exp(model.float()(inputs, labels=inputs).loss)


def _mlxs(ids: list[int], *setting: int) -> float:
    model = mlx_lm.load(_MODEL)[0]
    if setting:
        mlx.nn.quantize(model, bits=setting[0], group_size=setting[1])
    model.set_dtype(mx.float32)
    logits = model(mx.array([ids[:-1]]))
    return math.exp(mlx.nn.losses.cross_entropy(logits, mx.array([ids[1:]])).mean())


def main() -> None:
    mps_ops.sim.enable()
    text = " ".join(topics["objects"].split())  # from Python's language reference
    ids = transformers.AutoTokenizer.from_pretrained(_MODEL)(text).input_ids[:_TOKENS]
    print("| Bits, group | Ours | MLX's | Ratio |\n|---|---|---|---|")
    for setting in (), *_SETTINGS:
        ours, theirs = _ours(ids, *setting), _mlxs(ids, *setting)
        label = ", ".join(map(str, setting)) or "dense"
        print(f"| {label} | {ours:.3f} | {theirs:.3f} | {ours / theirs:.4f} |", flush=True)


if __name__ == "__main__":
    main()
