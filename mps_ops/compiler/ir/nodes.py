"""The nodes of the IR. Each is a tensor of known shape, with the strides it would be stored in.

A floating node's dtype says only how it would be stored: the arithmetic is all in float32.
lowering/rounding.py decides which values are rounded even if they are not stored.
"""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from mps_ops.codegen.operations import kind_of
from mps_ops.compiler.ir import layouts
from mps_ops.compiler.ir.layouts import Sizes
from mps_ops.families.gemm.epilogue_binding import EpilogueBinding
from mps_ops.runtime.causes import Declined
from mps_ops.runtime.plan import Plan
from mps_ops.runtime.runtime_values import CallInt
from mps_ops.runtime.tensor_meta import TensorMeta

_serials = itertools.count()


class Unfusable(Declined):
    """The compiler declines a call, which may well be valid. Its text is the reason."""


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
        """Returns the node that this is a view of, or itself."""
        return self

    @property
    def storage(self) -> "Node":
        """Returns the node that owns the memory, which all of its versions share."""
        return self

    @property
    def overwritten(self) -> list["Node"]:
        """Returns the nodes whose memory this one writes to."""
        return []

    @property
    def offset(self) -> int:
        """Returns where it starts in its base, in elements."""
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


Operand = (
    Node | float
)  # a bare number is a constant of the compiler's own, and goes into the source


@dataclass(eq=False, repr=False)
class Input(Node):
    @classmethod
    def like(cls, tensor: torch.Tensor | TensorMeta | Node) -> "Input":
        strides = tensor.stride() if isinstance(tensor, torch.Tensor) else tensor.strides
        return cls(tuple(tensor.shape), tensor.dtype, tuple(strides), ())


@dataclass(eq=False, repr=False)
class Literal(Node):
    value: float


@dataclass(eq=False, repr=False)
class Scalar(Node):
    """This is a user's number, or one that follows from a size. It is a kernel parameter."""

    value: float = 0.0
    position: int | None = None  # among the floats of a call, if it changes from one to the next
    is_tensor: bool = False  # of no axes, on the CPU


@dataclass(eq=False, repr=False)
class Pointwise(Node):
    """This applies one of OPERATIONS to its broadcast sources, or passes the first one on:

    copy   may change the dtype or the layout
    keep   must be stored
    first  has the gradient of its second source
    """

    op: str


@dataclass(eq=False, repr=False)
class Position(Node):
    """This counts 0, 1, 2 and so on along its one axis."""


@dataclass(eq=False, repr=False)
class Reduce(Node):
    """This applies one of REDUCTIONS, and keeps the reduced axes with size 1."""

    op: str
    axes: tuple[int, ...]

    @property
    def extent(self) -> int:
        return math.prod(self.sources[0].shape[axis] for axis in self.axes)


@dataclass(eq=False, repr=False)
class Partial(Node):
    """This reduces each slice of the terms on its own, into a new last axis."""

    op: str
    axes: tuple[int, ...]
    walk_order: list[int]  # of the source's axes
    may_join_rows: bool = False  # a kernel that reduces along the axes that this keeps


@dataclass(eq=False, repr=False)
class Cat(Node):
    axis: int


@dataclass(eq=False, repr=False)
class View(Node):
    @property
    def base(self) -> Node:
        return self.sources[0].base

    @property
    def storage(self) -> Node:
        return self.sources[0].storage

    @property
    def offset(self) -> int:
        return self.sources[0].offset


class AxisMap(NamedTuple):
    """An index of the source is start + step * the view's index along `axis`."""

    axis: int | None
    start: int = 0
    step: int = 1


@dataclass(eq=False, repr=False)
class StridedView(View):
    """This permutes, slices, selects and expands its source."""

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


class Primitive(ABC):
    """A primitive is work that a family's own kernels do.

    Each is a dataclass of the call's attributes. One that is a CallInt is a run-time int, which
    `plan` gives to Plan.bounded(). `reference` sees a plain number for it, and for a CallFloat.
    """

    @property
    @abstractmethod
    def name(self) -> str:
        """Returns its name in traces."""

    @property
    def takes_epilogue(self) -> bool:
        """Returns whether `plan` can run a generated program on the first result."""
        return False

    @property
    def is_always_ours(self) -> bool:
        """Returns whether it is never left to ATen, and so is the safest place for an epilogue."""
        return False

    @property
    def saves_results(self) -> bool:
        """Returns whether backward should always be given its results, and not compute them."""
        return False

    @property
    def mutates(self) -> Sequence[int]:
        """Returns the positions of the operands that it writes to."""
        return ()

    @abstractmethod
    def meta(self, *operands: TensorMeta) -> Sequence[TensorMeta]:
        """Returns the shape, dtype and strides of each result."""

    @abstractmethod
    def reference(self, *operands: torch.Tensor) -> Sequence[torch.Tensor]:
        """Computes the results with ATen, in any layout."""

    @abstractmethod
    def plan(
        self,
        plan: Plan,
        operands: Sequence[TensorMeta],
        results: Sequence[TensorMeta],
        epilogue: EpilogueBinding | None,
    ) -> None:
        """Adds the launches that fill the results, or raises Unsupported."""

    def frozen(self, call: "KernelCall") -> Sequence[Node]:
        """Returns the operands for which `vjp` has no gradient, though they may need one."""
        return ()

    def vjp(self, call: "KernelCall", *grads: Node) -> Sequence[Node | None]:
        """Returns each operand's gradient, given each result's."""
        raise Unfusable(f"we have no gradient for {self.name}")


@dataclass(eq=False, repr=False)
class KernelCall(Node):
    """This calls a primitive on its sources, and stands for the first result."""

    primitive: Primitive
    further_results: tuple[TensorMeta, ...]

    @functools.cached_property
    def outputs(self) -> list[Node]:
        """Returns the further results. They are made once, so a gradient finds those kept."""
        return [
            Output(meta.shape, meta.dtype, meta.strides, (self,), index)
            for index, meta in enumerate(self.further_results, 1)
        ]

    @property
    def is_empty(self) -> bool:
        return not (self.numel or self.further_results or self.primitive.mutates)

    @property
    def overwritten(self) -> list[Node]:
        return [self.sources[position].base for position in self.primitive.mutates]


@dataclass(eq=False, repr=False)
class Output(Node):
    """This is a further result of its source, a KernelCall. The index counts from 1."""

    index: int


@dataclass(eq=False, repr=False)
class Gather(Node):
    """This is torch.take_along_dim of its two sources, but it clamps an index that is too far."""

    axis: int
    padding_row: int | None = None  # which gets no gradient


@dataclass(eq=False, repr=False)
class SliceStore(Node):
    """This writes its first source over its second, which is usually a view.

    The target may move along `axis` at run time, by at most `last_start`. It moves by `start`,
    whose bounds the executor checks. Or a third source, which broadcasts, gives each element its
    index along `axis`; the kernel drops one whose index is out of range.
    """

    axis: int = 0
    last_start: int = 0
    start: CallInt | None = None

    @property
    def target(self) -> Node:
        return self.sources[1]

    @property
    def offset(self) -> int:
        return self.target.offset

    @property
    def overwritten(self) -> list[Node]:
        return [self.target.base]


@dataclass(eq=False, repr=False)
class Updated(Node):
    """This is its second source after the first has written to it. Later reads depend on this."""

    @property
    def storage(self) -> Node:
        return self.sources[1].storage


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
    alike = (x.kind for x in operands[op == "where" :] if isinstance(x, Node))
    widest = _WIDEST[next(alike, "float")]
    sources = tuple(x if isinstance(x, Node) else literal(x, widest) for x in operands)
    shape = layouts.broadcast_shape(*(source.shape for source in sources))
    spread = (layouts.broadcast_strides(x.shape, x.strides, shape) for x in sources)
    strides = layouts.strides_in(layouts.memory_order(shape, *spread), shape)
    return Pointwise(shape, dtype or (torch.bool if op in _TESTS else widest), strides, sources, op)


def where(condition: Node, if_true: Operand, if_false: Operand) -> Node:
    return pointwise("where", condition, if_true, if_false)


def with_gradient_of(value: Node, model: Node) -> Node:
    return pointwise("first", value, model)


def copy(node: Node, dtype: torch.dtype | None = None, strides: Sizes | None = None) -> Node:
    """Returns a copy within one kind of dtype, which is not rounded until it is stored."""
    strides = layouts.strides_in(node.order, node.shape) if strides is None else strides
    return Pointwise(node.shape, dtype or node.dtype, strides, (node,), "copy")


def is_plain_copy(node: Node) -> bool:
    """Returns whether it is a copy that changes at most the layout."""
    return isinstance(node, Pointwise) and node.op == "copy" and node.dtype == node.sources[0].dtype


def stored_as(node: Node, dtype: torch.dtype | None = None, strides: Sizes | None = None) -> Node:
    """Returns the node itself if it has this dtype and layout, and otherwise a copy."""
    is_laid_out = strides is None or layouts.same_layout(node.shape, node.strides, strides)
    return node if is_laid_out and dtype in (None, node.dtype) else copy(node, dtype, strides)
