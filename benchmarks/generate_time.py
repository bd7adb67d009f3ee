"""Host cost of transformers' generate after `optimize`. Run: python -m benchmarks.generate_time

Eager runs on tiny CPU tensors. Off a Mac our launches are skipped, but ATen's still run.
"""

import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers  # whose models must load only after the simulator

import mps_ops
from benchmarks.host_time import launches_skipped
from benchmarks.step_time import python_calls
from mps_ops.tuning.models import MODELS

_TOKENS = 50
_ROUNDS = 7


def _models(layers: int) -> tuple[Any, Any]:
    import mps_ops.hf

    sizes: Any = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 64}
    heads: Any = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=layers)
    eager = transformers.LlamaForCausalLM(config).eval()
    return eager, mps_ops.hf.optimize(copy.deepcopy(eager).to("mps"))


def _generating(model: Any, tokens: int, prompt: int = 8) -> Callable[[], object]:
    """No token ends the text, but generate still looks for one."""
    ids = torch.ones(1, prompt, dtype=torch.long, device=model.device)
    return lambda: model.generate(ids, max_new_tokens=tokens, eos_token_id=64, pad_token_id=0)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _for_a_token(measure: Callable[[Callable[[], object]], float], model: Any) -> float:
    return (measure(_generating(model, 2 + _TOKENS)) - measure(_generating(model, 2))) / _TOKENS


def _kernels_of_llama_1b() -> tuple[float, float]:
    """Returns ours and stock's in a token, with 512 in the cache. Off a Mac, it takes a minute."""
    model = MODELS["llama-1b"].example("meta", torch.float16).model.to_empty(device="mps")
    model.tie_weights()
    for tensor in *model.parameters(), *model.buffers():
        tensor.data.fill_(0.01)
    mps_ops.hf.optimize(model)
    ids, counts = torch.ones(1, 513, dtype=torch.long, device="mps"), []
    states = torch.zeros(1, 8, 512, 64, dtype=torch.float16, device="mps")
    for tokens in 1, 2, 4:  # the first is for the trace's own work
        cache = transformers.DynamicCache([(states, states)] * 16)
        with mps_ops.trace(stock=True) as trace:
            model.generate(ids, cache=cache, max_new_tokens=tokens, eos_token_id=2)
        counts.append((len(trace.launches), len(trace.stock)))
    ours, stock = ((later - earlier) / 2 for earlier, later in zip(*counts[1:], strict=True))
    return ours, stock


def main() -> None:
    mps_ops.sim.enable("M4 Pro")
    torch.set_num_threads(1)
    deep = _models(32)[1]
    first, second = (_seconds(_generating(deep, tokens)) for tokens in (1, 2))
    print(f"32 layers: the first token takes {first:.1f} s, and the second {second:.1f} s more.")
    for length in range(17, 49):  # so that each kernel is compiled
        _generating(deep, 1, length)() if length % 8 == 1 else None
    with launches_skipped():
        prompts = [_generating(deep, 1, length) for length in range(42, 48)]
        added = statistics.median(_seconds(work) - _seconds(work) for work in prompts)
    print(f"A new prompt length adds {1e3 * added:.0f} ms.")

    models, shallow = _models(16), _models(2)[1]
    for model in *models, shallow:
        _generating(model, 3)()
    eager, ours, fewer = (_for_a_token(python_calls, model) for model in (*models, shallow))
    print(f"Python calls a token: {eager:.0f} eager, {ours:.0f} ours, {fewer:.0f} with 2 layers.")
    with launches_skipped():
        rounds = [[_for_a_token(_seconds, model) for model in models] for _ in range(_ROUNDS)]
    eager, ours = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"16 layers: a token takes {1e3 * eager:.2f} ms eager, and {ours / eager:.2f} of that.")
    print(
        "Llama 1B: a token is {:g} kernels of ours, and {:g} of stock's.".format(
            *_kernels_of_llama_1b()
        )
    )


if __name__ == "__main__":
    main()
