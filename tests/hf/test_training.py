"""Plain PEFT and Trainer on an optimized model, beside the same on the CPU."""

import copy

import pytest
import torch
from hf_support import FAMILIES, optimized, tiny
from quantized_support import dense_twin

import mps_ops

slow = pytest.mark.slow


def with_lora(model, **options):
    import peft

    torch.manual_seed(1)
    options = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.copy_(torch.randn(parameter.shape) / 8)
    return model


def batch(device, length=7):
    ids = torch.randint(1, 50, (2, length), generator=torch.Generator().manual_seed(length))
    mask = torch.arange(length) < torch.tensor([[length], [length - 2]])
    named = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
    return {name: value.to(device) for name, value in named.items()}


def step(model, length=7):
    model.train().zero_grad()
    outputs = model(**batch(model.device, length), use_cache=False)
    outputs.loss.backward()
    return outputs


def assert_same_step(ours, stock, length=7):
    with mps_ops.trace(stock=True) as trace:
        loss = step(ours, length).loss
    torch.testing.assert_close(loss.cpu(), step(stock, length).loss, rtol=1e-5, atol=1e-5)
    grads = [[x.grad.cpu() for x in own.parameters() if x.requires_grad] for own in (ours, stock)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5)
    return trace


NO_DROPOUT = {"gpt2": dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)}


@slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_of_every_weight(family):
    stock = tiny(family, **NO_DROPOUT.get(family, {}))
    ours = optimized(stock)
    for length in 7, 9:
        trace = assert_same_step(ours, stock, length)
    assert not {"mm", "addmm", "bmm", "_log_softmax"} & {kernel.op for kernel in trace.stock}


@pytest.mark.parametrize(
    "checkpointing", [*(pytest.param(x, marks=slow) for x in (None, "reentrant")), "non-reentrant"]
)
def test_no_layer_of_a_lora_step_runs_on_stock(checkpointing):
    def stock_kernels(layers):
        stock = tiny("llama", num_hidden_layers=layers)
        models = [with_lora(own) for own in (optimized(stock), stock)]
        for model in models if checkpointing else ():
            model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
        step(models[0])
        trace = assert_same_step(*models)
        updates = [launch.op for launch in trace.launches].count("low_rank")
        assert updates == 7 * layers * (3 if checkpointing else 2)
        return [kernel.op for kernel in trace.stock]

    assert stock_kernels(2) == stock_kernels(3)


@slow
def test_qlora():
    ours = mps_ops.quantize(optimized(tiny("llama")))
    stock = mps_ops.revert(dense_twin(ours)).float()
    trace = assert_same_step(with_lora(ours), with_lora(stock))
    assert "dequantize" not in [launch.op for launch in trace.launches[1:]]


@slow
def test_a_softcap_stays_in_the_fused_loss():
    stock = tiny("gemma2", final_logit_softcapping=1.5)
    trace = assert_same_step(optimized(stock), stock)
    assert not {"tanh", "_log_softmax"} & {kernel.op for kernel in trace.stock}


def test_the_logits_are_there_for_whoever_reads_them():
    import mps_ops.hf

    stock = tiny("llama")
    ours = optimized(stock).train()
    outputs, expected = ours(**batch("mps")), stock.train()(**batch("cpu"))
    assert (outputs.logits.shape, outputs.logits.dtype) == ((2, 7, 50), torch.float32)
    for read in (
        torch.Tensor.cpu,
        lambda x: (x.float()[:, :-1] / 2).view(-1, 25).max(-1).values.cpu(),
    ):
        torch.testing.assert_close(
            read(outputs.logits), read(expected.logits), rtol=1e-4, atol=1e-4
        )
    for own in outputs, expected:
        (own.loss + own.logits.square().mean()).backward()
    heads = ours.lm_head.weight.grad.cpu(), stock.lm_head.weight.grad
    torch.testing.assert_close(*heads, rtol=1e-4, atol=1e-5)

    changed = ours(**batch("mps")).logits
    changed.div_(2)
    changed.float().mul_(3)
    torch.testing.assert_close(changed.view(-1, 50), outputs.logits.view(-1, 50) * 1.5)

    stale = step(ours).logits
    torch.optim.SGD(ours.parameters(), 0.1).step()
    with pytest.raises(RuntimeError, match="fused_loss=False"):
        stale.argmax(-1)
    assert type(step(mps_ops.hf.optimize(ours, fused_loss=False)).logits) is torch.Tensor


def losses_under_trainer(model, folder, **options):
    import transformers

    def padded(rows):
        ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
        return {
            "input_ids": ids,
            "attention_mask": (ids > 0).long(),
            "labels": ids.where(ids > 0, -100),
        }

    rows = [{"input_ids": (torch.arange(4 + 2 * (i % 4)) * 3 + i) % 49 + 1} for i in range(16)]
    settings = transformers.TrainingArguments(
        folder,
        max_steps=20,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        learning_rate=3e-3,
        logging_steps=1,
        save_strategy="no",
        dataloader_pin_memory=False,
        **options,
    )
    trainer = transformers.Trainer(model, settings, padded, rows)
    trainer.train()
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history[:-1]])


@slow
@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-3), (True, 2**-7)])
def test_trainer_gives_stocks_losses(bf16, tolerance, unchecked, tmp_path):
    stock = with_lora(tiny("llama"))
    ours = optimized(stock)
    with mps_ops.trace() as trace:
        actual = losses_under_trainer(ours, tmp_path, bf16=bf16)
    expected = losses_under_trainer(copy.deepcopy(stock), tmp_path, bf16=bf16)
    assert [launch.op for launch in trace.launches].count("low_rank") == 20 * 2 * 2 * 7 * 3
    assert expected[-4:].mean() < 0.9 * expected[:4].mean()
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * float(expected[0]))
