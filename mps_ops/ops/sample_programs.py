"""Generated kernels of each kind, for the checks that must reach every kernel."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from mps_ops.compiler.compiled import as_gradients_of
from mps_ops.compiler.ir import autodiff, shaping
from mps_ops.compiler.ir.matmul import Matmul
from mps_ops.compiler.ir.nodes import Input, Node, pointwise, where
from mps_ops.compiler.lowering import norms
from mps_ops.compiler.lowering.activations import FORMULAS
from mps_ops.compiler.scheduling.schedule import Schedule
from mps_ops.families.conv.args import ConvArgs
from mps_ops.families.conv.problem import ConvPass
from mps_ops.families.gemm.configs import GemmConfig
from mps_ops.ops.conv_primitive import convolution
from mps_ops.registry.family import KERNEL_SETS, KernelSet
from mps_ops.runtime.device import required_device
from mps_ops.runtime.plan import Kernel, Plan
from mps_ops.runtime.tensor_meta import dense_strides

_FUNCTIONS = "erf erfc expm1 log1p tanh sin sqrt round"


def _rotation(x: Node, angle: Node) -> Node:
    first, second = (shaping.narrow(x, 1, start, 16) for start in (0, 16))
    turned = shaping.cat([-second, first], 1, torch.float32)
    return FORMULAS["silu"](x) * pointwise("cos", angle) + where(x > 0, turned, 0)


def _maths(x: Node, y: Node) -> Node:
    return sum((pointwise(name, x) for name in _FUNCTIONS.split()), pointwise("pow", x, y))


def _gate(x: Node, weight: Node, up: Node) -> Node:
    return FORMULAS["silu"](Matmul(prefer_aten_until_tuned=False)(x, weight)) * up


def _scaled_convolution(x: Node, weight: Node, scale: Node) -> Node:
    call = ConvArgs(ConvPass.FORWARD, x, weight, groups=x.shape[1] // weight.shape[1])
    return FORMULAS["relu"](convolution(call) * scale)


SampleProgram = tuple[Callable[..., Node], Sequence[Sequence[int]]]

_IMAGE = 2, 32, 9, 9
LOOPS: list[SampleProgram] = [
    (_rotation, [(8, 32), (32,)]),
    (lambda x, w, b: norms.layer_norm(x, [32], w, b), [(8, 32), (32,), (32,)]),
    (lambda x, w, b: norms.group_norm(x, 4, w, b, 1e-5, "silu"), [_IMAGE, (32,), (32,)]),
    (lambda x: x - shaping.reduce("max", x, [1]) - shaping.reduce("min", x, [1]), [(8, 32)]),
    (_maths, [(8, 32), (8, 32)]),
    (lambda x, w: norms.rms_norm(x, [32], w), [(40, 32), (32,)]),
]
EPILOGUES: list[SampleProgram] = [
    (_gate, [(70, 32), (32, 40), (70, 40)]),
    (_scaled_convolution, [_IMAGE, (16, 32, 3, 3), (16, 1, 1)]),
    (_scaled_convolution, [_IMAGE, (32, 1, 3, 3), (32, 1, 1)]),
    (_gate, [(1, 32), (32, 40), (1, 40)]),
]


def kernels_of(
    sample_programs: Sequence[SampleProgram],
) -> Callable[[torch.dtype], Iterator[Kernel]]:
    def variants(dtype: torch.dtype) -> Iterator[Kernel]:
        """All the forward kernels come first."""
        for backward in False, True:
            for function, shapes in sample_programs:
                inputs = [Input(tuple(s), dtype, dense_strides(s, len(s) == 4), ()) for s in shapes]
                yield from _planned(inputs, function(*inputs), backward)

    return variants


def _planned(inputs: list[Input], result: Node, backward: bool) -> Iterator[Kernel]:
    outputs = as_gradients_of([Input(result.shape, inputs[0].dtype, result.strides, ())], [result])
    if backward:
        seed = Input.like(outputs[0])
        grads: Any = autodiff.gradients({outputs[0]: seed}, inputs)
        inputs, outputs = [*inputs, seed], as_gradients_of(inputs, grads)
    plan = Plan(required_device(), 0)
    for group in Schedule(inputs, [node.base for node in outputs]).groups:
        parts = group.operands, group.buffers, group.results
        group.plan(plan, *([shaping.meta_of(node) for node in part] for part in parts))
    return (launch.kernel for launch in plan.launches)


KERNEL_SETS += [
    KernelSet("fused loop", kernels_of(LOOPS), typical=3),
    KernelSet("fused epilogue", kernels_of(EPILOGUES), GemmConfig.unsupported_reason),
]
