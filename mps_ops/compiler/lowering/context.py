"""What a rule may ask of the graph that it is lowered into."""

from typing import NamedTuple

import torch

from mps_ops.compiler.ir.cross_entropy import Loss
from mps_ops.compiler.ir.matmul import Matmul
from mps_ops.compiler.ir.nodes import Node
from mps_ops.compiler.lowering.promotion import cast
from mps_ops.compiler.lowering.rules import Options
from mps_ops.runtime.runtime_values import CallInt


class FoundLoss(NamedTuple):
    logits: Node
    target: Node
    weight: Node | None
    loss: Loss


class Context:
    def __init__(
        self, options: Options, autocast: torch.dtype | None, records: bool = False
    ) -> None:
        """`records` says whether autograd will see the graph."""
        self.options, self.autocast, self.records = options, autocast, records
        self.ints: list[int] = []  # the run-time ints, with 0 for each that changes between calls
        self.losses: dict[Node, FoundLoss] = {}  # by the node of the losses, or of their sum
        self._casts: dict[Node, Node] = {}

    def autocast_operand(self, operand: Node) -> Node:
        """Casts an operand of a matmul as autocast would. All of its users share one copy."""
        if self.autocast is None or operand.kind != "float":
            return operand
        if operand not in self._casts:
            self._casts[operand] = cast(operand, self.autocast)
        return self._casts[operand]

    def runtime_int(self, value: int | CallInt) -> CallInt:
        """Makes a constant a run-time int too, so that a primitive meets only those."""
        if isinstance(value, CallInt):
            return value
        self.ints.append(value)
        return CallInt(len(self.ints) - 1)

    def matmul(self, name: str = "matmul") -> Matmul:
        return Matmul(self.options.prefer_aten_until_tuned, name)
