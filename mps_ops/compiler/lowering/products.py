"""Matrix products and convolutions: torch's, and our own operators."""

from collections.abc import Callable
from typing import Any

from mps_ops.compiler.ir import nodes, products, shaping
from mps_ops.compiler.ir.nodes import Node, Unfusable
from mps_ops.compiler.lowering.activations import FORMULAS
from mps_ops.compiler.lowering.context import Context
from mps_ops.compiler.lowering.promotion import operand
from mps_ops.compiler.lowering.rules import lowers, lowers_operators, operator_checks
from mps_ops.families.activations import require_known_activation
from mps_ops.families.checks import require_broadcast
from mps_ops.families.conv.args import ConvArgs, listed, require_ranks
from mps_ops.families.conv.problem import ConvPass
from mps_ops.ops import convolution
from mps_ops.ops.conv_entry import named_padding
from mps_ops.ops.linear import layer_linear, linear
from mps_ops.ops.matmul import matmul
from mps_ops.runtime.tensor_meta import dense_strides


def _finished(product: Node, residual: Any, activation: str) -> Node:
    if residual is None and activation == "none":
        return product
    require_known_activation("fuse", activation)
    require_broadcast("fuse", "residual", residual, product.shape)
    summed = product if residual is None else product + residual
    return nodes.copy(FORMULAS[activation](summed), product.dtype, product.strides)


@lowers("linear", takes_context=True)
@lowers_operators(linear, layer_linear)
def _linear(
    context: Context,
    input: Node,
    weight: Node,
    bias: Any = None,
    residual: Any = None,
    activation: str = "none",
) -> Node:
    input, weight, bias, residual = map(context.for_product, (input, weight, bias, residual))
    other = shaping.permute(weight, [[0], [1, 0]][weight.rank - 1])
    product = products.matmul(
        input,
        other,
        bias,
        prefer_aten_until_tuned=context.options.prefer_aten_until_tuned,
        label="linear",
    )
    return _finished(product, residual, activation)


@lowers("matmul __matmul__", takes_context=True)
@lowers_operators(matmul)
def _matmul(context: Context, input: Node, other: Node, addend: Node | None = None) -> Node:
    operands = map(context.for_product, (input, other, addend))
    return products.matmul(
        *operands, prefer_aten_until_tuned=context.options.prefer_aten_until_tuned
    )


def _with_ranks(ranks: tuple[int, int]) -> Callable[..., Node]:
    def lower(context: Context, input: Node, mat2: Node, addend: Node | None = None) -> Node:
        if (input.rank, mat2.rank) != ranks or input.shape[:-2] != mat2.shape[:-2]:
            raise Unfusable(f"it cannot multiply the shapes {input.shape} and {mat2.shape}")
        return _matmul(context, input, mat2, addend)

    return lower


def _with_addend(multiply: Callable[..., Node]) -> Callable[..., Node]:
    def lower(
        context: Context, input: Node, first: Node, second: Node, *, beta: Any = 1, alpha: Any = 1
    ) -> Node:
        if isinstance(beta, Node):
            raise Unfusable("its beta may be 0, which hides a NaN")
        if alpha == 1 and beta == 1:
            return multiply(context, first, second, input)
        product = multiply(context, first, second)
        total = product * operand(alpha)
        total = total if beta == 0 else total + shaping.expand(input, product.shape) * operand(beta)
        return nodes.copy(total, product.dtype, product.strides)

    return lower


for _name, _adding, _ranks in (
    ("mm", "addmm", (2, 2)),
    ("bmm", "baddbmm", (3, 3)),
    ("mv", "addmv", (2, 1)),
):
    lowers(_name, takes_context=True)(_with_ranks(_ranks))
    lowers(_adding, takes_context=True)(_with_addend(_with_ranks(_ranks)))


def _convolve(context: Context, call: ConvArgs) -> Node:
    source, weight, bias, residual = map(
        context.for_product, (call.source, call.other, call.bias, call.residual)
    )
    layout = call.channels_last
    if context.options.channels_last and source.rank == weight.rank == 4:
        source, layout = products.with_channels_adjacent(source, 2), True
        if weight.shape[1] > 1 and weight.shape[2:] != (1, 1):
            weight = nodes.stored_as(
                weight, strides=dense_strides(weight.shape, channels_last=True)
            )
    bare = call._replace(source=source, other=weight, bias=bias, residual=None, activation="none")
    with operator_checks():
        product = products.convolution(
            bare._replace(
                channels_last=layout,
                prefer_aten_until_tuned=context.options.prefer_aten_until_tuned,
            )
        )
    return _finished(product, residual, call.activation)


def _forward(spatial_axes: int) -> Callable[..., Node]:
    label = f"conv{spatial_axes}d"

    def lower(
        context: Context,
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        residual: Any = None,
        activation: str = "none",
    ) -> Node:
        require_ranks(label, input, weight, spatial_axes)
        stride, dilation, extra = listed(stride), listed(dilation), [0]
        if isinstance(padding, str):
            padding, extra = named_padding(label, padding, weight.shape[2:], stride, dilation)
        window = stride, listed(padding), dilation, groups
        call = ConvArgs(ConvPass.FORWARD, input, weight, bias, *window, residual, activation)
        return _convolve(context, call._replace(extra_padding=extra))

    return lower


lowers("conv1d", takes_context=True)(_forward(1))
lowers("conv2d", takes_context=True)(lowers_operators(convolution.conv2d)(_forward(2)))


@lowers("conv_transpose2d", takes_context=True)
@lowers_operators(convolution.conv_transpose2d)
def _transposed(context: Context, *args: Any, **named: Any) -> Node:
    return _convolve(context, convolution.transposed_call(*args, **named))


for _role in ConvPass.FORWARD, ConvPass.TRANSPOSED:
    lowers_operators(convolution.PRIVATE[_role])(
        lambda context, *args, _in=_role: _convolve(context, ConvArgs(_in, *args))
    )
