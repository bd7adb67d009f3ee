"""Decides where a fused 16-bit value is rounded. Eager PyTorch rounds the result of every call.

A rule leaves a 16-bit copy node wherever eager would round. That copy does nothing unless it feeds
a discontinuous operation, one that "jumps", such as a comparison. Then it becomes a cast for all of
its readers and for backward, so that no two of them see different values.
"""

from collections.abc import Iterable

import torch

from mps_ops.codegen.operations import cast_name, is_16_bit
from mps_ops.compiler.ir import nodes, traversal
from mps_ops.compiler.ir.nodes import KernelCall, Node, Pointwise, Reduce, View

# These rules' results can change a lot when an operand is rounded. Softmax is among them, because
# only the rounding of its terms makes a fully masked row uniform.
_JUMPS = frozenset(
    """eq ne lt le gt ge not_equal less less_equal greater greater_equal
    logical_and logical_or logical_xor logical_not isnan isinf isposinf isneginf isfinite nan_to_num
    floor ceil trunc fix round frac sign sgn copysign atan2 arctan2
    remainder mod rmod fmod floor_divide floordiv rfloordiv threshold hardshrink
    max min amax amin argmax argmin softmax softmin log_softmax logsumexp""".split()
)
# These rules are continuous, but their gradients jump.
_KINKS = frozenset(
    """abs absolute maximum minimum fmax fmin clamp clip clamp_min clamp_max logit
    relu relu6 leaky_relu prelu elu selu hardtanh hardsigmoid hardswish softshrink""".split()
)
# Each of these gives one of its float operands, a whole number, or the negative of either.
_SELECTING = frozenset("neg abs relu maximum minimum where floor ceil trunc round max min".split())


def jumps(rule_name: str) -> bool:
    """Returns whether the rule needs eager's rounded operands. A kink counts only in training."""
    name = rule_name.strip("_")
    return name in _JUMPS or (name in _KINKS and torch.is_grad_enabled())


def round_operands(results: Iterable[Node]) -> None:
    """Rounds everything that a rule's results depend on, but not the results themselves."""
    for node in results:
        while isinstance(node, View) or _is_copy(node):
            node = node.sources[0]
        round_as_eager(node)


def round_as_eager(value: Node) -> None:
    """Rounds the value and everything it depends on, back to the inputs and the kernel calls."""
    for node in traversal.ancestry(
        [value], lambda node: node.is_exact or isinstance(node, KernelCall)
    ):
        if _is_copy(node) and is_16_bit(node.dtype) and not _fits(node.sources[0], node.dtype):
            assert isinstance(node, Pointwise)
            node.op = cast_name(node.dtype)
        node.is_exact = True


def is_float_cast(node: Node) -> bool:
    """Returns whether it only changes a float's dtype or layout, whether it rounds or not."""
    is_cast = isinstance(node, Pointwise) and (node.op == "copy" or node.op.startswith("to_"))
    return is_cast and node.kind == node.sources[0].kind == "float"


def _is_copy(node: Node) -> bool:
    return isinstance(node, Pointwise) and node.op == "copy"


def _fits(node: Node, dtype: torch.dtype) -> bool:
    """Returns whether `dtype` holds the node exactly, once its sources have been rounded."""
    if node.dtype == dtype or node.kind == "bool":
        return True
    if isinstance(node, nodes.Literal):
        return node.value == torch.tensor(node.value, dtype=dtype, device="cpu").item()
    is_selecting = isinstance(node, Pointwise | Reduce) and node.op in _SELECTING
    if is_selecting or isinstance(node, View):
        return all(_fits(source, dtype) for source in node.sources)
    return isinstance(node, Pointwise) and node.op == "first" and _fits(node.sources[0], dtype)
