"""Prints the attention tables of benchmarks/README.md: python -m benchmarks.nvidia.attention

Every contender's result is compared with float64 before it is timed. "Ours" is the fastest of
`registry.candidates`, as the tuner would choose, and "by rule" is the first.
"""

import functools
import itertools
import re
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.nvidia import wide_loads
from benchmarks.nvidia.contenders import Contender, operands, our_candidates, peer, require_right
from benchmarks.nvidia.tables import Table, Times, log, main
from benchmarks.nvidia.timing import copy_bandwidth, time_all
from mps_ops.compiler.compiled import Compiled
from mps_ops.compiler.ir import shaping
from mps_ops.compiler.ir.nodes import Input
from mps_ops.compiler.scheduling.schedule import retargeted
from mps_ops.families.attention import reference, samples
from mps_ops.families.attention.args import AttentionArgs
from mps_ops.families.attention.problem import Pass
from mps_ops.frontend.fuse import fuse
from mps_ops.ops.operator import OPERATORS
from mps_ops.registry import candidates
from mps_ops.sim.nvidia import CudaGroups, CudaPlan
from tools import mlx_attention
from tools.peers import PeerLaunch

_HEADS = 16
_TOKENS = 4096
_LONG_CACHE = 32768
_STEEL_TILES = list(itertools.product((32, 64), (16, 32), (1, 2)))


def _args(
    size: int, queries: int, keys: int, heads: int, key_heads: int, dtype: torch.dtype
) -> AttentionArgs:
    shapes = (heads, queries), (key_heads, keys), (key_heads, keys)
    query, key, value = (torch.randn(1, *x, size, device="cuda", dtype=dtype) for x in shapes)
    return AttentionArgs(query, key, value)


def _ours(operator: str, *arguments: object) -> dict[str, Contender]:
    """The rules' choice comes first."""
    plan = OPERATORS[operator].plan
    configs = candidates(operator, *arguments)
    return {str(config): CudaPlan(plan, *arguments, config=config) for config in configs}


def _race(title: str, entrants: dict[str, Contender], expected: Tensor) -> Times:
    """`expected` is of the first heads."""
    heads = expected.shape[1]
    firsts = {name: lambda run=run: run()[:, :heads] for name, run in entrants.items()}
    require_right(dict(firsts), expected, allowance=2)
    log[title] = time_all(entrants)
    return log[title]


def _first_group(args: AttentionArgs) -> AttentionArgs:
    group = args.heads // args.key_heads
    few = {"query": args.query[:, :group], "key": args.key[:, :1], "value": args.value[:, :1]}
    return samples.in_float64(args._replace(**few))


def _forward_times(title: str, args: AttentionArgs, **others: Contender) -> Times:
    entrants = _ours("_attention", *args, True) | others
    return _race(title, entrants, reference.with_logsumexp(_first_group(args))[0])


def _best(times: Times, prefix: str = "") -> float:
    """Returns the least time of those with this prefix; or with none, of ours."""
    return min(time for name, time in times.items() if re.match(prefix or r"\d", name))


@functools.cache
def _gemm_rate() -> float:
    x, w = operands(2048, 4096, 4096, torch.half)
    log["gemm"] = time_all(our_candidates(x, w))
    return 2 * 2048 * 4096**2 / min(log["gemm"].values())


@functools.cache
def _prefill_times(size: int, is_causal: bool) -> Times:
    args = _args(size, _TOKENS, _TOKENS, _HEADS, _HEADS, torch.half)._replace(is_causal=is_causal)
    return _forward_times(f"prefill {size} {is_causal}", args)


def prefill() -> Table:
    """Forward in float16, 16 heads of 4096 tokens, counting visible scores"""
    yield ["D", "causal", "ms", "TFLOP/s", "of our best GEMM", "by rule", "of the unmasked time"]
    for size, is_causal in itertools.product((64, 128), (False, True)):
        times = _prefill_times(size, is_causal)
        flops = 4 * _HEADS * size * _TOKENS * ((_TOKENS + 1) / 2 if is_causal else _TOKENS)
        best, by_rule = _best(times), next(iter(times.values()))
        shares = (f"{flops / time / _gemm_rate():.0%}" for time in (best, by_rule))
        figures = f"{best * 1e3:.2f}", f"{flops / best / 1e12:.0f}", *shares
        unmasked = _best(_prefill_times(size, False))
        yield [str(size), _word(is_causal), *figures, f"{best / unmasked:.2f}"]


def _word(flag: bool) -> str:
    return "yes" if flag else "no"


def window() -> Table:
    """A window of 512 in 8192 causal tokens, in float16"""
    yield ["D", "causal ms", "window ms", "ratio"]
    for size in 64, 128:
        args = _args(size, 8192, 8192, _HEADS, _HEADS, torch.half)._replace(is_causal=True)
        whole, short = (
            _best(_forward_times(f"window {size} {width}", args._replace(window=width)))
            for width in (None, 512)
        )
        yield [str(size), f"{whole * 1e3:.2f}", f"{short * 1e3:.2f}", f"{short / whole:.2f}"]


def _peer(launches: Sequence[PeerLaunch], out: Tensor) -> Contender:
    return peer([one._replace(source=wide_loads.in_attention(one.source)) for one in launches], out)


def steel() -> Table:
    """Forward in float32, against MLX's steel attention at its best"""
    yield ["D", "causal", "ours ms", "steel ms", "ratio", "by rule"]
    for size, is_causal in itertools.product((64, 128), (False, True)):
        args = _args(size, _TOKENS, _TOKENS, _HEADS, _HEADS, torch.float32)
        peers = {}
        for tile in _STEEL_TILES:
            staged = tile[0] * (size + 4) * (tile[2] == 1) + (tile[1] + 4) * size
            can_exchange = tile[2] == 1 or 2 * tile[0] * tile[1] <= (tile[1] + 4) * size
            if 4 * staged <= 32 * 1024 and can_exchange:
                out = torch.full_like(args.query, torch.nan)
                launch = mlx_attention.steel(*args[:3], out, tile, is_causal)
                peers[f"steel {tile}"] = _peer([launch], out)
        title = f"steel {size} {is_causal}"
        times = _forward_times(title, args._replace(is_causal=is_causal), **peers)
        ours, theirs = _best(times), _best(times, "steel")
        ratios = (f"{theirs / time:.2f}x" for time in (ours, next(iter(times.values()))))
        yield [str(size), _word(is_causal), f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}", *ratios]


def _deltas(out: Tensor, out_grad: Tensor) -> Contender:
    inputs = [Input.like(out), Input.like(out_grad)]
    compiled = Compiled(inputs, [shaping.reduce("sum", inputs[0] * inputs[1], [3])])
    return lambda: compiled([out, out_grad])[0]


def backward() -> Table:
    """Backward's three launches in float16, over the forward time"""
    yield ["D", "causal", "deltas ms", "query ms", "key and value ms", "ratio", "by rule"]
    for size, is_causal in itertools.product((64, 128), (False, True)):
        args = _args(size, _TOKENS, _TOKENS, _HEADS, _HEADS, torch.half)
        args = args._replace(is_causal=is_causal)
        (out, logsumexp), out_grad = reference.with_logsumexp(args), torch.randn_like(args.query)
        with retargeted("cuda", CudaGroups()):
            deltas = _deltas(out, out_grad)
            upstream = reference.Upstream(out_grad, logsumexp, deltas())
            passes = [time_all({"1": deltas})]
        for which in Pass.QUERY_GRAD, Pass.KEY_VALUE_GRAD:
            entrants = _ours("_attention_grad", *args, True, *upstream, which.value)
            few = reference.Upstream(*(tensor[:, :1] for tensor in upstream))
            expected = reference.gradients(which, _first_group(args), few)[0]
            passes.append(_race(f"{which.value} {size} {is_causal}", entrants, expected))
        forward = _prefill_times(size, is_causal)
        ratios = (sum(map(pick, passes)) / pick(forward) for pick in (_best, _by_rule))
        cells = (f"{_best(times) * 1e3:.2f}" for times in passes)
        yield [str(size), _word(is_causal), *cells, *(f"{ratio:.2f}x" for ratio in ratios)]


def _by_rule(times: Times) -> float:
    return next(iter(times.values()))


def _vector_settings(group: int) -> list[tuple[int, int]]:
    sharing = [0, *(count for count in (2, 4, 8) if count <= group)]
    return [(0, 0), *itertools.product((32, 128, 512, 1024), sharing)]


def decode() -> Table:
    """One query on 32768 keys of 134 MB in float16, against a copy and MLX's sdpa_vector"""
    yield ["D", "group", "us", "of a copy's bandwidth", "by rule", "sdpa_vector us", "ratio"]
    for size, group in itertools.product((64, 128), (1, 4, 8)):
        # The smaller head comes twice as often, so that it lies as far past the cache.
        args = _args(size, 1, _LONG_CACHE, 8 * group * 128 // size, 8 * 128 // size, torch.half)
        peers = {}
        for setting in _vector_settings(group):
            out = torch.full_like(args.query, torch.nan)
            peers[f"vector {setting}"] = _peer(mlx_attention.vector(*args[:3], out, *setting), out)
        times = _forward_times(f"decode {size} {group}", args, **peers)
        ours, theirs = _best(times), _best(times, "vector")
        copying = 2 * args.key.nbytes / copy_bandwidth()
        shares = (f"{copying / time:.0%}" for time in (ours, _by_rule(times)))
        against = f"{theirs * 1e6:.1f}", f"{theirs / ours:.2f}x"
        yield [str(size), str(group), f"{ours * 1e6:.1f}", *shares, *against]


def length() -> Table:
    """One query on 512 keys, in a buffer of 32768 and in one of 512; 32 heads on 8, in float16"""
    yield ["D", "long buffer us", "short buffer us", "ratio", "by rule"]
    for size in 64, 128:
        times = []
        for keys in _LONG_CACHE, 512:
            args = _args(size, 1, keys, 32, 8, torch.half)
            args = args._replace(length=torch.tensor(512, device="cuda"))
            times.append(_forward_times(f"length {size} {keys}", args))
        ratios = (f"{pick(times[0]) / pick(times[1]):.2f}x" for pick in (_best, _by_rule))
        yield [str(size), *(f"{_best(own) * 1e6:.1f}" for own in times), *ratios]


def memory() -> Table:
    """Forward and backward on 16384 causal tokens in float16, checked against CUDA's own"""
    yield ["D", "peak beyond the operands, over the query's bytes", "largest error"]
    for size in 64, 128:
        inputs = [x.requires_grad_() for x in _args(size, 16384, 16384, 8, 8, torch.half)[:3]]
        out_grad = torch.randn_like(inputs[0])

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return F.scaled_dot_product_attention(query, key, value, is_causal=True)

        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        with retargeted("cuda", CudaGroups()):
            ours = torch.autograd.grad(fuse(attend)(*inputs), inputs, out_grad)
        peak = torch.cuda.max_memory_allocated() - before
        wide = [x.float() for x in inputs]
        theirs = torch.autograd.grad(attend(*wide), wide, out_grad.float())
        error = max(float((a - b).abs().max()) for a, b in zip(ours, theirs, strict=True))
        yield [str(size), f"{peak / inputs[0].nbytes:.2f}", f"{error:.1e}"]


if __name__ == "__main__":
    main(__doc__, prefill, window, backward, steel, decode, length, memory)
