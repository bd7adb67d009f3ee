"""The operator linear_cross_entropy. The compiler builds it from products and loops."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mps_ops.compiler.compiled import Compiled
from mps_ops.compiler.ir.nodes import Input, Unfusable
from mps_ops.compiler.lowering import Lowering, losses
from mps_ops.compiler.lowering.promotion import require_dtype
from mps_ops.compiler.lowering.rules import Options, lowers_operators
from mps_ops.compiler.scheduling.schedule import target as schedules
from mps_ops.compiler.trees import leaves, mapped
from mps_ops.runtime import dispatch, private_torch, stock_kernels, tracing
from mps_ops.runtime.bounded import Bounded
from mps_ops.runtime.causes import Cause
from mps_ops.runtime.tensor_meta import PLAIN_TENSORS

_NAME = "linear_cross_entropy"
_OPTIONS = Options(prefer_aten_until_tuned=True)

_compiled: Bounded[object, Compiled] = Bounded(256)


class _Call(NamedTuple):
    input: Any
    linear_weight: Any
    target: Any
    linear_bias: Any = None
    weight: Any = None
    reduction: str = "mean"
    ignore_index: int | None = None
    label_smoothing: float = 0.0
    softcap: float | None = None

    def check(self) -> None:
        input, weight, target = (tuple(tensor.shape) for tensor in self[:3])
        if not input or len(weight) < 2 or input[-1] != weight[-1]:
            problem = f"the input's shape {input} does not fit the weight's, {weight}"
        elif len(weight) == 2 and target not in (input[:-1], (*input[:-1], weight[0])):
            problem = f"an input of shape {input} needs a target of {input[:-1]}, not {target}"
        elif self.reduction not in losses.REDUCTIONS:
            problem = f"reduction must be one of {losses.REDUCTIONS}, not {self.reduction!r}"
        elif not 0 <= self.label_smoothing <= 1:
            problem = f"label_smoothing must be from 0 to 1, not {self.label_smoothing}"
        elif self.softcap is not None and not 0 < self.softcap < math.inf:
            problem = f"softcap must be positive and finite, not {self.softcap}"
        else:
            return
        raise ValueError(f"{_NAME}: {problem}")

    def reference(self) -> Tensor:
        input, weight, target, bias = self[:4]
        logits = F.linear(input, weight.flatten(0, -2), None if bias is None else bias.flatten())
        if self.softcap is not None:
            logits = (logits / self.softcap).tanh() * self.softcap
        logits = logits.unflatten(-1, weight.shape[:-1])
        if weight.dim() == 2 and input.dim() > 2:  # torch wants the classes second
            target = target.movedim(-1, 1) if target.shape == logits.shape else target
            logits = logits.movedim(-1, 1)
        ignored = -100 if self.ignore_index is None else self.ignore_index
        settings = {"reduction": self.reduction, "label_smoothing": self.label_smoothing}
        return F.cross_entropy(logits, target, self.weight, ignore_index=ignored, **settings)  # type: ignore[arg-type]

    def compiled(self) -> Compiled:
        autocast = torch.get_autocast_dtype("mps") if torch.is_autocast_enabled("mps") else None
        key = autocast, mapped(Tensor, lambda x: (x.shape, x.stride(), x.dtype), tuple(self))
        if (found := _compiled.get(key)) is None:
            given = mapped(Tensor, Input.like, tuple(self))
            lowering, inputs = Lowering(_OPTIONS, autocast, records=True), leaves(Input, given)
            for node in inputs:
                require_dtype(node.dtype)
            result = lowering.call(linear_cross_entropy, given, {})
            found = _compiled.put(key, Compiled(inputs, [lowering.rewritten([result])(result)]))
        return found


@private_torch.hidden_from_dynamo
def _run(*args: Any) -> Tensor:
    call = _Call(*args)
    call.check()
    tensors = leaves(Tensor, args)
    is_real = all(
        type(x) in PLAIN_TENSORS and x.device.type == schedules.device_type for x in tensors
    )
    if not is_real:  # on the CPU, or fake
        return call.reference()
    try:
        if private_torch.transform_is_active():
            raise Unfusable("torch.func or forward-mode AD is active")
        return call.compiled()(tensors)[0]
    except Unfusable as why:
        with stock_kernels.caused_by(Cause.UNSUPPORTED):
            result = call.reference()  # first, so that bad arguments get ATen's own error
        tracing.report_fallback(_NAME, str(why))
        return result


linear_cross_entropy = dispatch.define(
    f"{_NAME}(Tensor input, Tensor linear_weight, Tensor target, Tensor? linear_bias=None, "
    'Tensor? weight=None, str reduction="mean", int? ignore_index=None, float label_smoothing=0.0, '
    "float? softcap=None) -> Tensor"
)
_library = torch.library.Library("mps_ops", "FRAGMENT")
_library.impl(linear_cross_entropy, _run, "CompositeImplicitAutograd")
lowers_operators(linear_cross_entropy)(losses.linear_cross_entropy)
