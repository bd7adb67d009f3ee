"""Plans a convolution in any role, with its epilogue."""

import math
from typing import Any

from mps_ops.ops import stock_bugs
from mps_ops.ops.conv.call import Call, is_channels_last
from mps_ops.ops.conv.depthwise import try_depthwise
from mps_ops.ops.conv.geometry import Conv, as_if_copied
from mps_ops.ops.conv.implicit import try_implicit
from mps_ops.ops.conv.pointwise import as_gemm
from mps_ops.ops.conv.sweeps import require_modest_window
from mps_ops.ops.conv.winograd import try_winograd
from mps_ops.ops.gemm import try_config
from mps_ops.ops.gemm.geometry import Gemm
from mps_ops.ops.generated.epilogue import Fused
from mps_ops.ops.operator import require_metal_type
from mps_ops.registry.choice import choose
from mps_ops.registry.configs import Config
from mps_ops.registry.conv_configs import DepthwiseConfig, WinogradConfig
from mps_ops.registry.conv_problems import ConvProblem, Role
from mps_ops.registry.matrix_units import require_no_idle_units
from mps_ops.runtime.plan import Plan, Unsupported
from mps_ops.runtime.spec import LARGEST_ALIGNMENT, Spec, dense_strides


def plan_conv(
    plan: Plan, call: Call, out: Spec, preactivation: Spec | None = None, fused: Fused | None = None
) -> None:
    if is_channels_last(out):
        stock_bugs.guard_channels_last_backward()
    conv = Conv.of(call, out, preactivation, fused)
    problem, gemm = read_conv(conv)
    for config in choose(problem, plan.device, plan.variant, cautious=call.cautious):
        if call.cautious:
            require_no_idle_units(plan, problem, config)
        if try_config(plan, gemm, config) if gemm else _try_config(plan, conv, problem, config):
            return
    raise Unsupported(f"no kernel is left for {problem}")


def _try_config(plan: Plan, conv: Conv, problem: ConvProblem, config: Config) -> bool:
    if isinstance(config, DepthwiseConfig):
        return try_depthwise(plan, conv, problem, config)
    if isinstance(config, WinogradConfig):
        return try_winograd(plan, conv, problem, config)
    return try_implicit(plan, conv, problem, config)


def read_conv(conv: Conv) -> tuple[ConvProblem, Gemm | None]:
    """And the plain GEMM that it is, if it is one."""
    role, shape = conv.role, conv.shape
    require_modest_window(role, shape)
    source, other, out = (each.strides[3] <= 1 for each in (conv.source, conv.other, conv.out))
    facts: dict[str, Any] = {"role": role, "shape": shape, "channels_last": (source, other, out)}
    if gemm := as_gemm(conv):
        gemm = gemm.with_one_row_if_possible()
        return ConvProblem(**vars(gemm.problem), **facts, is_plain=True), gemm

    slides = shape.slides_in(role)
    phases = shape.down.phases * shape.across.phases if role is Role.TRANSPOSED else 1
    pixels = shape.images * math.prod(each.outputs for each in slides)
    taps = conv.channels * math.prod(each.taps for each in slides)
    m, k = (taps, pixels) if role is Role.WEIGHT_GRAD else (pixels, taps)
    layouts = conv.for_implicit_gemm(as_if_copied).layouts()
    sizes = m, conv.columns, k, shape.groups * phases
    return ConvProblem(*sizes, conv.source.dtype, *layouts, conv.epilogue, **facts), None


def problem_of(call: Call) -> ConvProblem:
    """Its tensors are Specs."""
    shape = call.result_shape()
    require_metal_type(call.source.dtype)
    strides = dense_strides(shape, call.result_is_channels_last())
    out = call.source._replace(shape=shape, strides=strides, alignment=LARGEST_ALIGNMENT)
    return read_conv(Conv.of(call, out))[0]
