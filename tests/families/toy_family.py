"""A whole family and its operator, which the package has never heard of.

It multiplies by uint8 codes. It has two results, writes to an operand, takes a run-time int, and
runs an epilogue. The codes are contiguous, and everything else is float32.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from mps_ops.codegen.assembly import KERNELS
from mps_ops.compiler.ir import shaping
from mps_ops.compiler.ir.matmul import Matmul
from mps_ops.compiler.ir.memory import call_primitive
from mps_ops.compiler.ir.nodes import Node, Primitive
from mps_ops.compiler.lowering.rules import Changed
from mps_ops.families.gemm.epilogue import assemble_with, name_suffix
from mps_ops.families.gemm.epilogue_binding import epilogue_self_test
from mps_ops.families.gemm.geometry import Gemm
from mps_ops.families.gemm.problem import Epilogue
from mps_ops.ops.operator import Operator
from mps_ops.registry.family import Config, Family, KernelSet, Ranking
from mps_ops.registry.selection import plan_with_best_config
from mps_ops.registry.workload import Workload
from mps_ops.runtime.integers import cdiv
from mps_ops.runtime.plan import Kernel, SelfTest
from mps_ops.runtime.runtime_values import CallInt, Patch
from mps_ops.runtime.self_tests import compare

FILE = os.path.relpath(Path(__file__).resolve().with_name("toy.metal"), KERNELS)


class ToyProblem(NamedTuple):
    m: int
    k: int
    n: int
    dtype: torch.dtype = torch.float32

    @property
    def flops(self):
        return 2 * self.m * self.k * self.n

    def sample_operands(self, generator):
        x = torch.randn(self.m, self.k, generator=generator) * self.k**-0.5
        codes = torch.randint(256, (self.k, self.n), generator=generator, dtype=torch.uint8)
        return {"x": x, "codes": codes, "counts": torch.zeros(3)}


@dataclass(frozen=True)
class ToyConfig(Config):
    threads: int


CONFIGS = [ToyConfig(32), ToyConfig(64), ToyConfig(128)]


@dataclass(frozen=True)
class ToyKernel(Kernel):
    epilogue: Epilogue

    @property
    def name(self):
        return f"toy{name_suffix(self.epilogue)}"

    @property
    def source(self):
        return assemble_with(self.epilogue, torch.float32, FILE, KERNEL_NAME=self.name)

    def launch(self, plan, gemm, codes, counts, position, config):
        plan.launch(
            self,
            [gemm.a, codes, gemm.b, counts, *gemm.output_buffers],
            bytes(4) + gemm.matrices.pack(),
            groups=(cdiv(gemm.out.numel, config.threads), 1, 1),
            group_size=config.threads,
            config=config,
            patches=[Patch(position, 0)] if position else [],
        )

    def self_test(self, generator):
        x, codes, counts = operands = ToyProblem(5, 8, 7).sample_operands(generator).values()
        weights, further = codes.double() / 256, []

        def launch(plan, metas, out, epilogue):
            further[:] = plan.allocate(codes.shape, x.dtype), metas[2]
            gemm = Gemm.of(metas[0], further[0], out, fused=epilogue)
            self.launch(plan, gemm, *metas[1:], plan.bounded(1, 0, 2, "position"), CONFIGS[0])

        sums, program = x.double() @ weights, self.epilogue.program
        first = epilogue_self_test(list(operands), sums, x.dtype, program, launch, generator)
        expected = [*first.expected, weights, counts.double() + torch.tensor([0, 1, 0])]

        def judge(index, result):
            if first.judge and index < len(first.expected):
                return first.judge(index, result)
            return compare(result, expected[index])

        return SelfTest(first.inputs, lambda *args: [*first.plan(*args), *further], expected, judge)


def plan_toy(plan, out, weights, x, codes, counts, position, epilogue=None):
    gemm = Gemm.of(x, weights, out, fused=epilogue)
    kernel = ToyKernel(gemm.problem.epilogue._replace(paired_loads=0))

    def try_config(config):
        kernel.launch(plan, gemm, codes, counts or plan.allocate((1,), x.dtype), position, config)
        return True

    plan_with_best_config(plan, ToyProblem(*x.shape, codes.shape[1]), try_config)


def reference(x, codes, counts, position):
    if counts is not None:
        counts[position] += 1
    weights = codes.to(x.dtype) / 256
    return x @ weights, weights


class ToyWorkload(Workload):
    baseline = "torch.mm"
    operator = "_toy_matmul"

    def __init__(self, problem):
        self.operands = problem.sample_operands(torch.Generator().manual_seed(0))
        self.arguments = [*(tensor.to("mps") for tensor in self.operands.values()), 1]

    def sample(self, result):
        return result

    def expected(self):
        return reference(self.operands["x"].double(), self.operands["codes"], None, 0)[0]


class ToyFamily(Family):
    name = "toy"
    sources = (FILE,)
    problem_type = ToyProblem
    config_type = ToyConfig
    self_tests = (KernelSet("toy", lambda dtype: iter([ToyKernel(Epilogue())])),)

    def rank(self, problem, device):
        return Ranking(CONFIGS, "the fewest threads", {})

    def bucket(self, problem):
        return f"K={problem.k} N={problem.n}"

    def workload(self, problem):
        return ToyWorkload(problem)


@dataclass(frozen=True)
class ToyPrimitive(Primitive):
    """Returns x @ weights and the weights. With a third operand, it counts the call there."""

    position: CallInt | None
    name = "toy"
    takes_epilogue = True

    @property
    def mutates(self):
        return [2] if self.position else []

    def meta(self, x, codes, counts=None):
        out = x._replace(shape=(x.shape[0], codes.shape[1]), strides=(codes.shape[1], 1))
        return [out, codes._replace(dtype=x.dtype)]

    def reference(self, x, codes, counts=None):
        return reference(x, codes, counts, self.position)

    def plan(self, plan, operands, results, epilogue):
        x, codes, counts = [*operands, None][:3]
        position = counts and plan.bounded(self.position, 0, counts.numel - 1, "position")
        plan_toy(plan, *results, x, codes, counts, position, epilogue)

    def vjp(self, call, grad, grad_of_weights):
        (weights,) = call.outputs
        return [Matmul(False)(grad, shaping.transpose(weights))]


def lower(context, x: Node, codes: Node, counts: Node | None, position: int | CallInt):
    if counts is None:
        return tuple(call_primitive(ToyPrimitive(None), x, codes))
    primitive = ToyPrimitive(context.runtime_int(position))
    out, weights, new_counts = call_primitive(primitive, x, codes, counts)
    return Changed((out, weights), [(counts, new_counts)])


def _bounds(x, codes, counts, position):
    return 0, 0 if counts is None else counts.shape[0] - 1


toy_matmul = Operator(
    schema="_toy_matmul(Tensor x, Tensor codes, Tensor(a!)? counts, SymInt position)"
    " -> (Tensor, Tensor)",
    label="toy",
    shapes=lambda x, codes, *_: [(x.shape[0], codes.shape[1]), codes.shape],
    reference=reference,
    planner=plan_toy,
    input_dtypes={"x": [torch.float32], "codes": [torch.uint8], "counts": [torch.float32]},
    runtime_ints={"position": _bounds},
    lower=lower,
).register()
