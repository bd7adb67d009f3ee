"""A generated program as the epilogue of a GEMM or a convolution."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mps_ops.codegen.program import Access, Program, Spread, Store
from mps_ops.families.gemm.epilogue import composed
from mps_ops.families.gemm.problem import Epilogue
from mps_ops.families.loops.binding import Address, Binding
from mps_ops.families.loops.judge import Judge
from mps_ops.families.loops.self_test import ProgramSample
from mps_ops.runtime.plan import Plan, SelfTest
from mps_ops.runtime.runtime_values import ProgramParams
from mps_ops.runtime.tensor_meta import TensorMeta, dense_strides

_MOST_PAIRED = 31  # the bits of PAIRED_LOADS


class AccessStrides(NamedTuple):
    """How an access moves through the output, once a kernel has grouped the axes."""

    column: int
    rows: Sequence[int]
    batch: Sequence[int] = ()


class EpilogueBinding(NamedTuple):
    """Each access is also a view with the output's shape, which planners rearrange with it."""

    binding: Binding
    views: tuple[TensorMeta, ...]
    has_bias: bool = False

    @classmethod
    def of(cls, binding: Binding, out: TensorMeta) -> "EpilogueBinding":
        """The binding's strides are along the axes of `out`."""
        views = (out._replace(strides=address.strides) for address in binding.addresses)
        return cls(binding, tuple(views))

    def rearranged(self, change: Callable[[TensorMeta], TensorMeta]) -> "EpilogueBinding":
        return self._replace(views=tuple(map(change, self.views)))

    def specialised(self, columns: int, strides: Sequence[AccessStrides], widens: bool) -> Epilogue:
        program, buffers, addresses, _ = self.binding
        stored = {store.access for store in program.stores}
        accesses, paired = [], 0
        for index, (access, own) in enumerate(zip(program.accesses, strides, strict=True)):
            varies = any(own.rows) or index in stored
            accesses.append(access._replace(spread=Spread.FULL if varies else Spread.BY_PIECE))
            buffer, address = buffers[access.buffer or 0], addresses[index]
            offsets = buffer.alignment, address.start, address.pitch, *own.rows, *own.batch
            is_even = own.column == 1 and math.gcd(columns, *offsets) % 2 == 0
            is_pair = is_even and buffer.dtype.is_floating_point and index not in stored
            paired |= (is_pair and index < _MOST_PAIRED) << index
        return Epilogue(program._replace(accesses=tuple(accesses)), paired, widens, self.has_bias)


def bind_epilogue(
    out: TensorMeta,
    bias: TensorMeta | None,
    residual: TensorMeta | None = None,
    activation: str = "none",
    fused: EpilogueBinding | None = None,
    preactivation: TensorMeta | None = None,
) -> EpilogueBinding | None:
    """Binds activation(fused(sum + bias + residual)). The addends broadcast to `out`."""
    addends = [addend for addend in (bias, residual) if addend is not None]
    if not addends and activation == "none":
        return fused
    program, buffers, addresses, scalars = fused.binding if fused else (None, (), (), ())
    program = composed(program, [addend.dtype for addend in addends], activation)
    if preactivation is not None:
        program = program._replace(
            buffers=(*program.buffers, preactivation.dtype),
            accesses=(*program.accesses, Access(len(program.buffers))),
            stores=(Store(len(program.accesses), len(program.instructions) - 2),),
        )
        addends.append(preactivation._replace(shape=out.shape, strides=out.strides))
    added = [Address(0, addend.expanded(out.shape).strides) for addend in addends]
    binding = Binding(program, [*buffers, *addends], [*addresses, *added], scalars)
    return EpilogueBinding.of(binding, out)._replace(has_bias=bias is not None)


def epilogue_buffers(
    out: TensorMeta, epilogue: EpilogueBinding | None, file: str, strides: Iterable[object]
) -> list[TensorMeta | ProgramParams]:
    """Returns EPILOGUE_BUFFERS. `strides` has each view's EpilogueStrides, as `file` has them."""
    if epilogue is None:
        return [out]
    pairs = zip(epilogue.binding.addresses, strides, strict=True)
    accesses = [{"start": address.start, "strides": own} for address, own in pairs]
    return [out, *epilogue.binding.arguments(file, accesses)]


def epilogue_self_test(
    operands: Sequence[Tensor],
    sums: Tensor,
    dtype: torch.dtype,
    program: Program | None,
    launch: Callable[[Plan, Sequence[TensorMeta], TensorMeta, EpilogueBinding | None], None],
    generator: torch.Generator,
) -> SelfTest:
    """Tests a kernel that should give program(sums). Their last axis is the columns."""
    shape = tuple(sums.shape)
    if program is None:

        def plan_plain(plan: Plan, *metas: TensorMeta) -> list[TensorMeta]:
            out = plan.allocate(shape, dtype)
            launch(plan, metas, out, None)
            return [out]

        return SelfTest(operands, plan_plain, [sums])

    strides = {Spread.FULL: dense_strides(shape), Spread.BY_PIECE: (*[0] * (len(shape) - 1), 1)}
    sample = ProgramSample(program, generator, shape, strides.__getitem__)
    leaves = {index: sums for index, op in enumerate(program.ops) if op == "accumulator"}
    results = [program.result or 0, *(store.instruction for store in program.stores)]
    judge = Judge(program, sample.leaves | leaves, results, generator)
    own = len(operands)

    def plan_self_test(plan: Plan, *metas: TensorMeta) -> list[TensorMeta]:
        out = plan.allocate(shape, dtype)
        binding, stored = sample.bind(plan, metas[own:], [math.prod(shape)] * len(program.stores))
        launch(plan, metas[:own], out, EpilogueBinding.of(binding, out))
        return [out, *stored]

    def judge_shaped(output: int, result: Tensor) -> str | None:
        return judge(output, result.view(shape))

    return SelfTest(
        [*operands, *sample.inputs.values()], plan_self_test, judge.expected, judge_shaped
    )
