"""Guesses the best tiles for a GEMM.

Each rule follows what another library ships or has published, and says which. We have measured none
of them on an Apple GPU.
"""

from collections.abc import Iterator, Sequence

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
# These two are for one thread of an M1 or M2.
_MOST_SUMS_WITH_ROOM_LEFT = 32
_MOST_UNALIGNED_LOADS = 16  # in one step along K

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
        yield _thin_tile(problem, device)
    if device.family >= FAMILY_WITH_MATRIX_UNITS:
        yield shrunk(_mpp_tile(problem), [tiles.MPP_SHORT, tiles.MPP_SMALL], problem, device)
    tile, reason = _simdgroup_tile(problem, device)
    if _would_spill(tile, problem, device):
        reason = f"{tile} would spill registers"
        tile = tiles.SQUARE if tile.tile_m == tiles.SQUARE.tile_m else tiles.SMALL
    smaller = [x for x in (tiles.SMALL, tiles.TINY) if not _would_spill(x, problem, device)]
    yield shrunk((tile, reason), smaller, problem, device)


def _gemv_tile(problem: GemmProblem) -> Choice:
    if not problem.b.k_contiguous:
        return tiles.GEMV_ACROSS, "M=1: lanes read whole cache lines along N"
    if problem.k * problem.dtype.itemsize >= 16 * tiles.GEMV_DEEP.threads * 2:
        reason = "M=1: four outputs at a time, as in MLX, and K fills four simdgroups"
        return tiles.GEMV_DEEP, reason
    return tiles.GEMV_SHALLOW, "M=1: four outputs for each simdgroup, as in MLX"


def _thin_tile(problem: GemmProblem, device: Device) -> Choice:
    reason = "M up to 16 is bound by memory; MLX and ggml have such a kernel too"
    is_tight = device.has_fixed_registers and problem.dtype.itemsize == 2
    if problem.b.k_contiguous or (is_tight and not problem.b.vectorized):  # a wide one would spill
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


def _would_spill(tile: SimdgroupConfig, problem: GemmProblem, device: Device) -> bool:
    """An unaligned operand takes an address for each element. tools/registers checks this rule."""
    if not device.has_fixed_registers:
        return False
    sides = (tile.tile_m, problem.a), (tile.tile_n, problem.b)
    unaligned = tile.tile_k * sum(side for side, layout in sides if not layout.vectorized)
    if tile.tile_m * tile.tile_n > _MOST_SUMS_WITH_ROOM_LEFT * tile.threads:
        return bool(unaligned or problem.epilogue.program)
    return unaligned > _MOST_UNALIGNED_LOADS * tile.threads


def shrunk(
    rule: Choice, smaller_tiles: Sequence[GemmConfig], problem: GemmProblem, device: Device
) -> Choice:
    tile, reason = rule
    for smaller in smaller_tiles:
        is_smaller = smaller.tile_m <= tile.tile_m and smaller.tile_n <= tile.tile_n
        if is_smaller and smaller != tile and tile.tile_count(problem) < device.cores:
            tile = smaller
            reason = f"shrunk until each of {device.cores} cores has a tile, as in Apple's library"
    return tile, reason
