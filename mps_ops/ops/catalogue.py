"""Every family of kernels, for the checks that must reach them all."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.ops.activation_grad import ActivationGradKernel
from mps_ops.ops.activations import ACTIVATIONS
from mps_ops.ops.copy import CopyKernel
from mps_ops.ops.gemm.geometry import Epilogue
from mps_ops.ops.gemm.simdgroup import SimdgroupKernel
from mps_ops.ops.sum import SumKernel
from mps_ops.registry import configs
from mps_ops.registry.problems import OperandLayout
from mps_ops.runtime.device import Device
from mps_ops.runtime.plan import Kernel

_LAYOUTS = [OperandLayout(*flags) for flags in itertools.product((True, False), repeat=2)]
_FULL_EPILOGUE = Epilogue("gelu", True, True, True, True)


class Family(NamedTuple):
    name: str
    variants: Callable[[torch.dtype], Iterator[Kernel]]  # a typical one first
    obstacle: Callable[[Device], str | None] = lambda device: None

    def samples(self) -> list[Kernel]:
        return [next(self.variants(dtype)) for dtype in METAL_TYPES]

    def all_variants(self) -> list[Kernel]:
        return list(dict.fromkeys(itertools.chain(*map(self.variants, METAL_TYPES))))


def _epilogues() -> Iterator[Epilogue]:
    biases = ((False, False), (True, True), (True, False))
    for name, bias, residual in itertools.product(ACTIVATIONS, biases, (False, True)):
        yield Epilogue(name, *bias, residual)
        if ACTIVATIONS[name].needs_preactivation:
            yield Epilogue(name, *bias, residual, keeps_preactivation=True)


def _simdgroup_gemms(dtype: torch.dtype) -> Iterator[Kernel]:
    """Loaders and epilogue share no code, so each varies while the other stays put."""
    usual = _LAYOUTS[0]
    for epilogue in _FULL_EPILOGUE, *_epilogues():
        yield SimdgroupKernel(configs.SQUARE, dtype, usual, usual, epilogue)
    for config, a, b in itertools.product(configs.CONFIGS, _LAYOUTS, _LAYOUTS):
        yield SimdgroupKernel(config, dtype, a, b, Epilogue())


def _activation_grads(dtype: torch.dtype) -> Iterator[Kernel]:
    names = sorted(set(ACTIVATIONS) - {"none"})
    return (ActivationGradKernel(dtype, name, order) for name in names for order in (1, 2))


def _sums(dtype: torch.dtype) -> Iterator[Kernel]:
    pairs = ((dtype, dtype), (dtype, torch.float32), (torch.float32, dtype))
    return (SumKernel(*pair) for pair in pairs)


FAMILIES = (
    Family("simdgroup GEMM", _simdgroup_gemms, configs.SimdgroupConfig.obstacle),
    Family("activation gradient", _activation_grads),
    Family("sum", _sums),
    Family("copy", lambda dtype: iter([CopyKernel(dtype)])),
)
