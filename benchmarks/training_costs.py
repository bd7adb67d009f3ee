"""Kernels, bytes and peak memory of a training step's two passes. Nothing is executed.

python -m benchmarks.training_costs [--chip "M4 Pro"] [--detail] [NAME ...]
"""

import argparse
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import torch

import mps_ops
from benchmarks.ledger import Ledger
from benchmarks.model_costs import print_kinds
from mps_ops.compiler.scheduling.schedule import retargeted
from mps_ops.frontend.backend import compile_graph
from mps_ops.registry import measurements
from mps_ops.runtime.device import set_device
from mps_ops.sim import chips
from mps_ops.tuning.models import MODELS, with_lora

_TOKENS = 2048
_LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "head_dim": 128,
    "tie_word_embeddings": False,
}

Forward = Callable[[Ledger], torch.Tensor]  # gives the loss, having counted its work


class Step(NamedTuple):
    model: Any
    forward: Forward


def _eagerly(model: Any, **inputs: Any) -> Step:
    def forward(ledger: Ledger) -> Any:
        with ledger:
            return model(**inputs)[0]

    return Step(model, forward)


def _llama(is_8b: bool) -> Iterator[Step]:
    """Yields the eager step, and then ours."""
    import mps_ops.hf

    model = MODELS["llama-1b"].example("meta", torch.bfloat16).model
    if is_8b:
        with torch.device("meta"):
            config = type(model.config)(**model.config.to_dict() | _LLAMA_8B)
            model = mps_ops.quantize(type(model)(config).to(torch.bfloat16))
        model.gradient_checkpointing_enable({"use_reentrant": False, "preserve_rng_state": False})
    model, ids = with_lora(model).train(), torch.zeros(1, _TOKENS, dtype=torch.long, device="meta")
    inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
    # That search reads the positions.
    with mock.patch("transformers.masking_utils.find_packed_sequence_indices", return_value=None):
        if not is_8b:
            yield _eagerly(model, **inputs)
        yield _eagerly(mps_ops.hf.optimize(model), **inputs)


def _resnet() -> Iterator[Step]:
    model, inputs = MODELS["resnet-50"].example("meta", torch.float16)
    inputs["labels"] = torch.zeros(32, dtype=torch.long, device="meta")
    yield _eagerly(model.train(), **inputs)
    ledgers: list[Ledger] = []

    def backend(graph: torch.fx.GraphModule, examples: Any) -> Callable[..., Any]:
        script = compile_graph(graph, examples)

        def counted(*values: Any) -> Any:
            with ledgers.pop():
                return script(*values)

        return counted

    def forward(ledger: Ledger) -> Any:
        ledgers.append(ledger)
        return compiled(**inputs)[0]

    model.config.problem_type = "single_label_classification"
    mps_ops.convert(model, channels_last=True)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    yield Step(model, forward)


STEPS: dict[str, tuple[str, Callable[[], Iterator[Step]]]] = {
    "llama-1b": ("Llama 1B, LoRA, 2048 tokens", lambda: _llama(is_8b=False)),
    "llama-8b": ("Llama 8B, 4-bit QLoRA, checkpointed, 2048 tokens", lambda: _llama(is_8b=True)),
    "resnet-50": ("ResNet-50, batch 32", _resnet),
}


def _count(step: Step, is_untuned: bool) -> Ledger:
    ledger = Ledger()
    step.model.zero_grad()
    with (
        mock.patch.dict(os.environ, MPS_OPS_STRICT=str(int(not is_untuned))),
        mock.patch.object(measurements, "all_like", return_value={}),
        retargeted("meta", ledger.run_schedule),
    ):
        loss = step.forward(ledger)
        with ledger:
            loss.backward()
    return ledger


def costs_of(name: str, chip: str = "M4 Pro") -> tuple[dict[str, Ledger], int]:
    """Returns each way's ledger, and the bytes of the weights and of AdamW's state."""
    set_device(replace(chips.CHIPS[chip], simulated=False))
    costs: dict[str, Ledger] = {}
    for step in STEPS[name][1]():
        is_ours = any("mps_ops" in type(own).__module__ for own in step.model.modules())
        ways = {"untuned": True, "all ours": False} if is_ours else {"eager": True}
        costs |= {way: _count(step, is_untuned) for way, is_untuned in ways.items()}
        tensors = itertools.chain(step.model.parameters(), step.model.buffers())
        held = sum(tensor.nbytes * (1 + 2 * tensor.requires_grad) for tensor in tensors)
    return costs, held


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(STEPS))
    parser.add_argument("--chip", default="M4 Pro", choices=chips.CHIPS)
    parser.add_argument("--detail", action="store_true", help="list the launches by kind")
    options = parser.parse_args()
    print("| Step | Way | Kernels | GB moved | Peak GB | With weights and optimizer |")
    print("|---" * 6 + "|")
    for name in options.names:
        title, (costs, held) = STEPS[name][0], costs_of(name, options.chip)
        for way, ledger in costs.items():
            sizes = (
                f"{x / 1e9:.2f}" for x in (ledger.bytes.total(), ledger.peak, ledger.peak + held)
            )
            print("|", " | ".join([title, way, str(ledger.launches.total()), *sizes]), "|")
        if options.detail:
            print_kinds({title: costs})


if __name__ == "__main__":
    main()
