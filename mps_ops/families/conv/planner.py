"""Plans a convolution in any role, with its epilogue."""

import math
from typing import Any

from mps_ops.families.conv.args import ConvArgs
from mps_ops.families.conv.configs import DepthwiseConfig, WinogradConfig
from mps_ops.families.conv.depthwise import try_depthwise
from mps_ops.families.conv.geometry import Conv, as_if_copied
from mps_ops.families.conv.implicit import try_implicit
from mps_ops.families.conv.pointwise import as_gemm
from mps_ops.families.conv.problem import ConvPass, ConvProblem
from mps_ops.families.conv.sweeps import require_modest_window
from mps_ops.families.conv.winograd import try_winograd
from mps_ops.families.gemm.configs import GemmConfig
from mps_ops.families.gemm.epilogue_binding import EpilogueBinding
from mps_ops.families.gemm.geometry import Gemm
from mps_ops.families.gemm.planner import try_config
from mps_ops.registry.selection import plan_with_best_config
from mps_ops.runtime import aten_bugs
from mps_ops.runtime.plan import Plan
from mps_ops.runtime.tensor_meta import (
    TensorMeta,
    is_channels_last,
)


def plan_conv(
    plan: Plan,
    call: ConvArgs,
    out: TensorMeta,
    preactivation: TensorMeta | None = None,
    fused: EpilogueBinding | None = None,
) -> None:
    if is_channels_last(out):
        aten_bugs.guard_channels_last_backward()
    conv = Conv.of(call, out, preactivation, fused)
    problem, gemm = read_conv(conv)

    def attempt(config: GemmConfig) -> bool:
        return try_config(plan, gemm, config) if gemm else _try_config(plan, conv, problem, config)

    plan_with_best_config(
        plan, problem, attempt, prefer_aten_until_tuned=call.prefer_aten_until_tuned
    )


def _try_config(plan: Plan, conv: Conv, problem: ConvProblem, config: GemmConfig) -> bool:
    if isinstance(config, DepthwiseConfig):
        return try_depthwise(plan, conv, problem, config)
    if isinstance(config, WinogradConfig):
        return try_winograd(plan, conv, problem, config)
    return try_implicit(plan, conv, problem, config)


def read_conv(conv: Conv) -> tuple[ConvProblem, Gemm | None]:
    """Returns the problem, and the plain GEMM that it amounts to, if there is one."""
    role, shape = conv.role, conv.shape
    require_modest_window(role, shape)
    source, other, out = (meta.strides[3] <= 1 for meta in (conv.source, conv.other, conv.out))
    facts: dict[str, Any] = {"role": role, "shape": shape, "channels_last": (source, other, out)}
    if gemm := as_gemm(conv):
        gemm = gemm.with_one_row_if_possible()
        return ConvProblem(**vars(gemm.problem), **facts, is_plain=True), gemm

    window_axes = shape.window_axes_in(role)
    phases = shape.down.phases * shape.across.phases if role is ConvPass.TRANSPOSED else 1
    pixels = shape.images * math.prod(axis.outputs for axis in window_axes)
    taps = conv.channels * math.prod(axis.taps for axis in window_axes)
    m, k = (taps, pixels) if role is ConvPass.WEIGHT_GRAD else (pixels, taps)
    layouts = conv.for_implicit_gemm(as_if_copied).layouts()
    sizes = m, conv.columns, k, shape.groups * phases
    return ConvProblem(
        *sizes, conv.source.dtype, *layouts, conv.specialised_epilogue(), **facts
    ), None
