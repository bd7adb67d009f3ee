"""Specialises, launches and self-tests the projections kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from mps_ops.codegen import parameters
from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.families.gemm.epilogue import assemble_with, name_suffix
from mps_ops.families.gemm.epilogue_binding import EpilogueBinding, epilogue_self_test
from mps_ops.families.gemm.geometry import Gemm
from mps_ops.families.gemm.kernels import tile_macros
from mps_ops.families.gemm.problem import Epilogue, OperandLayout
from mps_ops.families.projections import samples
from mps_ops.families.projections.problem import (
    DENSE_RUN,
    Norm,
    Operands,
    Product,
    ProjectionProblem,
    Projections,
)
from mps_ops.families.quantized.binding import decoder_macros, name_of
from mps_ops.families.quantized.formats import Format
from mps_ops.families.quantized.tiles import PackedGemvConfig
from mps_ops.runtime.integers import cdiv, round_up
from mps_ops.runtime.plan import Kernel, Plan, SelfTest
from mps_ops.runtime.tensor_meta import TensorMeta

_FILE = "projections/projections.metal"
_ROWS = OperandLayout(k_contiguous=True, vectorized=True)


def gemms_of(
    input: TensorMeta, results: Sequence[TensorMeta], epilogue: EpilogueBinding | None
) -> list[Gemm]:
    """Describes each result as a product with a dense weight."""
    k = input.shape[-1]
    weights = (input._replace(shape=(k, out.shape[-1]), strides=(1, k)) for out in results)
    return [Gemm.of(input, b, out, fused=epilogue) for b, out in zip(weights, results, strict=True)]


@dataclass(frozen=True)
class ProjectionKernel(Kernel):
    tile: PackedGemvConfig
    dtype: torch.dtype
    format: Format | None
    count: int
    activation: str | None
    norm: Norm | None  # with any eps
    gain_dtype: torch.dtype
    epilogue: Epilogue

    @classmethod
    def for_problem(cls, tile: PackedGemvConfig, problem: ProjectionProblem) -> "ProjectionKernel":
        format, products, activation, norm = problem.projections
        features = format, len(products), activation, norm and norm._replace(eps=1e-2)
        epilogue = problem.epilogue._replace(paired_loads=0)
        return cls(tile, problem.dtype, *features, problem.gain_dtype, epilogue)

    @property
    def name(self) -> str:
        words = ["projections", str(self.count), name_of(self.format) if self.format else "dense"]
        words += (
            METAL_TYPES[self.dtype],
            *str(self.tile).split()[1:],
            *filter(None, [self.activation]),
        )
        if norm := self.norm:
            words += "layer" if norm.is_centered else "rms", METAL_TYPES[self.gain_dtype]
            words += ["plus_one"] * norm.adds_one
        return "_".join(words) + name_suffix(self.epilogue)

    @property
    def source(self) -> str:
        dense: dict[str, str | int] = {"DENSE": True, "BITS": 8, "GROUP_SIZE": self.tile.run}
        return assemble_with(
            self.epilogue,
            self.dtype,
            _FILE,
            KERNEL_NAME=self.name,
            PRODUCTS=self.count,
            GATED=self.activation is not None,
            ACTIVATION=self.activation or "none",
            NORMALIZED=self.norm is not None,
            CENTERED=bool(self.norm and self.norm.is_centered),
            ADDS_ONE=bool(self.norm and self.norm.adds_one),
            GAIN=METAL_TYPES[self.gain_dtype],
            **tile_macros(self.tile, _ROWS, _ROWS)[1],
            **decoder_macros(self.format) if self.format else dense,
        )

    def launch(
        self, plan: Plan, projections: Projections, operands: Operands, gemms: Sequence[Gemm]
    ) -> None:
        """`gemms` has one for each result."""
        products, groups, first = [], 0, gemms[0]
        for index, product in enumerate(projections.products):
            start = 0 if self.activation else groups
            fields = gemms[0 if self.activation else index].matrices.fields()
            gemm = parameters.fill(_FILE, "GemmParams", **fields)
            products.append((gemm, start, product.skipped_rows, product.has_bias))
            groups = start + cdiv(product.outputs, self.tile.tile_n)
        eps_bits = parameters.bits_of(projections.norm.eps if projections.norm else 0.0)
        plan.launch(
            self,
            [*operands.flat(), *(gemm.out for gemm in gemms[:0:-1]), *first.output_buffers],
            parameters.pack(_FILE, "ProjectionParams", eps_bits=eps_bits, products=tuple(products)),
            groups=(groups, cdiv(first.matrices.m, self.tile.tile_m), first.matrices.batch),
            group_size=self.tile.threads * (2 if self.activation else 1),
            config=self.tile,
            flops=2 * operands.input.numel * sum(own.outputs for own in projections.products),
        )

    def self_test(self, generator: torch.Generator) -> SelfTest:
        """Covers whole and ragged tiles, a product with no bias, and skipped rows."""
        widths = [self.tile.tile_n + 3 + 2 * i * (not self.activation) for i in range(self.count)]
        products = tuple(Product(n, i != 1, 5 * i) for i, n in enumerate(widths))
        projections = Projections(self.format, products, self.activation, self.norm)
        k = round_up(self.tile.step + 1, self.format.row_multiple if self.format else DENSE_RUN)
        problem = ProjectionProblem(
            projections, self.tile.tile_m + 1, k, self.dtype, self.gain_dtype
        )
        operands = samples.sample_operands(problem, generator)
        expected = samples.expected_results(problem, operands)
        dtype = self.epilogue.result_dtype(self.dtype)

        def launch(
            plan: Plan,
            metas: Sequence[TensorMeta],
            outs: Sequence[TensorMeta],
            fused: EpilogueBinding | None = None,
        ) -> Sequence[TensorMeta]:
            self.launch(
                plan, projections, projections.operands(metas), gemms_of(metas[0], outs, fused)
            )
            return outs

        def plan_several(plan: Plan, *metas: TensorMeta) -> Sequence[TensorMeta]:
            return launch(plan, metas, [plan.allocate(own.shape, dtype) for own in expected])

        def plan_one(
            plan: Plan, metas: Sequence[TensorMeta], out: TensorMeta, fused: EpilogueBinding | None
        ) -> None:
            launch(plan, metas, [out], fused)

        if len(expected) > 1:
            return SelfTest(operands.flat(), plan_several, expected)
        program = self.epilogue.program
        return epilogue_self_test(operands.flat(), expected[0], dtype, program, plan_one, generator)
