import copy
import io
import logging
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from fusion_support import assert_near
from model_support import compiled
from quantized_support import dense_twin
from support import assert_matches, exact, fenced
from torch import nn

import mps_ops
from mps_ops.nn import QuantizedEmbedding, QuantizedLinear


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * torch.tensor(2.0).to(self.weight.dtype)


class Model(nn.Module):
    def __init__(self, embedding=nn.Embedding):
        super().__init__()
        self.embed, self.head = embedding(21, 64), nn.Linear(64, 21, bias=False)
        self.mlp = nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64))
        self.head.weight = self.embed.weight
        self.embed.weight.data /= 4

    def forward(self, ids):
        x = self.embed(ids)
        return self.head(x + self.mlp(x))


IDS = torch.tensor([[3, 20, 0]])


def check(model, run=None):
    """Returns the launches."""
    with mps_ops.trace() as trace, torch.no_grad():
        out = (model if run is None else run)(IDS.to("mps"))
    assert_matches(out, dense_twin(model)(IDS).detach())
    return trace.launches


@pytest.fixture
def model():
    return mps_ops.quantize(Model()).to("mps")


@pytest.mark.parametrize("device", ["cpu", "mps"])
def test_it_works_in_place_and_keeps_ties_and_hooks(device, caplog):
    caplog.set_level(logging.INFO, "mps_ops")
    model, calls = Model().to(device), []
    model.head.register_forward_hook(lambda *_: calls.append(1))
    expected = model(IDS.to(device)).detach()
    assert mps_ops.quantize(model, bits=8) is model
    assert (type(model.embed), type(model.head)) == (QuantizedEmbedding, QuantizedLinear)
    assert (model.mlp[0].group_size, model.mlp[2].group_size) == (64, 32)
    assert "mlp.2 takes groups of 32, as 64 does not divide 96" in caplog.text
    torch.testing.assert_close(model(IDS.to(device)), expected, rtol=0, atol=0.05)
    assert len(calls) == 2
    for moved in model.to("mps").half(), copy.deepcopy(model), model.cpu():
        assert moved.head.packed is moved.embed.packed
        assert moved.head.scales is moved.embed.scales


def test_a_root_layer():
    layer = mps_ops.quantize(nn.Linear(64, 3))
    assert "in_features=64, out_features=3, bias=True, affine4 g64" in repr(layer)


def test_each_dense_weight_is_freed_before_the_next_is_packed(monkeypatch):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
    weights, alive, quantize = (
        [weakref.ref(x.weight) for x in model],
        [],
        mps_ops.functional.quantize,
    )

    def counting(*args):
        alive.append(sum(weight() is not None for weight in weights))
        return quantize(*args)

    monkeypatch.setattr(mps_ops.functional, "quantize", counting)
    mps_ops.quantize(model)
    assert alive == [3, 2, 1]


def test_what_stays_dense(caplog):
    caplog.set_level(logging.INFO, "mps_ops")
    model = Model()
    model.ragged, model.sub = nn.Linear(50, 3), Scaled(4, 64)
    model.bounded = nn.Embedding(4, 64, max_norm=1)
    mps_ops.quantize(model, skip=["head", "mlp.0"])
    packed = [name for name, layer in model.named_modules() if hasattr(layer, "packed")]
    assert packed == ["mlp.2"]
    assert "ragged stays dense, as 32 does not divide 50" in caplog.text
    assert "embed stays dense, as it shares its weight with head, and it is in skip" in caplog.text


def test_a_tied_subclass_keeps_its_forward():
    model = mps_ops.quantize(Model(Scaled)).to("mps")
    assert isinstance(model.embed, Scaled)
    assert model.embed.packed is model.head.packed
    assert [launch.op for launch in check(model)][0] == "quantized_embedding"  # noqa: RUF015
    assert type(copy.deepcopy(model).embed) is type(model.embed)


@pytest.mark.parametrize(
    ("options", "bad", "message"),
    [
        ({"bits": 3}, 0, "bits must be 4 or 8"),
        ({"bits": 4.0}, 0, "not 4.0"),
        ({"group_size": 16}, 0, "not 16"),
        ({"skip": "tail"}, 0, "quantize: skip names 'tail'"),
        ({}, math.nan, "mlp.2 must be finite, but runs from nan"),
        ({}, -math.inf, "mlp.2 must be finite, but runs from -inf"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(options, bad, message):
    model = Model().to("mps")
    model.mlp[2].weight.data[5, 7] = bad
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        mps_ops.quantize(model, **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)


def test_casts(model):
    expected = dense_twin(model)(IDS).detach()
    out = model.half()(IDS.to("mps"))
    assert (out.dtype, model.head.packed.dtype) == (torch.half, torch.int32)
    assert_matches(out, expected, roundings=8)
    assert model.cpu().double()(IDS).dtype == torch.float64


def test_pickling(model):
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert loaded.head.packed is loaded.embed.packed
    assert torch.equal(loaded(IDS.to("mps")), model(IDS.to("mps")))


def test_safetensors_load_into_a_model_that_was_never_dense(model, tmp_path):
    from safetensors.torch import load_model, save_model

    save_model(model, tmp_path / "model.safetensors")
    with torch.device("meta"):
        other = mps_ops.quantize(Model())
    other = other.to_empty(device="mps")
    other.head.weight = other.embed.weight
    load_model(other, tmp_path / "model.safetensors")
    assert torch.equal(other(IDS.to("mps")), model(IDS.to("mps")))
    with pytest.raises(RuntimeError, match="size mismatch for embed.packed"):  # noqa: RUF043
        mps_ops.quantize(Model(), bits=8).load_state_dict(model.state_dict())


def test_the_backend_fuses_around_the_layers(model):
    launches = check(model, compiled(model))
    assert [launch.op for launch in launches] == ["quantized_embedding"] + ["quantized_linear"] * 3


@pytest.mark.parametrize("is_first", [True, False])
def test_convert_fuses_around_them_in_either_order(is_first):
    model = Model().to("mps")
    for step in (mps_ops.convert, mps_ops.quantize)[:: 1 if is_first else -1]:
        step(model)(IDS.to("mps"))
    with mps_ops.trace(stock=True) as trace:
        model.mlp(torch.empty(1, 3, 64, device="mps"))
    assert (len(trace.launches), trace.stock) == (2, [])
    check(model)
    assert len(check(mps_ops.revert(model))) == 4


def test_compiled_training_copies_no_weight(model):
    x = fenced(5, 64, margin=8).requires_grad_()
    with mps_ops.trace(stock=True) as trace:
        out = compiled(model.mlp)(x)
    assert [launch.op for launch in trace.launches] == ["quantized_linear"] * 2
    assert not trace.stock
    twin, precise = dense_twin(model.mlp), exact(x).requires_grad_()
    out.sum().backward()
    twin(precise).sum().backward()
    assert_near(x.grad, precise.grad)
    assert_near(model.mlp[0].bias.grad, twin[0].bias.grad)


@pytest.mark.parametrize("strict", [False, True])
def test_export(model, strict):
    program = torch.export.export(model, (IDS.to("mps"),), strict=strict)
    torch.export.save(program, file := io.BytesIO())
    assert len(check(model, torch.export.load(io.BytesIO(file.getvalue())).module())) == 4


def test_another_backend(model):
    torch.compiler.reset()
    assert len(check(model, torch.compile(model, backend="aot_eager", fullgraph=True))) == 4


def test_new_layers():
    layer = QuantizedLinear(64, 5, device="mps", bits=8, group_size=32)
    x = fenced(2, 64)
    assert_matches(layer(x), exact(x) @ exact(layer.dequantize()).T + exact(layer.bias))
    assert not QuantizedEmbedding(4, 64, padding_idx=2).dequantize()[2].any()
    assert QuantizedLinear(256, 2, mode="q6_k").packed.shape == (2, 48)
    with pytest.raises(ValueError, match="rows of 96 are no multiple of 64"):
        QuantizedLinear(96, 5)


class TestTheWeight:
    @pytest.fixture
    def layer(self):
        return QuantizedLinear(64, 6, device="mps")

    def test_reads_leave_it_packed(self, layer):
        dense, x = layer.dequantize(), fenced(1, 64, margin=8)
        with mps_ops.trace() as trace:
            weight = layer.weight
            assert (weight.shape, weight.dtype, weight.device) == (
                dense.shape,
                dense.dtype,
                x.device,
            )
            F.linear(x, weight)
        assert [launch.op for launch in trace.launches] == ["quantized_linear"]
        for read in (
            torch.clone,
            copy.deepcopy,
            lambda w: w.T[1:].chunk(2)[1] + 1,
            lambda w: w.cpu(),
        ):
            assert torch.equal(read(weight), read(dense))
        assert weight.tolist() == dense.tolist()
        assert type(layer) is QuantizedLinear

    @pytest.mark.parametrize(
        "write",
        [
            "layer.weight.data += 1",
            "layer.weight.data = layer.weight.data * 2",
            "layer.weight.T[3].zero_()",
            "layer.weight[1:, 2] = 7",
            "torch.neg(layer.weight.clone(), out=layer.weight)",
            "torch.nn.init.ones_(layer.weight)",
            "layer.weight = torch.nn.Parameter(layer.weight + 1)",
            "a, b = layer.weight, layer.weight; a.add_(1); a.add_(b)",
            "old = layer.weight.data; layer.weight.data = old * 2; layer.weight.data += old",
        ],
    )
    def test_a_write_acts_as_on_a_dense_layer(self, layer, write):
        twin = nn.Linear(64, 6, device="mps").requires_grad_(False)
        twin.weight.copy_(layer.dequantize())
        for own in layer, twin:
            exec(write, {"layer": own, "torch": torch})
        assert type(layer) is nn.Linear
        assert set(layer.state_dict()) == {"weight", "bias"}
        assert torch.equal(layer.weight, twin.weight)

    def test_it_cannot_be_trained(self, layer):
        with pytest.raises(RuntimeError, match="LoRA"):
            layer.weight.requires_grad_()
        with pytest.raises(RuntimeError, match="LoRA"):
            layer.weight.requires_grad = True
