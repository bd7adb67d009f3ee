"""Plans projections, with the epilogue of their one result."""

from collections.abc import Sequence

from mps_ops.families.gemm.epilogue_binding import EpilogueBinding
from mps_ops.families.gemm.problem import VECTOR_BYTES
from mps_ops.families.loops.copy import dense_and_aligned
from mps_ops.families.projections.kernels import ProjectionKernel, gemms_of
from mps_ops.families.projections.problem import Operands, ProjectionProblem, Projections
from mps_ops.families.quantized.binding import readable, require_decodable
from mps_ops.families.quantized.tiles import PackedGemvConfig
from mps_ops.registry.selection import plan_with_best_config
from mps_ops.runtime.plan import Plan
from mps_ops.runtime.tensor_meta import TensorMeta


def plan_projections(
    plan: Plan,
    projections: Projections,
    given: Operands,
    results: Sequence[TensorMeta],
    epilogue: EpilogueBinding | None = None,
) -> None:
    def in_chunks(tensor: TensorMeta) -> TensorMeta:
        return dense_and_aligned(plan, tensor, VECTOR_BYTES)

    def weight(parts: Sequence[TensorMeta]) -> list[TensorMeta]:
        if projections.format is None:
            return [in_chunks(parts[0])]
        require_decodable(projections.packed(parts))
        return list(readable(plan, projections.packed(parts)).parts.values())

    input = in_chunks(given.input)
    gain = input if given.gain == given.input else in_chunks(given.gain)
    shift = gain if given.shift == given.gain else in_chunks(given.shift)
    biases = [
        dense_and_aligned(plan, bias) if product.has_bias else input
        for product, bias in zip(projections.products, given.biases, strict=True)
    ]
    operands = Operands(input, gain, shift, list(map(weight, given.weights)), biases)
    gemms = gemms_of(input, results, epilogue)
    k = input.shape[-1]
    problem = ProjectionProblem(
        projections, input.numel // k, k, input.dtype, gain.dtype, gemms[0].problem.epilogue
    )

    def try_tile(tile: PackedGemvConfig) -> bool:
        kernel = ProjectionKernel.for_problem(tile, problem)
        if usable := plan.can_use(kernel):
            kernel.launch(plan, projections, operands, gemms)
        return usable

    plan_with_best_config(plan, problem, try_tile)
