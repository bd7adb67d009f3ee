"""The operator matmul. It broadcasts as torch.matmul does, and expands no operand in memory."""

import itertools

import torch

from mps_ops.compiler.lowering import matmuls
from mps_ops.families.checks import Operand, require_alike
from mps_ops.families.gemm.geometry import Gemm
from mps_ops.families.gemm.planner import plan_gemm
from mps_ops.ops.gradients import Bilinear
from mps_ops.ops.operator import LOWER_PRECISION, Operator
from mps_ops.runtime.tensor_meta import TensorMeta


def _shape(input: Operand, other: Operand) -> tuple[int, ...]:
    require_alike("matmul", input=input, other=other)

    def refuse(why: str) -> RuntimeError:
        return RuntimeError(
            f"matmul: input of shape {tuple(input.shape)} and other of shape "
            f"{tuple(other.shape)} cannot be multiplied: {why}"
        )

    if not input.shape or not other.shape:
        raise refuse("each needs at least one axis")
    is_column = len(other.shape) == 1
    if input.shape[-1] != (depth := other.shape[-1 if is_column else -2]):
        raise refuse(f"the inner sizes are {input.shape[-1]} and {depth}")
    batch = []
    for left, right in itertools.zip_longest(input.shape[-3::-1], other.shape[-3::-1], fillvalue=1):
        if left != right and left != 1 and right != 1:
            raise refuse(f"the batch sizes {left} and {right} do not broadcast")
        batch.append(right if left == 1 else left)
    return (*reversed(batch), *input.shape[-2:-1], *(() if is_column else other.shape[-1:]))


def _as_gemm(out: TensorMeta, input: TensorMeta, other: TensorMeta) -> Gemm:
    if len(other.shape) == 1:
        other, out = other.unsqueezed(-1), out.unsqueezed(-1)
    if len(input.shape) == 1:
        input, out = input.unsqueezed(0), out.unsqueezed(-2)
    return Gemm.of(input, other, out)


matmul = Operator(
    schema="matmul(Tensor input, Tensor other) -> Tensor",
    label="matmul",
    shapes=lambda *args: [_shape(*args)],
    reference=torch.matmul,
    planner=lambda plan, *args: plan_gemm(plan, _as_gemm(*args)),
    autocast=LOWER_PRECISION,
    lower=matmuls.matmul,
    saving=Bilinear(),
).register()
