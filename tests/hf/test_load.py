import json
import weakref

import numpy
import pytest
import torch
from hf_support import PROMPT, check_generation, generate, optimized, tiny
from quantized_support import dense_twin

import mps_ops
from mps_ops.cli import main
from mps_ops.nn import QuantizedLinear


def load(*args, **kwargs):
    import mps_ops.hf

    return mps_ops.hf.load(*args, **kwargs)


def logits(model):
    with torch.no_grad():
        return model(PROMPT.to(model.device)).logits.cpu().float()


def assert_same_model(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(logits(actual), logits(expected), rtol=tolerance, atol=tolerance)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def stock(tmp_path):
    model = tiny("llama")
    model.generation_config.max_length = 17
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    return model


def test_dense(stock, tmp_path):
    model = load(tmp_path)
    assert (model.device.type, model.training) == ("mps", False)
    check_generation(model, stock)
    assert load(str(tmp_path), dtype=torch.half).dtype == torch.half


def test_weights_are_quantized_as_they_load(stock, tmp_path, monkeypatch):
    seen, most, quantize = [], [], mps_ops.functional.quantize

    def counting(weight, *args):
        seen.append(weakref.ref(weight))
        most.append(sum(each() is not None for each in seen))
        return quantize(weight, *args)

    monkeypatch.setattr(mps_ops.functional, "quantize", counting)
    model = load(tmp_path, bits=4)
    assert (len(most), max(most)) == (15, 1)
    assert model.lm_head.packed is model.model.embed_tokens.packed
    assert model.generation_config.max_length == 17
    torch.testing.assert_close(model.cpu().state_dict(), mps_ops.quantize(stock).state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "mixtral"])
def test_other_families_at_8_bits(family, tmp_path):
    stock = tiny(family)
    (stock.transformer if family == "gpt2" else stock).save_pretrained(tmp_path)  # as on the Hub
    assert_same_model(load(tmp_path, bits=8), mps_ops.quantize(stock, bits=8))


@pytest.mark.parametrize("is_optimized", [True, False])
def test_a_quantized_model_saves_and_loads(is_optimized, tmp_path):
    model = optimized(tiny("llama")) if is_optimized else tiny("llama")
    mps_ops.quantize(model.model.layers[0].mlp, bits=8)
    mps_ops.quantize(model, skip="v_proj").save_pretrained(tmp_path)
    model.tie_weights()
    loaded = load(tmp_path)
    assert loaded.lm_head.packed is loaded.model.embed_tokens.packed
    torch.testing.assert_close(loaded.cpu().state_dict(), model.cpu().state_dict(), rtol=0, atol=0)


LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_mlx_lm_and_we_open_each_others_checkpoints(family, tmp_path):
    mlx_utils = pytest.importorskip("mlx_lm.utils")
    import mlx.core as mx

    def on_mlx(model):
        return torch.from_numpy(numpy.array(model(mx.array(PROMPT.numpy()))))

    options = {"rope_parameters": LLAMA_3, "max_position_embeddings": 2**16}
    if family != "llama":
        options = {"sliding_window_pattern": 2, "query_pre_attn_scalar": 16}
    ours = optimized(tiny(family, **options))
    ours.save_pretrained(tmp_path / "dense")
    mps_ops.quantize(ours).save_pretrained(tmp_path / "ours")
    theirs, config = mlx_utils.load_model(tmp_path / "ours")
    torch.testing.assert_close(on_mlx(theirs), logits(ours), rtol=1e-4, atol=1e-4)
    assert_same_model(load(tmp_path / "ours"), ours)

    def settings(path, layer):
        return {"bits": 8, "group_size": 32} if "mlp" in path else "q_proj" not in path

    del config["quantization"]
    theirs, _ = mlx_utils.load_model(tmp_path / "dense", model_config=config)
    theirs, config = mlx_utils.quantize_model(theirs, config, 64, 4, quant_predicate=settings)
    mlx_utils.save_model(tmp_path / "theirs", theirs)
    mlx_utils.save_config(config, tmp_path / "theirs/config.json")
    loaded = load(tmp_path / "theirs")
    layer = loaded.model.layers[0]
    assert (layer.mlp.up_proj.bits, layer.self_attn.k_proj.bits) == (8, 4)
    assert not isinstance(layer.self_attn.q_proj, QuantizedLinear)
    torch.testing.assert_close(logits(loaded), on_mlx(theirs), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_an_nf4_checkpoint(stock, tmp_path):
    from bitsandbytes.functional import dequantize_4bit
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = BitsAndBytesConfig(load_in_4bit=True, **options)
    theirs = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=config, device_map="cpu"
    )
    theirs.save_pretrained(tmp_path / "nf4")
    for name, weight in theirs.named_parameters():
        if state := getattr(weight, "quant_state", None):
            stock.get_parameter(name).data = dequantize_4bit(weight.data, state)
    model = load(tmp_path / "nf4")
    assert model.model.layers[1].mlp.down_proj.mode == "nf4"
    check_generation(model, stock)
    model.save_pretrained(tmp_path / "again")
    assert_same_model(load(tmp_path / "again"), model, tolerance=0)


def write_gguf(model, path, architecture="llama", types=("Q8_0", "Q4_0")):
    """Writes it as llama.cpp's converter does, and gives the model the weights that were stored."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, architecture)
    writer.add_name("tiny")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    if config.rope_parameters["rope_type"] == "llama3":
        rotary = model.model.rotary_emb
        factors = rotary.compute_default_rope_parameters(config)[0] / rotary.inv_freq
        writer.add_tensor("rope_freqs.weight", factors.numpy())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.num_hidden_layers)
    for index, (name, weight) in enumerate(model.named_parameters()):
        kind = gguf.GGMLQuantizationType[types[index % len(types)] if weight.dim() == 2 else "F32"]
        data = gguf.quantize(weight.detach().numpy(), kind)
        weight.data = torch.tensor(gguf.dequantize(data, kind))
        if architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            halves = data.reshape(-1, 2, config.head_dim // 2, data.shape[1])
            data = halves.swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_gguf_file(family, tmp_path):
    options = {"rope_parameters": LLAMA_3, "max_position_embeddings": 2**16}
    stock = tiny(family, **options if family == "llama" else {"head_dim": 32})
    write_gguf(stock, tmp_path / "tiny.gguf", family, ("Q8_0", "Q4_0", "F16", "BF16", "Q4_0"))
    model = load(tmp_path, gguf_file="tiny.gguf", dtype=torch.float32)
    assert {getattr(layer, "mode", None) for layer in model.modules()} == {"q8_0", "q4_0", None}
    assert torch.equal(generate(model, eos_token_id=None).cpu(), generate(stock))
    assert_same_model(model, stock)
    model.save_pretrained(tmp_path / "again")
    assert_same_model(dense_twin(load(tmp_path / "again")), stock)
    assert load(tmp_path / "tiny.gguf").dtype == torch.bfloat16


def test_gguf_files_that_are_refused(stock, tmp_path):
    write_gguf(stock, tmp_path / "five.gguf", types=["Q5_0"])
    write_gguf(stock, tmp_path / "falcon.gguf", "falcon")
    write_gguf(stock, tmp_path / "whole.gguf")
    whole = (tmp_path / "whole.gguf").read_bytes()
    for name, size in {"short": len(whole) - 100, "header": 300, "empty": 0}.items():
        (tmp_path / f"{name}.gguf").write_bytes(whole[:size])
    messages = {"five": "Q5_0", "falcon": "architecture falcon", "absent": ""}
    for name, message in (
        dict.fromkeys(("short", "header", "empty"), "truncated") | messages
    ).items():
        with pytest.raises((ValueError, FileNotFoundError), match=rf"{name}\.gguf.*{message}"):
            load(tmp_path, gguf_file=f"{name}.gguf")


@pytest.mark.parametrize("bits", [None, 4])
def test_a_truncated_file_is_named(bits, stock, tmp_path):
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(ValueError, match=f"{shard.name} is truncated"):
        load(tmp_path, bits=bits)


def test_formats_that_are_refused(tmp_path):
    from safetensors.torch import load_file, save_file

    mps_ops.quantize(optimized(tiny("llama")), group_size=32).save_pretrained(tmp_path)
    state, name = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.down_proj"
    three_bits = state | {f"{name}.weight": torch.zeros(64, 9, dtype=torch.uint32)}
    save_file(three_bits, tmp_path / "other")
    (tmp_path / "other").replace(tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"{name} of .*bits must be 4 or 8 .* not 3"):
        load(tmp_path)
    edit_config(tmp_path, quantization=None, quantization_config={"quant_method": "gptq"})
    with pytest.raises(ValueError, match="quantized with gptq"):
        load(tmp_path)
    with pytest.raises(ValueError, match="not 5"):
        load(tmp_path, bits=5)


def test_no_remote_code_runs_unless_asked_for(stock, tmp_path):
    (tmp_path / "custom.py").write_text("raise SystemExit('it ran')")
    edit_config(tmp_path, model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    with pytest.raises(ValueError, match="trust_remote_code"):
        load(tmp_path)


@pytest.fixture
def chat_model(stock, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(50)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "w1 {{ messages[0].content }}{% if add_generation_prompt %} w40{% endif %}"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(
        tmp_path
    )
    return str(tmp_path)


@pytest.mark.slow
def test_the_command(chat_model, stock, capsys):
    assert main(["generate", chat_model, "w7 w21 w3", "--bits", "8", "--max-new-tokens", "6"]) == 0
    text, _, prompt, decoding, memory = capsys.readouterr().out.splitlines()
    expected = generate(mps_ops.quantize(stock, bits=8))[0, 5:]
    assert text.split() == [f"w{token}" for token in expected]
    assert prompt.startswith("Prompt: 5 tokens, ")
    assert decoding.startswith("Decoding: 6 tokens, ")
    assert memory.startswith("Peak memory: ")


def test_the_command_names_what_is_wrong(chat_model, tmp_path, capsys):
    edit_config(tmp_path, max_position_embeddings=4)
    assert main(["generate", chat_model, "w7 w21 w3"]) == 1
    assert "The prompt has 5 tokens, and the model takes 1 to 3." in capsys.readouterr().err
    assert main(["generate", str(tmp_path / "absent.gguf"), "w7"]) == 1
    assert "absent.gguf" in capsys.readouterr().err


@pytest.mark.slow
def test_bench_and_tune_take_a_folder(stock, tmp_path, capsys, monkeypatch):
    from mps_ops.families.attention import heuristics
    from mps_ops.families.gemm import tiles
    from mps_ops.families.quantized import tiles as packed_tiles
    from mps_ops.registry import measurements

    pytest.importorskip("mlx_lm")
    assert main(["bench", "--model", str(tmp_path), "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["decoding"]
    ways = "mps_ops float16, stock float16, mps_ops 4 bits, mlx-lm float16, mlx-lm 4 bits"
    assert ", ".join(f"{row['way']} {row['weights']}" for row in rows) == ways
    assert all(row["decoding_rate"] > 0 for row in rows)

    for module, name in (tiles, "TILES"), (packed_tiles, "TILES"), (heuristics, "SHORT_TILES"):
        monkeypatch.setattr(module, name, ())
    monkeypatch.setattr(packed_tiles, "GEMV_TILES", ())
    assert main(["tune", "--model", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    measurements.reload()
    assert all(word in printed for word in ("projections M=1", "affine4 g64", "attention"))


@pytest.mark.slow
def test_a_pretrained_model_answers(capsys, unchecked):
    command = ["generate", "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"]
    assert main([*command, "--bits", "8", "--max-new-tokens", "8"]) == 0
    assert "Paris" in capsys.readouterr().out
