"""Runs a benchmark's tables, and prints them as Markdown."""

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from mps_ops.runtime.device import set_device
from mps_ops.sim.nvidia import this_gpu

Times = dict[str, float]
Table = Iterator[list[str]]  # its heading first

log: dict[str, Times] = {}


def main(description: str | None, *tables: Callable[[], Table]) -> None:
    by_name = {table.__name__: table for table in tables}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=by_name, default=list(by_name))
    parser.add_argument("--json", type=Path, help="write every contender's seconds here")
    options = parser.parse_args()
    set_device(this_gpu())
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    print(f"{this_gpu().name}, torch {torch.__version__}")
    for name in options.only:
        print(f"\n{by_name[name].__doc__}\n")
        for index, row in enumerate(by_name[name]()):
            print("|", " | ".join(row), "|" + f"\n{'|---' * len(row)}|" * (index == 0), flush=True)
        if options.json:
            options.json.write_text(json.dumps(log, indent=1))
