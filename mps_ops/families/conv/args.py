"""The arguments of a convolution in any role: their checks, and the result's shape and layout."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mps_ops.families.activations import require_known_activation
from mps_ops.families.checks import Operand, require_alike, require_broadcast
from mps_ops.families.conv.problem import ConvPass, ConvShape, WindowAxis
from mps_ops.runtime.tensor_meta import is_channels_last

LABELS = {
    ConvPass.FORWARD: "conv2d",
    ConvPass.TRANSPOSED: "conv_transpose2d",
    ConvPass.WEIGHT_GRAD: "conv2d_weight_grad",
}

# ConvArgs, less its role.
SCHEMA = (
    "(Tensor source, Tensor other, Tensor? bias, int[] stride, int[] padding, int[] dilation, "
    "int groups, Tensor? residual, str activation, int[] output_padding, int[] extra_padding, "
    "SymInt[] result_sizes, bool? channels_last, bool cautious)"
)


class ConvArgs(NamedTuple):
    """Its tensors have torch's shapes: with one spatial axis or two, batched or not."""

    role: ConvPass
    source: Any
    other: Any
    bias: Any = None
    stride: Sequence[int] = (1,)
    padding: Sequence[int] = (0,)
    dilation: Sequence[int] = (1,)
    groups: int = 1
    residual: Any = None
    activation: str = "none"
    output_padding: Sequence[int] = (0,)
    extra_padding: Sequence[int] = (0,)  # at the far end alone; may be negative
    result_sizes: Sequence[int] = ()  # a gradient's spatial ones, which a stride leaves open
    channels_last: bool | None = None  # for the result. By default, as ATen decides
    prefer_aten_until_tuned: bool = False  # see plan_gemm

    @classmethod
    def on(
        cls, role: ConvPass, shape: ConvShape, source: Any, other: Any, axes: int = 2
    ) -> "ConvArgs":
        """Returns the call whose result has exactly the shape that `shape` has for this role."""
        window_axes = shape.window_axes[-axes:]
        _, _, stride, dilation, padding, _ = zip(*window_axes, strict=True)
        return cls(role, source, other, None, stride, padding, dilation, shape.groups)._replace(
            extra_padding=[axis.after - axis.before for axis in window_axes],
            result_sizes=() if role is ConvPass.FORWARD else shape.of(role.result)[-axes:],
        )

    @property
    def spatial_axes(self) -> int:
        return len(self.result_sizes) or len(self.other.shape) - 2

    @property
    def label(self) -> str:
        return LABELS[self.role].replace("2d", "1d" if self.spatial_axes == 1 else "2d")

    def result_is_channels_last(self) -> bool:
        if self.channels_last is not None:
            return self.channels_last
        return is_channels_last(self.source) or is_channels_last(self.other)

    def result_shape(self) -> tuple[int, ...]:
        """Returns the result's shape, and raises on bad arguments."""
        first, channels, *spatial = self.conv_shape().of(self.role.result)
        is_unbatched = len(self.source.shape) == self.spatial_axes + 1
        leading = [] if is_unbatched and self.role is not ConvPass.WEIGHT_GRAD else [first]
        shape = (*leading, channels, *spatial[-self.spatial_axes :])
        if self.bias is not None and tuple(self.bias.shape) != (channels,):
            raise self._error(f"the bias has shape {tuple(self.bias.shape)}, not ({channels},)")
        require_broadcast(self.label, "residual", self.residual, shape)
        return shape

    def conv_shape(self) -> ConvShape:
        require_known_activation(self.label, self.activation)
        require_alike(
            self.label, input=self.source, weight=self.other, bias=self.bias, residual=self.residual
        )
        if self.role is not ConvPass.WEIGHT_GRAD:
            require_ranks(self.label, self.source, self.other, 1 if self.spatial_axes == 1 else 2)
        images, channels, *sizes = self._in_four_axes(self.source.shape)
        if self.role is ConvPass.WEIGHT_GRAD:
            filters = self._in_four_axes(self.other.shape)[1]
            window_axes = self._window_axes(sizes, [1, *self.result_sizes][-2:])
            return ConvShape(images, channels, filters, self.groups, *window_axes)

        filters, per_group, *taps = self._in_four_axes(self.other.shape)
        window_axes = self._window_axes(sizes, taps)
        self._check_groups(channels, filters, per_group)
        shape = ConvShape(images, per_group * self.groups, filters, self.groups, *window_axes)
        if not all(size > 0 for size in (*sizes, *shape.of("weight"))):
            raise self._error("only the batch may be empty")
        if any(axis.travel < 0 or axis.size < 1 for axis in window_axes):
            raise self._error(self._why_no_output(window_axes))
        return shape

    def _in_four_axes(self, shape: Sequence[int]) -> list[int]:
        sizes = list(shape) if self.spatial_axes == 2 else [*shape[:-1], 1, shape[-1]]
        return [1, *sizes][-4:]

    def _window_axes(
        self, sizes: Sequence[int], taps: Sequence[int]
    ) -> tuple[WindowAxis, WindowAxis]:
        strides = self._pair("stride", 1, "non-positive stride is not supported")
        paddings = self._pair("padding", 0, "negative padding is not supported")
        dilations = self._pair("dilation", 1, "dilation should be greater than zero")
        output_paddings = self._pair(
            "output_padding", 0, "negative output_padding is not supported"
        )
        extras = self._pair("extra_padding", 0)

        def window_axis(axis: int) -> WindowAxis:
            stride, dilation, before = strides[axis], dilations[axis], paddings[axis]
            forward = WindowAxis(
                sizes[axis], taps[axis], stride, dilation, before, before + extras[axis]
            )
            if self.role is not ConvPass.TRANSPOSED:
                return forward
            if self.result_sizes:
                return forward._replace(size=[1, *self.result_sizes][axis - 2])
            if output_paddings[axis] >= max(stride, dilation):
                raise self._error(
                    f"output padding must be smaller than either stride or dilation, but they are "
                    f"{tuple(self.output_padding)}, {tuple(self.stride)} and {tuple(self.dilation)}"
                )
            after = forward.after - output_paddings[axis]
            size = (sizes[axis] - 1) * stride + forward.reach - before - after
            return forward._replace(size=size, after=after)

        return window_axis(0), window_axis(1)

    def _pair(self, name: str, neutral: int, if_smaller: str | None = None) -> list[int]:
        values = list(getattr(self, name))
        if len(values) not in (1, self.spatial_axes):
            raise self._error(f"{name} needs one value for each spatial axis, not {tuple(values)}")
        if if_smaller and any(value < neutral for value in values):
            raise self._error(f"{if_smaller}, and it is {tuple(values)}")
        return [neutral if self.spatial_axes == 1 else values[0], values[-1]]

    def _check_groups(self, channels: int, filters: int, per_group: int) -> None:
        groups = self.groups
        if groups < 1:
            raise self._error(f"non-positive groups is not supported, and it is {groups}")
        if filters < groups or filters % groups:
            demand = "at least" if filters < groups else "divisible by"
            raise self._error(
                f"with groups={groups}, expected weight to be {demand} {groups} at dimension 0"
            )
        wanted = filters if self.role is ConvPass.TRANSPOSED else per_group * groups
        if channels != wanted:
            raise self._error(
                f"with groups={groups}, expected the input to have {wanted} channels, "
                f"but it has {channels}"
            )

    def _why_no_output(self, window_axes: Sequence[WindowAxis]) -> str:
        window_axes = window_axes[-self.spatial_axes :]
        if self.role is ConvPass.TRANSPOSED:
            sizes = tuple(axis.size for axis in window_axes)
            return f"padding {tuple(self.padding)} leaves an output of size {sizes}"
        reaches = tuple(axis.reach for axis in window_axes)
        padded = tuple(axis.travel + axis.reach for axis in window_axes)
        return f"the dilated kernel, of size {reaches}, is larger than the padded input, {padded}"

    def _error(self, why: str) -> RuntimeError:
        return _error(self.label, self.source, self.other, why)


def listed(values: Any) -> Sequence[int]:
    return values if isinstance(values, list | tuple) else [values]


def require_ranks(label: str, input: Operand, weight: Operand, spatial_axes: int) -> None:
    """Some of the words are ATen's, which programs and PyTorch's own tests look for."""
    rank = len(weight.shape)
    if rank < 3:
        why = "weight should have at least three dimensions"
    elif len(input.shape) not in (rank - 1, rank):
        why = (
            f"Expected {rank}-dimensional input for {rank}-dimensional weight, or an unbatched one"
        )
    elif rank != spatial_axes + 2:
        why = f"weight should have {spatial_axes + 2} dimensions"
    else:
        return
    raise _error(label, input, weight, why)


def _error(label: str, input: Operand, weight: Operand, why: str) -> RuntimeError:
    return RuntimeError(
        f"{label}: input of shape {tuple(input.shape)} and weight of shape "
        f"{tuple(weight.shape)}: {why}"
    )
