"""Convolution in the compiler: its primitive, its gradient, and how a call is lowered."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from mps_ops.compiler.ir import layouts, shaping
from mps_ops.compiler.ir.matmul import floats_alike
from mps_ops.compiler.ir.memory import call_primitive
from mps_ops.compiler.ir.nodes import KernelCall, Node, Primitive, is_plain_copy, stored_as
from mps_ops.compiler.lowering.context import Context
from mps_ops.compiler.lowering.matmuls import with_epilogue
from mps_ops.compiler.lowering.rules import operator_checks
from mps_ops.families.conv.args import ConvArgs
from mps_ops.families.conv.geometry import FEW_CHANNELS
from mps_ops.families.conv.planner import plan_conv
from mps_ops.families.conv.problem import ConvPass
from mps_ops.families.conv.reference import reference
from mps_ops.families.gemm.epilogue_binding import EpilogueBinding
from mps_ops.runtime.plan import Plan
from mps_ops.runtime.tensor_meta import TensorMeta, dense_strides

_PASSES_BY_RESULT = {conv_pass.result: conv_pass for conv_pass in ConvPass}


@dataclass(frozen=True)
class Convolution(Primitive):
    """This is any of the three passes, on two operands and perhaps a bias."""

    settings: ConvArgs  # less its tensors
    name: str = "conv2d"

    @property
    def takes_epilogue(self) -> bool:
        return self.settings.role is not ConvPass.WEIGHT_GRAD

    def _on(self, source: object, other: object, bias: object = None) -> ConvArgs:
        return self.settings._replace(source=source, other=other, bias=bias)

    def meta(self, *operands: TensorMeta) -> list[TensorMeta]:
        args = self._on(*operands)
        with operator_checks():
            shape = args.result_shape()
        strides = dense_strides(shape, args.result_is_channels_last())
        return [operands[0]._replace(shape=shape, strides=strides)]

    def reference(self, *operands: Tensor) -> list[Tensor]:
        return [reference(self._on(*operands))[0]]

    def plan(
        self,
        plan: Plan,
        operands: Sequence[TensorMeta],
        results: Sequence[TensorMeta],
        epilogue: EpilogueBinding | None,
    ) -> None:
        plan_conv(plan, self._on(*operands), results[0], fused=epilogue)

    def vjp(self, call: KernelCall, *grads: Node) -> list[Node]:
        """Uses the other two passes, and gives each gradient its operand's layout."""
        args = self._on(*map(shaping.meta_of, call.sources))
        role, shape, spatial_axes = args.role, args.conv_shape(), args.spatial_axes
        grad = stored_as(grads[0], call.dtype)
        if role is not ConvPass.WEIGHT_GRAD:
            grad = _with_channels_adjacent(grad, spatial_axes)
        known = {role.source: call.sources[0], role.other: call.sources[1], role.result: grad}
        found = []
        for operand in role.operands:
            other = _PASSES_BY_RESULT[operand]
            derived = ConvArgs.on(
                other, shape, known[other.source], known[other.other], spatial_axes
            )
            model = known[operand]
            if other is ConvPass.WEIGHT_GRAD and is_plain_copy(model):  # of an OIHW parameter
                model = model.sources[0]
            derived = derived._replace(
                channels_last=shaping.lies_channels_last(model),
                prefer_aten_until_tuned=args.prefer_aten_until_tuned,
            )
            found.append(convolution(derived))
        for bias in call.sources[2:]:
            per_channel = (*bias.shape, *[1] * spatial_axes)
            found.append(shaping.reshape(shaping.sum_to(grad, per_channel), bias.shape))
        return found


def convolution(args: ConvArgs) -> Node:
    """Makes a call whose tensors are nodes, without its residual and its activation."""
    settings = args._replace(source=None, other=None, bias=None, residual=None, activation="none")
    operands = floats_alike(args.source, args.other, args.bias)
    return call_primitive(Convolution(settings, args.label), *operands)[0]


def lower(context: Context, args: ConvArgs) -> Node:
    source, weight, bias, residual = (
        operand and context.autocast_operand(operand)
        for operand in (args.source, args.other, args.bias, args.residual)
    )
    options, layout = context.options, args.channels_last
    if options.channels_last and source.rank == weight.rank == 4:
        source, layout = _with_channels_adjacent(source, 2), True
        if weight.shape[1] > 1 and weight.shape[2:] != (1, 1):
            weight = stored_as(weight, strides=dense_strides(weight.shape, channels_last=True))
    args = args._replace(source=source, other=weight, bias=bias, channels_last=layout)
    result = convolution(args._replace(prefer_aten_until_tuned=options.prefer_aten_until_tuned))
    return with_epilogue(result, residual, args.activation)


def _with_channels_adjacent(image: Node, spatial_axes: int) -> Node:
    """Makes the copy that the convolution would make, so that it fuses with the work before it."""
    channels = image.rank - spatial_axes - 1
    if image.shape[channels] <= FEW_CHANNELS or image.strides[channels] == 1:
        return image
    order = [channels, *(axis for axis in reversed(range(image.rank)) if axis != channels)]
    return stored_as(image, strides=layouts.strides_in(order, image.shape))
