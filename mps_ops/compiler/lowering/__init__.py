"""Turns calls of PyTorch's functions into nodes. Each module here registers its rules."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from mps_ops.compiler.ir import nodes, traversal
from mps_ops.compiler.ir.nodes import Node, Scalar, Unfusable
from mps_ops.compiler.lowering import (
    activations,
    arithmetic,
    attention,
    attention_patterns,
    conversions,
    embeddings,
    losses,
    low_rank_patterns,
    matmuls,
    norms,
    pooling,
    projection_patterns,
    reductions,
    rounding,
    views,
)
from mps_ops.compiler.lowering.context import Context
from mps_ops.compiler.lowering.origins import Origin, Origins
from mps_ops.compiler.lowering.promotion import cast
from mps_ops.compiler.lowering.rules import RULES, Changed, Options, Rule
from mps_ops.compiler.lowering.updates import Memory
from mps_ops.compiler.trees import leaves, mapped
from mps_ops.runtime import private_torch
from mps_ops.runtime.causes import Cause

# Autocast treats these as it does the operators that they are made of.
_AUTOCAST_AS = {
    **dict.fromkeys(("__pow__", "__rpow__", "square"), "pow"),
    **dict.fromkeys(("__rtruediv__", "__rdiv__"), "reciprocal"),
    "vector_norm": "linalg_vector_norm",
    "softmin": "softmax",
    "cross_entropy": "nll_loss",
    "arccos": "acos",
    "arcsin": "asin",
}
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_NEVER_WIDENED = {
    *"linear matmul mm bmm mv addmm baddbmm addmv conv1d conv2d conv_transpose2d".split(),
    *"prelu addcmul addcdiv atan2 scaled_dot_product_attention".split(),
}


class Lowering(Context):
    """Builds one graph, call by call."""

    def __init__(
        self, options: Options, autocast: torch.dtype | None, records: bool = False
    ) -> None:
        super().__init__(options, autocast, records)
        self.memory = Memory(records)
        self._origins = Origins()

    def call(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Returns the call's result with nodes for tensors, or raises Unfusable.

        Bad arguments may crash a rule too. So the caller runs ATen first, which has the better
        words for them, and reports an INTERNAL_ERROR only if ATen succeeds.
        """
        args, kwargs = mapped(Node, self.memory.current, (args, kwargs))
        if is_on_python_values(function, args, leaves(Node, (args, kwargs))):
            return function(*args, **kwargs)
        rule = RULES.get(function)
        if rule is None or kwargs.get("out") is not None:
            reason = "we have no rule for it" + " with out=" * (rule is not None)
            raise Unfusable(reason, Cause.NO_RULE)
        kwargs = {_NUMPY_NAMES.get(name, name): kwargs[name] for name in kwargs if name != "out"}
        if not rule.in_place and self._widens(rule.name) and kwargs.get("dtype") is None:
            args, kwargs = mapped(Node, _widened, (args, kwargs))
        try:
            return self._apply(rule, args, kwargs)
        except Unfusable:
            raise
        except Exception as error:
            reason = f"our rule for {rule.name} raised {type(error).__name__}: {error}"
            raise Unfusable(reason, Cause.INTERNAL_ERROR) from error

    def rewritten(self, outputs: Sequence[Node]) -> Callable[[Node], Node]:
        """Applies the rewrites that need the whole graph, and returns what became of each node."""
        updates = list(self.memory.updated_inputs.values())
        latest = {node: node for node in traversal.ancestry([*outputs, *updates])}

        def apply(rewrite: Callable[[Sequence[Node]], Mapping[Node, Node]]) -> None:
            new = rewrite([latest[node] for node in (*outputs, *updates)])
            latest.update({node: new.get(own, own) for node, own in latest.items()})

        # These two come first, while the nodes are still those that the calls made.
        apply(partial(losses.join_heads, self))
        if not self.records:
            apply(partial(projection_patterns.join_projections, self._origins))
        apply(low_rank_patterns.fuse_updates)
        apply(partial(attention_patterns.fuse_written_out, self))
        apply(lambda roots: attention_patterns.elide_copies(roots, roots[len(outputs) :]))
        return lambda node: latest.get(node, node)

    def _apply(self, rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = rule(*[self] * rule.takes_context, *args, **kwargs)
        if rule.in_place and not isinstance(result, Changed):
            result = Changed(args[0], [(args[0], result)])
        if isinstance(result, Node) and not any(result is given for given in args):
            self._origins.setdefault(result, Origin(rule.name.strip("_"), tuple(args), kwargs))
        updates = result.updates if isinstance(result, Changed) else ()
        if rounding.jumps(rule.name):
            rounding.round_operands([value for _, value in updates] or leaves(Node, result))
        for target, value in updates:
            self.memory.update(target, value)
        return result.result if isinstance(result, Changed) else result

    def _widens(self, name: str) -> bool:
        """Returns whether autocast would run the function in float32."""
        if self.autocast is None or name in _NEVER_WIDENED:
            return False
        return _AUTOCAST_AS.get(name, name) in private_torch.names_under_autocast()


def is_on_python_values(
    function: Callable[..., Any], args: Sequence[object], tensors: Sequence[object]
) -> bool:
    """Returns whether the call only works out a size, or takes one of several results."""
    return not tensors or (
        function in (operator.getitem, getattr) and isinstance(args[0], tuple | list)
    )


def _widened(node: Node) -> Node:
    is_float_tensor = node.kind == "float" and not isinstance(node, Scalar)
    return cast(node, torch.float32) if is_float_tensor else node
