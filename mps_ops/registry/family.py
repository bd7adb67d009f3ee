"""Defines what a family of kernels gives the registry, the tuner and the command line."""

import itertools
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import torch

from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.registry.workload import Workload
from mps_ops.runtime.device import Device
from mps_ops.runtime.plan import Kernel


class Problem(Protocol):
    """A problem holds all that decides which config is best for a call. It prints as one line."""

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def flops(self) -> int: ...


class Config:
    """A config is one way to run a problem. It prints as the name that tuning.json stores."""

    error_allowance: ClassVar[int] = 1  # times the error of a sum that is rounded once


class OnDemand(Sequence[Config]):
    """Works out each config only when it is asked for. Most plans need only the first."""

    def __init__(self, configs: Iterable[Config]) -> None:
        self._known: dict[Config, None] = {}  # without repeats
        self._rest = iter(configs)

    def _first(self, count: float) -> list[Config]:
        while len(self._known) < count and (config := next(self._rest, None)) is not None:
            self._known[config] = None
        return list(self._known)

    def __getitem__(self, index: Any) -> Any:
        return self._first(index + 1 if isinstance(index, int) and index >= 0 else math.inf)[index]

    def __len__(self) -> int:
        return len(self._first(math.inf))

    def __bool__(self) -> bool:
        return bool(self._first(1))


class Ranking(NamedTuple):
    configs: Sequence[Config]  # the legal ones, best first
    reason: str  # why the first is first
    rejections: Mapping[Config, str]


class BenchmarkShape(NamedTuple):
    label: str
    flops: int
    largest_numel: int  # of its operands and results
    operator: str
    tensor_shapes: Sequence[Sequence[int]]  # of its first arguments
    other_arguments: Sequence[object] | Callable[[torch.dtype], Sequence[object]] = ()
    channels_last: bool = False


class KernelSet(NamedTuple):
    """`doctor` reports these kernels as one line, and the macOS cross-check compiles them."""

    name: str
    variants: Callable[[torch.dtype], Iterator[Kernel]]  # the typical ones first
    unsupported_reason: Callable[[Device], str | None] = lambda device: None
    typical: int = 1  # how many typical variants each dtype has

    def samples(self) -> list[Kernel]:
        firsts = (itertools.islice(self.variants(dtype), self.typical) for dtype in METAL_TYPES)
        return list(itertools.chain(*firsts))

    def all_variants(self) -> list[Kernel]:
        return list(dict.fromkeys(itertools.chain(*map(self.variants, METAL_TYPES))))

    def spread(self, for_each_tile: int) -> list[Kernel]:
        """Returns the samples, and a seeded draw that reaches every tile."""
        by_tile: dict[object, list[Kernel]] = {}
        for kernel in self.all_variants():
            tile = getattr(kernel, "tile", getattr(kernel, "walk", type(kernel)))
            by_tile.setdefault(tile, []).append(kernel)
        draw = random.Random(0).sample
        drawn = (draw(kernels, min(for_each_tile, len(kernels))) for kernels in by_tile.values())
        return list(dict.fromkeys(itertools.chain(self.samples(), *drawn)))


Call = tuple[Any, ...]  # an operator's name, and its arguments on the meta device
SomeProblem = TypeVar("SomeProblem", bound=Problem)
SomeConfig = TypeVar("SomeConfig", bound=Config)


class Family(ABC, Generic[SomeProblem, SomeConfig]):
    """A family's methods see only its own problems and configs, and are pure functions of them."""

    name: ClassVar[str]
    sources: ClassVar[Sequence[str]]  # globs in kernels/; an edit there voids its tuning results
    problem_type: ClassVar[type]
    config_type: ClassVar[type[Config]]
    self_tests: ClassVar[Sequence[KernelSet]] = ()
    # Each key is a name on the command line. The first group must hold all of the shapes.
    benchmark_shapes: ClassVar[Mapping[str, Sequence[BenchmarkShape]]] = {}
    shape_example: ClassVar[str] = ""
    # This matches the words of a bucket that hardly decide who wins a large problem.
    incidental: ClassVar[str] = ""

    @abstractmethod
    def rank(self, problem: SomeProblem, device: Device) -> Ranking: ...

    @abstractmethod
    def bucket(self, problem: SomeProblem) -> str:
        """Returns a key for the problems that share one measurement."""

    @abstractmethod
    def workload(self, problem: SomeProblem) -> Workload: ...

    def prefer_aten_until_tuned(
        self, problem: SomeProblem, config: SomeConfig, device: Device
    ) -> str | None:
        """Says why ATen may beat this config on a real GPU, if it may."""
        return None

    def aten_may_be_wrong(self, problem: SomeProblem, device: Device) -> bool:
        """Says whether it must stay with us, whatever was measured on problems like it."""
        return False

    def override_mismatch(
        self, problem: SomeProblem, config: SomeConfig, device: Device
    ) -> str | None:
        """Says why a forced config is not for this problem. Raises if the GPU cannot run it."""
        return self.rank(problem, device).rejections.get(config)

    def config_named(self, name: str, configs: Sequence[SomeConfig]) -> SomeConfig | None:
        return next((config for config in configs if str(config) == name), None)

    def large_calls(self, dtype: torch.dtype, unit: int, scale: int) -> Iterator[Call]:
        """Yields a call of each kind that is stock's until measured. A large side is 4 `unit`s."""
        return iter(())

    def parse_shape(self, text: str) -> BenchmarkShape | None:
        """Returns None for another family's notation, and raises ValueError for a bad shape."""
        return None


FAMILIES: dict[type, Family[Any, Any]] = {}  # by the type of their problems
KERNEL_SETS: list[KernelSet] = []  # of the families, and of the kernels that need no tuning


def register(family: Family[Any, Any]) -> None:
    FAMILIES[family.problem_type] = family
    KERNEL_SETS.extend(family.self_tests)


def family_of(problem: Problem) -> Family[Problem, Config]:
    return FAMILIES[type(problem)]
