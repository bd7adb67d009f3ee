"""Compiles every kernel variant. On a Mac, Apple's compiler does it, as it would for a user.

python -m tools.compile_variants [--chip M5] [--for-each-tile N]
"""

import argparse
import dataclasses

import torch
from tqdm import tqdm

import mps_ops
from mps_ops.registry.family import KERNEL_SETS
from mps_ops.runtime.device import OLDEST_FAMILY, required_device


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chip", default="M1", help="off a Mac, the one to simulate")
    parser.add_argument("--for-each-tile", type=int, metavar="N", help="only N of each tile")
    parser.add_argument(
        "--without", metavar="WORD", help="leave out families with it in their name"
    )
    options = parser.parse_args()
    mps_ops.sim.enable(options.chip)
    device = required_device()
    print(device.describe())

    failures = 0
    for family in (each for each in KERNEL_SETS if options.without not in each.name.split()):
        # The compiler comes with macOS, and needs no capable GPU.
        if unsupported_reason := family.unsupported_reason(
            dataclasses.replace(device, family=OLDEST_FAMILY)
        ):
            print(f"{family.name}: skipped, as it {unsupported_reason}")
            continue
        count = options.for_each_tile
        kernels = family.spread(count) if count else family.all_variants()
        for kernel in tqdm(kernels, desc=family.name, disable=None):
            try:
                library = torch.mps.compile_shader(kernel.source)
                if not device.simulated and not family.unsupported_reason(device):
                    getattr(library, kernel.name)  # the GPU's own code is made only now
            except (SyntaxError, RuntimeError) as error:
                print(f"{kernel.name}: {error}")
                failures += 1
        print(f"{family.name}: {len(kernels)} variants", flush=True)
    print(f"{failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
