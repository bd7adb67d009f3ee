import pytest
import torch
import torch.nn.functional as F
from fusion_support import assert_near
from support import ACTIVATIONS, exact, fenced, opinfo_samples

import mps_ops

BHWC = 0, 2, 3, 1


def check(ours, stock, *tensors, launches=None, roundings=1):
    tensors = [each.requires_grad_() for each in tensors]
    precise = [exact(each).requires_grad_() for each in tensors]
    with mps_ops.trace() as trace:
        actual = ours(*tensors)
    assert launches in (None, len(trace.launches))
    expected = stock(*precise)
    assert_near(actual, expected)
    seed = fenced(*actual.shape, dtype=actual.dtype)
    wanted = torch.autograd.grad(expected, precise, exact(seed))
    for tensor, got, each in zip(
        tensors, torch.autograd.grad(actual, tensors, seed), wanted, strict=True
    ):
        assert got.dtype == tensor.dtype
        assert_near(got, each, roundings)
    return actual


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "group_norm"])
def test_opinfo_samples(name):
    for sample in opinfo_samples(f"nn.functional.{name}", torch.float32):
        arguments = [sample.input, *sample.args, *sample.kwargs.values()]
        places = [i for i, each in enumerate(arguments) if isinstance(each, torch.Tensor)]

        def call(function, tensors, sample=sample, arguments=arguments, places=places):
            filled = [
                dict(zip(places, tensors, strict=True)).get(i, each)
                for i, each in enumerate(arguments)
            ]
            count = 1 + len(sample.args)
            named = dict(zip(sample.kwargs, filled[count:], strict=True))
            if name == "rms_norm" and len(filled) < 4 and named.get("eps") is None:
                named["eps"] = torch.finfo(torch.float32).eps if function is F.rms_norm else None
            return function(*filled[:count], **named)

        check(
            lambda *tensors: call(getattr(mps_ops.functional, name), tensors),
            lambda *tensors: call(getattr(F, name), tensors),
            *(arguments[i].to("mps") for i in places),
            roundings=2,
        )


@pytest.mark.parametrize(
    ("dtype", "order"), [(torch.bfloat16, None), (torch.float32, BHWC)], ids=["NCHW", "BHWC"]
)
def test_group_norm_with_its_activation(dtype, order, as_if_large):
    x = fenced(2, 12, 5, 8, dtype=dtype, order=order, margin=0)
    result = check(
        lambda x, w, b: mps_ops.functional.group_norm(x, 2, w, b, activation="silu"),
        lambda x, w, b: F.silu(F.group_norm(x, 2, w, b)),
        x,
        fenced(12, dtype=dtype),
        fenced(12, dtype=dtype),
        launches=4 if order else 1,
    )
    assert result.stride() == x.stride()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(activation):
    x = fenced(2, 6, 7)
    expected = ACTIVATIONS[activation](F.group_norm(exact(x), 3))
    assert_near(torch.ops.mps_ops.group_norm(x, 3, activation=activation), expected)


def test_float32_parameters_with_a_bfloat16_input():
    weight, bias = (torch.full((16,), value, device="mps") for value in (1.5, 0.25))
    check(
        lambda x, w, b: mps_ops.functional.layer_norm(x, [16], w, b),
        lambda x, w, b: F.layer_norm(x, [16], w, b),
        fenced(3, 16, dtype=torch.bfloat16),
        weight,
        bias,
        launches=1,
    )


@pytest.mark.parametrize("length", [768, 1001, 20000])
def test_a_constant_row_gives_zeros(length):
    x = torch.tensor([3.3, 1000.1, -100000.1], device="mps")[:, None].repeat(1, length)
    assert not mps_ops.functional.layer_norm(x, [length]).any()
    assert not mps_ops.functional.group_norm(x[:, None], 1).any()


def test_eps_is_never_stale():
    x = fenced(3, 16)
    for eps in 1e-5, 10.0:
        assert_near(
            torch.ops.mps_ops.rms_norm(x, [16], None, eps), F.rms_norm(exact(x), [16], None, eps)
        )


def test_double_backward():
    def penalty(norm, x, weight):
        (slope,) = torch.autograd.grad(norm(x, [7], weight).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (x, weight))

    x, weight = fenced(3, 7).requires_grad_(), fenced(7).requires_grad_()
    expected = penalty(F.layer_norm, exact(x).requires_grad_(), exact(weight).requires_grad_())
    for actual, wanted in zip(
        penalty(mps_ops.functional.layer_norm, x, weight), expected, strict=True
    ):
        assert_near(actual, wanted, 4)


@pytest.mark.parametrize(("device", "order"), [("mps", BHWC), ("cpu", None)])
@pytest.mark.slow
def test_opcheck(device, order):
    x = fenced(2, 4, 3, 4, order=order, margin=0).to(device).requires_grad_()
    weight = fenced(4).to(device).requires_grad_()
    checks = ["test_schema", "test_faketensor", "test_aot_dispatch_dynamic"]
    for name, size in ("layer_norm", [4]), ("rms_norm", [4]), ("group_norm", 2):
        results = torch.library.opcheck(
            getattr(torch.ops.mps_ops, name), (x, size, weight), test_utils=checks
        )
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("name", "arguments"), [("LayerNorm", [4]), ("RMSNorm", [4]), ("GroupNorm", [2, 4])]
)
def test_modules(name, arguments):
    stock, ours = (getattr(space, name)(*arguments).to("mps") for space in (torch.nn, mps_ops.nn))
    assert isinstance(ours, type(stock))
    x = fenced(2, 4, 4)
    with mps_ops.trace() as trace:
        torch.testing.assert_close(ours(x), stock(x))
    assert len(trace.launches) == 1
    with torch.autocast("mps", torch.bfloat16):
        assert ours(x.bfloat16()).dtype == stock(x.bfloat16()).dtype


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: torch.ops.mps_ops.layer_norm(x, [5]), r"\[5\].*\[2, 6\]"),
        (lambda x: torch.ops.mps_ops.layer_norm(x, []), "at least 1-dimensional"),
        (lambda x: torch.ops.mps_ops.rms_norm(x, [6], x), r"weight.*\[2, 6\]"),
        (lambda x: torch.ops.mps_ops.rms_norm(x, [6], x[0].cpu()), "weight is on cpu"),
        (lambda x: torch.ops.mps_ops.rms_norm(x, [6], x[0].half()), "float16"),
        (lambda x: torch.ops.mps_ops.rms_norm(x.int(), [6]), "int32"),
        (lambda x: torch.ops.mps_ops.group_norm(x, 4), r"\[2, 6\].*num_groups=4"),
        (lambda x: torch.ops.mps_ops.group_norm(x, 0), "num_groups=0"),
        (lambda x: torch.ops.mps_ops.group_norm(x, 2, activation="swish"), "'swish'"),
    ],
)
def test_errors_name_the_values(call, words):
    with pytest.raises((RuntimeError, ValueError), match=words):
        call(fenced(2, 6))
