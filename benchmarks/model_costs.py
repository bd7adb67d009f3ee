"""Launches, bytes and peak memory of whole models, as shares of eager stock's. Nothing is executed.

python -m benchmarks.model_costs [--chip "M4 Pro"] [--detail] [NAME ...]
"""

import argparse
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import fake_tensor_tls

import mps_ops
from benchmarks.ledger import Ledger
from mps_ops.fusion.backend import compile_graph
from mps_ops.fusion.scheduling.schedule import retargeted
from mps_ops.runtime.device import set_device
from mps_ops.sim import chips
from mps_ops.tuning.models import MODELS, Example


@torch.inference_mode()
def _eagerly(example: Example) -> Ledger:
    ledger = Ledger()
    with ledger, retargeted("meta", ledger.run_group):
        example.model(**example.inputs)
    return ledger


def _compiled(example: Example) -> Ledger:
    """Dynamo will not run under a mode, so the ledger opens inside the graph; and there is one."""
    ledger = Ledger()

    def backend(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        run = compile_graph(graph, inputs)

        def counted(*values: Any) -> Any:
            with ledger:
                return run(*values)

        return counted

    torch.compiler.reset()
    # torch.tensor([], device="meta"), as in a fresh KV cache, slips past Dynamo's fake mode.
    fake_tensor_tls.allow_non_fake_inputs_override = True
    with torch.inference_mode(), retargeted("meta", ledger.run_group):
        torch.compile(example.model, backend=backend, fullgraph=True)(**example.inputs)
    return ledger


def costs_of(
    name: str, ways: Container[str] = ("compiled", "converted", "both")
) -> dict[str, Ledger]:
    example = MODELS[name].example("meta", torch.float16)
    found = {"eager": _eagerly(example)}
    if "compiled" in ways:
        found["compiled"] = _compiled(example)
    mps_ops.convert(example.model, channels_last=True)
    later = {"converted": _eagerly, "both": _compiled}
    return found | {way: count(example) for way, count in later.items() if way in ways}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(MODELS))
    parser.add_argument(
        "--chip", default="M4 Pro", choices=chips.CHIPS, help="whose rules choose the kernels"
    )
    parser.add_argument("--detail", action="store_true", help="list the launches by kind")
    options = parser.parse_args()
    set_device(chips.CHIPS[options.chip])
    ways = "converted", "compiled", "both"
    titles = ["Model", "Eager launches", *ways, "Eager GB", *ways, "Eager peak MB", "Ours, at most"]
    print(
        "|",
        " | ".join(each.capitalize() if each in ways else each for each in titles),
        "|\n" + "|---" * len(titles) + "|",
    )
    for name in options.names:
        costs = costs_of(name)
        launches, moved = (
            {way: getattr(each, what).total() for way, each in costs.items()}
            for what in ("launches", "bytes")
        )
        cells = [
            MODELS[name].title,
            launches["eager"],
            *(f"{launches[way] / launches['eager']:.2f}" for way in ways),
        ]
        cells += (
            f"{moved['eager'] / 1e9:.2f}",
            *(f"{moved[way] / moved['eager']:.2f}" for way in ways),
        )
        cells += round(costs["eager"].peak / 1e6), round(max(costs[way].peak for way in ways) / 1e6)
        print("|", " | ".join(map(str, cells)), "|", flush=True)
        for way, ledger in costs.items() if options.detail else ():
            kinds = (
                f"{n} {kind} ({ledger.bytes[kind] / 1e6:.0f} MB)"
                for kind, n in ledger.launches.most_common()
            )
            print(f"{way}: {', '.join(kinds)}")


if __name__ == "__main__":
    main()
