"""Five well-known models at their real sizes, with random weights, for the benchmarks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

LIBRARIES = "transformers", "diffusers"


class Example(NamedTuple):
    model: torch.nn.Module
    inputs: dict[str, Any]


class Model(NamedTuple):
    title: str
    build: Callable[[], Example]  # on the default device
    unit: str | None = None  # of what a step gets through
    count: int = 1

    def example(self, device: str, dtype: torch.dtype) -> Example:
        """In eval mode. The model gives a tuple, whose first item is its result."""
        with torch.device(device):
            model, inputs = self.build()
        _calibrate(model, inputs)

        def cast(value: Any) -> Any:
            is_float = isinstance(value, Tensor) and value.is_floating_point()
            return value.to(dtype) if is_float else value

        named = {name: cast(value) for name, value in inputs.items()}
        return Example(torch.nn.Module.to(model, dtype).eval(), {**named, "return_dict": False})


@torch.no_grad()
def _calibrate(model: torch.nn.Module, inputs: dict[str, Any]) -> None:
    """With BatchNorm's initial statistics, a deep model's activations leave float16's range."""
    norms = [each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    if norms:
        model.train()(**inputs)


def error_of(result: Tensor, expected: Tensor) -> float:
    """The norm of the difference, over that of what is expected."""
    return float((result.float() - expected.float()).norm() / expected.float().norm())


def _gpt2() -> Example:
    from transformers import GPT2Config, GPT2LMHeadModel

    return Example(GPT2LMHeadModel(GPT2Config()), {"input_ids": torch.randint(50257, (1, 1024))})


def _llama() -> Example:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    return Example(LlamaForCausalLM(config), {"input_ids": torch.randint(128256, (1, 512))})


def _resnet() -> Example:
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(num_labels=1000))
    return Example(model, {"pixel_values": torch.randn(32, 3, 224, 224)})


def _mobilenet() -> Example:
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    # Padded by the convolutions themselves, as torchvision's is.
    config = MobileNetV2Config(num_labels=1000, tf_padding=False)
    return Example(
        MobileNetV2ForImageClassification(config), {"pixel_values": torch.randn(32, 3, 224, 224)}
    )


def _unet() -> Example:
    from diffusers import UNet2DConditionModel

    inputs = {
        "sample": torch.randn(2, 4, 64, 64),
        "timestep": torch.tensor([500]),
        "encoder_hidden_states": torch.randn(2, 77, 768),
    }
    return Example(UNet2DConditionModel(sample_size=64, cross_attention_dim=768), inputs)


MODELS = {
    "gpt2": Model("GPT-2 small, prefill of 1024", _gpt2, "tokens", 1024),
    "llama-1b": Model("Llama 1B, prefill of 512", _llama, "tokens", 512),
    "resnet-50": Model("ResNet-50, batch 32", _resnet, "images", 32),
    "mobilenet-v2": Model("MobileNetV2, batch 32", _mobilenet, "images", 32),
    "sd15-unet": Model("Stable Diffusion 1.5 UNet, batch 2", _unet),
}
