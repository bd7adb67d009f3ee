"""What a rule may ask of the graph that it is lowered into."""

from typing import Any

import torch

from mps_ops.compiler.ir.nodes import Node
from mps_ops.compiler.lowering.promotion import cast
from mps_ops.compiler.lowering.rules import Options


class Context:
    def __init__(self, options: Options, autocast: torch.dtype | None) -> None:
        self.options, self.autocast = options, autocast
        self._casts: dict[Node, Node] = {}

    def for_product(self, operand: Any) -> Any:
        """As autocast would have it. Products of the same operand share one copy."""
        if self.autocast is None or operand is None or operand.kind != "float":
            return operand
        if operand not in self._casts:
            self._casts[operand] = cast(operand, self.autocast)
        return self._casts[operand]
