"""Cross entropy, of stored logits, or of a product that is worked out a chunk of rows at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from mps_ops.compiler.ir import autodiff, layouts, nodes, shaping
from mps_ops.compiler.ir.composites import Composite
from mps_ops.compiler.ir.memory import call_primitive, gather
from mps_ops.compiler.ir.nodes import KernelCall, Node, Primitive, pointwise, scalar, where
from mps_ops.runtime.integers import cdiv, round_up
from mps_ops.runtime.tensor_meta import TensorMeta, dense_strides

_LEAST_ROWS = 256  # with fewer, a chunk would be bound by reading the weight
_MOST_LOGITS = 2**26
_LEAST_CHUNKS = 4


class Loss(NamedTuple):
    """Its methods take the targets as (N, 1), and any weights of the classes as (1, C)."""

    ignore_index: int
    label_smoothing: float
    scale: float = 1.0  # of the logits, before the softcap
    softcap: float | None = None

    def of_rows(self, logits: Node, target: Node, weight: Node | None) -> Node:
        """A target that is out of range gives NaN. It is only compared, and indexes nothing."""
        classes, index = logits.shape[1], pointwise("to_float32", target, dtype=torch.float32)
        if self.softcap is not None:
            logits = pointwise("tanh", logits * scalar(self.scale / self.softcap))
            logits = logits * scalar(self.softcap)
        elif self.scale != 1:
            logits = logits * scalar(self.scale)
        shifted = logits - shaping.reduce("peak", shaping.detach(logits), [1])
        log_total = pointwise("log", _row_sum(pointwise("decay", shifted)))
        is_target = pointwise("eq", nodes.Position((classes,), torch.float32, (1,), ()), index)
        loss = (log_total - _row_sum(where(is_target, shifted, 0))) * _weight_of(target, weight)
        if self.label_smoothing:
            weights = shaping.expand(weight or nodes.literal(1), logits.shape)
            spread = log_total * _row_sum(weights) - _row_sum(shifted * weights)
            loss = loss * scalar(1 - self.label_smoothing)
            loss = loss + spread * scalar(self.label_smoothing / classes)
        is_known = (index >= 0) & (index < scalar(classes))
        return where(
            self._ignores(target), 0, loss * where(self._ignores(target) | is_known, 1, math.nan)
        )

    def total_weight(self, target: Node, weight: Node | None) -> Node:
        """Returns what the mean divides by."""
        return shaping.reduce(
            "sum", where(self._ignores(target), 0, _weight_of(target, weight)), [0]
        )

    def _ignores(self, target: Node) -> Node:
        return pointwise(
            "eq", target, pointwise("to_int64", scalar(self.ignore_index), dtype=torch.int64)
        )


def _row_sum(terms: Node) -> Node:
    return shaping.reduce("sum", terms, [1])


def _weight_of(target: Node, weight: Node | None) -> Node:
    return nodes.literal(1) if weight is None else gather(weight, target, 1)


@dataclass(frozen=True)
class LinearCrossEntropy(Composite):
    """It takes the product's operands, then the targets, and then any weights of the classes.

    After the losses or their sum, it returns the gradient of that sum for each of the product's
    operands that has one. So a chunk's logits serve forward and backward, and are computed once.
    """

    product: Primitive
    operand_count: int
    input_position: int  # the trained operands start here
    loss: Loss
    is_summed: bool
    name: str = "linear_cross_entropy"
    saves_results = True

    def meta(self, *operands: TensorMeta) -> list[TensorMeta]:
        input, *others = operands[self.input_position : self.operand_count]
        shape = 1 if self.is_summed else input.shape[0], 1
        losses = input._replace(shape=shape, strides=(1, 1), dtype=torch.float32)
        sums = (x._replace(strides=_compact_strides(x), dtype=torch.float32) for x in others)
        return [losses, input._replace(strides=dense_strides(input.shape)), *sums]

    def decomposed(self, *operands: Node) -> list[Node]:
        rows = operands[self.input_position].shape[0]
        return self._with_gradients(operands, shaping.expand(nodes.literal(1), (rows, 1)))

    def frozen(self, call: KernelCall) -> Sequence[Node]:
        return [*call.sources[: self.input_position], *call.sources[self.operand_count :]]

    def vjp(self, call: KernelCall, *grads: Node) -> Sequence[Node | None]:
        if not all(map(autodiff.is_zero, grads[1:])):  # in a second derivative
            return autodiff.through(self.decomposed, call, grads)
        scaled = call.outputs if self.is_summed else call.outputs[:1]
        factor = shaping.reshape(grads[0], ()) if self.is_summed else grads[0]
        is_infinite = pointwise("abs", factor) >= math.inf  # as in a mean of no targets
        found = [where(is_infinite & pointwise("eq", x, 0), 0, x * factor) for x in scaled]
        if not self.is_summed:  # Each row counts differently, so the sums must be made again.
            found += self._with_gradients(call.sources, grads[0])[2:]
        return [*[None] * self.input_position, *found]

    def _with_gradients(self, operands: Sequence[Node], upstream: Node) -> list[Node]:
        of_product = list(operands[: self.operand_count])
        target, *weight = operands[self.operand_count :]
        input, position = operands[self.input_position], self.input_position
        classes = self.product.meta(*map(shaping.meta_of, of_product))[0].shape[1]
        losses, of_input, sums = [], [], list[Node]()
        for rows in _chunks(input.shape[0], classes):
            of_product[position] = shaping.narrow(input, 0, *rows)
            (logits,) = call_primitive(self.product, *of_product)
            own_target = shaping.narrow(target, 0, *rows)
            losses.append(
                _kept(self.loss.of_rows(logits, own_target, weight[0] if weight else None))
            )
            seed = {losses[-1]: shaping.narrow(upstream, 0, *rows)}
            (grad,) = filter(None, autodiff.gradients(seed, [logits]))
            assert isinstance(logits, KernelCall)
            own, *others = filter(None, self.product.vjp(logits, grad))
            of_input.append(own)
            terms = map(Node.__add__, sums, others) if sums else others
            sums = list(map(_kept, terms))
        joined = _joined(losses)
        total = shaping.reduce("sum", joined, [0]) if self.is_summed else joined
        return [total, _joined(of_input), *sums]


def _chunks(rows: int, classes: int) -> Iterator[tuple[int, int]]:
    """Yields the start and the length of each."""
    most = max(min(cdiv(rows, _LEAST_CHUNKS), _MOST_LOGITS // classes), _LEAST_ROWS)
    step = round_up(cdiv(rows, cdiv(rows, most)), 8)  # which keeps each one aligned
    return ((start, min(step, rows - start)) for start in range(0, rows, step))


def _compact_strides(operand: TensorMeta) -> tuple[int, ...]:
    return layouts.strides_in(layouts.memory_order(operand.shape, operand.strides), operand.shape)


def _kept(value: Node) -> Node:
    """Has it stored at once and in float32, so that the chunk it came from can be freed."""
    return pointwise("keep", value, dtype=torch.float32)


def _joined(parts: Sequence[Node]) -> Node:
    return shaping.cat(parts, 0, parts[0].dtype) if parts[1:] else parts[0]
