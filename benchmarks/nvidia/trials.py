"""Runs kernels' first-use trials on an NVIDIA GPU, to put them before compute-sanitizer.

export PYTORCH_NO_CUDA_MEMORY_CACHING=1  # so that each tensor is an allocation of its own
for tool in memcheck racecheck synccheck; do
  compute-sanitizer --tool $tool --report-api-errors no python -m benchmarks.nvidia.trials
done
"""

import torch

from mps_ops.catalogue import FAMILIES
from mps_ops.runtime.device import set_device
from mps_ops.runtime.trials import fault_in, moved_whole
from mps_ops.sim.nvidia import CudaPlan, this_gpu

_VARIANTS_OF_A_TILE = 3


def main() -> int:
    set_device(this_gpu())
    runs = []
    for family in FAMILIES:
        if obstacle := family.obstacle(this_gpu()):
            print(f"{family.name}: skipped, as it {obstacle}")
            continue
        for kernel in family.spread(_VARIANTS_OF_A_TILE):
            trial = kernel.trial(torch.Generator().manual_seed(0))
            plan = CudaPlan(trial.plan, *(moved_whole(each, "cuda") for each in trial.inputs))
            runs.append((kernel, plan, trial))

    failures = 0
    for kernel, plan, trial in runs:
        plan()
        if fault := fault_in(trial, [each.cpu() for each in plan.results]):
            print(f"{kernel.name}: {fault}")
            failures += 1
    print(f"{len(runs)} kernels, {failures} wrong results")
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
