"""Ranks the tiles and splits for one pass of attention, and lists its kernels for the checks."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from mps_ops.families.attention import heuristics, shapes
from mps_ops.families.attention.configs import AttentionConfig
from mps_ops.families.attention.kernels import AttentionKernel, MergeKernel
from mps_ops.families.attention.problem import AttentionProblem, Pass, Variant
from mps_ops.families.attention.work import work_of
from mps_ops.families.attention.workload import AttentionWorkload
from mps_ops.families.gemm.configs import GemmConfig
from mps_ops.registry.cost import Estimator
from mps_ops.registry.family import (
    BenchmarkShape,
    Call,
    Config,
    Family,
    KernelSet,
    OnDemand,
    Ranking,
)
from mps_ops.runtime.device import Device
from mps_ops.runtime.integers import power_of_two
from mps_ops.runtime.plan import Kernel

_ANY_MAC = Device("", 7, 8, (14,), "")
_MOST_SPLITS = 64


def _variants(which: Pass, dtype: torch.dtype) -> Iterator[Variant]:
    """Varies the sizes and the features one at a time, since they share no code."""
    usual = Variant(which, dtype, 64, 64, mask_dtype=dtype if which is Pass.MASK_GRAD else None)
    yield usual
    yield usual._replace(mask_dtype=torch.bool, length_dtype=torch.int32)
    yield usual._replace(mask_dtype=dtype, has_softcap=True, sink_dtype=dtype)
    yield usual._replace(head_size=13, value_size=6, vectorized=False)
    for sizes in (40, 40), (128, 128), (96, 24), (512, 512):
        yield Variant(which, dtype, *sizes, mask_dtype=usual.mask_dtype)


def _kernel_set(name: str, passes: Sequence[Pass], tiles: Sequence[AttentionConfig]) -> KernelSet:
    def variants(dtype: torch.dtype) -> Iterator[Kernel]:
        for tile, *own in itertools.product(
            tiles, zip(*(_variants(p, dtype) for p in passes), strict=True)
        ):
            for variant in own[0]:
                yield AttentionKernel(variant, heuristics.fitted(tile, variant, _ANY_MAC))

    return KernelSet(name, variants, GemmConfig.unsupported_reason, typical=len(passes))


def _splitting(dtype: torch.dtype) -> Iterator[Kernel]:
    yield MergeKernel(dtype)
    yield AttentionKernel(Variant(Pass.FORWARD, dtype, 64, 64), heuristics.DECODING, widens=True)


def _splits(
    problem: AttentionProblem, tile: AttentionConfig, device: Device
) -> list[AttentionConfig]:
    """Only the forward pass can split its keys."""
    (whole,) = work_of(problem, device, tile)
    most = min(_MOST_SPLITS, int(whole.steps) // 2) if problem.variant.which is Pass.FORWARD else 1
    return [tile, *(replace(tile, splits=n) for n in whole.splits_worth_trying(device, most))]


class AttentionFamily(Family[AttentionProblem, AttentionConfig]):
    name = "attention"
    sources = ("attention/*.metal",)
    problem_type = AttentionProblem
    config_type = AttentionConfig
    self_tests = (
        _kernel_set("attention prefill", [Pass.FORWARD], heuristics.TALL_TILES),
        _kernel_set("attention decoding", [Pass.FORWARD], heuristics.SHORT_TILES),
        KernelSet("attention splits", _splitting, GemmConfig.unsupported_reason),
        _kernel_set(
            "attention backward",
            [Pass.QUERY_GRAD, Pass.KEY_VALUE_GRAD],
            [*heuristics.TALL_TILES, heuristics.DECODING, heuristics.SHORT],
        ),
        _kernel_set("attention mask grad", [Pass.MASK_GRAD], [heuristics.PREFILL]),
    )
    benchmark_shapes = shapes.BENCHMARK_SHAPES
    shape_example = shapes.EXAMPLE
    incidental = r" G=\d+"

    def rank(self, problem: AttentionProblem, device: Device) -> Ranking:
        rule, reason = heuristics.preferred_tile(problem, device)
        tiles = dict.fromkeys([rule, *heuristics.all_tiles(problem, device)])
        reasons = {tile: tile.rejection(problem.variant, device) for tile in tiles}
        estimator = Estimator(functools.partial(work_of, problem, device), device)
        first = []
        if device.foreign_rates or reasons[rule]:
            reason = "the fastest by estimate"
        else:
            config, reason = estimator.improved(rule, reason, _splits(problem, rule, device))
            first.append(config)
        others = estimator.in_order(_splits(problem, x, device) for x in tiles if not reasons[x])
        rejections: dict[Config, str] = {tile: why for tile, why in reasons.items() if why}
        return Ranking(OnDemand(itertools.chain(first, others)), reason, rejections)

    def bucket(self, problem: AttentionProblem) -> str:
        variant = problem.variant
        words = [
            f"{str(problem.dtype).removeprefix('torch.')} attention {variant.which.value}",
            f"D={variant.head_size}/{variant.value_size} G={problem.group}",
            f"heads<={power_of_two(problem.batch * problem.key_heads)}",
            f"L<={power_of_two(problem.queries)} S<={power_of_two(problem.keys)}",
            *problem.features,
            "aligned" if variant.vectorized else "unaligned",
        ]
        return " ".join(words)

    def workload(self, problem: AttentionProblem) -> AttentionWorkload:
        return AttentionWorkload(problem)

    def prefer_aten_until_tuned(
        self, problem: AttentionProblem, config: AttentionConfig, device: Device
    ) -> str | None:
        return heuristics.why_aten_may_be_faster(problem, device)

    def override_mismatch(
        self, problem: AttentionProblem, config: AttentionConfig, device: Device
    ) -> str | None:
        return config.rejection(problem.variant, device)

    def config_named(self, name: str, configs: Sequence[AttentionConfig]) -> AttentionConfig | None:
        """Finds the tile among `configs`, and gives it whatever splits the name has."""
        found = re.fullmatch(r"(.*?)(?: split([1-9]\d{0,2}))?", name, re.DOTALL)
        assert found is not None
        tile = super().config_named(found[1], [config.unsplit() for config in configs])
        return tile and replace(tile, splits=int(found[2] or 1))

    def large_calls(self, dtype: torch.dtype, unit: int, scale: int) -> Iterator[Call]:
        for size, is_causal in itertools.product((64, 128), (False, True)):
            shape = 1, max(unit // 16, 1), 2 * unit * scale, size
            heads = [torch.empty(shape, dtype=dtype, device="meta")] * 3
            yield "_attention", *heads, None, None, None, is_causal, None, None, None, False

    def parse_shape(self, text: str) -> BenchmarkShape | None:
        return shapes.parse(text)
