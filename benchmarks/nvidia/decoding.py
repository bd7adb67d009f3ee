"""A token of Llama 1B after `mps_ops.hf.optimize`: python -m benchmarks.nvidia.decoding

The weights are random and float16, and the cache holds 512 tokens. The host is left out.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import mps_ops.hf
from benchmarks.nvidia import tables
from benchmarks.nvidia.timing import copy_bandwidth, time_all
from mps_ops.compiler.scheduling.schedule import retargeted
from mps_ops.sim.nvidia import CudaGroups
from mps_ops.tuning.models import MODELS, error_of


def _next_token(model: Any, cache: Any, token: Tensor) -> Callable[[], Tensor]:
    def step() -> Tensor:
        logits: Tensor = model(input_ids=token, cache=cache, use_cache=True).logits
        logits[:, -1].float().argmax(-1)
        cache.crop(-1)
        return logits

    return step


@torch.no_grad()
def token() -> tables.Table:
    """Reading is at a copy's bandwidth. The error is against stock on the same weights."""
    yield ["Weights", "MB", "Our launches", "Microseconds", "Over reading them", "Error"]
    dense, inputs = MODELS["llama-1b"].example("cuda", torch.float16)
    prompt = inputs["input_ids"]
    for name, model in ("float16", dense), ("4 bits", mps_ops.quantize(copy.deepcopy(dense))):
        cache = model(prompt, use_cache=True).past_key_values
        step, groups = _next_token(model, cache, prompt[:, :1]), CudaGroups()
        expected = step()
        mps_ops.hf.optimize(model)
        with retargeted("cuda", groups):
            for groups.only_compiles in True, False:
                error = error_of(step(), expected)
            launches, seconds = groups.launch_count, time_all({name: step})[name]
        assert error < 1e-2, f"the logits are off by {error} with {name}"
        size = sum({x.data_ptr(): x.nbytes for x in model.state_dict().values()}.values())
        times = f"{1e6 * seconds:.0f}", f"{seconds * copy_bandwidth() / size:.2f}x"
        yield [name, f"{size / 1e6:.0f}", str(launches), *times, f"{error:.1e}"]


if __name__ == "__main__":
    tables.main(__doc__, token)
