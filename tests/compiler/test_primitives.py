"""A primitive that the compiler has never heard of fuses like its own.

It multiplies by uint8 codes. It has two results, writes to an operand, takes a run-time int, and
runs an epilogue.
"""

import struct
from dataclasses import dataclass

import pytest
import torch
from fusion_support import assert_near
from support import exact, fenced
from torch import Tensor

import mps_ops
from mps_ops.compiler.ir import shaping
from mps_ops.compiler.ir.matmul import Matmul
from mps_ops.compiler.ir.memory import call_primitive, further_results
from mps_ops.compiler.ir.nodes import Node, Primitive
from mps_ops.compiler.lowering.rules import Changed, lowers_operators
from mps_ops.families.gemm.geometry import Gemm
from mps_ops.families.gemm.planner import plan_gemm
from mps_ops.runtime.plan import Kernel, SelfTest, Unsupported
from mps_ops.runtime.runtime_values import CallInt, Patch

SOURCE = """
#include <metal_stdlib>
using namespace metal;

struct Params {
  uint position;
};

[[max_total_threads_per_threadgroup(64)]]
kernel void toy_decode(device const uchar* codes, device float* weights, device float* counts,
                       constant Params& params, uint index [[thread_position_in_grid]]) {
  weights[index] = float(codes[index]) / 256.0f;
  if (index == 0) {
    counts[params.position] += 1.0f;
  }
}
"""


@dataclass(frozen=True)
class DecodeKernel(Kernel):
    name: str = "toy_decode"
    source: str = SOURCE

    def launch(self, plan, codes, weights, counts, patches=()):
        grid = {"groups": (codes.numel // 32, 1, 1), "group_size": 32}
        plan.launch(self, [codes, weights, counts], struct.pack("I", 0), **grid, patches=patches)

    def self_test(self, generator):
        def plan_self_test(plan, codes, counts):
            weights = plan.allocate((32,), torch.float32)
            self.launch(plan, codes, weights, counts)
            return [weights, counts]

        codes, counts = torch.arange(32, dtype=torch.uint8), torch.zeros(1)
        return SelfTest(
            [codes, counts], plan_self_test, [codes.double() / 256, counts.double() + 1]
        )


@dataclass(frozen=True)
class DecodingMatmul(Primitive):
    """Returns x @ weights and the weights. With a third operand, it counts the call there."""

    position: CallInt | None
    name = "toy"
    takes_epilogue = True

    @property
    def mutates(self):
        return [2] if self.position else []

    def meta(self, x, codes, *counts):
        out = x._replace(shape=(x.shape[0], codes.shape[1]), strides=(codes.shape[1], 1))
        return [out, codes._replace(dtype=x.dtype)]

    def reference(self, x, codes, *counts):
        for tensor in counts:
            tensor[self.position] += 1
        return [x @ (codes / 256).to(x), (codes / 256).to(x)]

    def plan(self, plan, operands, results, epilogue):
        (x, codes, *counts), (out, weights) = operands, results
        bounds = [plan.bounded(self.position, 0, meta.numel - 1, "position") for meta in counts]
        counts = counts or [plan.allocate((1,), torch.float32)]
        DecodeKernel().launch(plan, codes, weights, *counts, [Patch(b, 0) for b in bounds])
        plan_gemm(plan, Gemm.of(x, weights, out, fused=epilogue))

    def vjp(self, call, grad, grad_of_weights):
        (weights,) = further_results(call)
        return [Matmul(False)(grad, shaping.transpose(weights))]


@torch.library.custom_op("toy_primitive::decode", mutates_args=["counts"])
def decode(x: Tensor, codes: Tensor, counts: Tensor | None, position: int) -> tuple[Tensor, Tensor]:
    return tuple(DecodingMatmul(position).reference(x, codes, *[counts] * (counts is not None)))


@decode.register_fake
def _(x, codes, counts, position):
    return x.new_empty(x.shape[0], codes.shape[1]), x.new_empty(codes.shape)


op = torch.ops.toy_primitive.decode.default


@lowers_operators(op)
def lower(context, x: Node, codes: Node, counts: Node | None, position: int | CallInt):
    if counts is None:
        return tuple(call_primitive(DecodingMatmul(None), x, codes))
    primitive = DecodingMatmul(context.runtime_int(position))
    out, weights, new_counts = call_primitive(primitive, x, codes, counts)
    return Changed((out, weights), [(counts, new_counts)])


def step(x, codes, counts, position):
    before = counts * 2
    out, weights = op(x * 2, codes, counts, position)
    return torch.relu(out) * 2, weights * 2, before + counts


def operands():
    codes = torch.randint(256, (8, 12), dtype=torch.uint8)
    return fenced(5, 8), codes.to("mps"), torch.zeros(6, device="mps")


def check(function, positions):
    x, codes, counts = operands()
    expected_counts = exact(counts)
    with mps_ops.trace() as trace:
        for position in positions:
            actual = function(x, codes, counts, position)
            expected = step(exact(x), codes.cpu(), expected_counts, position)
            for got, wanted in zip([*actual, counts], [*expected, expected_counts], strict=True):
                assert_near(got, wanted)
    assert counts._version
    return trace


def test_it_fuses_with_its_epilogue():
    trace = check(mps_ops.fuse(step), [3, 3, 0])
    own = [launch.kernel for launch in trace.launches if launch.op == "toy"]
    assert own[0] == "toy_decode"
    assert "relu_mul" in own[1]
    assert len(trace.launches) == 3 * 6


def test_one_plan_serves_every_position(monkeypatch):
    planned, plan = [], DecodingMatmul.plan
    monkeypatch.setattr(DecodingMatmul, "plan", lambda *args: planned.append(plan(*args)))
    torch.compiler.reset()
    compiled = torch.compile(step, backend="mps_ops", dynamic=True, fullgraph=True)
    check(compiled, [2, 5, 3, 4])
    assert len(planned) == 1
    with pytest.raises(RuntimeError, match="position must be from 0 to 5, but is 6"):
        compiled(*operands(), 6)


def test_its_reference_runs_when_it_has_no_kernel(monkeypatch, fallbacks_allowed):
    def refuse(*args):
        raise Unsupported("the test has no kernel")

    monkeypatch.setattr(DecodingMatmul, "plan", refuse)
    trace = check(mps_ops.fuse(lambda *args: step(*args)), [1])
    assert [fallback.op for fallback in trace.fallbacks] == ["toy"]


def test_it_may_write_to_a_temporary():
    def function(x, codes, counts):
        doubled = counts * 2
        op(x, codes, doubled, 4)
        return doubled

    x, codes, counts = operands()
    assert mps_ops.fuse(function)(x, codes, counts + 1).tolist() == [2, 2, 2, 2, 3, 2]


def test_its_vjp_gives_the_gradient():
    x, codes, _ = operands()
    out = mps_ops.fuse(lambda x, codes: op(x, codes, None, 0)[0])(x.requires_grad_(), codes)
    upstream = fenced(5, 12)
    assert_near(
        torch.autograd.grad(out, x, upstream)[0], exact(upstream) @ (codes.cpu() / 256).double().T
    )
