"""Dense copies, for the few layouts that a kernel cannot read in place."""

from dataclasses import dataclass

import torch

from mps_ops.codegen import parameters
from mps_ops.codegen.assembly import METAL_TYPES, assemble
from mps_ops.ops.axes import merge_axes, strided_axes
from mps_ops.ops.samples import fenced_sample
from mps_ops.runtime.plan import Kernel, Plan, Trial
from mps_ops.runtime.spec import Spec

_FILE = "copy.metal"
_THREADS = 256


@dataclass(frozen=True)
class CopyKernel(Kernel):
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return f"copy_{METAL_TYPES[self.dtype]}"

    @property
    def source(self) -> str:
        element = METAL_TYPES[self.dtype]
        return assemble(_FILE, KERNEL_NAME=self.name, ELEMENT=element, THREADS=_THREADS)

    def trial(self, generator: torch.Generator) -> Trial:
        source = fenced_sample((5, 7, 19), self.dtype, generator).transpose(0, 1)
        return Trial([source], lambda plan, source: [_dense_copy(plan, source)], [source.double()])


def as_matrix(plan: Plan, tensor: Spec) -> Spec:
    """The tensor with its leading axes as one. It is copied only if their strides demand it."""
    rows = merge_axes(tensor.shape[:-1], tensor.strides[:-1])
    columns = tensor.shape[-1]
    if tensor.numel == 0:
        return tensor._replace(shape=(0, columns), strides=(0, 0))
    if len(rows) > 1:
        return as_matrix(plan, _dense_copy(plan, tensor))
    row_stride = rows[0].strides[0] if rows else 0
    shape = (tensor.numel // columns, columns)
    return tensor._replace(shape=shape, strides=(row_stride, tensor.strides[-1]))


def _dense_copy(plan: Plan, source: Spec) -> Spec:
    out = plan.allocate(source.shape, source.dtype)
    axes = strided_axes(source.shape, source.strides)
    packed = parameters.pack(_FILE, "CopyParams", count=out.numel, source=axes)
    groups = (-(-out.numel // _THREADS), 1, 1)
    plan.launch(CopyKernel(out.dtype), [source, out], packed, groups=groups, group_size=_THREADS)
    return out
