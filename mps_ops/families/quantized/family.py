"""A product with a packed weight is ranked as a GEMM, with tiles and heuristics of its own."""

import itertools
from collections.abc import Iterator, Sequence

import torch

from mps_ops.families.gemm.configs import GemmConfig, ThinConfig
from mps_ops.families.gemm.epilogue import sample_epilogues
from mps_ops.families.gemm.family import GemmFamily
from mps_ops.families.gemm.heuristics import Choice
from mps_ops.families.gemm.problem import OperandLayout
from mps_ops.families.gemm.work import Operand, work_of
from mps_ops.families.quantized import shapes, tiles
from mps_ops.families.quantized.formats import MODES, Format
from mps_ops.families.quantized.geometry import QuantizedProblem
from mps_ops.families.quantized.kernels import QuantizedKernel
from mps_ops.families.quantized.packing import DequantizeKernel, QuantizeKernel
from mps_ops.families.quantized.work import gemv_work
from mps_ops.families.quantized.workload import QuantizedWorkload
from mps_ops.registry.cost import Work
from mps_ops.registry.family import BenchmarkShape, Call, KernelSet
from mps_ops.runtime.device import Device
from mps_ops.runtime.plan import Kernel

_USUAL = OperandLayout(k_contiguous=True, vectorized=True)


def sample_formats(dtype: torch.dtype) -> list[Format]:
    """Reaches every decoder, and each way to specialise it. The default comes first."""
    return [
        *(Format.usual(mode, dtype) for mode in MODES),
        Format("affine", 8, 32, dtype),
        Format("affine", 4, 128, torch.float16 if dtype == torch.float32 else torch.float32),
        Format("nf4", 4, 64, torch.float32),
    ]


def _multiplying(name: str, own_tiles: Sequence[GemmConfig]) -> KernelSet:
    layouts_of_b = [_USUAL, _USUAL._replace(k_contiguous=False)]
    layouts_of_b = layouts_of_b[: 1 if isinstance(own_tiles[0], ThinConfig) else 2]

    def variants(dtype: torch.dtype) -> Iterator[Kernel]:
        """Varies the decoder, the input's loader and the epilogue one at a time."""
        formats, (fullest, *epilogues) = sample_formats(dtype), sample_epilogues(dtype)
        cases = [
            *((format, _USUAL, fullest) for format in formats),
            *((formats[0], _USUAL, epilogue) for epilogue in epilogues[-2:]),
            (formats[0], OperandLayout(True, False), fullest),
            (formats[0], OperandLayout(False, True), fullest),
        ]
        for tile, (format, a, epilogue), b in itertools.product(own_tiles, cases, layouts_of_b):
            problem = QuantizedProblem(1, 1, 1, 1, dtype, a, b, epilogue, format=format)
            if tile.threadgroup_bytes(problem) <= Device.max_threadgroup_bytes:
                yield QuantizedKernel.for_problem(tile, problem)

    return KernelSet(name, variants, own_tiles[0].unsupported_reason)


def _dequantizing(dtype: torch.dtype) -> Iterator[Kernel]:
    for format, index in itertools.product(sample_formats(dtype), (torch.int64, None, torch.int32)):
        yield DequantizeKernel(format, dtype, index)


def _quantizing(dtype: torch.dtype) -> Iterator[Kernel]:
    for bits, group_size in itertools.product((4, 8), (64, 32, 128)):
        yield QuantizeKernel(Format("affine", bits, group_size, dtype))


class QuantizedFamily(GemmFamily[QuantizedProblem]):
    name = "quantized"
    sources = ("quantized/*.metal", "gemm/split_k_reduce.metal")
    problem_type = QuantizedProblem
    self_tests = (
        _multiplying("quantized GEMV", tiles.GEMV_TILES),
        _multiplying("quantized thin GEMM", tiles.THIN_TILES),
        _multiplying("quantized GEMM", tiles.SIMDGROUP_TILES),
        _multiplying("quantized MPP GEMM", tiles.MPP_TILES),
        KernelSet("dequantize", _dequantizing),
        KernelSet("quantize", _quantizing),
    )
    untuned_tiles = frozenset(tiles.UNTUNED_TILES)
    benchmark_shapes = shapes.BENCHMARK_SHAPES
    shape_example = shapes.EXAMPLE

    def tiles(self, problem: QuantizedProblem) -> Sequence[GemmConfig]:
        return tiles.TILED if problem.transposed else tiles.TILES

    def preferred_tiles(self, problem: QuantizedProblem, device: Device) -> Iterator[Choice]:
        return tiles.preferred_tiles(problem, device)

    def work(self, problem: QuantizedProblem, tile: GemmConfig, device: Device) -> list[Work]:
        bits, rates = problem.format.bits, device.rates
        if isinstance(tile, tiles.PackedGemvConfig):
            rows = problem.batch * problem.m
            return [
                gemv_work(tile, rows, problem.n, problem.k, problem.dtype.itemsize, bits, rates)
            ]
        operands = Operand(problem.a.unpacked()), Operand(problem.b, bits=bits)
        return [work_of(problem, tile, operands, rates)]

    def bucket(self, problem: QuantizedProblem) -> str:
        return f"{super().bucket(problem)} {problem.format}"

    def workload(self, problem: QuantizedProblem) -> QuantizedWorkload:
        return QuantizedWorkload(problem)

    def override_mismatch(
        self, problem: QuantizedProblem, config: GemmConfig, device: Device
    ) -> str | None:
        if config.unscheduled() not in self.tiles(problem):
            return "is not among the tiles for this packed weight"
        return super().override_mismatch(problem, config, device)

    def large_calls(self, dtype: torch.dtype, unit: int, scale: int) -> Iterator[Call]:
        return iter(())  # Stock has no such kernel.

    def parse_shape(self, text: str) -> BenchmarkShape | None:
        return shapes.parse(text) if shapes.is_ours(text) else None
