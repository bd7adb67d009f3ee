"""Launches, bytes and peak memory of whole models, as shares of eager's. Nothing is executed.

python -m benchmarks.model_costs [--chip "M4 Pro"] [--detail] [NAME ...]
"""

import argparse
import os
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import fake_tensor_tls

import mps_ops
from benchmarks.ledger import Ledger
from mps_ops.compiler.scheduling.schedule import retargeted
from mps_ops.frontend.backend import compile_graph
from mps_ops.registry import measurements
from mps_ops.runtime.device import set_device
from mps_ops.sim import chips
from mps_ops.tuning.models import MODELS, Example

UNTUNED, ALL_OURS = "On an untuned Mac", "With our kernels taking every product"
WAYS = "converted", "compiled", "both"

Costs = dict[str, Ledger]  # by way, with "eager"
Counted = Callable[[Ledger], object]  # runs a model once, into the ledger


def _eagerly(example: Example) -> Counted:
    def run(ledger: Ledger) -> None:
        with ledger:
            example.model(**example.inputs)

    return run


def _compiled(example: Example) -> Counted:
    """Dynamo will not run under a mode, so the ledger opens inside the graph; and there is one."""
    ledgers: list[Ledger] = []

    def backend(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        script = compile_graph(graph, inputs)

        def counted(*values: Any) -> Any:
            with ledgers.pop():
                return script(*values)

        return counted

    def run(ledger: Ledger) -> None:
        ledgers.append(ledger)
        model(**example.inputs)

    torch.compiler.reset()
    # torch.tensor([], device="meta"), as in a fresh KV cache, slips past Dynamo's fake mode.
    fake_tensor_tls.allow_non_fake_inputs_override = True
    model = torch.compile(example.model, backend=backend, fullgraph=True)
    return run


@torch.inference_mode()
def _count(run: Counted, table: str) -> Ledger:
    """Strict mode leaves no matmul to ATen. This machine's own tuning results play no part."""
    ledger = Ledger()
    with (
        mock.patch.dict(os.environ, MPS_OPS_STRICT=str(int(table == ALL_OURS))),
        mock.patch.object(measurements, "all_like", return_value={}),
        retargeted("meta", ledger.run_schedule),
    ):
        run(ledger)
    return ledger


def costs_of(name: str, ways: Container[str] = WAYS, chip: str = "M4 Pro") -> dict[str, Costs]:
    """Gives the costs for each of the two tables. From now on, this process plans for that chip."""
    set_device(replace(chips.CHIPS[chip], simulated=False))
    example = MODELS[name].example("meta", torch.float16)
    eager = _count(_eagerly(example), UNTUNED)
    tables = {table: {"eager": eager} for table in (UNTUNED, ALL_OURS)}

    def add(way: str, prepare: Callable[[Example], Counted]) -> None:
        if way in ways:
            run = prepare(example)
            if way == "converted":
                _count(run, ALL_OURS)  # a module's first call also does the work of its trace
            for table, costs in tables.items():
                costs[way] = _count(run, table)

    add("compiled", _compiled)
    mps_ops.convert(example.model, channels_last=True)
    add("converted", _eagerly)
    add("both", _compiled)
    return tables


def share_on_stock(ledger: Ledger) -> float:
    return ledger.flops["aten"] / ledger.flops.total()


def _row(costs: Costs) -> list[tuple[str, object]]:
    """Pairs each column's title with its cell."""
    eager = costs["eager"]
    launches, moved = eager.launches.total(), eager.bytes.total()
    return [
        ("Eager launches", launches),
        *((way.capitalize(), f"{costs[way].launches.total() / launches:.2f}") for way in WAYS),
        ("Eager GB", f"{moved / 1e9:.2f}"),
        *((way.capitalize(), f"{costs[way].bytes.total() / moved:.2f}") for way in WAYS),
        ("Eager peak MB", round(eager.peak / 1e6)),
        ("Ours, at most", round(max(costs[way].peak for way in WAYS) / 1e6)),
    ]


def _print_table(table: str, costs_by_title: dict[str, Costs]) -> None:
    rows = [[("Model", title), *_row(costs)] for title, costs in costs_by_title.items()]
    if table == UNTUNED:
        for row, costs in zip(rows, costs_by_title.values(), strict=True):
            row.append(("FLOPs on stock", f"{share_on_stock(costs['both']):.0%}"))
    print(f"### {table}\n")
    print("|", " | ".join(column for column, _ in rows[0]), "|")
    print("|---" * len(rows[0]) + "|")
    for row in rows:
        print("|", " | ".join(str(cell) for _, cell in row), "|")
    print()


def print_kinds(costs_by_title: dict[str, Costs]) -> None:
    for title, costs in costs_by_title.items():
        for way, ledger in costs.items():
            kinds = (
                f"{count} {kind} ({ledger.bytes[kind] / 1e6:.0f} MB)"
                for kind, count in ledger.launches.most_common()
            )
            print(f"{title}, {way}: {', '.join(kinds)}")
        print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(MODELS))
    parser.add_argument(
        "--chip", default="M4 Pro", choices=chips.CHIPS, help="whose rules choose the kernels"
    )
    parser.add_argument("--detail", action="store_true", help="list the launches by kind")
    options = parser.parse_args()
    found = {MODELS[name].title: costs_of(name, chip=options.chip) for name in options.names}
    for table in UNTUNED, ALL_OURS:
        costs_by_title = {title: tables[table] for title, tables in found.items()}
        _print_table(table, costs_by_title)
        if options.detail:
            print_kinds(costs_by_title)


if __name__ == "__main__":
    main()
