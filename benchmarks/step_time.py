"""Host cost of a compiled Llama's step, over eager's. Run: python -m benchmarks.step_time

Eager runs on tiny CPU tensors. Off a Mac our launches are skipped, but ATen's still run.
"""

import copy
import inspect
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers  # whose models must load only after the simulator

import mps_ops
from benchmarks.host_time import launches_skipped
from mps_ops import _C
from mps_ops.frontend.backend import compile_graph

Step = Callable[[], object]
_LAYERS = 16
_ROUNDS = 30

_in_the_graph: list[float] = []  # the seconds of each call, without Dynamo's guards and bytecode


def python_calls(step: Step) -> int:
    """Counts the Python functions that a step enters, in backward too."""
    count = 0

    def note(frame: object, event: str, argument: object) -> None:
        nonlocal count
        count += event == "call"

    sys.setprofile(note)
    try:
        step()
    finally:
        sys.setprofile(None)
    return count


def _decoding(model: Any, forward: Any, is_static: bool) -> Step:
    cache = transformers.DynamicCache()
    if is_static:
        cache = transformers.StaticCache(model.config, max_cache_len=64)
    is_renamed = "cache" in inspect.signature(model.forward).parameters
    given = {"cache" if is_renamed else "past_key_values": cache}
    token = torch.ones(1, 1, dtype=torch.long, device=model.device)
    with torch.no_grad():
        model(token.repeat(1, 3), **given)
    return torch.no_grad()(lambda: forward(token, **given))


def _new_prompts(model: Any, forward: Any) -> Step:
    lengths = iter(range(17, 2**30))
    tokens = torch.ones(1, 4096, dtype=torch.long, device=model.device)
    return torch.no_grad()(lambda: forward(tokens[:, : next(lengths)].clone(), use_cache=False))


def _training(model: Any, forward: Any) -> Step:
    tokens = torch.ones(1, 4, dtype=torch.long, device=model.device)
    parameters = list(model.parameters())

    def step() -> None:
        forward(tokens, labels=tokens, use_cache=False).loss.backward()
        for parameter in parameters:
            parameter.grad = None

    return step


WORKS: dict[str, Callable[[Any, Any], Step]] = {
    "A token, static cache": lambda model, forward: _decoding(model, forward, True),
    "A token, growing cache": lambda model, forward: _decoding(model, forward, False),
    "A training step": _training,
    "A prompt of a new length": _new_prompts,
}


def _timed_backend(module: torch.fx.GraphModule, inputs: list[object]) -> Callable[..., object]:
    run = compile_graph(module, inputs)

    def timed(*values: object) -> object:
        start = time.perf_counter()
        results = run(*values)
        _in_the_graph.append(time.perf_counter() - start)
        return results

    return timed


def _steps(work: str, layers: int) -> tuple[Step, Step]:
    """Returns eager's step and ours, after enough calls for Dynamo to have settled."""
    sizes: Any = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 64}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=layers, num_attention_heads=4, num_key_value_heads=2
    )
    eager = transformers.LlamaForCausalLM(config)
    model = copy.deepcopy(eager).to("mps")
    torch.compiler.reset()
    compiled = torch.compile(model.forward, backend=_timed_backend, fullgraph=True)
    steps = WORKS[work](eager, eager.forward), WORKS[work](model, compiled)
    for step in steps * 4:
        step()
    return steps


def _seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def measure(work: str) -> list[str]:
    with_two = python_calls(_steps(work, 2)[1])
    steps = _steps(work, _LAYERS)
    calls = [python_calls(step) for step in steps]
    with launches_skipped():
        rounds = [[_seconds(step) for step in steps] for _ in range(_ROUNDS)]
    eager, ours = (statistics.median(times) for times in zip(*rounds, strict=True))
    for_each_layer = (calls[1] - with_two) / (_LAYERS - 2)
    inside = statistics.median(_in_the_graph[-_ROUNDS:])
    times = f"{1e3 * eager:.2f}", f"{ours / eager:.2f}", f"{inside / eager:.2f}"
    return [work, *times, *map(str, calls), f"{for_each_layer:.0f}"]


@torch.no_grad()
def measure_memory(count: int) -> None:
    """A layer and a sum over a cache, at each of so many lengths."""
    layer = torch.nn.Linear(8, 8, device="mps")
    compiled = torch.compile(lambda x, past: layer(x) + past.sum(0), backend="mps_ops")
    x, cache = torch.ones(1, 8, device="mps"), torch.ones(count + 2, 1, device="mps")
    unit = 1 if sys.platform == "darwin" else 1024
    print("\n| Distinct lengths | Peak MB | Plans held |\n|---|---|---|")
    for length in range(1, count + 1):
        compiled(x, cache[:length])
        if length % (count // 4) == 0:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
            print(f"| {length} | {peak:.0f} | {_C.plan_cache_statistics()['plans']} |")


if __name__ == "__main__":
    mps_ops.sim.enable()
    torch.set_num_threads(1)
    torch.autograd.set_multithreading_enabled(False)  # so that backward is counted, and skipped
    titles = ["Work", "Eager ms", "Ours", "In the forward graph"]
    titles += ["Eager's Python calls", "Ours", "For each added layer"]
    print("|", " | ".join(titles), "|\n" + "|---" * len(titles) + "|")
    for name in WORKS:
        print("|", " | ".join(measure(name)), "|", flush=True)
    measure_memory(100_000)
