"""Keeps a new size cheap in a compiled graph whose sizes are symbolic."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, fx

from mps_ops.compiler.trees import leaves
from mps_ops.frontend.calls import Call, Ref, Role
from mps_ops.runtime import private_torch
from mps_ops.runtime.causes import Cause


def adapted(
    calls: Sequence[Call], graph: Sequence[fx.Node], examples: Mapping[Ref, object]
) -> list[Call]:
    """Leaves to ATen what follows a size that no layer's weight meets, and marks the layers.

    Such a size is usually the length of a cache, and is new at every token. The work on it is small
    beside the cost of planning it, and without it all the other plans hold.
    """
    of_values = {ref: _symbols_of(example) for ref, example in examples.items()}
    symbols = {
        call.result: set().union(*(of_values[ref] for ref in (*call.reads, call.result)))
        for call in calls
        if call.role is Role.FUSABLE
    }
    weights = {ref for ref, example in examples.items() if isinstance(example, torch.nn.Parameter)}
    met = [symbols[c.result] for c in calls if c.result in symbols and weights & set(c.reads)]
    planned = set().union(*(met or symbols.values()))
    starts = _layer_starts([ref for ref in symbols if symbols[ref] <= planned], graph)
    return [
        call._replace(role=Role.ATEN, cause=Cause.CHANGING_SIZE)
        if symbols.get(call.result, set()) - planned
        else call._replace(starts_a_layer=bool(planned) and call.result in starts)
        for call in calls
    ]


def _symbols_of(example: object) -> set[object]:
    """Leaves out the storage offset and floats, which need no new plan."""
    numbers = leaves(torch.SymInt, example)
    for tensor in leaves(Tensor, example):
        if tensor.layout == torch.strided and not tensor.is_nested:
            numbers += leaves(torch.SymInt, [*tensor.shape, *tensor.stride()])
    return set().union(*map(private_torch.symbols_in, numbers))


def _layer_starts(refs: Sequence[Ref], graph: Sequence[fx.Node]) -> set[Ref]:
    """Returns the first call in each outermost block whose class occurs more than once."""
    stacks = {ref: private_torch.module_stack(graph[ref.slot]) for ref in refs}
    # A module that calls no other, such as a ReLU, is no block.
    blocks = {module for stack in stacks.values() for module in stack[:-1]}
    # The root is none either, though it may be of the same class, as a Sequential is.
    blocks -= blocks.intersection(*stacks.values())
    counts = Counter(kind for _, kind in blocks)
    firsts: dict[object, Ref] = {}
    for ref, stack in stacks.items():
        if repeated := [module for module in stack if module in blocks and counts[module[1]] > 1]:
            firsts.setdefault(repeated[0], ref)
    return set(firsts.values())
