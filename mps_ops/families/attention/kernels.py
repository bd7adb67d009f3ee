"""Specialises, launches and self-tests the kernels in kernels/attention/."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from mps_ops.codegen import parameters
from mps_ops.codegen.assembly import METAL_TYPES, assemble
from mps_ops.codegen.operations import STORED_AS
from mps_ops.families.attention import reference, samples
from mps_ops.families.attention.configs import AttentionConfig
from mps_ops.families.attention.geometry import Attention
from mps_ops.families.attention.problem import AttentionProblem, Pass, Variant
from mps_ops.families.axes import strided_axes
from mps_ops.families.loops.binding import with_floats
from mps_ops.runtime.integers import cdiv
from mps_ops.runtime.plan import Kernel, Plan, SelfTest
from mps_ops.runtime.self_tests import compare
from mps_ops.runtime.tensor_meta import TensorMeta

_MERGE = "attention/merge.metal"
MERGE_THREADS = 128


@dataclass(frozen=True)
class AttentionKernel(Kernel):
    variant: Variant
    tile: AttentionConfig  # without splits
    widens: bool = False  # whether the output is float32, as a split's is

    @property
    def name(self) -> str:
        variant = self.variant
        words = {
            f"attention_{variant.which.value}_{METAL_TYPES[variant.dtype]}": True,
            f"d{variant.head_size}": True,
            f"v{variant.value_size}": variant.value_size != variant.head_size,
            str(self.tile).replace(" ", "_"): True,
            "unaligned": not variant.vectorized,
            f"mask_{self._mask_type}": variant.mask_dtype,
            "softcap": variant.has_softcap,
            f"sinks_{METAL_TYPES[variant.sink_dtype]}": variant.sink_dtype != torch.float32,
            f"length_{STORED_AS[variant.length_dtype]}": variant.length_dtype != torch.int64,
            "wide": self.widens,
        }
        return "_".join(word for word in words if words[word])

    @property
    def source(self) -> str:
        variant = self.variant
        tile = {name.upper(): value for name, value in asdict(self.tile).items()}
        del tile["SPLITS"]
        return assemble(
            f"attention/{variant.which.value}.metal",
            KERNEL_NAME=self.name,
            ELEMENT=METAL_TYPES[variant.dtype],
            RESULT=METAL_TYPES[self._result_dtype],
            HEAD_SIZE=variant.head_size,
            VALUE_SIZE=variant.value_size,
            ALL_VECTORIZED=variant.vectorized,
            HAS_SOFTCAP=variant.has_softcap,
            HAS_MASK=variant.mask_dtype is not None,
            MASK=self._mask_type,
            SINK=METAL_TYPES[variant.sink_dtype],
            LENGTH_TYPE=STORED_AS[variant.length_dtype],
            **tile,
        )

    @property
    def _mask_type(self) -> str:
        return METAL_TYPES.get(self.variant.mask_dtype or torch.bool, "bool")

    @property
    def _result_dtype(self) -> torch.dtype:
        is_wide = self.widens or self.variant.which is Pass.MASK_GRAD
        return torch.float32 if is_wide else self.variant.dtype

    def launch(self, plan: Plan, attention: Attention, config: AttentionConfig) -> None:
        args, problem = attention.args, attention.problem
        absent = args.query._replace(shape=(min(args.query.numel, 1),), strides=(1,))
        optional = [args.mask, args.length, *[args.sinks] * (attention.which is Pass.FORWARD)]
        operands = [*args[:3], *(tensor or absent for tensor in optional), *attention.upstream]
        scales = with_floats(b"", [args.factor, args.softcap or 1.0])
        tiles, turns = cdiv(problem.owned_rows, config.tile), problem.interleaved_heads
        plan.launch(
            self,
            [*operands, *attention.results, scales],
            attention.pack(config.splits),
            groups=(tiles * turns, config.splits, problem.batch * problem.key_heads // turns),
            group_size=config.threads,
            config=config,
            flops=problem.flops,
        )

    def self_test(self, generator: torch.Generator) -> SelfTest:
        """Covers a whole tile and a ragged one, and blocks that are whole, cut and hidden."""
        which, tile = self.variant.which, self.tile
        queries, keys = tile.tile // 2 + 1, tile.step + 7
        if which is Pass.KEY_VALUE_GRAD:
            queries, keys = tile.step + 3, tile.tile + 3
        is_forward, window = which is Pass.FORWARD, max(queries, keys) - 3
        problem = AttentionProblem(
            self.variant, 1, 2, 2, queries, keys, False, window, True, has_sinks=is_forward
        )
        args = samples.sample_args(problem, generator, fenced=True)
        exact = samples.in_float64(args)
        out, logsumexp = reference.with_logsumexp(exact)
        upstream: Sequence[Tensor] = ()
        expected = [out, logsumexp.sum(-1)]
        if not is_forward:
            out_grad = samples.sample_rows(out.shape, problem, generator, fenced=True)
            deltas = (out * out_grad).sum(-1, keepdim=True)
            upstream = reference.Upstream(out_grad, logsumexp.float(), deltas.float())
            expected = reference.gradients(which, exact, upstream)

        def plan_self_test(plan: Plan, *metas: TensorMeta) -> list[TensorMeta]:
            results = [
                plan.allocate(x.shape, self._result_dtype) for x in expected[: 2 - is_forward]
            ]
            results += [plan.allocate(logsumexp.shape, torch.float32)] if is_forward else []
            own = args.with_tensors(metas)
            self.launch(plan, Attention(which, own, results, metas[len(args.tensors) :]), tile)
            return results

        def judge(index: int, result: Tensor) -> str | None:
            if is_forward and index == 1:
                return compare(result.sum(-1), expected[1])
            # The weights were rounded to the dtype too.
            return compare(result.to(problem.dtype), expected[index], allowance=2)

        return SelfTest([*args.tensors.values(), *upstream], plan_self_test, expected, judge)


@dataclass(frozen=True)
class MergeKernel(Kernel):
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return f"attention_merge_{METAL_TYPES[self.dtype]}"

    @property
    def source(self) -> str:
        result = METAL_TYPES[self.dtype]
        return assemble(_MERGE, KERNEL_NAME=self.name, RESULT=result, THREADS=MERGE_THREADS)

    def launch(
        self, plan: Plan, parts: Sequence[TensorMeta], results: Sequence[TensorMeta]
    ) -> None:
        """Each list has an output and its log-sum-exp. The parts' first axis counts the splits."""
        *rows, value_size = results[0].shape
        pieces = cdiv(value_size, 32)
        packed = parameters.pack(
            _MERGE,
            "MergeParams",
            splits=parts[0].shape[0],
            all_rows=math.prod(rows),
            value_size=value_size,
            pieces=parameters.divisor(pieces),
            rows=strided_axes(rows, results[0].strides[:-1]),
        )
        groups = cdiv(32 * pieces * math.prod(rows), MERGE_THREADS), 1, 1
        plan.launch(self, [*parts, *results], packed, groups=groups, group_size=MERGE_THREADS)

    def self_test(self, generator: torch.Generator) -> SelfTest:
        parts, terms = (torch.randn(35, 3, size, generator=generator) for size in (37, 2))
        parts[20:33], terms[20:33] = math.nan, reference.LOWEST  # which had no keys
        logits = terms.double().sum(-1, keepdim=True)
        expected = [(logits.softmax(0) * parts.nan_to_num()).sum(0), logits.logsumexp(0)]

        def plan_self_test(plan: Plan, *metas: TensorMeta) -> list[TensorMeta]:
            results = [plan.allocate((3, 37), self.dtype), plan.allocate((3, 2), torch.float32)]
            self.launch(plan, metas, results)
            return results

        def judge(index: int, result: Tensor) -> str | None:
            return compare(result.sum(-1) if index else result, expected[index])

        return SelfTest([parts, terms], plan_self_test, expected, judge)
