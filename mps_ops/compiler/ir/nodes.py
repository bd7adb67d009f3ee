"""The nodes. Each is a tensor of known shape, and has the strides that it would have if stored.

A floating node's dtype says only how it would be stored: the arithmetic is all in float32.
lowering/rounding.py decides which values are rounded even if they are not stored.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from mps_ops.codegen.operations import kind_of
from mps_ops.compiler.ir import layouts
from mps_ops.compiler.ir.layouts import Sizes
from mps_ops.families.conv.args import ConvArgs
from mps_ops.runtime.causes import Declined

_serials = itertools.count()


class Unfusable(Declined):
    """A valid call, perhaps, that the engine cannot do. Its text is the reason."""


@dataclass(eq=False, repr=False)
class Node:
    shape: Sizes
    dtype: torch.dtype
    strides: Sizes
    sources: tuple["Node", ...]
    serial: int = field(default_factory=_serials.__next__, init=False)  # sources have lower ones
    is_exact: bool = field(default=False, kw_only=True)  # whether it leads to a step that jumps

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def kind(self) -> str:
        return kind_of(self.dtype)

    @property
    def base(self) -> "Node":
        """The node whose memory it lies in."""
        return self

    @property
    def offset(self) -> int:
        """In that of its base."""
        return 0

    @property
    def order(self) -> list[int]:
        return layouts.memory_order(self.shape, self.strides)

    def __repr__(self) -> str:
        return f"<a value of shape {self.shape}>"

    def __add__(self, other: "Operand") -> "Node":
        return pointwise("add", self, other)

    def __sub__(self, other: "Operand") -> "Node":
        return pointwise("sub", self, other)

    def __rsub__(self, other: float) -> "Node":
        return pointwise("sub", other, self)

    def __mul__(self, other: "Operand") -> "Node":
        return pointwise("mul", self, other)

    def __truediv__(self, other: "Operand") -> "Node":
        return pointwise("truediv", self, other)

    def __rtruediv__(self, other: float) -> "Node":
        return pointwise("truediv", other, self)

    def __neg__(self) -> "Node":
        return pointwise("neg", self)

    def __lt__(self, other: "Operand") -> "Node":
        return pointwise("lt", self, other)

    def __le__(self, other: "Operand") -> "Node":
        return pointwise("le", self, other)

    def __gt__(self, other: "Operand") -> "Node":
        return pointwise("gt", self, other)

    def __ge__(self, other: "Operand") -> "Node":
        return pointwise("ge", self, other)

    def __and__(self, other: "Node") -> "Node":
        return pointwise("and", self, other)

    def __or__(self, other: "Node") -> "Node":
        return pointwise("or", self, other)

    __radd__, __rmul__ = __add__, __mul__


Operand = Node | float  # a bare number is a constant of the engine's own, and goes into the source


@dataclass(eq=False, repr=False)
class Input(Node):
    @classmethod
    def like(cls, tensor: Any) -> "Input":
        """`tensor` is a Tensor, a TensorMeta or a Node."""
        strides = tensor.stride() if isinstance(tensor, torch.Tensor) else tensor.strides
        return cls(tuple(tensor.shape), tensor.dtype, tuple(strides), ())


@dataclass(eq=False, repr=False)
class Literal(Node):
    value: float


@dataclass(eq=False, repr=False)
class Scalar(Node):
    """A user's number, or one that follows from a size. Kernels get it as a parameter."""

    value: float = 0.0
    position: int | None = None  # among the floats of a call, if it changes from one to the next
    is_tensor: bool = False  # of no axes, on the CPU


@dataclass(eq=False, repr=False)
class Pointwise(Node):
    """Its sources broadcast. It is one of OPERATIONS, or has the value of its first source:

    copy   may change the dtype or the layout
    keep   must be stored
    first  has the gradient of its second source
    """

    op: str


@dataclass(eq=False, repr=False)
class Write(Node):
    """Stores its source over an input."""

    target: Input


@dataclass(eq=False, repr=False)
class Position(Node):
    """0, 1, 2 and so on, along its one axis."""


@dataclass(eq=False, repr=False)
class Reduce(Node):
    """One of REDUCTIONS. It keeps the axes, with size 1."""

    op: str
    axes: tuple[int, ...]

    @property
    def extent(self) -> int:
        return math.prod(self.sources[0].shape[axis] for axis in self.axes)


@dataclass(eq=False, repr=False)
class Partial(Node):
    """A Reduce that leaves one result for each slice of the terms, along a new last axis."""

    op: str
    axes: tuple[int, ...]
    walk_order: list[int]  # of the source's axes


@dataclass(eq=False, repr=False)
class Cat(Node):
    axis: int


@dataclass(eq=False, repr=False)
class View(Node):
    @property
    def base(self) -> Node:
        return self.sources[0].base

    @property
    def offset(self) -> int:
        return self.sources[0].offset


class AxisMap(NamedTuple):
    """A source's index along one axis: start + step * the view's index along `axis`."""

    axis: int | None
    start: int = 0
    step: int = 1


@dataclass(eq=False, repr=False)
class StridedView(View):
    """Permutes, slices, selects and expands."""

    axis_maps: tuple[AxisMap, ...]
    detaches: bool = False

    @property
    def offset(self) -> int:
        (source,) = self.sources
        starts = (
            axis_map.start * step
            for axis_map, step in zip(self.axis_maps, source.strides, strict=True)
        )
        return source.offset + sum(starts)


@dataclass(eq=False, repr=False)
class Reshape(View):
    pass


@dataclass(eq=False, repr=False)
class Product(Node):
    """Of two sources, plus a third if there is one. They are all of its own dtype."""

    prefer_aten_until_tuned: bool  # see plan_gemm


@dataclass(eq=False, repr=False)
class Matmul(Product):
    """The sources have two axes or more, but for the addend, which broadcasts."""

    label: str


@dataclass(eq=False, repr=False)
class Convolution(Product):
    settings: ConvArgs  # less its tensors

    def call(self, source: Any, other: Any, bias: Any = None) -> ConvArgs:
        return self.settings._replace(
            source=source,
            other=other,
            bias=bias,
            prefer_aten_until_tuned=self.prefer_aten_until_tuned,
        )


_WIDEST = {"float": torch.float32, "long": torch.int64, "bool": torch.bool}
_TESTS = {"eq", "ne", "lt", "le", "gt", "ge", "isnan"}


def literal(value: float, dtype: torch.dtype = torch.float32) -> Node:
    return Literal((), dtype, (), (), value)


def scalar(value: float) -> Node:
    return Scalar((), torch.float32, (), (), value)


def float_node(position: int = 0) -> Scalar:
    return Scalar((), torch.float32, (), (), position=position)


def pointwise(op: str, *operands: Operand, dtype: torch.dtype | None = None) -> Node:
    """The operands are of one kind, but for the condition of a "where"."""
    alike = (each.kind for each in operands[op == "where" :] if isinstance(each, Node))
    widest = _WIDEST[next(alike, "float")]
    sources = tuple(each if isinstance(each, Node) else literal(each, widest) for each in operands)
    shape = layouts.broadcast_shape(*(each.shape for each in sources))
    spread = (layouts.broadcast_strides(each.shape, each.strides, shape) for each in sources)
    strides = layouts.strides_in(layouts.memory_order(shape, *spread), shape)
    return Pointwise(shape, dtype or (torch.bool if op in _TESTS else widest), strides, sources, op)


def where(condition: Node, if_true: Operand, if_false: Operand) -> Node:
    return pointwise("where", condition, if_true, if_false)


def with_gradient_of(value: Node, model: Node) -> Node:
    return pointwise("first", value, model)


def copy(node: Node, dtype: torch.dtype | None = None, strides: Sizes | None = None) -> Node:
    """Within one kind, and with no rounding until it is stored."""
    strides = layouts.strides_in(node.order, node.shape) if strides is None else strides
    return Pointwise(node.shape, dtype or node.dtype, strides, (node,), "copy")


def stored_as(node: Node, dtype: torch.dtype | None = None, strides: Sizes | None = None) -> Node:
    """The node itself if it already is."""
    is_laid_out = strides is None or layouts.same_layout(node.shape, node.strides, strides)
    return node if is_laid_out and dtype in (None, node.dtype) else copy(node, dtype, strides)


def ancestry(
    roots: Iterable[Node], stops: Callable[[Node], bool] = lambda node: False
) -> list[Node]:
    """The roots and all that they need, sources first. It goes no further where it `stops`."""
    found: set[Node] = set()
    waiting = list(roots)
    while waiting:
        node = waiting.pop()
        if node not in found:
            found.add(node)
            waiting += () if stops(node) else node.sources
    return sorted(found, key=lambda node: node.serial)


def rebuilt(
    roots: Sequence[Node],
    substitutes: dict[Node, Node],
    change: Callable[[Node], Node] = lambda node: node,
) -> dict[Node, Node]:
    """A copy of the graph, by old node. A substitute has the strides of what it stands for."""
    new = dict(substitutes)
    for node in ancestry(roots, substitutes.__contains__):
        if node not in new:
            sources = tuple(new[each] for each in node.sources)
            new[node] = change(replace(node, sources=sources)) if sources else node
    return new
