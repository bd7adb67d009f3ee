"""Measure which kernel is fastest on this Mac, and remember it."""

import argparse

from tqdm import tqdm

from mps_ops.cli import bench_models, shapes
from mps_ops.cli.machine import open_device
from mps_ops.registry import measurements
from mps_ops.registry.measurements import ATEN
from mps_ops.tuning import survey
from mps_ops.tuning.tuner import tune_each


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shapes.add_arguments(parser, "a few that decide the large products of all models")
    bench_models.add_argument(parser, "tune what `bench --model` runs, in place of layers")
    parser.add_argument("--again", action="store_true", help="measure known shapes too")


def run(options: argparse.Namespace) -> int:
    device, most_configs = open_device(), None
    if bench_models.is_asked_for(options):
        problems = [
            problem for problem in dict.fromkeys(bench_models.problems(options)) if problem.flops
        ]
    elif not options.shapes:
        problems, most_configs = survey.problems(shapes.dtypes(options), device), survey.CANDIDATES
    else:
        problems = [problem for _, problem in shapes.problems(options, device)]
    print(f"GPU: {device.describe()}")
    for found in tune_each(problems, again=options.again, most_configs=most_configs):
        times = {name: found.microseconds.get(name) for name in (found.best_config, ATEN)}
        shown = ", ".join(f"{name} {time:.1f} us" for name, time in times.items() if time)
        tqdm.write(f"{found.problem}: chose {found.winner} ({shown})")
    known = sum(measurements.find(problem, device) is not None for problem in problems)
    print(f"{known} of {len(problems)} problems have a result, in {measurements.path()}")
    return 0 if known == len(problems) else 1
