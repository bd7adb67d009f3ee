"""Lists the arguments that eager autograd is known to save for backward.

A program may change any other tensor in place before backward. So if a fused backward needs such a
tensor, the forward keeps a copy. Leaving a call out of these lists is safe, and costs that copy.
"""

from collections.abc import Sequence

import torch

from mps_ops.compiler.ir.nodes import Node
from mps_ops.runtime.tensor_meta import dense_strides

_UNARY = {"gelu", "silu", "pow", "__pow__", "square"}
_WITH_INDICES = {
    "embedding": slice(1),
    "cross_entropy": slice(1, 3),
    "linear_cross_entropy": slice(5),
}
# The value is the weight's index among the arguments.
_NORMS = {"layer_norm": 2, "group_norm": 2, "rms_norm": 2, "batch_norm": 3}
_CONVOLUTIONS = {"conv1d", "conv2d", "conv_transpose2d", "_conv_forward", "_conv_transposed"}
# The value is the first factor's index. Each factor is saved if the other requires grad.
_PRODUCTS = {
    **dict.fromkeys(("linear", "_cautious_linear", "matmul", "__matmul__", "mm", "bmm"), 0),
    **dict.fromkeys(("mul", "__mul__", "__rmul__"), 0),
    **dict.fromkeys(("addmm", "baddbmm"), 1),
}


def saved_by_eager(
    name: str, args: Sequence[object], result: object, live: set[Node]
) -> list[Node]:
    """Returns the arguments that autograd saves. `live` holds the nodes that require grad."""
    found = []
    if name == "quantized_linear":  # the packed weight's parts, whatever their dtypes
        return [node for node in (*args[1:4], *args[10:]) if isinstance(node, Node)]
    if name in _WITH_INDICES:
        return [node for node in args[_WITH_INDICES[name]] if isinstance(node, Node)]
    if name in _UNARY:
        found = [args[0]]
    elif name in _NORMS:
        # Eager code does not save the bias, but whatever changes that changes the weight too.
        found = [*args[:1], *args[_NORMS[name] : _NORMS[name] + 2]]
    elif name in _CONVOLUTIONS:
        found = list(args[:2])
    elif name in _PRODUCTS and len(factors := args[_PRODUCTS[name] :][:2]) == 2:
        pairs = zip(factors, factors[::-1], strict=True)
        found = [own for own, other in pairs if isinstance(other, Node) and other in live]
    if not isinstance(result, Node) or result not in live:
        return []
    return [node for node in found if isinstance(node, Node) and _saved_as_is(node, result.dtype)]


def _saved_as_is(node: Node, dtype: torch.dtype) -> bool:
    """Returns whether the operator saves the tensor itself, and not a cast or contiguous copy."""
    layouts = dense_strides(node.shape), dense_strides(node.shape, node.rank == 4)
    return node.dtype == dtype and (node.rank <= 2 or node.strides in layouts)
