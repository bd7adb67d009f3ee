"""The operator quantized_linear, which is linear with a packed weight."""

from typing import Any, NamedTuple

from torch import Tensor

from mps_ops.compiler.ir.matmul import floats_alike
from mps_ops.compiler.ir.nodes import Node
from mps_ops.compiler.ir.quantized import QuantizedMatmul
from mps_ops.compiler.lowering.context import Context
from mps_ops.compiler.lowering.matmuls import with_epilogue
from mps_ops.compiler.lowering.rules import operator_checks
from mps_ops.families.activations import ACTIVATIONS, require_known_activation
from mps_ops.families.checks import require_alike, require_broadcast
from mps_ops.families.quantized import reference
from mps_ops.families.quantized.formats import PARTS, PackedWeight
from mps_ops.families.quantized.geometry import QuantizedGemm
from mps_ops.families.quantized.planner import plan_quantized
from mps_ops.ops.gradients import Bilinear
from mps_ops.ops.operator import LOWER_PRECISION, Operator
from mps_ops.runtime.plan import Plan
from mps_ops.runtime.tensor_meta import TensorMeta

_LABEL = "quantized_linear"
_ARGUMENTS = (
    "(Tensor input, Tensor packed, Tensor scales, Tensor? offsets, Tensor? bias=None, int bits=4, "
    'int group_size=64, Tensor? residual=None, str activation="none", str mode="affine", '
    "Tensor? block_scales=None, Tensor? table=None)"
)


class _Args(NamedTuple):
    input: Any
    packed: Any
    scales: Any
    offsets: Any
    bias: Any = None
    bits: int = 4
    group_size: int = 64
    residual: Any = None
    activation: str = "none"
    mode: str = "affine"
    block_scales: Any = None
    table: Any = None

    @property
    def weight(self) -> PackedWeight:
        return PackedWeight(*(getattr(self, name) for name in PackedWeight._fields))

    def out_shape(self, transposed: bool = False) -> tuple[int, ...]:
        require_known_activation(_LABEL, self.activation)
        self.weight.check(_LABEL)
        outputs, inputs = self.weight.shape[:: -1 if transposed else 1]
        if not self.input.shape or self.input.shape[-1] != inputs:
            raise RuntimeError(
                f"{_LABEL}: input of shape {tuple(self.input.shape)} cannot be multiplied by "
                f"packed of shape {tuple(self.packed.shape)}, which at {self.bits} bits holds a "
                f"weight of shape {self.weight.shape}"
            )
        shape = (*self.input.shape[:-1], outputs)
        require_broadcast(_LABEL, "bias", self.bias, shape)
        require_broadcast(_LABEL, "residual", self.residual, shape)
        return shape


def _shape(args: _Args, transposed: bool = False) -> tuple[int, ...]:
    require_alike(_LABEL, input=args.input, bias=args.bias, residual=args.residual)
    if not args.input.dtype.is_floating_point:
        raise RuntimeError(f"{_LABEL}: input must be floating, but is {args.input.dtype}")
    args.weight.require_device(_LABEL, input=args.input)
    return args.out_shape(transposed)


def _reference(args: _Args, transposed: bool = False) -> tuple[Tensor, Tensor]:
    """Returns the output and the pre-activation."""
    summed = reference.multiply(args.input, args.weight, transposed=transposed)
    for addend in args.bias, args.residual:
        if addend is not None:
            summed = summed + addend
    return ACTIVATIONS[args.activation](summed), summed


def _plan(
    plan: Plan,
    out: TensorMeta,
    preactivation: TensorMeta | None,
    args: _Args,
    transposed: bool = False,
) -> None:
    out = out.unsqueezed(0) if len(out.shape) == 1 else out
    epilogue = args.bias, args.residual, args.activation, preactivation
    gemm = QuantizedGemm.with_weight(args.input, args.weight, out, *epilogue, transposed=transposed)
    plan_quantized(plan, gemm)


def _lower(context: Context, *values: Any, **named: Any) -> Node:
    args = _Args(*values, **named)
    with operator_checks():
        args.out_shape()
    input, bias, residual = (
        operand and context.autocast_operand(operand)
        for operand in (args.input, args.bias, args.residual)
    )
    floats_alike(input, bias, residual)
    product = QuantizedMatmul(args.weight.format)(args.weight, input, *filter(None, [bias]))
    return with_epilogue(product, residual, args.activation)


_for_training = Operator(
    schema=f"_quantized_linear_for_training{_ARGUMENTS} -> (Tensor, Tensor)",
    label=_LABEL,
    shapes=lambda *values: [_shape(_Args(*values))] * 2,
    reference=lambda *values: _reference(_Args(*values)),
    planner=lambda plan, out, pre, *values: _plan(plan, out, pre, _Args(*values)),
).register()

quantized_linear = Operator(
    schema=f"{_LABEL}{_ARGUMENTS} -> Tensor",
    label=_LABEL,
    shapes=lambda *values: [_shape(_Args(*values))],
    reference=lambda *values: _reference(_Args(*values))[0],
    planner=lambda plan, out, *values: _plan(plan, out, None, _Args(*values)),
    autocast=LOWER_PRECISION,
    lower=_lower,
    saving=Bilinear(
        _for_training,
        activation_at=_Args._fields.index("activation"),
        frozen=frozenset(map(_Args._fields.index, PARTS)),
    ),
).register()

# For the tuner and the benchmarks: `input` is the output's gradient.
Operator(
    schema=f"_quantized_input_grad{_ARGUMENTS} -> Tensor",
    label="quantized_input_grad",
    shapes=lambda *values: [_shape(_Args(*values), transposed=True)],
    reference=lambda *values: _reference(_Args(*values), transposed=True)[0],
    planner=lambda plan, out, *values: _plan(plan, out, None, _Args(*values), transposed=True),
).register()
