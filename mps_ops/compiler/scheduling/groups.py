"""Turns a fusion candidate into a group, which is one kernel's work, and plans it."""

import math
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from mps_ops.codegen.contraction import uncontracted
from mps_ops.codegen.program import Access, Program, Spread, Store
from mps_ops.compiler.ir import nodes
from mps_ops.compiler.ir.nodes import KernelCall, Node, Partial, SliceStore
from mps_ops.compiler.scheduling.candidates import CannotFuse, FusionCandidate, takes_the_place_of
from mps_ops.compiler.scheduling.expansion import MemoryAccess
from mps_ops.families.axes import Axis, merge_axes
from mps_ops.families.gemm.epilogue_binding import EpilogueBinding
from mps_ops.families.loops.binding import Address, Binding
from mps_ops.families.loops.planner import COLUMNS, POINTWISE, ROWS, Loop, plan_loop
from mps_ops.runtime.plan import Plan, Unsupported, require_small_indices
from mps_ops.runtime.runtime_values import CallFloat, RuntimeInt
from mps_ops.runtime.tensor_meta import TensorMeta

_ACCESSES_WORTH_A_STREAM = 4  # in registers
_MINUS_ZERO = nodes.Scalar((), torch.float32, (), (), -0.0)


class Body(NamedTuple):
    program: Program
    buffers: list[Node]
    addresses: list[Address]
    scalars: list[nodes.Scalar]
    loop: Loop | None  # None in an epilogue


@dataclass(eq=False)
class Group:
    roots: list[Node]  # what it stores. A kernel call's own result comes first
    body: Body | None = None  # None for a bare kernel call, or if there is no element
    call: KernelCall | None = None
    loaded: Collection[Node] = ()  # by its body

    def __post_init__(self) -> None:
        self.results = [root for root in self.roots if not isinstance(root, SliceStore)]
        buffers = self.body.buffers if self.body else []
        self.buffers = [buffer for buffer in buffers if buffer not in self.results]
        self.operands = self.call.sources if self.call else ()

    @property
    def label(self) -> str:
        return self.call.primitive.name if self.call else "fuse"

    def plan(
        self,
        plan: Plan,
        operands: Sequence[TensorMeta],
        buffers: Sequence[TensorMeta],
        results: Sequence[TensorMeta],
    ) -> None:
        """Adds its launches. Each of the operands starts where the kernel call's own does."""
        if unsupported_reason := plan.device.unsupported_reason():
            raise Unsupported(unsupported_reason)
        require_small_indices(*results, *buffers)
        metas = dict(zip([*self.results, *self.buffers], [*results, *buffers], strict=True))
        binding = self.body and _bind(self.body, metas)
        if self.call and not self.call.is_empty:
            further = [metas[node] for node in self.results if isinstance(node, nodes.Output)]
            _plan_call(plan, self.call, operands, [results[0], *further], binding)
        elif binding and self.body and self.body.loop:
            plan_loop(plan, self.body.loop, binding)


def _bind(body: Body, metas: dict[Node, TensorMeta]) -> Binding:
    def touched(index: int, meta: TensorMeta) -> TensorMeta:
        """Narrows a buffer, so that a trace counts the bytes of a slice and not of the whole."""
        count = 0
        for access, address in zip(body.program.accesses, body.addresses, strict=True):
            if access.buffer == index and body.loop:
                pairs = zip(body.loop.sizes, address.strides, strict=True)
                count += math.prod(size for size, step in pairs if step)
        is_part = 0 < count < meta.numel and not isinstance(body.buffers[index], Partial)
        return meta._replace(shape=(count,), strides=(1,)) if is_part else meta

    buffers = [touched(index, metas[node]) for index, node in enumerate(body.buffers)]
    numbers = [x.value if x.position is None else CallFloat(x.position) for x in body.scalars]
    return Binding(body.program, buffers, body.addresses, numbers)


def _plan_call(
    plan: Plan,
    call: KernelCall,
    operands: Sequence[TensorMeta],
    results: Sequence[TensorMeta],
    binding: Binding | None,
) -> None:
    *sources, out = (
        meta._replace(shape=node.shape, strides=node.strides)
        for meta, node in zip([*operands, results[0]], [*call.sources, call], strict=True)
    )
    require_small_indices(*sources)
    epilogue = binding and EpilogueBinding.of(binding, out)
    call.primitive.plan(plan, sources, [out, *results[1:]], epilogue)
    assert not epilogue or plan.launches[-1].program_params.packed, "the epilogue was dropped"


def group_of(made: FusionCandidate, needed: Container[Node], outputs: Sequence[Node] = ()) -> Group:
    """Stores the roots that are needed, or raises CannotFuse if they cannot be an epilogue.

    `outputs` are the further results of its kernel call.
    """
    roots = [root for root in made.results if root in needed]
    leader, memory_accesses, result = made.leader, list(made.expansion.memory_accesses), None
    call = leader if isinstance(leader, KernelCall) else None
    if call and set(roots) <= {call}:
        return Group([call, *outputs], call=call)
    if call:
        own = next((root for root in roots if takes_the_place_of(root, made)), call)
        roots, result = [own, *(root for root in roots if root is not own)], made.results[own][0]
    stores = []
    for root in roots[1:] if call else roots:
        step, offset = made.results[root]
        stores.append(Store(len(memory_accesses), step, made.shifts.get(root)))
        buffer = root.target.storage if isinstance(root, SliceStore) else root
        memory_accesses.append(MemoryAccess(buffer, offset, is_store=True))

    loop, addresses = (
        (None, _along_axes(made, memory_accesses)) if call else _loop(made, memory_accesses)
    )
    for root, store in zip(roots, stores, strict=False):
        if isinstance(root, SliceStore) and root.start:
            start = RuntimeInt(root.start.position, 0, root.last_start, "the start of a slice")
            pitch = root.strides[root.axis]
            addresses[store.access] = addresses[store.access]._replace(
                moves_with=start, pitch=pitch
            )
    buffers = list(
        dict.fromkeys(access.buffer for access in memory_accesses if access.buffer is not None)
    )
    accesses = tuple(
        Access(
            None if memory_access.buffer is None else buffers.index(memory_access.buffer),
            _spread(made, loop, memory_access, address),
        )
        for memory_access, address in zip(memory_accesses, addresses, strict=True)
    )
    dtypes = tuple(buffer.dtype for buffer in buffers)
    program = Program(dtypes, accesses, tuple(made.expansion.steps), tuple(stores), result)
    program = uncontracted(program, made.expansion.call_results, made.expansion.exact)
    scalars = [*made.expansion.scalars, _MINUS_ZERO][: program.scalar_count]
    body = Body(program, buffers, addresses, scalars, loop)
    return Group([*roots, *outputs], body, call, made.expansion.loaded)


def _spread(
    made: FusionCandidate, loop: Loop | None, memory_access: MemoryAccess, address: Address
) -> Spread:
    if loop is None or address.strides[0]:
        return Spread.FULL
    targets = [node.storage for node in made.overwritten]
    is_written = memory_access.is_store or memory_access.buffer in targets
    has_axes = memory_access.buffer is not None and memory_access.buffer.rank > 0
    # Along an axis of size 1, nothing tells a broadcast. The usual guess saves a second kernel.
    has_no_length = loop.sizes[0] == 1 or (
        loop.walk == POINTWISE and made.leader.shape[-1:] == (1,)
    )
    if is_written and (has_no_length or loop.walk != ROWS):
        return Spread.FULL
    if has_axes and has_no_length and loop.walk != COLUMNS:
        return Spread.FULL
    varies = any(address.strides[: loop.depth]) or (has_axes and loop.walk == POINTWISE)
    return Spread.BY_PIECE if varies else Spread.NONE


def _merged(
    made: FusionCandidate, memory_accesses: Sequence[MemoryAccess], counters: Sequence[int]
) -> list[Axis]:
    outermost_first = counters[::-1]
    sizes = [made.expansion.nest.sizes[i] for i in outermost_first]
    return merge_axes(
        sizes, *([access.offset.steps[i] for i in outermost_first] for access in memory_accesses)
    )


def _loop(
    made: FusionCandidate, memory_accesses: Sequence[MemoryAccess]
) -> tuple[Loop, list[Address]]:
    leader, columns = made.leader, made.expansion.columns
    unit = Axis(1, (0,) * len(memory_accesses))
    slices = leader.shape[-1] if isinstance(leader, Partial) else 1
    is_by_columns = isinstance(leader, Partial) and columns is None
    if isinstance(leader, Partial) and is_by_columns:
        columns = sorted(set().union(*(made.index[axis].counters for axis in leader.axes)))
    others = [i for i in range(len(made.expansion.nest.sizes)) if i not in (columns or ())]
    rows = _merged(made, memory_accesses, others)
    inner = _merged(made, memory_accesses, columns or []) or [unit]
    if columns is None:
        axes, loop = [*rows, unit, unit][: max(len(rows), 2)], Loop(POINTWISE, (), 2)
    elif is_by_columns:
        # A result has no stride along the terms. That place holds the stride of its slices.
        pairs = zip(memory_accesses, inner[0].strides, strict=True)
        steps = tuple(
            r.buffer.strides[-1] if r.is_store and isinstance(r.buffer, Partial) else step
            for r, step in pairs
        )
        across = rows.pop(0) if 0 in others else unit
        axes = [across, inner[0]._replace(strides=steps), *inner[1:], *rows]
        loop = Loop(COLUMNS, (), 1 + len(inner), slices)
    else:
        axes, loop = [*inner, *rows], Loop(ROWS, (), len(inner), slices)
    addresses = []
    for index, (buffer, offset, limit, is_store) in enumerate(memory_accesses):
        if loop.walk == ROWS and is_store and isinstance(buffer, Partial):
            limit = buffer.strides[-1]  # see add_to_columns() in rows.metal
        addresses.append(Address(offset.start, tuple(axis.strides[index] for axis in axes), limit))
    return loop._replace(
        sizes=tuple(axis.size for axis in axes), streams=_streams(memory_accesses)
    ), addresses


def _streams(memory_accesses: Sequence[MemoryAccess]) -> int:
    """Counts the large operands by rank, which tells a bias from an activation at any size."""
    loaded = {
        access.buffer
        for access in memory_accesses
        if access.buffer is not None and not access.is_store
    }
    _, rank = max(((node.numel, node.rank) for node in loaded), default=(0, 0))
    return max(
        sum(node.rank == rank for node in loaded),
        len(memory_accesses) // _ACCESSES_WORTH_A_STREAM,
        1,
    )


def _along_axes(made: FusionCandidate, memory_accesses: Sequence[MemoryAccess]) -> list[Address]:
    """Returns addresses that have a stride for each axis of the kernel call's result."""
    axes = [_merged(made, memory_accesses, sorted(term.counters)) for term in made.index]
    if any(len(merged) > 1 for merged in axes) or any(
        access.buffer is None for access in memory_accesses
    ):
        raise CannotFuse
    return [
        Address(access.offset.start, tuple(axis[0].strides[index] if axis else 0 for axis in axes))
        for index, access in enumerate(memory_accesses)
    ]
