"""Measure which kernel is fastest on this Mac for some layers, and remember it."""

import argparse

from tqdm import tqdm

from mps_ops.cli import shapes
from mps_ops.cli.machine import open_device
from mps_ops.registry import measurements
from mps_ops.registry.measurements import ATEN
from mps_ops.tuning.tuner import tune_each


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shapes.add_arguments(parser)
    parser.add_argument("--again", action="store_true", help="measure known shapes too")


def run(options: argparse.Namespace) -> int:
    device = open_device()
    problems = [problem for _, problem in shapes.problems(options, device)]
    print(f"GPU: {device.describe()}")
    for found in tune_each(problems, again=options.again):
        times = {name: found.microseconds.get(name) for name in (found.best_config, ATEN)}
        shown = ", ".join(f"{name} {time:.1f} us" for name, time in times.items() if time)
        tqdm.write(f"{found.problem}: chose {found.winner} ({shown})")
    known = sum(measurements.find(problem, device) is not None for problem in problems)
    print(f"{known} of {len(problems)} problems have a result, in {measurements.path()}")
    return 0 if known == len(problems) else 1
