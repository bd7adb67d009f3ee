"""A converted module, and a fused function, never differ from eager code in silence."""

import contextvars
import copy
import enum
import functools
import gc
import logging
import os
import random
import threading
import time
import types
import typing
import weakref

import numpy
import pytest
import torch
import torch.nn.functional as F
from fusion_support import assert_near
from support import exact, fenced
from torch import nn

import mps_ops
from mps_ops.frontend import recordings as fused_calls

GAIN = 2.0
VARIABLE = contextvars.ContextVar("gain", default=2.0)
LOCAL = threading.local()


def global_gain():
    return GAIN


@functools.cache
def cached_gain():
    return GAIN


class Config:
    gain = 2.0

    @property
    def twice(self):
        return 2 * self.gain

    @classmethod
    def of_class(cls):
        return cls.gain


class Derived(Config):
    @property
    def twice(self):
        return super().twice + 0


class Redirecting:
    def __getattr__(self, name):
        return os.environ.get(name, "2") == "2"


class Settings(dict):
    __getattr__ = dict.__getitem__


class Pair(typing.NamedTuple):
    gain: float

    def twice(self):
        return 2 * self.gain


class Mode(enum.Enum):
    LOW = 2.0
    HIGH = 5.0


class Block(nn.Module):
    """Its forward is `body(self, x)`."""

    def __init__(self, body):
        super().__init__()
        self.body = body
        self.config, self.derived, self.mode = Config(), Derived(), Mode.LOW
        self.deep = functools.reduce(lambda inner, _: types.SimpleNamespace(a=inner), range(7), 2.0)
        self.table, self.array, self.sign = list(range(300)), numpy.array([2.0]), 0.0
        self.first = self.second = Config()
        self.settings, self.pair = Settings(gain=2.0), Pair(2.0)

    def forward(self, x):
        return self.body(self, x)


@pytest.fixture(params=["convert", "fuse"])
def transform(request, fallbacks_allowed):
    return getattr(mps_ops, request.param)


@pytest.fixture
def traces(monkeypatch):
    made, record = [], fused_calls.record
    monkeypatch.setattr(fused_calls, "record", lambda *args: made.append(1) or record(*args))
    return made


def launches_if_eager(model, x):
    """Holds the model to its own forward, and counts our launches."""
    with mps_ops.trace() as trace:
        actual = model(x)
    assert_near(actual, Block.forward(model, exact(x)))
    return len(trace.launches)


def set_global(block, patch):
    patch.setitem(globals(), "GAIN", 5.0)
    cached_gain.cache_clear()


def set_class(block, patch):
    patch.setattr(Config, "gain", 5.0)


def imported_gain(block):
    from test_purity import GAIN

    return GAIN


GUARDED = {
    "class attribute": (lambda m: m.config.gain, set_class),
    "shadowed class attribute": (
        lambda m: m.config.gain,
        lambda m, _: vars(m.config).update(gain=5),
    ),
    "property": (lambda m: m.config.twice, set_class),
    "super": (lambda m: m.derived.twice, set_class),
    "class method": (lambda m: m.derived.of_class(), set_class),
    "global of a helper": (lambda m: global_gain(), set_global),
    "cached helper": (lambda m: cached_gain(), set_global),
    "import": (imported_gain, set_global),
    "helper's code": (
        lambda m: global_gain(),
        lambda m, patch: patch.setattr(global_gain, "__code__", (lambda: 5.0).__code__),
    ),
    "seven deep": (
        lambda m: m.deep.a.a.a.a.a.a.a,
        lambda m, _: vars(m.deep.a.a.a.a.a.a).update(a=5),
    ),
    "dict subclass": (lambda m: m.settings.gain, lambda m, _: m.settings.update(gain=5)),
    "named tuple": (lambda m: m.pair.twice(), lambda m, _: setattr(m, "pair", Pair(5.0))),
    "union": (
        lambda m: 2 + isinstance(m.config, int | Derived),
        lambda m, _: setattr(m, "config", Derived()),
    ),
    "long list": (lambda m: m.table[299], lambda m, _: m.table.insert(0, 0)),
    "absent attribute": (lambda m: getattr(m, "gain", 2), lambda m, _: setattr(m, "gain", 5)),
    "enum": (lambda m: 2 if m.mode is Mode.LOW else 5, lambda m, _: setattr(m, "mode", Mode.HIGH)),
    "equal value": (lambda m: len(str(m.sign)), lambda m, _: setattr(m, "sign", -0.0)),
    "parting": (lambda m: 2 + (m.first is m.second), lambda m, _: setattr(m, "first", Config())),
    "joining": (lambda m: 2 + (m.first is m.config), lambda m, _: setattr(m, "first", m.config)),
    "type": (
        lambda m: 2 + isinstance(m.config, Derived) + (type(m.config) is Config) * 2,
        lambda m, _: setattr(m, "config", Derived()),
    ),
    "library function": (
        lambda m: numpy.sqrt(4.0),
        lambda m, patch: patch.setattr(numpy, "sqrt", numpy.square),
    ),
}


@pytest.mark.parametrize("case", GUARDED)
def test_what_is_guarded_stays_fused_and_is_never_stale(case, transform, monkeypatch, traces):
    read, change = GUARDED[case]
    cached_gain.cache_clear()
    model, x = transform(Block(lambda self, x: x * read(self))), fenced(5)
    before = model(x)
    assert launches_if_eager(model, x) == 1
    change(model, monkeypatch)
    assert launches_if_eager(model, x) == 1
    assert not torch.equal(model(x), before)
    assert len(traces) == 2


UNSAFE = {
    "context variable": (lambda m: VARIABLE.get(), lambda m, _: VARIABLE.set(5.0)),
    "environment": (
        lambda m: float(os.environ.get("GAIN", 2)),
        lambda m, patch: patch.setenv("GAIN", "5"),
    ),
    "__getattr__": (lambda m: 2 + m.other.GAIN, lambda m, patch: patch.setenv("GAIN", "5")),
    "array": (lambda m: float(m.array[0]), lambda m, _: m.array.fill(5)),
    "thread-local": (
        lambda m: getattr(LOCAL, "gain", 2),
        lambda m, patch: patch.setattr(LOCAL, "gain", 5, raising=False),
    ),
    "clock": (lambda m: 2 + (time.time() < 1), lambda m, patch: patch.setattr(time, "time", int)),
}


@pytest.mark.parametrize("case", UNSAFE)
def test_what_cannot_be_guarded_runs_as_it_is(case, transform, monkeypatch):
    read, change = UNSAFE[case]
    model, x = transform(Block(lambda self, x: x * read(self))), fenced(5)
    model.other = Redirecting()

    def check():
        before = model(x)
        change(model, monkeypatch)
        launches_if_eager(model, x)
        assert not torch.equal(model(x), before)

    with mps_ops.trace() as trace:
        contextvars.copy_context().run(check)
    assert bool(trace.fallbacks) == (transform is mps_ops.fuse)


DRAWS = {
    "distribution": lambda: torch.distributions.Beta(2.0, 2.0).sample(),
    "fresh generator": lambda: numpy.random.default_rng().random(),
    "system": lambda: random.SystemRandom().random(),
    "private operator": lambda: torch._sample_dirichlet(torch.ones(2))[0],
    "in place": lambda: torch.empty(()).uniform_(),
    "item": lambda: torch.rand(()).item(),
}


@pytest.mark.parametrize("case", DRAWS)
def test_every_call_draws_afresh(case, transform):
    draw = DRAWS[case]
    model, x = transform(Block(lambda self, x: x * draw())), torch.ones(5, device="mps")
    assert len({float(model(x)[0]) for _ in range(4)}) == 4


def test_every_call_of_a_converted_module_has_its_effects(capsys, traces):
    def append(self, x):
        self.history.append(x.shape[0])
        return x * 2

    def show(self, x):
        print(x.mean())
        return x * 2

    appending, showing = mps_ops.convert(Block(append)), mps_ops.convert(Block(show))
    appending.history, x = [], torch.ones(5, device="mps")
    for _ in range(300):
        appending(x)
    assert appending.history == [5] * 300
    assert len(traces) < 10
    showing(x), showing(x)
    assert capsys.readouterr().out == f"{x.mean()}\n".replace("1.0", repr(x.mean())) * 2


def test_a_fused_functions_effects_happen_once_for_each_trace(capsys, caplog):
    count, stats, logger = 0, types.SimpleNamespace(calls=0), logging.getLogger("test")

    @mps_ops.fuse
    def function(x):
        nonlocal count
        count += 1
        stats.calls += 1
        print("traced", x.dim())
        logger.warning("rank %d", x.dim())
        return x * 2

    for shape in [(5,), (3, 5)] * 3:
        function(fenced(*shape))
    assert (count, stats.calls, caplog.messages) == (2, 2, ["rank 1", "rank 2"])
    assert capsys.readouterr().out == "traced 1\ntraced 2\n"


@pytest.mark.parametrize(
    "gain",
    [
        lambda steps, log: steps[0],
        lambda steps, log: 2 if steps[0] <= 3 else 5,
        lambda steps, log: 2 if len(log) <= 3 else 5,
    ],
)
def test_a_counter_that_the_result_follows_goes_on_counting(gain):
    steps, log = [0], []

    @mps_ops.fuse
    def function(x):
        steps[0] += 1
        log.append(1)
        return x * gain(steps, log)

    x = fenced(5)
    for step in range(1, 6):
        assert_near(function(x), exact(x) * gain([step], [1] * step))


def test_a_class_attribute_is_written_to_the_users_class():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            type(self).calls += 1
            return x * 2

    mps_ops.convert(Counting())(fenced(5))
    assert Counting.calls == 1


def test_a_container_that_passes_through_is_the_same_one(transform):
    model, extras = transform(Block(lambda self, pair: (pair[0] * 2, pair[1], self.table))), {}
    _, same, table = model((fenced(5), extras))
    assert same is extras
    assert table is model.table
    own = transform(Block(lambda self, x: (x * 2, self.table)))
    assert own(fenced(5))[1] is own.table


def test_arguments_may_choose_among_many_states(traces):
    calls = []

    @functools.cache
    def gain(size):
        calls.append(size)
        return float(size)

    fused = mps_ops.fuse(lambda x: x * gain(len(x)))
    for size in [*range(2, 14)] * 2:
        assert_near(fused(x := fenced(size)), exact(x) * size)
    assert len(traces) == 12
    gain.cache_clear()
    fused(fenced(5))
    assert calls[12:] == [5]  # no other size's guard has run


def test_a_fallback_does_not_repeat_the_effects_before_it(fallbacks_allowed, capsys):
    calls = []

    @mps_ops.fuse
    def function(x):
        calls.append(1)
        print("called")
        return x * random.random()

    function(fenced(5))
    assert (calls, capsys.readouterr().out) == ([1], "called\n")


def test_a_fused_function_may_fill_a_cache_of_its_own():
    tables = {}

    @mps_ops.fuse
    def function(x):
        if len(x) not in tables:
            tables[len(x)] = torch.arange(len(x), device=x.device).float()
        return x * tables[len(x)]

    x = fenced(5)
    assert_near(function(x), exact(x) * torch.arange(5))
    tables[5] = tables[5] + 1
    assert_near(function(x), exact(x) * torch.arange(1, 6))


def catching(self, x):
    try:
        return x * 2 if x.sum() > 0 else x * 3
    except Exception:
        return x * 4


def catching_all(self, x):
    try:
        return x * VARIABLE.get()
    except BaseException:
        return x * 4


def matching(self, x):
    match self.config:
        case Config():
            return x * 2
    return x * 4


def formatting(self, x):
    return x * len(f"{x.sum():.3f}")


@pytest.mark.parametrize("body", [catching, catching_all, matching])
def test_no_branch_is_taken_because_of_the_trace(body, transform):
    model = transform(Block(body))
    for sign in 1, -1:
        launches_if_eager(model, torch.full((5,), float(sign), device="mps"))


def test_a_tensors_text_is_real():
    launches_if_eager(mps_ops.convert(Block(formatting)), fenced(5))


def test_a_tensors_own_attributes(transform, monkeypatch):
    def tagging(self, x):
        y = x * 2
        y.scale = 7.0
        return y

    reading, x = transform(Block(lambda self, x: x * getattr(x, "scale", 2.0))), fenced(5)
    assert_near(reading(x), exact(x) * 2)
    x.scale = 3.0
    assert_near(reading(x), exact(x) * 3)
    assert transform(Block(tagging))(x).scale == 7.0

    monkeypatch.setattr(torch.Tensor, "scaled", lambda x: x * global_gain(), raising=False)
    patched = transform(Block(lambda self, x: x.scaled()))
    patched(x)
    monkeypatch.setitem(globals(), "GAIN", 5.0)
    launches_if_eager(patched, x)


def test_identities_and_types_are_eagers():
    def function(x, weight, scale):
        facts = (
            x.float() is x,
            x.contiguous() is x,
            F.dropout(x, training=False) is x,
            type(scale) is float,
            type(x) is torch.Tensor,
            isinstance(weight, nn.Parameter),
            callable(x),
        )
        return x * scale, facts, x.shape

    fused, weight = mps_ops.fuse(function), nn.Parameter(fenced(5))
    for x in fenced(5, margin=0), fenced(5, 2)[:, 0]:
        for other in weight, weight.detach().requires_grad_():
            _, facts, shape = fused(x, other, 2.0)
            assert (facts, type(shape)) == (function(x, other, 2.0)[1], torch.Size)


@pytest.mark.parametrize("holder", [list, tuple, lambda items: dict(enumerate(items))])
def test_an_equal_tensor_is_another_tensor(holder, transform):
    model, x = transform(Block(lambda self, x: x * self.gates[0])), fenced(5)
    gates = [torch.tensor(2.0, device="mps", requires_grad=True) for _ in range(2)]
    for gate in gates:
        model.gates = holder([gate])
        model(x).sum().backward()
    for gate in gates:
        assert_near(gate.grad, exact(x).sum())


@pytest.mark.parametrize("fails", [False, True])
def test_a_trace_undoes_nothing_of_another_threads(fails, transform, monkeypatch):
    shared, draws = {"gain": 2.0}, []

    def meddle():
        shared["other"] = 1
        draws.append((random.random(), numpy.random.random()))

    @functools.cache
    def let_it_run():
        thread = threading.Thread(target=meddle)
        thread.start()
        thread.join()
        return 1

    def body(self, x):
        y = x * shared["gain"] * let_it_run()
        return y * VARIABLE.get() if fails else y

    launches_if_eager(transform(Block(body)), fenced(5))
    ((first, second),) = draws
    assert shared == {"gain": 2.0, "other": 1}
    assert random.random() != first
    assert numpy.random.random() != second


def test_a_torch_function_mode_sees_every_call(transform):
    class Negating(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, kinds, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return -result if function is torch.tanh else result

    model, x = transform(Block(lambda self, x: torch.tanh(x))), fenced(5)
    model(x)
    with Negating():
        negated = model(x)
    assert_near(negated, -exact(x).tanh())


def test_the_default_device_is_part_of_a_trace():
    fused, x = mps_ops.fuse(lambda x: (x * 2, torch.ones(2))), fenced(5)
    with torch.device("mps"):
        assert fused(x)[1].is_mps
    assert fused(x)[1].is_cpu


class Gated(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.linear, self.gain = nn.Linear(8, 8), gain

    def forward(self, x):
        return self.linear(x).tanh() * self.gain


class FusedGated(Gated):
    forward = mps_ops.fuse(Gated.forward)


@pytest.mark.parametrize(
    "build", [lambda: mps_ops.convert(Gated()), lambda: mps_ops.fuse(Gated()), FusedGated]
)
@pytest.mark.parametrize("hooked", [False, True])
def test_del_frees_a_model_at_once(build, hooked, fallbacks_allowed):
    model, x = build().to("mps"), fenced(5, 8)
    if hooked:
        model.linear.register_forward_hook(lambda *_: None)
    gc.disable()
    try:
        y = model(x)
        held = [weakref.ref(each) for each in (model, model.linear.weight, x, y)]
        del model, x, y
        assert [ref() for ref in held] == [None] * 4
    finally:
        gc.enable()


def test_a_parametrized_layer_is_freed():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8).to("mps"))
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("MPS_OPS_STRICT", "0")
        mps_ops.fuse(nn.Sequential(layer))(fenced(5, 8))
    bias = weakref.ref(layer.bias)
    del layer
    gc.collect()
    assert bias() is None


def test_a_fused_method_traces_once_for_each_instance(traces):
    layers, x = [FusedGated(float(gain)).to("mps") for gain in range(12)], fenced(5, 8)
    with torch.no_grad():
        for layer in layers * 2:
            assert_near(layer(x), Gated.forward(copy.deepcopy(layer).cpu().double(), exact(x)))
    assert len(traces) == 12


def test_a_lazy_layer_is_fused_once_it_has_its_weights():
    fused, x = mps_ops.fuse(nn.LazyLinear(8, device="mps")), fenced(5, 8)
    with torch.no_grad(), mps_ops.trace() as trace:
        for _ in range(2):
            assert_near(fused(x), F.linear(*map(exact, (x, fused.weight, fused.bias))))
    assert len(trace.launches) == 2


def test_a_lazy_layer_inside_is_fused_from_the_second_call(fallbacks_allowed):
    fused = mps_ops.fuse(nn.Sequential(nn.LazyLinear(8, device="mps"), nn.Tanh()))
    x = fenced(5, 8)
    with torch.no_grad(), mps_ops.trace() as trace:
        assert_near(fused(x), exact(fused(x)))
    assert (len(trace.fallbacks), len(trace.launches)) == (1, 1)
