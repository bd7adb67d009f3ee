"""Remembers which call made each node, and recognises norms and gates among those calls."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from mps_ops.compiler.ir.nodes import Input, Node, Scalar
from mps_ops.families.projections.problem import Norm

_CASTS = {"to", "float", "half", "bfloat16", "type", "type_as", "contiguous"}
_ACTIVATIONS = "silu", "gelu", "relu"


class Origin(NamedTuple):
    name: str  # of the rule, with no underscores around it
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def argument(self, position: int, name: str, default: object = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


class FoundNorm(NamedTuple):
    norm: Norm
    input: Node
    gain: Node
    shift: Node | None = None


class Origins(dict[Node, Origin]):
    def norm_behind(self, node: Node) -> FoundNorm | None:
        """Recognises layer_norm, rms_norm and a written-out RMSNorm, over the last axis."""
        origin = self.get(self._uncast(node))
        if origin and origin.name in ("layer_norm", "rms_norm"):
            found = _of_call(origin)
        else:
            pairs = self._either_way(node, "mul")
            found = next(filter(None, (self._written_out(*pair) for pair in pairs)), None)
        if found is None or found.input.dtype != node.dtype or found.input.shape != node.shape:
            return None
        lines = list(filter(None, (found.gain, found.shift)))
        is_plain = all(
            isinstance(x, Input) and (x.shape, x.kind) == (node.shape[-1:], "float") for x in lines
        )
        return found if is_plain and lines[0].dtype == lines[-1].dtype else None

    def call_behind(self, node: Node) -> object:
        """Returns a key that is equal for results of one activation on the same node."""
        origin = self.get(node)
        is_repeatable = (
            origin and origin.name in _ACTIVATIONS and not origin.kwargs.get("approximate")
        )
        return (origin.name, origin.args) if origin and is_repeatable and origin.args else node

    def gate_behind(self, node: Node) -> tuple[str, Node, Node] | None:
        """Returns (activation, first, second), if the node is activation(first) * second."""
        for gate, second in self._either_way(node, "mul"):
            origin = self.get(gate) if isinstance(gate, Node) else None
            if origin and origin.name in _ACTIVATIONS and isinstance(second, Node):
                is_tanh = origin.name == "gelu" and origin.argument(1, "approximate") == "tanh"
                return origin.name + "_tanh" * is_tanh, origin.argument(0, "input"), second
        return None

    def _written_out(self, normal: object, gain: object) -> FoundNorm | None:
        """Matches x * rsqrt(mean(x ** 2) + eps), and a gain that may be 1 + weight."""
        plus_one = [own for own, one in self._either_way(gain, "add") if _constant(one) == 1]
        gain = self._uncast(plus_one[0] if plus_one else gain)
        for input, factor in self._either_way(normal, "mul"):
            for mean, eps in self._either_way(self._operand_of(factor, "rsqrt"), "add"):
                input, eps = self._unwidened(input), _constant(eps)
                if isinstance(gain, Node) and eps is not None and self._is_mean_square(mean, input):
                    return FoundNorm(Norm(eps, adds_one=bool(plus_one)), input, gain)
        return None

    def _is_mean_square(self, mean: Any, input: Any) -> bool:
        squares = self._operand_of(mean, "mean")
        if squares is None or not isinstance(input, Node) or mean.shape != (*input.shape[:-1], 1):
            return False
        origin = self.get(squares)
        is_square = (
            origin and origin.name == "pow" and _constant(origin.argument(1, "exponent")) == 2
        )
        return bool(origin and is_square and self._unwidened(origin.args[0]) is input)

    def _operand_of(self, node: object, name: str) -> Any:
        origin = self.get(node) if isinstance(node, Node) else None
        return origin.argument(0, "input") if origin and origin.name == name else None

    def _either_way(self, node: object, name: str) -> list[tuple[Any, Any]]:
        """Returns the operands of a commutative call, in both orders."""
        origin = self.get(self._uncast(node)) if isinstance(node, Node) else None
        if not origin or origin.name not in (name, f"r{name}") or origin.kwargs:
            return []
        return [origin.args, origin.args[::-1]] if len(origin.args) == 2 else []

    def _unwidened(self, node: Any) -> Any:
        origin = self.get(node) if isinstance(node, Node) else None
        if (
            origin
            and origin.name in _CASTS
            and origin.args[0].dtype in (torch.half, torch.bfloat16)
        ):
            return origin.args[0] if node.dtype == torch.float32 else node
        return node

    def _uncast(self, node: Any) -> Any:
        while isinstance(node, Node) and (origin := self.get(node)) and origin.name in _CASTS:
            if not node.kind == origin.args[0].kind == "float":
                break
            node = origin.args[0]
        return node


def _of_call(origin: Origin) -> FoundNorm | None:
    input, gain = origin.argument(0, "input"), origin.argument(2, "weight")
    is_centered = origin.name == "layer_norm"
    shift = origin.argument(3, "bias") if is_centered else None
    eps = origin.argument(3 + is_centered, "eps")
    eps = _constant(
        (1e-5 if is_centered else torch.finfo(torch.float32).eps) if eps is None else eps
    )
    if gain is None or eps is None or (is_centered and shift is None):
        return None
    return FoundNorm(Norm(eps, is_centered), input, gain, shift)


def _constant(value: object) -> float | None:
    if isinstance(value, Scalar):
        return value.value if value.position is None else None
    return float(value) if isinstance(value, int | float) else None
