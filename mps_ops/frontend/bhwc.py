"""Decides whether a compiled graph may keep its convolutions in BHWC, unseen by its caller."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from mps_ops.compiler.ir import layouts
from mps_ops.compiler.ir.nodes import Unfusable
from mps_ops.compiler.lowering.conversions import restride
from mps_ops.compiler.trees import leaves, mapped
from mps_ops.frontend.calls import Call, Ref, Role, is_ours, traced_sizes
from mps_ops.runtime import private_torch

_READS_A_LAYOUT = ("stride", "is_contiguous", "storage_offset", "data_ptr")
_MAY_GIVE_ITS_ARGUMENT = ("contiguous", "to", "detach", "getattr", "dropout")
_SLICES = ("getitem", "narrow", "select")
# ATen's kernels take a channels_last input for dense, and some ignore its offset (pytorch#174345).
_MISREADS_A_SLICE = ("pool", "batch_norm")


def is_safe(calls: Sequence[Call], outputs: Sequence[Ref], examples: Mapping[Ref, Any]) -> bool:
    """Says whether there is a convolution, and nothing could tell that its layout has changed."""
    if not any("conv" in call.name and call.role is Role.FUSABLE for call in calls):
        return False
    last_read = {ref: place for place, call in enumerate(calls) for ref in call.reads}
    last_read |= dict.fromkeys(outputs, len(calls))
    # A view may become a copy, and an update of either would then miss the other.
    twins: dict[Ref, set[Ref]] = {}
    slices: set[Ref] = set()
    for place, call in enumerate(calls):
        tensors = [ref for ref in call.reads if leaves(Tensor, examples[ref])]
        if not tensors:
            continue
        first, is_view = (
            tensors[0],
            any(map(private_torch.is_view, leaves(Tensor, examples[call.result]))),
        )
        is_named_a_view = "view" in call.name or "as_strided" in call.name
        if call.role is Role.ATEN and (is_named_a_view or not call.only_computes):
            return False
        may_misread = call.role is Role.ATEN and any(
            name in call.name for name in _MISREADS_A_SLICE
        )
        if may_misread and first in slices:
            return False
        changes = call.may_change_tensors and "batch_norm" not in call.name
        others = twins.get(first, {first}) - {first}
        if call.name in _READS_A_LAYOUT or (
            changes and any(last_read.get(ref, 0) > place for ref in others)
        ):
            return False
        if changes or is_view or call.name in _MAY_GIVE_ITS_ARGUMENT:
            twins[call.result] = twins.setdefault(first, {first})
            twins[first].add(call.result)
            if first in slices or (is_view and call.name in _SLICES):
                slices.add(call.result)
    return all(len(refs.intersection(outputs)) < 2 for refs in twins.values())


def with_layouts_restored(
    calls: Sequence[Call], outputs: Sequence[Ref], examples: Mapping[Ref, Any]
) -> tuple[list[Call], dict[Ref, Ref]]:
    """Returns the calls with copies added where a layout shows, and the copies of the outputs.

    The caller's .view() must still work, and a seeded dropout must drop the same elements.
    """
    steps: list[Call] = []

    def restored(refs: Sequence[Ref]) -> dict[Ref, Ref]:
        copies = {}
        for ref in dict.fromkeys(refs):
            if (order := _eager_order(examples[ref])) is not None:
                copies[ref] = Ref(len(examples) + len(steps))
                steps.append(Call(restride, (ref, order), {}, copies[ref], Role.FUSABLE))
        return copies

    for call in calls:
        if call.role is Role.ATEN and call.draws_by_layout:
            args, kwargs = replaced((call.args, call.kwargs), restored(call.reads))
            call = call._replace(args=args, kwargs=kwargs)
        steps.append(call)
    return steps, restored(outputs)


def replaced(tree: Any, copies: Mapping[Ref, Ref]) -> Any:
    return mapped(Ref, lambda ref: copies.get(ref, ref), tree)


def _eager_order(example: Any) -> list[int] | None:
    if is_ours(example) and example.dim() > 1:
        with contextlib.suppress(Unfusable):
            return layouts.memory_order(traced_sizes(example.shape), traced_sizes(example.stride()))
    return None
