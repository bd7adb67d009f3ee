"""Answer a prompt with a language model from the Hugging Face Hub, a folder or a GGUF file."""

import argparse
import logging
import os
import sys
from typing import Any

from mps_ops.cli.language_models import Clock, loading, peak_bytes, positive
from mps_ops.cli.machine import CannotRun, open_device
from mps_ops.runtime import settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hub name, a folder or a .gguf file")
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument("--bits", type=int, choices=(4, 8), help="quantize dense weights")
    parser.add_argument(
        "--max-new-tokens", type=positive, default=256, metavar="N", help="(default: 256)"
    )
    parser.add_argument("--gguf-file", metavar="FILE", help="the GGUF file to read in MODEL")
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the code that comes with the model"
    )


def run(options: argparse.Namespace) -> int:
    device = open_device()
    if not settings.DEBUG_LEVEL:
        settings.log.setLevel(logging.WARNING)
    with loading() as hf:
        trust = {"trust_remote_code": options.trust_remote_code}
        model = hf.load(options.model, bits=options.bits, gguf_file=options.gguf_file, **trust)
        source = os.path.expanduser(options.model)
        tokenizer = _tokenizer(source, hf.loading.gguf_path(source, options.gguf_file), trust)
    inputs = _encoded(tokenizer, options.prompt).to("mps")
    length = inputs["input_ids"].shape[1]
    room = getattr(model.config, "max_position_embeddings", sys.maxsize) - length
    if not length or room < 1:
        raise CannotRun(
            f"The prompt has {length} tokens, and the model takes 1 to {length + room - 1}."
        )

    from transformers import TextStreamer

    clock = Clock(TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))
    limit = min(options.max_new_tokens, room)
    model.generate(
        inputs["input_ids"],
        attention_mask=inputs["attention_mask"],
        max_new_tokens=limit,
        streamer=clock,
    )
    prompt, decoding = clock.rates()
    print(f"\nPrompt: {length} tokens, {prompt:.1f} tokens/s")
    print(
        f"Decoding: {clock.new_tokens} tokens" + (f", {decoding:.1f} tokens/s" if decoding else "")
    )
    print(f"Peak memory: {peak_bytes(device) / 1e9:.2f} GB")
    if device.simulated:
        print("The GPU is simulated, so these figures say nothing about any Mac.", file=sys.stderr)
    return 0


def _tokenizer(source: str, gguf_path: Any, options: dict[str, Any]) -> Any:
    from transformers import AutoTokenizer

    if gguf_path:
        return AutoTokenizer.from_pretrained(gguf_path.parent, gguf_file=gguf_path.name)
    return AutoTokenizer.from_pretrained(source, **options)


def _encoded(tokenizer: Any, prompt: str) -> Any:
    options = {"return_tensors": "pt"}
    if not tokenizer.chat_template:
        return tokenizer(prompt, **options)
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, **options
    )
