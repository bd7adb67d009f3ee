import copy
import io
import pickle

import pytest
import torch
from support import assert_matches, exact, fenced
from torch import nn

import mps_ops


def small_model():
    return nn.Sequential(
        nn.Linear(4, 8), nn.Sequential(nn.Tanh(), nn.Linear(8, 8)), nn.Linear(8, 2)
    )


def converted_names(model):
    return [name for name, module in model.named_modules() if type(module) is mps_ops.nn.Linear]


def test_the_public_names_are_those_of_the_manual():
    names = "convert functional fuse nn quantize registry revert sim trace tune"
    assert " ".join(mps_ops.__all__) == names
    assert issubclass(mps_ops.nn.Linear, nn.Linear)
    assert mps_ops.nn.Linear.__name__ == "Linear"


@pytest.mark.parametrize("device", ["mps", "cpu", "meta"])
def test_convert_on_any_device_then_revert(device):
    stock = small_model()
    model = copy.deepcopy(stock).to(device)
    assert mps_ops.convert(mps_ops.convert(model)) is model
    model.to_empty(device="mps").load_state_dict(stock.state_dict(), strict=True)
    x = fenced(3, 4)
    with mps_ops.trace() as trace:
        assert_matches(model(x), stock.double()(exact(x)).detach())
        assert mps_ops.revert(model) is model
        model(x)
    assert len(trace.launches) == 3
    assert type(model[0]) is nn.Linear


def test_the_root_is_converted_too():
    assert type(mps_ops.convert(nn.Linear(2, 2))) is mps_ops.nn.Linear


def test_parameters_ties_hooks_and_optimizers_survive():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to("mps")
    model[1].weight = model[0].weight
    calls = []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    before = model[0].weight.detach().clone()
    mps_ops.convert(model)(fenced(3, 4)).sum().backward()
    optimizer.step()
    assert calls == [1]
    assert model[1].weight is model[0].weight
    assert not torch.equal(model[0].weight, before)


@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        (["0"], ["1.1", "2"]),
        ("1.1", ["0", "2"]),
        (["1"], ["0", "2"]),
        ([nn.Tanh, "2"], ["0", "1.1"]),
        (nn.Linear, []),
    ],
)
def test_skip(skip, expected):
    assert converted_names(mps_ops.convert(small_model(), skip=skip)) == expected


def test_skip_matches_the_end_of_a_name():
    def layer():
        return nn.ModuleDict({name: nn.Linear(2, 2) for name in ("q_proj", "kq_proj", "norm")})

    model = nn.ModuleDict({"a": layer(), "b": layer(), "norm": nn.Linear(2, 2)})
    mps_ops.convert(model, skip=["q_proj", "norm"])  # a whole name means that module alone
    assert converted_names(model) == ["a.kq_proj", "a.norm", "b.kq_proj", "b.norm"]


def test_a_diffusers_pipeline():
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(block_out_channels=[32], layers_per_block=1, **blocks)
    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
    assert mps_ops.convert(pipeline, skip="unet.conv_out") is pipeline
    assert (type(unet.conv_in), type(unet.conv_out)) == (mps_ops.nn.Conv2d, nn.Conv2d)
    assert mps_ops.revert(pipeline) is pipeline
    assert type(unet.conv_in) is nn.Conv2d
    with pytest.raises(TypeError, match="Module or a diffusers pipeline, not a dict"):
        mps_ops.convert({"unet": unet})


class ChannelNorm(nn.LayerNorm):
    """As timm's norms are: a subclass with a forward of its own."""

    def forward(self, x):
        return super().forward(x.mT).mT


def test_a_subclass_of_a_norm_is_fused():
    stock, x = ChannelNorm(8), fenced(3, 8, 5)
    model = mps_ops.convert(mps_ops.convert(copy.deepcopy(stock).to("mps")))
    with torch.no_grad(), mps_ops.trace() as trace:
        for each in model, pickle.loads(pickle.dumps(model)):
            assert_matches(each(x), stock.double()(exact(x)))
    assert len(trace.launches) == 2
    assert type(mps_ops.revert(model)) is ChannelNorm


@pytest.mark.parametrize(("skip", "error"), [(["0", "head"], ValueError), ([3], TypeError)])
def test_a_bad_skip_changes_nothing(skip, error):
    model = small_model()
    with pytest.raises(error, match=repr(skip[-1])):
        mps_ops.convert(model, skip=skip)
    assert converted_names(model) == []


def test_layers_with_behaviour_of_their_own_are_left():
    class Doubling(nn.Linear):
        def forward(self, input):
            return 2 * super().forward(input)

    patched = nn.Linear(2, 2)
    patched.forward = lambda x: x
    parametrized = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    model = nn.Sequential(Doubling(2, 2), patched, parametrized, nn.LazyLinear(2))
    assert converted_names(mps_ops.convert(model)) == []


def test_copies_and_pickles_have_their_own_weights():
    model = mps_ops.convert(small_model().to("mps"))
    x = fenced(3, 4)
    expected = model(x).cpu()
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    copies = copy.deepcopy(model), torch.load(file, weights_only=False)
    model[0].weight.data.zero_()
    for other in copies:
        assert converted_names(other) == ["0", "1.1", "2"]
        assert torch.equal(other(x).cpu(), expected)


def test_pickles_name_the_public_path():
    assert pickle.dumps(mps_ops.nn.Linear, protocol=0).startswith(b"cmps_ops.nn\nLinear\n")


@pytest.mark.slow
def test_a_pretrained_transformer():
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    sentences = ["A tiled kernel multiplies two matrices.", "It rains."]
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        sentences, padding=True, return_tensors="pt"
    )
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    with torch.inference_mode():
        expected = copy.deepcopy(model).double()(**batch)
    mps_ops.convert(model.to("mps"))
    with torch.inference_mode(), mps_ops.trace() as trace:
        actual = model(**batch.to("mps"))

    assert not trace.fallbacks
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    assert sum(launch.op == "linear" for launch in trace.launches) >= len(layers) == 37
    for output in "last_hidden_state", "pooler_output":
        torch.testing.assert_close(exact(actual[output]), expected[output], rtol=0, atol=1e-4)
