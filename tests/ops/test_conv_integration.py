"""Convolutions among the rest of PyTorch, and in whole models."""

import copy
import pickle

import numpy
import pytest
import torch
import torch.nn.functional as F
from conv_support import BCHW, BHWC, image, kernel
from support import assert_matches, exact, fenced
from torch import nn

import mps_ops
from mps_ops import functional

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.mark.parametrize("layouts", [(BHWC, BHWC), (BCHW, BCHW), (BCHW, BHWC)], ids="-".join)
@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_opcheck(name, layouts):
    x, w = image(2, 8, 5, 6, layout=layouts[0], margin=0), kernel(8, 8, 3, 3, layout=layouts[1])
    # Its autograd test takes no mps tensors, so that one runs on the CPU.
    on_both = ("test_schema", "test_faketensor")
    for device, test in ("mps", "test_aot_dispatch_dynamic"), ("cpu", "test_autograd_registration"):
        args = [each.to(device).clone().requires_grad_() for each in (x, w, fenced(8))]
        op = getattr(torch.ops.mps_ops, name)
        results = torch.library.opcheck(op, (*args, [2, 1]), test_utils=(*on_both, test))
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("conv2d", [(2, 4, 6, 5), (2, 2, 2, 3)], {"stride": 2, "padding": 1, "groups": 2}),
        ("conv2d", [(2, 4, 5), (3, 2, 2, 4)], {"padding": "same", "activation": "gelu"}),
        ("conv1d", [(2, 2, 7), (3, 2, 2)], {"stride": 3, "activation": "tanh"}),
        ("conv_transpose2d", [(1, 2, 3, 3), (2, 3, 2, 2)], {"dilation": 3, "output_padding": 2}),
    ],
)
def test_two_derivatives(name, shapes, options):
    """The formulas on the CPU in float64; and then the same on our kernels."""

    def function(x, w):
        return getattr(functional, name)(x, w, **options)

    def second_derivatives(*operands):
        first = torch.autograd.grad(
            function(*operands).square().mean(), operands, create_graph=True
        )
        return torch.autograd.grad(sum(each.square().sum() for each in first), operands)

    on_mps = [fenced(*shape, scale=0.5).requires_grad_() for shape in shapes]
    precise = [exact(each).requires_grad_() for each in on_mps]
    assert torch.autograd.gradcheck(function, precise, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, precise, fast_mode=True)
    for got, goal in zip(second_derivatives(*on_mps), second_derivatives(*precise), strict=True):
        assert_matches(got, goal)


@pytest.mark.parametrize("device", ["mps", "cpu"])
@pytest.mark.parametrize(
    ("name", "x", "w"),
    [
        ("conv1d", (2, 8, 5), (8, 8, 3)),
        ("conv2d", (8, 5, 5), (8, 8, 3, 3)),
        ("linear", (2, 3, 8), (8, 8)),
    ],
)
def test_an_output_may_be_changed_in_place(name, x, w, device):
    x, w = torch.randn(x, device=device), torch.randn(w, device=device, requires_grad=True)
    getattr(functional, name)(x, w, w.new_ones(8)).relu_().sum().backward()
    assert w.grad.any()


@pytest.mark.parametrize("device", ["mps", "cpu"])
@pytest.mark.parametrize("activation", ["none", "relu"])
def test_a_residuals_gradient_is_no_alias_of_the_upstream_one(activation, device):
    x, w, upstream = (torch.ones(each, 8, 1, 1, device=device) for each in (1, 8, 1))
    residual = torch.ones_like(x, requires_grad=True)
    for _ in range(3):
        functional.conv2d(x, w, residual=residual, activation=activation).backward(upstream)
    assert residual.grad.unique().tolist() == [3]
    assert upstream.unique().tolist() == [1]


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_numpy_integers_and_short_tuples(name):
    x, w = torch.randn(1, 2, 5, 5), torch.randn(2, 2, 2, 2)
    ours = getattr(functional, name)(x, w, stride=numpy.int64(2), padding=(1,))
    assert torch.equal(ours, getattr(F, name)(x, w, stride=2, padding=1))


def test_autocast():
    x, w = image(2, 16, 9, 7), kernel(24, 16, 3, 3).requires_grad_()
    with torch.autocast("mps", torch.float16):
        out = functional.conv2d(x, w)
    assert out.dtype == torch.float16
    assert_matches(out, F.conv2d(exact(x.half()), exact(w.half())))
    out.sum().backward()
    assert w.grad.dtype == torch.float32


def test_torch_func_is_a_traced_fallback(fallbacks_allowed):
    x, w = image(3, 8, 5, 5), kernel(8, 8, 3, 3)
    with mps_ops.trace() as trace:
        mapped = torch.vmap(lambda each: functional.conv2d(each, w))(x)
        _, tangent = torch.func.jvp(lambda each: functional.conv2d(each, w), (x,), (x,))
    for result in mapped, tangent:
        assert_matches(result, F.conv2d(exact(x), exact(w)))
    assert [each.op for each in trace.fallbacks] == ["conv2d"] * 2


def small_model():
    return nn.Sequential(
        nn.Conv2d(8, 8, 3, stride=2, padding=1),
        nn.Tanh(),
        nn.Conv2d(8, 8, 2, padding="same"),
        nn.ConvTranspose2d(8, 8, 3, stride=2),
        nn.Flatten(2),
        nn.Conv1d(8, 8, 2, padding="same"),
    )


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile_keeps_our_kernels_in_one_graph(backend):
    torch.compiler.reset()
    stock = small_model().double()
    model = mps_ops.convert(copy.deepcopy(stock).float().to("mps"), channels_last=True)
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for size, stance in (10, "default"), (13, "fail_on_recompile"):
        x = image(2, 8, size, size + 5, margin=0).requires_grad_()
        precise = exact(x).requires_grad_()
        with mps_ops.trace() as trace, torch.compiler.set_stance(stance):
            out = compiled(x)
            (grad,) = torch.autograd.grad(out.sum(), x)
        expected = stock(precise)
        assert_matches(out, expected.detach())
        assert_matches(grad, torch.autograd.grad(expected.sum(), precise)[0])
        assert sum(each.kernel.startswith("conv_") for each in trace.launches) >= 8


def test_symbolic_tracing():
    stock, x = small_model(), torch.randn(2, 8, 6, 6)
    traced = torch.fx.symbolic_trace(mps_ops.convert(copy.deepcopy(stock)))
    torch.testing.assert_close(traced(x), stock(x))


def test_a_patch_of_conv_forward_holds_before_or_after_conversion():
    early, late = nn.Conv2d(1, 1, 1), mps_ops.nn.Conv2d(1, 1, 1)
    early._conv_forward = late._conv_forward = lambda input, weight, bias: "patched"
    assert type(mps_ops.convert(early)) is nn.Conv2d
    assert late(None) == "patched"


def test_tied_and_renamed_weights_are_saved_contiguous_too():
    model = nn.Sequential(*(nn.Conv2d(4, 4, 3) for _ in range(3)))
    model[1].weight = model[0].weight
    mps_ops.convert(model, channels_last=True)
    nn.utils.parametrizations.weight_norm(model[2])
    assert all(map(torch.Tensor.is_contiguous, model.state_dict().values()))
    assert not model[1].weight.is_contiguous()


def test_an_exported_program_holds_public_names_only():
    model, x = mps_ops.convert(small_model().to("mps")), image(2, 8, 6, 6, margin=0)
    exported = torch.export.export(model, (x,))
    ours = [str(each.target) for each in exported.graph.nodes if "mps_ops" in str(each.target)]
    assert set(ours) == {"mps_ops.conv2d.default", "mps_ops.conv_transpose2d.default"}
    assert_matches(exported.module()(x), exact(model(x)))


@pytest.mark.parametrize("padding", [(2, 1), "same"])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_every_padding_mode(mode, padding):
    one_axis = padding if padding == "same" else padding[0]
    for layer, x in (
        (nn.Conv2d(8, 8, (2, 3), padding=padding, padding_mode=mode), image(2, 8, 5, 6)),
        (nn.Conv1d(8, 8, 4, padding=one_axis, padding_mode=mode), fenced(8, 7)),
    ):
        expected = copy.deepcopy(layer).double()(exact(x))
        with mps_ops.trace() as trace:
            assert_matches(mps_ops.convert(layer.to("mps"))(x), expected.detach())
        assert trace.launches[-1].kernel.startswith("conv_forward")


def test_a_transposed_layer_takes_an_output_size():
    layer, x = mps_ops.nn.ConvTranspose2d(8, 8, 3, stride=2, device="mps"), image(1, 8, 3, 3)
    expected = F.conv_transpose2d(*map(exact, (x, *layer.parameters())), 2, output_padding=(1, 0))
    assert_matches(layer(x, output_size=(8, 7)), expected)


@pytest.mark.parametrize("device", ["mps", "cpu", "meta"])
def test_channels_last_moves_the_weights_saves_them_as_they_were_and_reverts(device):
    model = small_model().to(device)
    parameters, before = list(model.parameters()), copy.deepcopy(model.state_dict())
    mps_ops.convert(model, channels_last=True, skip="2")
    assert [each.weight.is_contiguous() for each in (model[0], model[2], model[3])] == [0, 1, 0]
    assert all(map(torch.Tensor.is_contiguous, copy.deepcopy(model).state_dict().values()))
    model.load_state_dict(before)
    assert model[0](torch.zeros(1, 8, 5, 5, device=device)).stride(1) == 1
    mps_ops.revert(model)
    assert all(
        a is b and a.is_contiguous() for a, b in zip(parameters, model.parameters(), strict=True)
    )
    assert [type(each) for each in model] == [type(each) for each in small_model()]


@pytest.mark.parametrize("name", ["Conv1d", "Conv2d", "ConvTranspose2d"])
def test_the_layers_keep_their_parents_names_and_pickle_by_the_public_path(name):
    ours = getattr(mps_ops.nn, name)
    assert issubclass(ours, getattr(nn, name))
    assert pickle.dumps(ours, protocol=0).startswith(f"cmps_ops.nn\n{name}\n".encode())
