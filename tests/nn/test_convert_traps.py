"""What has broken other drop-in replacements."""

import collections
import copy
import gc
import io
import logging
import pickle
import random
import weakref

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from fusion_support import assert_near
from model_support import gpt2, llama, loss_of, moved
from support import exact, fenced, run_python
from torch import nn

import mps_ops


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def conv_block(**options):
    return nn.Sequential(
        nn.Conv2d(6, 6, 3, padding=1, **options), nn.BatchNorm2d(6), nn.ReLU(inplace=True)
    )


def pair(stock, **options):
    """On mps and converted; and on the CPU in float64."""
    return mps_ops.convert(copy.deepcopy(stock).to("mps"), **options), stock.double()


def launches_of(model, stock, x):
    with mps_ops.trace() as trace:
        assert_near(model(x), stock(exact(x)))
    assert not trace.fallbacks
    return trace.launches


def assert_same_gradients(model, stock):
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        if ours.grad is not None:
            assert_near(ours.grad, theirs.grad, 2)


def test_a_gated_mlp_is_three_launches_until_reverted():
    model, stock = pair(Mlp())
    assert len(launches_of(mps_ops.convert(model), stock, fenced(5, 8))) == 3
    assert type(mps_ops.revert(model)) is Mlp
    assert launches_of(model, stock, fenced(5, 8)) == []


def test_the_callers_layout_is_kept_by_default():
    model, _ = pair(conv_block().eval())
    assert model(fenced(2, 6, 4, 4)).view(2, -1).shape == (2, 96)


def test_channels_last_has_no_transposes_and_saves():
    model, stock = pair(
        nn.Sequential(conv_block(), conv_block(), conv_block(groups=6)).eval(), channels_last=True
    )
    with torch.no_grad():
        assert len(launches_of(model, stock, fenced(2, 6, 4, 4, order=(0, 2, 3, 1), margin=0))) == 3
    saved = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
    stock.load_state_dict(saved, strict=True)
    model.load_state_dict(stock.state_dict(), strict=True)


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}], ids=str)
def test_an_optimizer_that_has_stepped_goes_on(options):
    stock = nn.Conv2d(6, 6, 3)
    model, x = copy.deepcopy(stock), torch.randn(2, 6, 4, 4)
    optimizers = [torch.optim.Adam(each.parameters(), 0.1, **options) for each in (stock, model)]
    for change in lambda _: None, lambda m: mps_ops.convert(m, channels_last=True), mps_ops.revert:
        change(model)
        for each, optimizer in zip((stock, model), optimizers, strict=True):
            each(x).square().sum().backward()
            optimizer.step()
        torch.testing.assert_close(model.weight, stock.weight)


def test_train_and_eval_in_turn():
    model, stock = pair(nn.Sequential(*conv_block(), nn.Dropout(0.0)))
    x = fenced(2, 6, 4, 4)
    for training in True, False, True, False:
        launches_of(model.train(training), stock.train(training), x)
    assert_near(model[1].running_var, stock[1].running_var)


def test_dropout_stays_random():
    model, _ = pair(nn.Sequential(nn.Linear(8, 64), nn.Dropout(0.5)))
    x = fenced(5, 8)
    with mps_ops.trace() as trace:
        assert not torch.equal(model(x), model(x))
    assert (len(trace.launches), trace.fallbacks) == (2, [])


@pytest.mark.parametrize("lora_first", [False, True])
def test_lora_trains_and_merges(lora_first):
    import peft

    def with_lora(model):
        torch.manual_seed(1)
        return peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["gate", "down"], r=2, init_lora_weights=False)
        )

    plain, x = Mlp(), fenced(5, 8)
    stock = with_lora(copy.deepcopy(plain)).double()
    if lora_first:
        model = mps_ops.convert(with_lora(plain)).to("mps")
    else:
        mps_ops.convert(plain).to("mps")(x)
        model = with_lora(plain.cpu()).to("mps")
    assert type(model.gate) is peft.tuners.lora.Linear
    assert type(model.gate.base_layer) is mps_ops.nn.Linear
    model(x).sum().backward()
    stock(exact(x)).sum().backward()
    assert_same_gradients(model, stock)
    with model.disable_adapter(), stock.disable_adapter():
        launches_of(model, stock, x)
    assert len(launches_of(model.merge_and_unload(), stock, x)) == 3  # merged through .data


def test_hooks_run_whenever_they_were_added():
    model, stock = pair(Mlp())
    x, calls = fenced(5, 8), []
    model.register_forward_pre_hook(lambda *_: calls.append("root"))
    model(x)
    for each in model, stock:
        handle = each.up.register_forward_hook(lambda module, args, output: output * 2)
    launches_of(model, stock, x)
    handle.remove()
    everywhere = nn.modules.module.register_module_forward_hook(lambda *_: calls.append("any"))
    model.up._forward_hooks.clear()
    try:
        model(x)
    finally:
        everywhere.remove()
    assert (calls.count("root"), calls.count("any")) == (3, 4)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_a_computed_weight_added_later(wrap):
    model, stock = pair(Mlp())
    x = fenced(5, 8)
    model(x)
    for each, values in (model, x), (stock, exact(x)):
        wrap(each.up)
        each(values).sum().backward()
    assert_same_gradients(model, stock)


def test_offloaded_weights_are_fetched():
    import accelerate

    stock = Mlp()
    model = accelerate.cpu_offload(mps_ops.convert(copy.deepcopy(stock)), torch.device("mps"))
    with torch.no_grad():
        assert len(launches_of(model, stock.double(), fenced(5, 8))) == 3


def test_classes_keep_their_names_and_other_models_stay_stock():
    model, other = pair(Mlp())
    assert [type(each).__name__ for each in model.modules()] == [
        "Mlp",
        "Linear",
        "Linear",
        "Linear",
    ]
    assert isinstance(model, Mlp)
    assert launches_of(copy.deepcopy(other).float().to("mps"), other, fenced(5, 8)) == []


def test_a_subclasss_forward_still_runs():
    class Doubling(nn.Linear):
        def forward(self, input):
            return 2 * super().forward(input)

    model, stock = pair(nn.Sequential(Doubling(8, 8), nn.Tanh()))
    assert type(model[0]) is Doubling
    launches_of(model, stock, fenced(5, 8))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        return x * self.steps


SEEN = []


class Recording(nn.Module):
    def forward(self, x):
        SEEN.append(x * 2)
        return x


class Logging(nn.Module):
    def __init__(self):
        super().__init__()
        self.log, self.dice = collections.deque(), random.Random(0)

    def forward(self, x):
        self.log.append(x * 2)
        return self.log[0] * self.dice.random()


class Tallying(nn.Module):
    calls = 0

    def forward(self, x):
        type(self).calls += 1
        return x * ((self.calls + 1) // 2)


class Branching(nn.Module):
    def forward(self, x):
        return x * random.random() if x.sum() > 0 else x * random.random() * 2


@pytest.mark.parametrize("kind", [Counting, Recording, Logging, Tallying, Branching])
def test_a_forward_with_a_life_of_its_own(kind):
    model, stock = pair(kind())
    SEEN.clear()
    for seed in range(3):
        x, results = fenced(5), []
        for each, values in (model, x), (stock, exact(x)):
            random.seed(seed)
            results.append(each(values))
        assert_near(*results)
    assert [each.tolist() is not None for each in SEEN] == [True] * 6 * (kind is Recording)


def test_copies_and_pickles_are_fused_and_have_their_own_weights():
    model, stock = pair(Mlp())
    x, file = fenced(5, 8), io.BytesIO()
    model(x)
    torch.save(model, file)
    file.seek(0)
    copies = copy.deepcopy(model), torch.load(file, weights_only=False)
    model.up.weight.data.zero_()
    assert [len(launches_of(each, stock, x)) for each in copies] == [3, 3]
    assert b"cmps_ops.nn\n_new_fused_module\n" in pickle.dumps(mps_ops.convert(Mlp()), protocol=2)


def test_a_model_that_has_run_is_freed():
    model, _ = pair(Mlp())
    model.helper = model.extra_repr  # a cycle
    model(fenced(5, 8))
    weight = weakref.ref(model.up.weight)
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.slow
def test_an_in_place_residual_and_moving_statistics():
    block = nn.Sequential(nn.ReLU(), *conv_block())
    model, stock = pair(block)
    x = fenced(2, 6, 4, 4)
    for each, values in (model, x), (stock, exact(x)):
        hidden = values.requires_grad_() * 1
        hidden += each.eval()(hidden)
        if each is stock:  # whose backward would read the statistics as they have become
            hidden.mean().backward()
        later = (each.train()(values) ** 2).mean()
        (later if each is stock else later + hidden.mean()).backward()
    assert_same_gradients(model, stock)


def test_each_of_two_results_has_its_own_gradient():
    class Pair(nn.Module):
        def forward(self, x):
            hidden = x * 2
            return hidden, hidden.tanh()

    hidden, out = mps_ops.convert(Pair())(fenced(5).requires_grad_())
    assert_near(torch.autograd.grad(out.sum(), hidden)[0], 1 - exact(out) ** 2)


def test_a_vectorized_jacobian(fallbacks_allowed):
    model, stock = pair(Mlp())
    x, jacobian = fenced(8), torch.autograd.functional.jacobian
    assert_near(jacobian(model, x, vectorize=True), jacobian(stock, exact(x)))


def test_revert_reaches_a_layer_that_was_parametrized_since():
    model, stock = pair(Mlp())
    nn.utils.parametrizations.weight_norm(model.up)
    assert launches_of(mps_ops.revert(model), stock, fenced(5, 8)) == []


def test_converted_on_meta_and_then_loaded():
    stock = conv_block(padding_mode="reflect").eval()
    with torch.device("meta"):
        model = mps_ops.convert(conv_block(padding_mode="reflect").eval(), channels_last=True)
    model.to_empty(device="mps").load_state_dict(stock.state_dict())
    assert launches_of(model, stock.double(), fenced(2, 6, 4, 4))


def test_autocast_follows_the_weights():
    model, _ = pair(Mlp())
    stock, x = mps_ops.revert(copy.deepcopy(model)), fenced(5, 8)
    for dtype in torch.bfloat16, torch.float16:
        for each in model, stock:
            each.down.weight.data.mul_(2)
        with torch.autocast("mps", dtype):
            torch.testing.assert_close(model(x), stock(x), rtol=2**-6, atol=2**-6)
    assert model(x).dtype == torch.float32


def test_double_backward():
    model, stock = pair(Mlp())
    x = fenced(5, 8)
    for each, values in (model, x), (stock, exact(x)):
        (slope,) = torch.autograd.grad(
            each(values.requires_grad_()).sum(), values, create_graph=True
        )
        slope.square().sum().backward()
    stock.down.bias.grad = model.down.bias.grad = None
    assert_same_gradients(model, stock)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.slow
def test_gradient_checkpointing_ties_and_save_pretrained(reentrant, tmp_path):
    stock, inputs = llama()
    model, stock = pair(stock.train())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    loss_of(model, moved(inputs)).backward()
    loss_of(stock, inputs).backward()
    assert_same_gradients(model, stock)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path)
    for name, loaded in type(stock).from_pretrained(tmp_path).state_dict().items():
        assert torch.equal(loaded, model.state_dict()[name].cpu())


def test_gpt2s_own_layers_run_on_our_kernels():
    stock, inputs = gpt2()
    model = mps_ops.convert(stock.to("mps"))
    with torch.no_grad(), mps_ops.trace() as trace:
        model(**moved(inputs))
    assert sum(each.kernel.startswith("gemm") for each in trace.launches) == 2 * 4 + 1
    assert len(trace.launches) == 2 * 6 + 2


@pytest.mark.parametrize("family", ["llama", "gemma", "t5"])
def test_each_rms_norm_is_its_own(family):
    module = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    (kind,) = (
        each
        for name, each in vars(module).items()
        if name in ("LlamaRMSNorm", "GemmaRMSNorm", "T5LayerNorm")
    )
    stock = kind(64).to("mps", torch.bfloat16)
    stock.weight.data.normal_()
    x = fenced(9, 64, dtype=torch.bfloat16)
    expected = stock(x)
    with mps_ops.trace() as trace:
        actual = mps_ops.convert(stock)(x)
    assert len(trace.launches) == 1
    assert (actual != expected).sum() <= 2  # it rounds where the module does


def test_the_log_says_what_is_left(caplog):
    model = nn.ModuleList([Mlp(), nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)]).eval()
    with caplog.at_level(logging.INFO, "mps_ops"):
        mps_ops.convert(model)
    (line,) = caplog.messages
    assert line.startswith(
        "converted 5 Linear, 2 LayerNorm, 1 Mlp; left 1 TransformerEncoderLayer, 1 Multi"
    )


def test_debug_says_why():
    printed = run_python(
        """
        from torch import nn
        block = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
        model = nn.Sequential(block, nn.Linear(4, 4), nn.GRU(4, 4))
        mps_ops.convert(model.to("mps"), skip="1")[0](torch.ones(2, 4, device="mps"))
        """,
        MPS_OPS_DEBUG="1",
    ).stderr
    assert "1 (Linear): left it, as it is in skip" in printed
    assert "0.0 (Linear): swapped it" in printed
    assert "Sequential runs its own forward: dropout: it draws random numbers" in printed
    assert "mps_ops: converted 1 Sequential, 1 Linear; left 1 Sequential, 1 Linear" in printed


@pytest.mark.slow
def test_the_default_compile_and_export():
    model, stock = pair(nn.Sequential(Mlp(), nn.LayerNorm(8)))
    x = fenced(5, 8, margin=0)
    exported = torch.export.export(model, (x,))
    names = {str(node.target) for node in exported.graph.nodes if "mps_ops" in str(node.target)}
    assert names == {"mps_ops.linear.default", "mps_ops.layer_norm.default"}
    for each in exported.module(), torch.compile(model, fullgraph=True):
        assert len(launches_of(each, stock, x)) == 4
