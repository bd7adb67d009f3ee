"""The rules for matrix products."""

from functools import partial

from mps_ops.compiler.ir import nodes, shaping
from mps_ops.compiler.ir.nodes import Node, Unfusable
from mps_ops.compiler.lowering.activations import FORMULAS
from mps_ops.compiler.lowering.context import Context
from mps_ops.compiler.lowering.promotion import operand
from mps_ops.compiler.lowering.rules import lowers
from mps_ops.families.activations import require_known_activation
from mps_ops.families.checks import require_broadcast


def with_epilogue(result: Node, residual: Node | None, activation: str) -> Node:
    """Returns activation(result + residual), with the result's dtype and strides."""
    if residual is None and activation == "none":
        return result
    require_known_activation("fuse", activation)
    if residual is not None:
        require_broadcast("fuse", "residual", shaping.meta_of(residual), result.shape)
    summed = result if residual is None else result + residual
    return nodes.copy(FORMULAS[activation](summed), result.dtype, result.strides)


@lowers("linear", takes_context=True)
def linear(context: Context, input: Node, weight: Node, bias: Node | None = None) -> Node:
    input, weight = context.autocast_operand(input), context.autocast_operand(weight)
    other = shaping.permute(weight, [[0], [1, 0]][weight.rank - 1])
    return context.matmul("linear")(input, other, bias and context.autocast_operand(bias))


@lowers("matmul __matmul__", takes_context=True)
def matmul(context: Context, input: Node, other: Node) -> Node:
    return context.matmul()(*map(context.autocast_operand, (input, other)))


def _with_ranks(
    ranks: tuple[int, int], context: Context, input: Node, mat2: Node, addend: Node | None = None
) -> Node:
    if (input.rank, mat2.rank) != ranks or input.shape[:-2] != mat2.shape[:-2]:
        raise Unfusable(f"it cannot multiply the shapes {input.shape} and {mat2.shape}")
    operands = filter(None, (input, mat2, addend))
    return context.matmul()(*map(context.autocast_operand, operands))


def _with_addend(
    ranks: tuple[int, int],
    context: Context,
    input: Node,
    first: Node,
    second: Node,
    *,
    beta: Node | float = 1,
    alpha: Node | float = 1,
) -> Node:
    if isinstance(beta, Node):
        raise Unfusable("its beta may be 0, which hides a NaN")
    if alpha == 1 and beta == 1:
        return _with_ranks(ranks, context, first, second, input)
    result = _with_ranks(ranks, context, first, second)
    total = result * operand(alpha)
    total = total if beta == 0 else total + shaping.expand(input, result.shape) * operand(beta)
    return nodes.copy(total, result.dtype, result.strides)


for _name, _adding, _ranks in (
    ("mm", "addmm", (2, 2)),
    ("bmm", "baddbmm", (3, 3)),
    ("mv", "addmv", (2, 1)),
):
    lowers(_name, takes_context=True)(partial(_with_ranks, _ranks))
    lowers(_adding, takes_context=True)(partial(_with_addend, _ranks))
