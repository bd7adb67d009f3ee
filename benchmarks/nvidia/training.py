"""The fused loss, and a LoRA step of Llama 1B: python -m benchmarks.nvidia.training"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import mps_ops
from benchmarks.nvidia import tables
from benchmarks.nvidia.timing import capture_stream, time_all
from mps_ops.compiler.lowering.rules import Options
from mps_ops.compiler.scheduling.schedule import retargeted
from mps_ops.frontend.fuse import fuse_function
from mps_ops.sim.nvidia import CudaGroups
from mps_ops.tuning.models import MODELS, error_of, with_lora

_TOKENS, _WIDTH, _VOCABULARY = 2048, 2048, 128256


def _with_peak(work: Callable[[], Any]) -> tuple[Any, int]:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return work(), torch.cuda.max_memory_allocated() - before


def _unfused(x: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    logits = F.linear(x, weight)
    return F.cross_entropy(logits, target), logits  # which must then be stored


def loss() -> tables.Table:
    """Forward and backward in bfloat16, by rule: 2048 tokens of 2048, and 128256 classes"""
    yield ["Head", "Fused ms", "Over unfused", "Peak MB", "Unfused peak MB", "Largest error"]
    x, weight = (torch.randn(n, _WIDTH, device="cuda") for n in (_TOKENS, _VOCABULARY))
    x, weight = x.bfloat16().requires_grad_(), (weight * _WIDTH**-0.5).bfloat16()
    target = torch.randint(_VOCABULARY, (_TOKENS,), device="cuda")
    unfused = fuse_function(_unfused, Options(save_matmuls=True))
    ways = {"fused": mps_ops.functional.linear_cross_entropy, "unfused": lambda *x: unfused(*x)[0]}

    def step(function: Any, *operands: Tensor) -> tuple[Tensor, ...]:
        trained = [operand for operand in operands if operand.requires_grad]
        return torch.autograd.grad(function(*operands, target), trained)

    for weight.requires_grad in False, True:
        expected = step(lambda *own: _unfused(*own)[0], x.float(), weight.float())
        steps = {name: functools.partial(step, way, x, weight) for name, way in ways.items()}
        with retargeted("cuda", CudaGroups()), torch.cuda.stream(capture_stream()):
            (grads, peak), (_, other_peak) = map(_with_peak, steps.values())
            error = max(map(error_of, grads, expected))
            times = time_all(steps)
        assert error < 2**-7, f"the gradients are off by {error}"
        figures = f"{1e3 * times['fused']:.1f}", f"{times['fused'] / times['unfused']:.2f}x"
        sizes = (f"{size / 1e6:.0f}" for size in (peak, other_peak))
        yield ["Trained" if weight.requires_grad else "Frozen", *figures, *sizes, f"{error:.1e}"]


def llama() -> tables.Table:
    """LoRA on all linear layers, 2048 tokens. The error is of all gradients, against float32"""
    import mps_ops.hf

    yield ["Way", "Loss", "Error", "Peak GB beyond the weights"]
    model = with_lora(MODELS["llama-1b"].example("cuda", torch.bfloat16).model).train()
    ids = torch.randint(_VOCABULARY, (1, _TOKENS), device="cuda")

    def step(own: Any) -> tuple[float, Tensor]:
        value = own(input_ids=ids, labels=ids, use_cache=False).loss
        grads = torch.autograd.grad(value, [x for x in own.parameters() if x.requires_grad])
        return value.item(), torch.cat([grad.flatten() for grad in grads])

    exact_loss, exact = step(copy.deepcopy(model).float())
    yield ["Stock in float32", f"{exact_loss:.4f}", "", ""]

    def row(way: str) -> list[str]:
        (value, grads), peak = _with_peak(lambda: step(model))
        return [way, f"{value:.4f}", f"{error_of(grads, exact):.1e}", f"{peak / 1e9:.2f}"]

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        yield row("Stock, with attention unfused as on a Mac")
    yield row("Stock, with CUDA's fused attention")
    mps_ops.hf.optimize(model)
    with retargeted("cuda", groups := CudaGroups()):
        groups.only_compiles = True
        step(model)
        groups.only_compiles = False
        yield row("Ours")


if __name__ == "__main__":
    tables.main(__doc__, loss, llama)
