"""What is traced once, what is never stale, and what is left to stock."""

import copy
import dataclasses
import functools
import math
import pickle
import random
import threading
from collections import OrderedDict, namedtuple

import pytest
import torch
import torch.nn.functional as F
from fusion_support import assert_near, check_fused
from support import exact, fenced, needs_simulator
from torch import nn

import mps_ops
from mps_ops import _C
from mps_ops.runtime import kernels

FACTOR = 2.0


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6))
        self.register_buffer("shift", torch.randn(6))
        self.activation = nn.Tanh()
        self.settings = {"gain": 2.0}

    def forward(self, x):
        y = self.activation(x * self.weight + self.shift) * self.settings["gain"]
        return -y if self.training else y


def test_new_sizes_and_numbers_neither_trace_nor_compile(monkeypatch):
    traces = []

    @mps_ops.fuse
    def function(x, bias, scale, alone):
        traces.append(1)
        return F.gelu(x + bias) * (1 - scale) + alone

    function(fenced(4, 8), fenced(8), 0.5, fenced())
    monkeypatch.setattr(kernels, "compile_kernel", None)
    for rows, columns, scale in (1, 8, 0.25), (3, 1, 7.0), (5, 37, -1e30), (64, 1024, 0.0):
        operands = fenced(rows, columns, margin=8), fenced(columns, margin=8), scale, fenced()
        count = len(traces)
        check_fused(function.__wrapped__, *operands, fused=function)
        del traces[count : count + 2]  # the references'
    assert traces == [1]


def test_a_new_float_needs_no_new_plan():
    fused, x = mps_ops.fuse(lambda x, rate, alone: x * rate + alone), fenced(5)
    fused(x, 0.5, torch.tensor(1.0))
    misses = _C.plan_cache_statistics()["misses"]
    assert_near(fused(x, 3.0, torch.tensor(-2.0)), exact(x) * 3 - 2)
    assert _C.plan_cache_statistics()["misses"] == misses


def test_what_python_reads_of_floats_and_sizes_is_never_stale():
    def function(x, scale, count):
        return x * math.sqrt(scale) / x.shape[-1] + count if scale > 1 else x * scale / 2 + count

    fused, names = mps_ops.fuse(function), set()
    for size, scale, count in (4, 4.0, 1), (4, 9.0, 1), (7, 9.0, 5), (4, 0.5, 1), (4, 4.0, 1):
        names.add(check_fused(function, fenced(size), scale, count, fused=fused)[0].kernel)
    assert len(names) == 1


def test_closures_and_globals_are_never_stale(monkeypatch):
    x, shift = fenced(5), fenced(5)
    fused = mps_ops.fuse(lambda x: x * FACTOR + shift)
    assert_near(fused(x), exact(x) * 2 + exact(shift))
    shift = fenced(5)
    assert_near(fused(x), exact(x) * 2 + exact(shift))
    monkeypatch.setitem(globals(), "FACTOR", 5.0)
    assert_near(fused(x), exact(x) * 5 + exact(shift))


def test_a_module_is_never_stale():
    module, x = Scaled().to("mps"), fenced(3, 6)
    fused = mps_ops.fuse(module)
    changes = [
        lambda: None,
        lambda: module.weight.data.mul_(3),
        lambda: setattr(module, "weight", nn.Parameter(fenced(6))),
        lambda: setattr(module, "shift", fenced(6)),
        module.eval,
        fused.train,
        lambda: module.settings.update(gain=-1.0),
        lambda: setattr(module, "activation", nn.Sigmoid()),
    ]
    for change in changes:
        change()
        with mps_ops.trace() as trace:
            assert_near(fused(x), copy.deepcopy(module).cpu().double()(exact(x)))
        assert len(trace.launches) == 1
    assert type(module) is Scaled
    assert list(fused.state_dict()) == ["weight", "shift"]


def test_a_fused_module_trains_copies_and_pickles():
    fused, x = mps_ops.fuse(Scaled()).to("mps"), fenced(3, 6)
    fused(x).sum().backward()
    assert fused.weight.grad.abs().sum() > 0
    expected, others = fused(x), (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)))
    fused.weight.data.zero_()
    for other in others:
        with mps_ops.trace() as trace:
            assert torch.equal(other(x), expected)
        assert len(trace.launches) == 1


def test_as_a_decorator_of_a_method_and_inside_another():
    inner = mps_ops.fuse(lambda x: x.sin())

    class Layer(Scaled):
        @mps_ops.fuse
        def forward(self, x):
            return inner(x) * self.weight

    x, layers = fenced(6), [Layer().to("mps") for _ in range(2)]
    for layer in layers * 2:
        with mps_ops.trace() as trace:
            assert_near(layer(x), exact(x).sin() * exact(layer.weight))
        assert len(trace.launches) == 1


def test_containers_and_keywords():
    Pair = namedtuple("Pair", "first second")

    @mps_ops.fuse
    def function(tensors, *, named, flag=False):
        return {"pair": Pair(tensors[0] + named["y"], tensors[1]), "flag": flag, "none": None}

    x, y = fenced(4), fenced(4)
    result = function([x, y], named={"y": y}, flag=True)
    assert_near(result["pair"].first, exact(x) + exact(y))
    assert (result["pair"].second is y, result["flag"], result["none"]) == (True, True, None)


def test_stock_runs_between_the_groups(fallbacks_allowed):
    def function(x, y):
        return (x + 1).cumsum(-1).tanh() * y.sort().values / y.max().item()

    x, y = fenced(3, 5).requires_grad_(), fenced(3, 5)
    precise = exact(x).requires_grad_()
    with mps_ops.trace() as trace:
        actual = mps_ops.fuse(function)(x, y)
    expected = function(precise, exact(y))
    assert_near(actual, expected)
    assert sorted(each.op for each in trace.fallbacks) == ["cumsum", "item", "sort"]
    assert all(each.reason for each in trace.fallbacks)
    assert_near(
        torch.autograd.grad(actual.sum(), x)[0], torch.autograd.grad(expected.sum(), precise)[0]
    )


def test_strict_forbids_stock():
    with pytest.raises(RuntimeError, match=r"cumsum.*MPS_OPS_STRICT"):
        mps_ops.fuse(lambda x: x.cumsum(0))(fenced(3))


@pytest.mark.parametrize(
    "test", [lambda x: x.sum() > 0, lambda x: x.sum().item() > 0, lambda x: int(x[0])]
)
def test_control_flow_on_data_is_refused(test):
    with pytest.raises(RuntimeError, match="control flow cannot depend on data"):
        mps_ops.fuse(lambda x: x if test(x) else -x)(fenced(3))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Remembering(nn.Module):
    def forward(self, x):
        self.last = x * 2
        return self.last


def with_a_hook():
    model = nn.Sequential(nn.Tanh())
    model[0].register_forward_hook(lambda module, args, output: output * 2)
    return model


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: Reversed.apply(x).exp(), "autograd.Function"),
        (lambda x: x[x > 0], "cannot be foreseen"),
        (lambda x: x * random.random(), "random"),
        (Remembering(), "stores something"),
        (with_a_hook(), "hook"),
    ],
)
def test_what_a_replay_would_get_wrong_runs_as_stock(function, reason, fallbacks_allowed):
    x, fused, results = fenced(5).requires_grad_(), mps_ops.fuse(function), []
    with mps_ops.trace() as trace:
        for each in fused, function:
            random.seed(0)
            y = each(x) + each(x)
            results.append((y, *torch.autograd.grad(y.sum(), x)))
    assert all(map(torch.equal, *results))
    assert [reason in each.reason for each in trace.fallbacks] == [True, True]


def test_tensors_that_were_one_may_part():
    module, x = Scaled().to("mps"), fenced(6)
    module._buffers["shift"] = module.weight
    fused = mps_ops.fuse(module)
    fused(x)
    module.shift = fenced(6)
    assert_near(fused(x), copy.deepcopy(module).cpu().double()(exact(x)))
    same = mps_ops.fuse(lambda a, b: a + b if a is b else a - b)
    assert_near(same(x, x) + same(x, x * 1) + same(x, x), 4 * exact(x))


def test_a_table_is_made_once_and_may_be_cached():
    @functools.cache
    def table(size):
        return torch.arange(size, device="mps").float()[None]

    def function(x):
        total = torch.zeros(x.shape, device=x.device)
        total += x * table(x.shape[1]) * torch.tensor(2.0)
        return total

    fused = mps_ops.fuse(function)
    for rows in 2, 2, 3:
        x = fenced(rows, 5)
        with mps_ops.trace() as trace:
            assert_near(fused(x), exact(x) * torch.arange(5) * 2)
        assert len(trace.launches) == 1
    assert table(5).tolist() == [[0, 1, 2, 3, 4]]


def test_classes_and_other_containers_are_never_stale():
    @dataclasses.dataclass(slots=True)
    class Settings:
        gain: float = 1.0

    class Layer(nn.Module):
        gain = 1.0

        def forward(self, x):
            return self.steps(x) * (
                self.gain + self.table["gain"] + self.settings.gain + len(self.tags)
            )

    layer, x = Layer(), fenced(5)
    layer.steps = nn.Sequential(nn.Tanh(), nn.Softplus())
    layer.table, layer.settings, layer.tags = OrderedDict(gain=1.0), Settings(), set()
    fused = mps_ops.fuse(layer)
    for change in (
        lambda: None,
        lambda: setattr(Layer, "gain", 2.0),
        lambda: layer.table.update(gain=5.0),
        lambda: setattr(layer.settings, "gain", 7.0),
        lambda: layer.tags.add(1),
        lambda: layer.steps._modules.update({"0": layer.steps._modules.pop("0")}),
        lambda: setattr(layer.steps[1], "__class__", nn.Sigmoid),
    ):
        change()
        assert_near(fused(x), layer(exact(x)))


def test_the_rank_of_a_squeeze_is_never_stale():
    fused = mps_ops.fuse(lambda x: x * x.squeeze().dim())
    for x in fenced(4, 8), fenced(1, 8):
        assert_near(fused(x), exact(x) * x.squeeze().dim())


def test_a_condition_on_the_cpu():
    check_fused(lambda x, flag: torch.where(flag, x, -x), fenced(5), torch.tensor(True))


@pytest.mark.parametrize(
    "function",
    [lambda x: x.log2().floor().int(), lambda x: x.copysign(x.log()), lambda x: x.sqrt() ** 2 >= x],
)
def test_an_ill_conditioned_expression_passes_its_trial(function):
    check_fused(function, torch.tensor([0.25, 9.0, 25.0], device="mps"))


def test_no_grad_inside():
    def function(x):
        with torch.no_grad():
            scale = x.abs() + 1
        return x * scale

    check_fused(function, fenced(5), launches=2, backward=1)
    assert torch.is_grad_enabled()


def test_bad_arguments_get_stocks_error():
    fused = mps_ops.fuse(lambda x, y: x + y)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"size of tensor a \(3\).*\(4\)"):
            fused(fenced(3), fenced(4))
        assert fused(fenced(3), fenced(3)).shape == (3,)
    with pytest.raises(TypeError, match="not 3"):
        mps_ops.fuse(3)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_other_devices_run_the_original(device):
    fused = mps_ops.fuse(lambda x: x.cumsum(0) if x.is_meta or x.sum() > 0 else x)
    with mps_ops.trace() as trace:
        assert fused(torch.ones(3, device=device)).device.type == device
    assert not trace.launches + trace.fallbacks


def test_torch_func_falls_back(fallbacks_allowed):
    x = fenced(4)
    with mps_ops.trace() as trace:
        _, slope = torch.func.jvp(mps_ops.fuse(lambda x: x * x), (x,), (torch.ones_like(x),))
    assert_near(slope, 2 * exact(x))
    assert trace.fallbacks


def test_names_stay_out_of_the_source():
    def function(x):
        return x * math.inf

    function.__name__ = "*/ #error é"
    (launch,) = check_fused(function, fenced(3))
    assert "#error" not in launch.source


def test_threads_share_a_function():
    fused, results = mps_ops.fuse(lambda x, scale: x.tanh() * scale), {}

    def work(index):
        for size in range(1, 20):
            results[index, size] = fused(torch.ones(size, device="mps"), float(index))

    threads = [threading.Thread(target=work, args=(index,)) for index in range(3)]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    assert len(results) == 3 * 19
    for (index, size), result in results.items():
        assert_near(result, torch.ones(size).double().tanh() * index)


@needs_simulator
@pytest.mark.parametrize("kernel", ["pointwise", "rows", "columns", "gemm"])
def test_a_faulty_generated_kernel_is_set_aside(kernel, untried_kernels, fallbacks_allowed):
    from mps_ops.sim import executor

    function = {
        "pointwise": lambda x: x.sin() > 0,
        "rows": lambda x: x.softmax(-1),
        "columns": lambda x: x.var(0),
        "gemm": lambda x: (x @ x.t()).sin(),
    }[kernel]
    x = fenced(20, 8, scale=0.5)
    only = mps_ops.registry.candidates("matmul", x, x.t())[0]
    name = f"_{only}".replace(" ", "_") if kernel == "gemm" else kernel
    with (
        executor.planted_fault("dispatch", "", kernel=name),
        pytest.warns(RuntimeWarning, match="disabled"),
    ):
        assert_near(mps_ops.fuse(function)(x), function(exact(x)))
