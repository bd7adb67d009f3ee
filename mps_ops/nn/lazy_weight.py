"""A quantized layer's `weight`: a tensor that looks dense, and has no memory of its own.

Much code reads a layer's weight, if only for its dtype, and PEFT merges by writing to it. A read
dequantizes into a temporary. A write first makes the layer dense, since packing the result again
would round most of a small change away.
"""

import copy
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mps_ops.nn import quantized_calls
from mps_ops.runtime import private_torch
from mps_ops.runtime.plan import mapped

View = Callable[[Tensor], Any]

_NEED_MEMORY = Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__, Tensor.__reduce_ex__


class _Storage:
    """All lazy tensors of one weight share this, so each sees a write through any other."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.source = copy.copy(layer)  # which stays packed, whatever becomes of the layer
        private_torch.unshare_members(self.source)
        self.dense: Tensor | None = None

    @property
    def is_current(self) -> bool:
        return _storages.get(id(self.layer)) is self

    def read(self) -> Tensor:
        return quantized_calls.dequantize(self.source) if self.dense is None else self.dense

    def make_writable(self) -> None:
        self.dense = self.read()
        if self.is_current:
            self.layer.become_dense(torch.nn.Parameter(self.dense, requires_grad=False))


_storages: weakref.WeakValueDictionary[int, _Storage] = weakref.WeakValueDictionary()


def of(layer: Any) -> Tensor:
    storage = _storages.get(id(layer)) or _storages.setdefault(id(layer), _Storage(layer))
    dtype = layer.scales.dtype if layer.mode == "affine" else layer.dense_dtype
    like = torch.empty(layer.packed_weight.shape, dtype=dtype, device="meta")
    return LazyWeight(storage, like, None, is_attribute=True)


def forget(layer: object) -> None:
    """Leaves the layer's lazy tensors with the weight that it has had so far."""
    _storages.pop(id(layer), None)


def owner_of(value: object) -> Any:
    """Returns the quantized layer whose whole weight this is, or None."""
    if isinstance(value, LazyWeight) and value._view is None and value._storage.is_current:
        return value._storage.layer
    return None


class LazyWeight(Tensor):
    _storage: _Storage
    _view: View | None
    _is_attribute: bool  # whether it is the layer's `weight` itself, and not an alias

    def __new__(
        cls, storage: _Storage, like: Tensor, view: View | None, is_attribute: bool = False
    ) -> "LazyWeight":
        options = {"dtype": like.dtype, "device": storage.source.packed.device}
        self: LazyWeight = private_torch.tensor_without_data(
            cls, like.shape, like.stride(), **options
        )
        self._storage, self._view, self._is_attribute = storage, view, is_attribute
        return self

    def _read(self) -> Tensor:
        dense = self._storage.read()
        return dense if self._view is None else self._view(dense)

    @property
    def data(self) -> Tensor:
        return LazyWeight(self._storage, self, self._view)

    @data.setter
    def data(self, value: Tensor) -> None:
        old = self._storage
        if isinstance(value, LazyWeight) and value._storage is old and value._view is self._view:
            return
        dense = _read(value).detach()
        if self._is_attribute and old.is_current:
            old.layer.become_dense(torch.nn.Parameter(dense, requires_grad=False))
        elif self._is_attribute:
            old.layer.weight.data = dense
        self._storage, self._view = copy.copy(old), None
        self._storage.dense = dense

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.linear and not kwargs and (owner := owner_of(args[1])) is not None:
            return quantized_calls.linear(owner, _read(args[0]), *args[2:] or [None])
        if function in _NEED_MEMORY:
            return function(*map(_read, args), **kwargs)
        with private_torch.without_subclass_functions():
            result = function(*args, **kwargs)
            first = next(iter(args), None)
            if isinstance(first, LazyWeight) and first.is_leaf and first.requires_grad:
                first.requires_grad = False
                raise RuntimeError(
                    "a packed weight cannot be trained: add an adapter, such as LoRA"
                )
        return result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.is_view and isinstance(args[0], LazyWeight):
            return args[0]._viewed(lambda dense: op(dense, *args[1:], **kwargs))
        values = private_torch.bind_arguments(op, args, kwargs)
        written = [values[position] for position in private_torch.written_arguments(op)]
        if torch.Tag.inplace_view in op.tags:
            raise RuntimeError(f"a quantized layer's weight does not support {op}")
        mapped(_make_writable, written)
        result = op(*mapped(_read, args), **{name: _read(x) for name, x in kwargs.items()})
        return written[0] if len(written) == 1 and isinstance(result, Tensor) else result

    def _viewed(self, change: View) -> Any:
        earlier = self._view or (lambda dense: dense)
        like = change(
            torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta")
        )

        def view(index: int | None, dense: Tensor) -> Any:
            viewed = change(earlier(dense))
            return viewed if index is None else viewed[index]

        if isinstance(like, Tensor):
            return LazyWeight(self._storage, like, partial(view, None))
        return [LazyWeight(self._storage, own, partial(view, i)) for i, own in enumerate(like)]


def _read(value: Any) -> Any:
    return value._read() if isinstance(value, LazyWeight) else value


def _make_writable(value: object) -> object:
    if isinstance(value, LazyWeight):
        value._storage.make_writable()
    return value
