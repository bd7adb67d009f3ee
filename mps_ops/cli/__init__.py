"""This is the command line: `mps-ops`, or `python -m mps_ops`."""

import argparse
import sys
from collections.abc import Sequence

import mps_ops
from mps_ops.cli import bench, demo, doctor, generate, tune
from mps_ops.cli.machine import CannotRun


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="mps-ops",
        description="Fused Metal kernels for PyTorch. Off a Mac, the GPU is simulated.",
    )
    parser.add_argument("--version", action="version", version=f"mps_ops {mps_ops.__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for module in generate, demo, doctor, tune, bench:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except CannotRun as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
