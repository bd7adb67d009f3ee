"""Holds each kernel that the rules choose for an M1 or M2 to those chips' registers.

python -m tools.registers [WORD ...] [--chip M1] [--all] [--mlx]
"""

import argparse
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from mps_ops.runtime.plan import Kernel
from mps_ops.sim.chips import CHIPS
from tools.registers import budget, calibration, layers
from tools.registers.estimate import Source, estimate

_CHIPS = [name for name, device in CHIPS.items() if device.has_fixed_registers]


def chosen_sources(chips: Sequence[str]) -> dict[str, Source]:
    labels: dict[Kernel, str] = {}
    for chip in chips:
        for kernel, layer in layers.chosen_kernels(replace(CHIPS[chip], simulated=False)).items():
            labels.setdefault(kernel, f"{kernel.name} ({layer}, on an {chip})")
    return {label: Source(kernel.source, kernel.name) for kernel, label in labels.items()}


def count_over_budget(sources: Mapping[str, Source], *, print_all: bool = False) -> int:
    spills, over = [], 0
    print("registers  at most  spilled bytes  at most  kernel", flush=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for label, found in zip(sources, pool.map(estimate, sources.values()), strict=True):
            most = budget.most_spilled_bytes(sources[label].kernel)
            spills.append(found.spilled_bytes)
            over += found.spilled_bytes > most
            if print_all or found.spilled_bytes > most:
                print("{:9}  {:7}  {:13}  {:7}  {}".format(*found, most, label), flush=True)
    large = sum(size > budget.ALLOWANCE for size in spills)
    print(
        f"Of {len(spills)} kernels, {spills.count(0)} spill nothing, "
        f"{large} spill over {budget.ALLOWANCE} bytes, and {over} spill more than they may."
    )
    return over


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only kernels or layers with all of these")
    parser.add_argument("--chip", action="append", choices=_CHIPS, help="by default, all of them")
    parser.add_argument("--all", action="store_true", help="also list the kernels that pass")
    parser.add_argument("--mlx", action="store_true", help="list MLX's kernels instead")
    options = parser.parse_args()
    if options.mlx:
        sources = dict(calibration.mlx_kernels())
    else:
        sources = chosen_sources(options.chip or _CHIPS)
    sources = {label: x for label, x in sources.items() if all(w in label for w in options.words)}
    if not sources:
        parser.error(f"no kernel has all of {options.words} in its name")
    over = count_over_budget(sources, print_all=options.all or options.mlx)
    return int(over > 0 and not options.mlx)


if __name__ == "__main__":
    raise SystemExit(main())
