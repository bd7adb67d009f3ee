"""Builds well-known models with random weights, at full size or tiny for the simulator."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Example(NamedTuple):
    model: Any  # a torch.nn.Module
    inputs: dict[str, Any]


class Model(NamedTuple):
    title: str
    build: Callable[[bool], Example]  # on the default device; tiny if it is given True
    unit: str | None  # in which throughput is counted
    library: str = "transformers"

    def example(self, device: str, dtype: torch.dtype, small: bool = False) -> Example:
        """Returns the model in eval mode, and its inputs. Its result comes first in a tuple."""
        with torch.device(device):
            model, inputs = self.build(small)
        _calibrate(model, inputs)

        def cast(tensor: Tensor) -> Tensor:
            return tensor.to(dtype) if tensor.is_floating_point() else tensor

        named = {name: cast(value) for name, value in inputs.items()}
        return Example(torch.nn.Module.to(model, dtype).eval(), {**named, "return_dict": False})


@torch.no_grad()
def _calibrate(model: torch.nn.Module, inputs: dict[str, Tensor]) -> None:
    """Sets BatchNorm's statistics. With the initial ones, a deep model overflows float16."""
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    if norms:
        model.train()(**inputs)


def error_of(result: Tensor, expected: Tensor) -> float:
    """Returns the relative error, in the L2 norm."""
    return float((result.float() - expected.float()).norm() / expected.float().norm())


def with_lora(model: Any) -> Any:
    """Adds adapters of rank 16 to all linear layers. Unlike a new one's, every gradient counts."""
    import peft

    config = peft.LoraConfig(
        r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    wrapped = peft.get_peft_model(model, config)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in wrapped.named_parameters():
        if "lora_" in name:
            values = torch.randn(parameter.shape, generator=generator, device="cpu")
            parameter.data.copy_(values * 0.1 * parameter.shape[1] ** -0.5)
    return wrapped


def _tokens(vocab_size: int, count: int) -> dict[str, Tensor]:
    return {"input_ids": torch.randint(vocab_size, (1, count))}


def _images(small: bool) -> dict[str, Tensor]:
    return {"pixel_values": torch.randn((4, 3, 32, 32) if small else (32, 3, 224, 224))}


def _gpt2(small: bool) -> Example:
    from transformers import GPT2Config, GPT2LMHeadModel

    tiny: Any = {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 64}
    config = GPT2Config(**tiny, bos_token_id=0, eos_token_id=0) if small else GPT2Config()
    return Example(GPT2LMHeadModel(config), _tokens(config.vocab_size, 24 if small else 1024))


def _llama(small: bool) -> Example:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=64 if small else 128256,
        hidden_size=32 if small else 2048,
        intermediate_size=48 if small else 8192,
        num_hidden_layers=2 if small else 16,
        num_attention_heads=4 if small else 32,
        num_key_value_heads=2 if small else 8,
        tie_word_embeddings=True,
    )
    return Example(LlamaForCausalLM(config), _tokens(config.vocab_size, 24 if small else 512))


def _resnet(small: bool) -> Example:
    from transformers import ResNetConfig, ResNetForImageClassification

    tiny: Any = {"embedding_size": 8, "hidden_sizes": [32, 32], "depths": [1, 1]} if small else {}
    config = ResNetConfig(**tiny)
    config.num_labels = 1000
    return Example(ResNetForImageClassification(config), _images(small))


def _mobilenet(small: bool) -> Example:
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    # As in torchvision, there are no separate padding layers.
    config = MobileNetV2Config(tf_padding=False, depth_multiplier=0.1 if small else 1.0)
    config.num_labels = 1000
    return Example(MobileNetV2ForImageClassification(config), _images(small))


def _unet(small: bool) -> Example:
    from diffusers import UNet2DConditionModel

    tiny = {
        "block_out_channels": (16, 16),
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "layers_per_block": 1,
        "norm_num_groups": 2,
        "attention_head_dim": 2,
    }
    side, words, width = (4, 3, 16) if small else (64, 77, 768)
    inputs = {
        "sample": torch.randn(2, 4, side, side),
        "timestep": torch.tensor([500]),
        "encoder_hidden_states": torch.randn(2, words, width),
    }
    return Example(
        UNet2DConditionModel(cross_attention_dim=width, **(tiny if small else {})), inputs
    )


MODELS = {
    "gpt2": Model("GPT-2 small, prefill of 1024", _gpt2, "tokens"),
    "llama-1b": Model("Llama 1B, prefill of 512", _llama, "tokens"),
    "resnet-50": Model("ResNet-50, batch 32", _resnet, "images"),
    "mobilenet-v2": Model("MobileNetV2, batch 32", _mobilenet, "images"),
    "sd15-unet": Model("Stable Diffusion 1.5 UNet, batch 2", _unet, None, "diffusers"),
}


def plain_name(name: str) -> str:
    """Drops the case and the punctuation of a model's name, which people write in many ways."""
    return "".join(filter(str.isalnum, name.lower()))
