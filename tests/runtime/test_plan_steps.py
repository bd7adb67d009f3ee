"""Plans as steps, run-time ints, and operators that write to their arguments."""

import contextlib
import itertools
import sys

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches, exact, fenced, weights
from toy_decoder import PREFIX_SUM, STORE, STORES, WIDTH, RowKernel, decode, store

import mps_ops
from mps_ops import _C
from mps_ops.codegen.program import Spread
from mps_ops.compiler.ir import matmul
from mps_ops.compiler.scheduling import groups
from mps_ops.frontend.calls import Call, Ref
from mps_ops.ops.operator import OPERATORS
from mps_ops.runtime import dispatch, kernels, private_torch
from mps_ops.runtime.causes import Cause, Declined
from mps_ops.runtime.device import required_device
from mps_ops.runtime.plan import Free, Plan, Unsupported
from mps_ops.runtime.planned_call import PlannedCall
from mps_ops.runtime.runtime_values import Patch, RuntimeInt
from mps_ops.runtime.self_tests import run_on_blanks
from mps_ops.runtime.tensor_meta import TensorMeta

_numbers = itertools.count()


def misses():
    return _C.plan_cache_statistics()["misses"]


def codes_for(*shape, dtype=torch.uint8):
    return torch.randint(200, (*shape, WIDTH)).to(dtype).to("mps")


def empty_cache(rows=4):
    return torch.zeros(rows, WIDTH, device="mps")


@contextlib.contextmanager
def python_calls():
    """Yields the names of the Python functions that the block enters."""
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        yield names
    finally:
        sys.setprofile(None)
        del names[-2:]  # contextlib's __exit__, and this generator


def operator_for(planner):
    op = dispatch.define(f"_toy_plan{next(_numbers)}(Tensor x, int row) -> Tensor[]")
    dispatch.implement(op, planner, label="toy", runtime_ints=["row"])
    return op


@pytest.mark.parametrize("dtype", STORES, ids=str)
@torch.inference_mode()
def test_a_decoder_runs_64_positions_on_one_plan_with_no_python(dtype):
    tokens, cache = codes_for(64, dtype=dtype), empty_cache(64)
    rows, call = list(tokens), private_torch.bare_call(decode)
    with mps_ops.trace() as trace:
        results = [call(0, rows[0], cache)]
    assert [launch.kernel for launch in trace.launches] == [STORES[dtype].name, PREFIX_SUM.name]
    before = misses()
    with python_calls() as entered:
        for position in range(1, 64):
            results.append(call(position, rows[position], cache))
    assert (entered, misses()) == ([], before)
    assert torch.equal(torch.stack(results).cpu(), tokens.cpu().float().cumsum(0))


@torch.no_grad()
def test_a_graph_is_one_plan():
    function = lambda x, w: F.linear(F.linear(x * 2, w[1:]), w[:8])  # noqa: E731
    x, w, fused = fenced(3, 8), weights(9, 8), mps_ops.fuse(function)
    with mps_ops.trace() as trace:
        fused(x, w)
    _C.clear_plan_cache()
    before = misses()
    assert_matches(fused(x, w), function(exact(x), exact(w)))
    assert (len(trace.launches), misses() - before) == (3, 1)


@torch.no_grad()
def test_a_group_on_aten_does_not_cut_the_plan(products_on_stock, monkeypatch):
    def decline(*args, **kwargs):
        raise Unsupported("it is slower", Cause.MEASURED_FASTER)

    monkeypatch.setattr(matmul, "plan_gemm", decline)
    function = lambda x, w: F.linear(x * 2, w[1:]).sum(-1)  # noqa: E731
    x, w, fused = fenced(3, 8), weights(9, 8), mps_ops.fuse(function)
    fused(x, w)
    _C.clear_plan_cache()
    before = misses()
    with mps_ops.trace() as trace:
        assert_matches(fused(x, w), function(exact(x), exact(w)))
    assert (len(trace.launches), misses() - before) == (2, 1)
    assert [(call.op, call.cause) for call in trace.fallbacks] == [
        ("linear", Cause.MEASURED_FASTER)
    ]
    monkeypatch.setenv("MPS_OPS_STRICT", "1")
    with pytest.raises(RuntimeError, match=r"MPS_OPS_STRICT forbids.*it is slower"):
        fused(x, w)


def test_any_slot_may_be_a_result():
    def planner(plan, x, row):
        tail = plan.view(x, (2, WIDTH), x.strides, WIDTH)
        out = plan.allocate((WIDTH,), x.dtype)
        PREFIX_SUM.launch(plan, tail, out, plan.bounded(row, 0, 1, "row"))
        return [out, x, tail, out]

    x = torch.randn(4, WIDTH, device="mps")[1:]
    out, same, tail, again = operator_for(planner)(x, 1)
    assert same is x
    assert again is out
    assert torch.equal(tail, x[1:])
    assert torch.equal(out, x[1] + x[2])


def test_scratch_is_freed_after_its_last_use():
    def planner(plan, x):
        row = plan.bounded(0, 0, 0, "row")
        for _ in range(3):
            source, x = x, plan.allocate((WIDTH,), x.dtype)
            PREFIX_SUM.launch(plan, source, x, row)
        return [x]

    call = PlannedCall(planner, torch.ones(WIDTH))
    steps = call.plan.steps_with_frees(call.results)
    kinds = [step if isinstance(step, Free) else type(step).__name__ for step in steps]
    assert kinds == [*["Allocate", "Launch"] * 2, Free(1), "Allocate", "Launch", Free(2)]


def test_the_executor_releases_a_freed_tensor(fallbacks_allowed):
    storages, alive = [], []

    def step(x):
        alive.append([not storage.expired() for storage in storages])
        result = x + 1
        storages.append(torch.multiprocessing.reductions.StorageWeakRef(result.untyped_storage()))
        return result

    add_one = dispatch.define_fallback("_toy_add_one(Tensor x) -> Tensor", step)

    def planner(plan, x, row):
        for _ in range(3):
            source, x = x, plan.new_tensor(x.shape, x.dtype)
            plan.call_aten(add_one, [source], [x], Declined("no kernel"))
        return [x]

    assert operator_for(planner)(torch.zeros(2, device="mps"), 0)[0].tolist() == [3, 3]
    assert alive == [[], [True], [False, True]]


@pytest.mark.parametrize("columns", [WIDTH, WIDTH + 1])
def test_a_step_calls_aten_itself_and_its_result_is_checked(columns, fallbacks_allowed):
    def planner(plan, x, row):
        out = plan.new_tensor((columns,), x.dtype)
        arguments = x, 0, plan.bounded(row, 0, 3, "row")
        plan.call_aten(torch.ops.aten.select_copy.int, arguments, [out], Declined("no kernel"))
        return [out]

    op, x = operator_for(planner), torch.randn(4, WIDTH, device="mps")
    if columns == WIDTH:
        assert all(torch.equal(op(x, row)[0], x[row]) for row in range(4))
    else:
        with pytest.raises(RuntimeError, match="result 0 of aten::select_copy does not have the"):
            op(x, 0)


@pytest.mark.parametrize("device", ["mps", "cpu"])
@pytest.mark.parametrize("position", [-1, 4, 2**32])
def test_a_position_out_of_bounds_is_refused_before_any_write(position, device):
    cache = empty_cache().to(device)
    with pytest.raises(
        RuntimeError, match=f"decode: position must be from 0 to 3, but is {position}"
    ):
        decode(position, codes_for().to(device), cache)
    assert not cache.any()


def test_a_patch_must_fit_its_parameters_and_32_bits():
    def launch(patch):
        plan = Plan(required_device(), 0)
        plan.launch(PREFIX_SUM, [], bytes(4), groups=(1, 1, 1), group_size=32, patches=[patch])

    row = RuntimeInt(0, 0, 2**26, "row")
    with pytest.raises(ValueError, match="outside the 4 bytes"):
        launch(Patch(row, 1))
    with pytest.raises(Unsupported, match="row could give an index"):
        launch(Patch(row, 0, scale=32))


@pytest.mark.parametrize("pitch", [8, 3])
def test_a_generated_programs_access_moves_with_a_runtime_int(pitch, monkeypatch):
    plan_loop, calls = groups.plan_loop, []
    monkeypatch.setattr(groups, "plan_loop", lambda *args: calls.append(args) or plan_loop(*args))
    mps_ops.fuse(lambda x: x * 2)(fenced(8))
    _, loop, binding = calls[0]
    assert binding.program.accesses[0].spread is Spread.FULL

    def planner(plan, x, row):
        out, (load, *others) = plan.allocate((8,), x.dtype), binding.addresses
        load = load._replace(start=4, moves_with=plan.bounded(row, 0, 3, "row"), pitch=pitch)
        plan_loop(plan, loop, binding._replace(buffers=[x, out], addresses=[load, *others]))
        return [out]

    op, x = operator_for(planner), torch.randn(36, device="mps")
    for row in range(4):
        assert torch.equal(op(x, row)[0], x[4 + row * pitch :][:8] * 2)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("device", ["mps", "cpu"])
def test_a_call_without_results_writes_and_counts_a_version(mode, device):
    codes, cache = codes_for().to(device), empty_cache().to(device)
    version = cache._version
    with mode():
        assert store(2, codes, cache) is None
    assert torch.equal(cache.sum(0), cache[2])
    assert torch.equal(cache[2], codes.float())
    assert cache._version == version + 1


def test_autocast_does_not_convert_a_tensor_that_is_written():
    codes, cache = codes_for(), empty_cache()
    with torch.autocast("mps", torch.float16):
        store(1, codes, cache)
    assert torch.equal(cache[1], codes.float())


def test_a_dtype_without_a_kernel_goes_to_the_reference(fallbacks_allowed):
    codes, cache = codes_for(dtype=torch.int16), empty_cache()
    with mps_ops.trace() as trace:
        for position in 1, 2:
            store(position, codes, cache)
    assert {call.reason for call in trace.fallbacks} == {
        "we have no kernel for codes in torch.int16"
    }
    assert torch.equal(cache[1:3], codes.float().expand(2, -1))
    with pytest.raises(RuntimeError, match="from 0 to 3, but is -1"):
        store(-1, codes, cache)


def test_a_write_that_may_overlap_is_no_work_for_a_kernel():
    memory = empty_cache(6)
    cache, as_codes = memory[1:5], memory.view(torch.uint8)
    for row in 0, 5:
        store(0, as_codes[row, -WIDTH:] if row == 0 else as_codes[row, :WIDTH], cache)
    for row in 1, 4:
        with pytest.raises(RuntimeError, match="overlaps another argument"):
            store(0, as_codes[row, :WIDTH], cache)
    with pytest.raises(RuntimeError, match="elements may share memory"):
        store(0, codes_for(), memory[:1].expand(4, -1))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32, torch.int64], ids=str)
def test_the_key_tells_alignment_in_bytes(dtype):
    seen = []
    op = operator_for(lambda plan, x, row: seen.append(x.alignment_bytes) or [])
    memory = torch.zeros(64, dtype=dtype, device="mps")
    views = [memory[offset // dtype.itemsize :][:2] for offset in (8, 16, 32)]
    for view in views:
        op(view, 0)
    assert seen == [TensorMeta.of(view).alignment_bytes for view in views] == [8, 16, 32]


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        (STORE.replace("start + ", ""), "values are off"),
        (f"{STORE} source[column] = 255;", "it wrote to its input 0"),
    ],
)
def test_a_self_test_checks_every_input(body, fault, untried_kernels):
    assert fault in kernels.run_self_test(RowKernel("faulty", "uchar", body))


def test_a_planned_call_runs_with_its_own_ints():
    codes, cache = codes_for(), torch.ones(4, WIDTH)
    call = PlannedCall(OPERATORS["_toy_decode"].plan, 2, codes, cache, can_use=kernels.is_usable)
    assert torch.equal(run_on_blanks(call, kernels.handle_of)[0], codes.cpu() + 2.0)


def test_the_schema_says_which_calls_write():
    def writes(function):
        return Call(function, (), {}, Ref(0)).may_change_tensors

    aten = torch.ops.aten
    assert all(map(writes, [store, torch.ops.mps_ops._toy_store, aten.add_.Tensor]))
    assert not any(map(writes, [torch.ops.mps_ops.linear, aten.add.Tensor, torch.sort]))


def test_a_compiled_graph_keeps_a_write_in_its_place(fallbacks_allowed):
    def step(codes, cache):
        before = cache * 2
        store(1, codes, cache)
        return before + cache

    codes = codes_for()
    expected = step(codes.cpu(), empty_cache().cpu())
    assert torch.equal(mps_ops.fuse(step)(codes, empty_cache()).cpu(), expected)
