"""A group: one kernel's work, from its draft to its plan."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from mps_ops.codegen.contraction import uncontracted
from mps_ops.codegen.program import Access, Program, Spread, Store
from mps_ops.compiler.ir import nodes
from mps_ops.compiler.ir.nodes import Node, Partial, Product, Write
from mps_ops.compiler.scheduling.candidates import CannotFuse, FusionCandidate, takes_the_place_of
from mps_ops.compiler.scheduling.expansion import MemoryAccess
from mps_ops.families.axes import Axis, merge_axes
from mps_ops.families.conv.planner import plan_conv
from mps_ops.families.conv.problem import ConvPass
from mps_ops.families.gemm.epilogue_binding import EpilogueBinding
from mps_ops.families.gemm.geometry import Gemm
from mps_ops.families.gemm.planner import plan_gemm
from mps_ops.families.loops.binding import Address, Binding
from mps_ops.families.loops.planner import COLUMNS, POINTWISE, ROWS, Loop, plan_loop
from mps_ops.runtime.plan import Plan, Unsupported, require_small_indices
from mps_ops.runtime.runtime_values import CallFloat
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
    roots: list[Node]  # what it stores. A product's own output comes first
    body: Body | None = None  # None for a bare product, or if there is no element
    product: Product | None = None

    def __post_init__(self) -> None:
        self.results = [each for each in self.roots if not isinstance(each, Write)]
        buffers = self.body.buffers if self.body else []
        self.buffers = [each for each in buffers if each not in self.results]
        self.operands = self.product.sources if self.product else ()

    @property
    def label(self) -> str:
        if isinstance(self.product, nodes.Convolution):
            return self.product.call(*self.operands).label
        return self.product.label if isinstance(self.product, nodes.Matmul) else "fuse"

    def plan(
        self,
        plan: Plan,
        operands: Sequence[TensorMeta],
        buffers: Sequence[TensorMeta],
        results: Sequence[TensorMeta],
    ) -> None:
        """Each of the operands starts where the product's own does."""
        if unsupported_reason := plan.device.unsupported_reason():
            raise Unsupported(unsupported_reason)
        require_small_indices(*results, *buffers)
        metas = dict(zip([*self.results, *self.buffers], [*results, *buffers], strict=True))
        binding = self.body and _bind(self.body, metas)
        if self.product and self.product.numel:
            _plan_product(plan, self.product, operands, results[0], binding)
        elif binding and self.body and self.body.loop:
            plan_loop(plan, self.body.loop, binding)


def _bind(body: Body, metas: dict[Node, TensorMeta]) -> Binding:
    def touched(index: int, meta: TensorMeta) -> TensorMeta:
        """So that a trace counts the bytes of a slice, and not of the whole."""
        count = 0
        for access, address in zip(body.program.accesses, body.addresses, strict=True):
            if access.buffer == index and body.loop:
                pairs = zip(body.loop.sizes, address.strides, strict=True)
                count += math.prod(size for size, step in pairs if step)
        is_part = 0 < count < meta.numel and index not in body.program.written_buffers
        return meta._replace(shape=(count,), strides=(1,)) if is_part else meta

    buffers = [touched(index, metas[node]) for index, node in enumerate(body.buffers)]
    numbers = [
        each.value if each.position is None else CallFloat(each.position) for each in body.scalars
    ]
    return Binding(body.program, buffers, body.addresses, numbers)


def _plan_product(
    plan: Plan,
    product: Product,
    operands: Sequence[TensorMeta],
    out: TensorMeta,
    binding: Binding | None,
) -> None:
    *sources, out = (
        meta._replace(shape=node.shape, strides=node.strides)
        for meta, node in zip([*operands, out], [*product.sources, product], strict=True)
    )
    require_small_indices(*sources)
    fused = binding and EpilogueBinding.of(binding, out)
    if isinstance(product, nodes.Convolution):
        plan_conv(plan, product.call(*sources), out, fused=fused)
    else:
        bias = sources[2] if len(sources) > 2 else None
        gemm = Gemm.of(sources[0], sources[1], out, bias, fused=fused)
        plan_gemm(plan, gemm, prefer_aten_until_tuned=product.prefer_aten_until_tuned)
    assert not fused or plan.launches[-1].program_params.packed, (
        "a planner has dropped the epilogue"
    )


def group_of(made: FusionCandidate, needed: Container[Node]) -> Group:
    """It stores the roots that are needed. Raises CannotFuse if they cannot be an epilogue."""
    roots = [root for root in made.results if root in needed]
    leader, memory_accesses, result = made.leader, list(made.expansion.memory_accesses), None
    product = leader if isinstance(leader, Product) else None
    if product and roots == [product]:
        return Group(roots, product=product)
    if isinstance(product, nodes.Convolution) and product.settings.role is ConvPass.WEIGHT_GRAD:
        raise CannotFuse  # its kernels have no epilogue
    if product:
        own = next((each for each in roots if takes_the_place_of(each, made)), product)
        roots, result = [own, *(each for each in roots if each is not own)], made.results[own][0]
    stores = []
    for root in roots[1:] if product else roots:
        step, offset = made.results[root]
        stores.append(Store(len(memory_accesses), step))
        memory_accesses.append(
            MemoryAccess(root.target if isinstance(root, Write) else root, offset, is_store=True)
        )

    loop, addresses = (
        (None, _along_axes(made, memory_accesses)) if product else _loop(made, memory_accesses)
    )
    buffers = list(
        dict.fromkeys(each.buffer for each in memory_accesses if each.buffer is not None)
    )
    accesses = tuple(
        Access(
            None if memory_access.buffer is None else buffers.index(memory_access.buffer),
            _spread(made, loop, memory_access, address),
        )
        for memory_access, address in zip(memory_accesses, addresses, strict=True)
    )
    dtypes = tuple(each.dtype for each in buffers)
    program = Program(dtypes, accesses, tuple(made.expansion.steps), tuple(stores), result)
    program = uncontracted(program, made.expansion.call_results, made.expansion.exact)
    scalars = [*made.expansion.scalars, _MINUS_ZERO][: program.scalar_count]
    return Group(roots, Body(program, buffers, addresses, scalars, loop), product)


def _spread(
    made: FusionCandidate, loop: Loop | None, memory_access: MemoryAccess, address: Address
) -> Spread:
    if loop is None or address.strides[0]:
        return Spread.FULL
    targets = [each.target for each in made.results if isinstance(each, Write)]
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
    sizes = [made.expansion.nest.sizes[each] for each in outermost_first]
    return merge_axes(
        sizes, *([each.offset.steps[i] for i in outermost_first] for each in memory_accesses)
    )


def _loop(
    made: FusionCandidate, memory_accesses: Sequence[MemoryAccess]
) -> tuple[Loop, list[Address]]:
    leader, columns = made.leader, made.expansion.columns
    unit = Axis(1, (0,) * len(memory_accesses))
    if isinstance(leader, Partial):
        columns = sorted(set().union(*(made.index[axis].counters for axis in leader.axes)))
    others = [i for i in range(len(made.expansion.nest.sizes)) if i not in (columns or ())]
    rows = _merged(made, memory_accesses, others)
    inner = _merged(made, memory_accesses, columns or []) or [unit]
    if columns is None:
        axes, loop = [*rows, unit, unit][: max(len(rows), 2)], Loop(POINTWISE, (), 2)
    elif isinstance(leader, Partial):
        # A result has no stride along the terms. That place holds the stride of its slices.
        pairs = zip(memory_accesses, inner[0].strides, strict=True)
        steps = tuple(
            r.buffer.strides[-1] if r.is_store and isinstance(r.buffer, Partial) else step
            for r, step in pairs
        )
        across = rows.pop(0) if 0 in others else unit
        axes = [across, inner[0]._replace(strides=steps), *inner[1:], *rows]
        loop = Loop(COLUMNS, (), 1 + len(inner), leader.shape[-1])
    else:
        axes, loop = [*inner, *rows], Loop(ROWS, (), len(inner))
    addresses = [
        Address(each.offset.start, tuple(axis.strides[index] for axis in axes), each.limit)
        for index, each in enumerate(memory_accesses)
    ]
    return loop._replace(
        sizes=tuple(axis.size for axis in axes), streams=_streams(memory_accesses)
    ), addresses


def _streams(memory_accesses: Sequence[MemoryAccess]) -> int:
    """By rank, which tells a bias from an activation whatever the sizes are."""
    loaded = {
        each.buffer for each in memory_accesses if each.buffer is not None and not each.is_store
    }
    _, rank = max(((each.numel, each.rank) for each in loaded), default=(0, 0))
    return max(
        sum(each.rank == rank for each in loaded),
        len(memory_accesses) // _ACCESSES_WORTH_A_STREAM,
        1,
    )


def _along_axes(made: FusionCandidate, memory_accesses: Sequence[MemoryAccess]) -> list[Address]:
    """With a stride for each axis of the product."""
    axes = [_merged(made, memory_accesses, sorted(term.counters)) for term in made.index]
    if any(len(each) > 1 for each in axes) or any(each.buffer is None for each in memory_accesses):
        raise CannotFuse
    return [
        Address(each.offset.start, tuple(axis[0].strides[index] if axis else 0 for axis in axes))
        for index, each in enumerate(memory_accesses)
    ]
