"""Runs kernels' first-use self-tests on an NVIDIA GPU, to put them before compute-sanitizer.

python -m benchmarks.nvidia.self_tests [NAME ...]  # compiles them, which is slow under a tool
export PYTORCH_NO_CUDA_MEMORY_CACHING=1  # so that each tensor is an allocation of its own
for tool in memcheck racecheck synccheck; do
  compute-sanitizer --tool $tool --report-api-errors no python -m benchmarks.nvidia.self_tests
done
"""

import sys

import torch

from mps_ops.registry.family import KERNEL_SETS
from mps_ops.runtime.device import set_device
from mps_ops.runtime.self_tests import fault_in, moved_whole
from mps_ops.sim.nvidia import CudaPlan, this_gpu

_VARIANTS_OF_A_TILE = 3


def main(*names: str) -> int:
    """Takes the kernel sets whose names hold one of these; by default, all."""
    set_device(this_gpu())
    runs = []
    for family in KERNEL_SETS:
        if names and not any(name in family.name for name in names):
            continue
        if unsupported_reason := family.unsupported_reason(this_gpu()):
            print(f"{family.name}: skipped, as it {unsupported_reason}")
            continue
        for kernel in family.spread(_VARIANTS_OF_A_TILE):
            self_test = kernel.self_test(torch.Generator().manual_seed(0))
            plan = CudaPlan(
                self_test.plan, *(moved_whole(tensor, "cuda") for tensor in self_test.inputs)
            )
            runs.append((kernel, plan, self_test))

    failures = 0
    for kernel, plan, self_test in runs:
        plan()
        if fault := fault_in(self_test, [tensor.cpu() for tensor in plan.results]):
            print(f"{kernel.name}: {fault}")
            failures += 1
    print(f"{len(runs)} kernels, {failures} wrong results")
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main(*sys.argv[1:]))
