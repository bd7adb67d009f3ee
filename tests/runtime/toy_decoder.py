"""Toy operators for what plans can do: writes, run-time ints, integer inputs and ATen steps."""

import struct
from dataclasses import dataclass

import torch

from mps_ops.ops.operator import LOWER_PRECISION, Operator
from mps_ops.runtime.plan import Kernel, SelfTest
from mps_ops.runtime.runtime_values import Patch

WIDTH = 32


@dataclass(frozen=True)
class RowKernel(Kernel):
    """One thread for each column. `start` is in elements, and is patched at each call."""

    label: str
    source_type: str
    body: str

    @property
    def name(self):
        return f"toy_{self.label}"

    @property
    def source(self):
        return f"""
[[kernel, max_total_threads_per_threadgroup(64)]]
void {self.name}(device {self.source_type}* source, device float* target, constant uint& start,
                 uint column [[thread_position_in_grid]]) {{
  {self.body}
}}"""

    def launch(self, plan, source, target, row):
        plan.launch(
            self,
            [source, target],
            struct.pack("I", 0),
            groups=(1, 1, 1),
            group_size=WIDTH,
            patches=[Patch(row, 0, scale=WIDTH)],
        )

    def self_test(self, generator):
        cache = torch.randn(4, WIDTH, generator=generator)
        if self.label == "prefix_sum":
            inputs, expected = [cache, torch.zeros(WIDTH)], cache.double()[:3].sum(0)
        else:
            dtype = torch.uint8 if "uchar" in self.source_type else torch.uint32
            codes = torch.randint(200, (WIDTH,), generator=generator).to(dtype)
            inputs, expected = [codes, cache], cache.double()
            expected[2] = codes.double()

        def plan_self_test(plan, source, target):
            self.launch(plan, source, target, plan.bounded(2, 0, 3, "row"))
            return [target]

        return SelfTest(inputs, plan_self_test, [expected])


STORE = "target[start + column] = float(source[column]);"
STORES = {
    torch.uint8: RowKernel("store_uchar", "const uchar", STORE),
    torch.uint32: RowKernel("store_uint", "const uint", STORE),
}
PREFIX_SUM = RowKernel(
    "prefix_sum",
    "const float",
    f"""float sum = 0;
  for (uint i = column; i <= start + column; i += {WIDTH}) {{ sum += source[i]; }}
  target[column] = sum;""",
)


def _store_reference(position, codes, cache):
    cache[position] = codes.to(cache.dtype)


def _plan_store(plan, position, codes, cache):
    STORES[codes.dtype].launch(plan, codes, cache, position)


def _decode_reference(position, codes, cache):
    _store_reference(position, codes, cache)
    return cache[: position + 1].sum(0)


def _plan_decode(plan, out, position, codes, cache):
    _plan_store(plan, position, codes, cache)
    PREFIX_SUM.launch(plan, cache, out, position)


_SHARED = {
    "autocast": LOWER_PRECISION,
    "input_dtypes": {"codes": STORES, "cache": [torch.float32, torch.float16]},
    "runtime_ints": {"position": lambda position, codes, cache: (0, cache.shape[0] - 1)},
}
store = Operator(
    schema="_toy_store(SymInt position, Tensor codes, Tensor(a!) cache) -> ()",
    label="store",
    shapes=lambda *args: [],
    reference=_store_reference,
    planner=_plan_store,
    **_SHARED,
).register()
decode = Operator(
    schema="_toy_decode(SymInt position, Tensor codes, Tensor(a!) cache) -> Tensor",
    label="decode",
    shapes=lambda *args: [(WIDTH,)],
    dtypes=lambda *args: [torch.float32],
    reference=_decode_reference,
    planner=_plan_decode,
    **_SHARED,
).register()
