"""Says which tile other libraries use for a GEMM on each Apple GPU, and when stock may win.

The cost model starts from these tiles. We have measured none of them on an Apple GPU.
"""

from collections.abc import Iterator

from mps_ops.families.gemm import tiles
from mps_ops.families.gemm.configs import GemmConfig, SimdgroupConfig
from mps_ops.families.gemm.problem import GemmProblem
from mps_ops.runtime.device import Device

LEAST_SIDE_FOR_ATEN = 256  # below it, a GEMM is not compute-bound
LEAST_FLOPS_FOR_ATEN = 2 * 1024**3
FAMILY_WITH_MATRIX_UNITS = 10  # M5
SIMDGROUPS_TO_FILL_A_CORE = 24  # metal-benchmarks, on M1 and M2
# Without its matrix units, an M5 does 21 to 29 FLOP in the time that it moves a byte.
_RIDGE_FLOPS_PER_BYTE = 32

_MIN_FLOPS_FOR_MATRIX_UNITS = 2**26  # fewer take an M5 about as long as ATen's launch does
_MAX_BASE_CHIP_CORES = 10

Choice = tuple[GemmConfig, str]  # with its reason


def aten_may_be_faster(problem: GemmProblem) -> bool:
    """metalBLAS found ATen about level with its best, or ahead, past 1024^3."""
    shortest_side = min(problem.m, problem.n, problem.k)
    return problem.flops >= LEAST_FLOPS_FOR_ATEN and shortest_side >= LEAST_SIDE_FOR_ATEN


def may_be_left_to_aten(side: int) -> bool:
    """Returns whether any heuristic can give ATen a GEMM with a side of this length.

    A 16-bit GEMM does fewer FLOP a byte than its shortest side is long.
    """
    return side >= LEAST_SIDE_FOR_ATEN or side > _RIDGE_FLOPS_PER_BYTE


def gains_from_matrix_units(problem: GemmProblem, elements: int | None = None) -> bool:
    """Returns whether the GEMM is 16-bit and compute-bound, if it moves this many elements.

    The matrix units multiply float32 no faster, unless they round it, which PyTorch does not allow.
    """
    m, n, k = problem.m, problem.n, problem.k
    elements = elements or problem.batch * (m * k + k * n + m * n)
    is_compute_bound = problem.flops > _RIDGE_FLOPS_PER_BYTE * 2 * elements
    is_large = problem.flops >= _MIN_FLOPS_FOR_MATRIX_UNITS
    return problem.dtype.itemsize == 2 and is_compute_bound and is_large


def preferred_tiles(problem: GemmProblem, device: Device) -> Iterator[Choice]:
    if problem.m == 1:
        yield _gemv_tile(problem)
    elif problem.m <= 16:
        yield _thin_tile(problem)
    if device.family >= FAMILY_WITH_MATRIX_UNITS:
        yield _mpp_tile(problem)
    yield _simdgroup_tile(problem, device)


def _gemv_tile(problem: GemmProblem) -> Choice:
    if problem.b.k_contiguous:
        return tiles.GEMV_DEEP, "M=1: four outputs at a time on four simdgroups, as in MLX"
    return tiles.GEMV_ACROSS, "M=1: lanes read whole cache lines along N"


def _thin_tile(problem: GemmProblem) -> Choice:
    reason = "M up to 16 is bound by memory; MLX and ggml have such a kernel too"
    if problem.b.k_contiguous:
        return tiles.THIN_8 if problem.m <= 8 else tiles.THIN_16, reason
    return tiles.THIN_8_WIDE if problem.m <= 8 else tiles.THIN_16_WIDE, reason


def _mpp_tile(problem: GemmProblem) -> Choice:
    side = max(problem.m, problem.n)
    if side <= 256:
        return tiles.MPP_SMALL, "metalBLAS's tile on an M5 Pro for sides up to 256"
    if side <= 1024:
        return tiles.MPP_SHORT, "metalBLAS's tile on an M5 Pro for sides up to 1024"
    if problem.m <= 48:
        return tiles.MPP_SHORT, "PyTorch's MPP tile for M up to 48"
    return tiles.MPP_SQUARE, "metalBLAS's default tile on an M5 Pro"


def _simdgroup_tile(problem: GemmProblem, device: Device) -> tuple[SimdgroupConfig, str]:
    if problem.m <= 24:
        return tiles.SHORT_16, "PyTorch's tile for M up to 24"
    if problem.m <= 48:
        return tiles.SHORT_32, "PyTorch's tile for M up to 48"
    if device.cores > _MAX_BASE_CHIP_CORES:
        return tiles.SQUARE, "MLX's tile on Pro and Max chips"
    if problem.a.k_contiguous and problem.b.k_contiguous:
        return tiles.NARROW, "MLX's tile for NT on base chips"
    if problem.dtype.itemsize == 2:
        return tiles.SQUARE_TWO_SIMDGROUPS, "MLX's tile for 16-bit types on base chips"
    return tiles.SQUARE, "MLX's tile for float32 on base chips"
