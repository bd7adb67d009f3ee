"""Turns a problem into a real call, which the tuner checks and times."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, ClassVar

from torch import Tensor

ToMlx = Callable[[Tensor], Any]


class Workload(ABC):
    """Only a sample is checked, as a whole result in float64 would take the CPU too long.

    The call is repeated on the same arguments, so its writes must not change its first result.
    """

    baseline: ClassVar[str]  # the function that `bench` names for ATen

    races_aten = True  # False if stock has no such kernel, and our reference is only a fallback
    operator: str  # its name in torch.ops.mps_ops
    arguments: list[object]  # with the tensors on the GPU
    operands: Mapping[str, Tensor]  # the same tensors on the CPU

    @abstractmethod
    def sample(self, result: Tensor) -> Tensor:
        """Picks the elements to check from the operator's first result."""

    @abstractmethod
    def expected(self) -> Tensor:
        """Returns what the sample should be, in float64."""

    def on_mlx(self, mx: ModuleType, array: ToMlx) -> Callable[[], Any] | None:
        """Returns the same call in MLX, if there is one. Its result has our order of axes."""
        return None


def spread_over(size: int, count: int) -> list[int]:
    """Returns indices from the first to the last, so that edge tiles are among them."""
    return sorted({step * (size - 1) // (count - 1) for step in range(count)})
