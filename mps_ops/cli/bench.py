"""Time our kernels beside stock PyTorch, and beside MLX if it is installed."""

import argparse
import importlib.util
import json
from dataclasses import asdict
from pathlib import Path

from tqdm import tqdm

from mps_ops.cli import bench_models, shapes
from mps_ops.cli.machine import CannotRun, open_device, versions
from mps_ops.tuning.comparison import Row, compare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shapes.add_arguments(parser)
    parser.add_argument(
        "--configs",
        type=_count,
        default=3,
        metavar="N",
        help="how many of the candidates to time, or 'all' (default: 3)",
    )
    bench_models.add_argument(parser, "time a whole model, in place of layers")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw a .png, .svg or .pdf too")


def run(options: argparse.Namespace) -> int:
    if bench_models.is_asked_for(options):
        return bench_models.run(options)
    if options.chart:
        _require_drawable(options.chart)
    device = open_device()
    rows: list[Row] = []
    status = 0
    try:
        for label, problem in tqdm(
            shapes.problems(options, device), desc="timing", leave=False, disable=None
        ):
            rows += compare(label, problem, options.configs)
    except KeyboardInterrupt:  # show what there is
        status = 130

    if options.json:
        results = [row._asdict() for row in rows]
        report = {"versions": versions(), "device": asdict(device), "results": results}
        print(json.dumps(report, indent=2))
    else:
        print(f"GPU: {device.describe()}; torch {versions()['torch']}\n")
        _print_table(rows)
    if options.chart and rows:
        from mps_ops.cli.chart import draw

        draw(rows, device.describe(), options.chart)
    return status or int(any(row.fault and row.library == "mps_ops" for row in rows))


def _count(text: str) -> int | None:
    text = text.strip().lower()
    if text != "all" and not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"expected a positive number or 'all', not {text!r}")
    return None if text == "all" else int(text)


def _require_drawable(file: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise CannotRun("--chart needs matplotlib: run `pip install matplotlib`.")
    if (
        file.suffix.lower() not in (".png", ".svg", ".pdf")
        or not file.parent.is_dir()
        or file.is_dir()
    ):
        raise CannotRun(f"--chart needs a .png, .svg or .pdf in a folder that exists, not {file}.")


def _print_table(rows: list[Row]) -> None:
    width = max((len(row.shape) for row in rows), default=5) + 2
    figures = f"{'us':>10}{'GFLOP/s':>10}{'GB/s':>8}{'error':>9}{'ratio':>8}"
    print(f"{'shape':{width}}{'dtype':10}{figures}")
    for row in rows:
        error = "-" if row.error is None else f"{row.error:.1e}"
        print(
            f"{row.shape:{width}}{row.dtype:10}{row.microseconds:10.1f}{row.gflops:10.1f}"
            f"{row.gbps:8.1f}{error:>9}{row.ratio:7.2f}x  {row.config or row.library}"
            + (f"  WRONG: {row.fault}" if row.fault else "")
        )
    print("\nratio: stock's time over this one's. error: the largest, against float64.")
