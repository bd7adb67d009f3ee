"""Specialises, launches and self-tests the kernels in kernels/loops/."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import NamedTuple

import torch

from mps_ops.codegen import parameters, program_text
from mps_ops.codegen.assembly import METAL_TYPES, assemble
from mps_ops.codegen.program import Program, Spread
from mps_ops.families.axes import require_few_axes
from mps_ops.families.gemm.configs import SIMDGROUP_WIDTH
from mps_ops.families.loops.binding import Address, Binding
from mps_ops.families.loops.copy import try_transpose
from mps_ops.families.loops.self_test import LoopSample, joint_self_test
from mps_ops.runtime.device import Device
from mps_ops.runtime.integers import cdiv
from mps_ops.runtime.plan import INDEX_LIMIT, Kernel, Plan, SelfTest, Unsupported
from mps_ops.runtime.tensor_meta import TensorMeta, dense_strides

POINTWISE, ROWS, COLUMNS = "pointwise", "rows", "columns"
VEC4, VEC8 = 4, 8

_FILE = "loops/share.h"
_THREADS = 128
_MAX_LANES = 512  # of a row. More would leave too few registers for each
_HELD_VALUES = 64  # that one thread holds in registers, over all large operands
_ELEMENTS_TO_FILL_A_CORE = 2**16  # twice over, at 32 for each thread


class Loop(NamedTuple):
    walk: str
    sizes: tuple[int, ...]  # innermost first
    depth: int = 1  # how many of them a thread's pieces lie along
    slices: int = 1  # of the terms, for COLUMNS; or of the rows, for ROWS with column sums
    streams: int = 1  # how many of its operands are large


def most_axes() -> int:
    return parameters.constant(_FILE, "LOOP_AXES")


def plan_loop(plan: Plan, loop: Loop, binding: Binding) -> None:
    require_few_axes(loop.sizes, most_axes())
    if math.prod(loop.sizes) >= INDEX_LIMIT:
        raise Unsupported(f"a loop over {math.prod(loop.sizes)} elements has 2^31 or more")
    if not (operands := _as_dense_copy(loop, binding)) or not try_transpose(plan, *operands):
        items, vector = _share_for(loop, binding, plan.device)
        kernel = LoopKernel(loop.walk, loop.depth, items, binding.program, vector)
        kernel.launch(plan, loop, binding)


def _as_dense_copy(loop: Loop, binding: Binding) -> tuple[TensorMeta, TensorMeta] | None:
    """Returns the result and the source, if the loop only copies one float tensor to another."""
    program, buffers, addresses, _ = binding
    dtypes = set(program.buffers)
    if program.ops != ["load"] or len(addresses) != 2 or len(buffers) != 2 or len(dtypes) > 1:
        return None
    shape = loop.sizes[::-1]
    source, out = (
        buffer._replace(shape=shape, strides=address.strides[::-1])
        for buffer, address in zip(buffers, addresses, strict=True)
    )
    is_moved = any(address.start or address.moves_with for address in addresses)
    is_plain = dtypes <= METAL_TYPES.keys() and out.strides == dense_strides(shape)
    return (out, source) if is_plain and not is_moved else None


def _share_for(loop: Loop, binding: Binding, device: Device) -> tuple[int, int]:
    """Returns the elements of a thread, and of each of its pieces."""
    items = _items_for(loop, device)
    is_narrow = max(binding.buffers, key=lambda buffer: buffer.numel).dtype.itemsize == 2
    # Eights slowed softmax's gradient on an NVIDIA GPU, and gained little for other such rows.
    joins_rows = loop.walk == ROWS and loop.depth == 1 and loop.streams > 1
    suits = is_narrow and loop.walk != COLUMNS and not joins_rows and items >= 2 * VEC8
    if not (suits and _moves_in_vectors(loop, binding, VEC8)):
        return items, VEC4
    # Eight 16-bit elements fill one load. Four such pieces then share a row's address arithmetic.
    has_much_arithmetic = loop.depth > 1 if loop.walk == ROWS else len(binding.addresses) > 3
    has_room = loop.streams <= 2 and loop.slices == 1 and not device.has_fixed_registers
    is_large = math.prod(loop.sizes) >= _ELEMENTS_TO_FILL_A_CORE * device.cores
    return 4 * VEC8 if has_much_arithmetic and has_room and is_large else items, VEC8


def _items_for(loop: Loop, device: Device) -> int:
    """Returns enough elements per thread to hide memory latency without spilling registers."""
    if loop.walk == ROWS and loop.slices > 1:  # The sums need registers too.
        return 8 if math.prod(loop.sizes[: loop.depth]) <= 8 * _MAX_LANES else 16
    if (loop.walk, loop.depth, loop.streams) == (ROWS, 1, 1) and not device.has_fixed_registers:
        return 32  # This also halves each element's share of the cross-lane reductions.
    # A thread that sums columns also keeps a place for each piece of each operand.
    streams = loop.streams * (2 if loop.walk == COLUMNS and device.has_fixed_registers else 1)
    return next((items for items in (16, 8) if items * streams <= _HELD_VALUES), VEC4)


def _moves_in_vectors(loop: Loop, binding: Binding, vector: int) -> bool:
    program = binding.program
    positions = {detail for op, _, _, detail in program.instructions if op == "position"}

    def allows(index: int, address: Address) -> bool:
        buffer, spread = program.accesses[index]
        if spread is not Spread.FULL or index in positions:
            return True
        inner, *outer = address.strides
        offsets = address.start, address.limit, address.pitch, *outer
        if buffer is None:  # A guard must not end within a piece.
            return inner == 1 and math.gcd(*offsets) % vector == 0
        meta = binding.buffers[buffer]
        load = vector if meta.dtype.itemsize == 2 else VEC4
        return inner == 1 and math.gcd(meta.alignment, *offsets) % load == 0

    return loop.sizes[0] % vector == 0 and all(starmap(allows, enumerate(binding.addresses)))


@dataclass(frozen=True)
class LoopKernel(Kernel):
    walk: str
    depth: int
    items: int  # of one thread, in one round
    program: Program
    vector: int = VEC4  # the elements of a piece, where alignment allows

    @functools.cached_property
    def name(self) -> str:
        share = f"{self.depth}x{self.items}" + "v8" * (self.vector == VEC8)
        return f"{self.walk}_{share}_{program_text.name_of(self.program)}"

    @property
    def source(self) -> str:
        return assemble(
            f"loops/{self.walk}.metal",
            program_text.for_loop(self.program, self.walk),
            KERNEL_NAME=self.name,
            THREADS=_MAX_LANES if self.walk == ROWS else _THREADS,
            DEPTH=self.depth,
            ITEMS=self.items,
            VECTOR=self.vector,
            **{"COLUMN_SUMS": len(self.program.column_sums)} if self.walk == ROWS else {},
        )

    def launch(
        self, plan: Plan, loop: Loop, binding: Binding, row_lanes: int | None = None
    ) -> None:
        """Adds the launch. `row_lanes` fixes the size of the threadgroup that takes a long row."""
        in_vectors = _moves_in_vectors(loop, binding, self.vector)
        width, items = (self.vector, self.items) if in_vectors else (1, self.items // 2)
        group_size = _THREADS
        length, rows = math.prod(loop.sizes[: loop.depth]), math.prod(loop.sizes[loop.depth :])
        lanes, rounds = max(cdiv(length, items), 1), 1
        slices, goes_down = loop.slices, False
        if self.walk == POINTWISE:
            across, down = loop.sizes[:2]
            goes_down = across < SIMDGROUP_WIDTH * items and down >= items // width
            lanes = across // width if goes_down else cdiv(across, items)
            slices = cdiv(down * width, items) if goes_down else down
        elif self.walk == COLUMNS:
            lanes, length = loop.sizes[0] // width, length // loop.sizes[0]
            rounds = cdiv(length * width, loop.slices * items)
        elif self.walk == ROWS and lanes <= SIMDGROUP_WIDTH:
            lanes = 1 << (lanes - 1).bit_length()
        elif self.walk == ROWS:
            rounds = cdiv(lanes, row_lanes or _MAX_LANES)
            simdgroups = cdiv(lanes, rounds * SIMDGROUP_WIDTH)
            lanes = group_size = row_lanes or simdgroups * SIMDGROUP_WIDTH
        threads = (1 if self.program.column_sums else rows) * slices * lanes
        if threads >= INDEX_LIMIT:
            raise Unsupported(f"a loop over {loop.sizes} needs 2^31 threads or more")
        packed = parameters.pack(
            _FILE,
            "LoopParams",
            in_vectors=in_vectors,
            goes_down=goes_down,
            rows=rows,
            length=length,
            rounds=rounds,
            axes=len(loop.sizes),
            lanes=parameters.divisor(lanes),
            slices=parameters.divisor(slices),
            sizes=tuple(map(parameters.divisor, loop.sizes)),
        )
        accesses = [
            {"start": at.start, "limit": at.limit, "strides": at.strides}
            for at in binding.addresses
        ]
        plan.launch(
            self,
            binding.arguments(_FILE, accesses),
            packed,
            groups=(cdiv(threads, group_size), 1, 1),
            group_size=group_size,
            flops=math.prod(loop.sizes) * len(self.program.computed),
        )

    def self_test(self, generator: torch.Generator) -> SelfTest:
        """Covers long rows in vectors, and short rows with and without them."""
        few_lanes = 2 * SIMDGROUP_WIDTH  # so that a long row takes several rounds
        long, short = (276, 12) if self.vector == VEC4 else (552, 24)
        cases = [(long, 9, 5, few_lanes), (11, 3, 5, few_lanes), (short, 2, 5, few_lanes)]
        if self.walk == ROWS:
            # These rows have a vector for every thread of the largest threadgroup.
            cases.append((long, 9, 2, _MAX_LANES))
        samples = []
        for inner, middle, rows, lanes in cases:
            sizes: Sequence[int] = (inner, *[middle, *[2] * self.depth][: self.depth - 1], rows)
            if self.walk == COLUMNS:
                sizes = (inner % 32, 37, *sizes[2:-1], 2)
            elif self.walk == ROWS and self.depth == 1 and inner > 2**8:
                sizes = (inner * middle, rows)
            is_sliced = self.walk == COLUMNS or self.program.column_sums
            loop = Loop(self.walk, tuple(sizes), self.depth, 2 if is_sliced else 1)

            def launch(plan: Plan, binding: Binding, loop: Loop = loop, lanes: int = lanes) -> None:
                self.launch(plan, loop, binding, lanes)

            sample = LoopSample(self.program, generator, loop.sizes, loop.depth, loop.slices)
            samples.append((sample, launch))
        return joint_self_test(samples)
