"""Each rule against PyTorch's own samples of its function: values, dtypes, layouts and gradients.

Thousands of kernels would take too long, so groups are planned here, and then evaluated as in a
fallback. The other tests execute them.
"""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import mps_ops
from mps_ops.compiler.ir.nodes import Input, Unfusable, float_node
from mps_ops.compiler.lowering import Lowering
from mps_ops.compiler.lowering.rules import RULES, Options
from mps_ops.compiler.scheduling import schedule
from mps_ops.compiler.trees import leaves, mapped
from mps_ops.runtime.causes import Cause
from mps_ops.runtime.plan import Unsupported
from mps_ops.runtime.planned_call import PlannedCall

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def planned_and_evaluated(number, tensors, floats, ints):
    plan_group = schedule.plan_group

    def plan_and_decline(*args):
        plan_group(*args)
        raise Unsupported("no kernel is to be compiled")

    with mock.patch.object(schedule, "plan_group", plan_and_decline):
        call = PlannedCall(schedule.plan_schedule, number, list(tensors), floats, ints)
    return call.interpret(tensors, floats, ints, allocate=None, launch=None)


def samples(dtype, count=5):
    from torch.testing._internal.common_methods_invocations import op_db

    names = {rule.name for rule in RULES.values()}
    for info in op_db:
        is_ours = info.name.rpartition(".")[2] in names and not info.name.startswith("masked.")
        if is_ours and dtype in info.dtypes and info.name != "nn.functional.dropout":
            for sample in list(info.sample_inputs("cpu", dtype))[:count]:
                arguments = (sample.input, *sample.args), sample.kwargs
                if all(map(suits_mps, tree_leaves(arguments))) and "device" not in sample.kwargs:
                    yield info, arguments


def suits_mps(value):
    if isinstance(value, torch.Tensor):
        return (
            value.layout == torch.strided and value.dtype != torch.float64 and value.numel() < 1e5
        )
    return value is not torch.float64


def run(info, arguments, device, trains):
    """Its results, then the gradients of a fixed mixture of them."""

    def moved(tensor):
        return (
            tensor.detach().clone().to(device).requires_grad_(trains and tensor.is_floating_point())
        )

    args, kwargs = tree_map_only(torch.Tensor, moved, arguments)
    inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]

    op = info.op
    returned = mps_ops.fuse(lambda *args, **kwargs: op(*args, **kwargs))(*args, **kwargs)
    results = [leaf for leaf in tree_leaves(returned) if isinstance(leaf, torch.Tensor)]
    terms = [
        (each * torch.arange(each.numel()).cos().view(each.shape).to(each)).sum()
        for each in results
        if each.requires_grad
    ]
    wanted = [each for each in inputs if each.requires_grad]
    return results, torch.autograd.grad(sum(terms), wanted, materialize_grads=True) if terms else ()


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_opinfo_samples(dtype, fallbacks_allowed):
    fused = 0
    with schedule.retargeted("mps", planned_and_evaluated):
        for info, arguments in samples(dtype):
            trains = info.supports_autograd and "batch_norm" not in info.name
            expected = run(info, arguments, "cpu", trains)
            with mps_ops.trace() as trace:
                actual = run(info, arguments, "mps", trains)
            fused += not trace.fallbacks
            options = {"rtol": 1e-3, "atol": 1e-3, "equal_nan": True, "check_device": False}
            torch.testing.assert_close(actual, expected, **options, msg=f"{info.name}: {{}}".format)
    assert fused > (600 if dtype == torch.float32 else 300)


def test_autocast_gives_stocks_dtypes(fallbacks_allowed):
    seen, wrong = set(), set()
    with schedule.retargeted("mps", planned_and_evaluated), torch.autocast("mps", torch.bfloat16):
        for info, arguments in samples(torch.bfloat16):
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("mps"), arguments)
            expected = [
                each.dtype
                for each in tree_leaves(info.op(*args, **kwargs))
                if isinstance(each, torch.Tensor)
            ]
            seen.update(expected)
            if [each.dtype for each in run(info, arguments, "mps", trains=False)[0]] != expected:
                wrong.add(info.name)
    assert not wrong
    assert {torch.float32, torch.bfloat16} <= seen


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.bool], ids=str)
def test_no_rule_crashes_on_arguments_that_aten_accepts(dtype):
    """Each sample also comes with run-time floats, and in its method and in-place forms."""
    crashes, lowered = set(), 0
    for info, arguments in samples(dtype, count=40):
        functions = info.op, info.method_variant, info.inplace_variant
        for function, kinds in itertools.product(functions, (torch.Tensor, (torch.Tensor, float))):
            args, kwargs = tree_map_only(torch.Tensor, torch.clone, arguments)
            with LoweringBesideAten(kinds) as mode, contextlib.suppress(Exception):
                function(*args, **kwargs)
            crashes |= mode.crashes
            lowered += mode.lowered
    assert not crashes, "\n".join(sorted(crashes))
    assert lowered > 1000


class LoweringBesideAten(torch.overrides.TorchFunctionMode):
    """Lowers each call that ATen has accepted."""

    def __init__(self, kinds):
        super().__init__()
        self.kinds, self.crashes, self.lowered = kinds, set(), 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def stand_in(value):
            return Input.like(value) if isinstance(value, torch.Tensor) else float_node()

        given = mapped(self.kinds, stand_in, (args, kwargs or {}))
        result = function(*args, **(kwargs or {}))
        if leaves(Input, given):
            try:
                Lowering(Options(), None).call(function, *given)
                self.lowered += 1
            except Unfusable as declined:
                if declined.cause is Cause.INTERNAL_ERROR:
                    self.crashes.add(str(declined))
        return result
