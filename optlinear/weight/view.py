"""What `layer.weight` returns: a read-only tensor with the logical shape, and no storage of its own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NoReturn, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from optlinear.basics.scoped import scoped
from optlinear.errors import StateError, UnsupportedError
from optlinear.interop.architectures import mark_initialized
from optlinear.interop.transforms import is_in_function
from optlinear.weight.matmul import Matrix, linear

MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm)
_TRANSPOSES = (Tensor.T.__get__, Tensor.mT.__get__, Tensor.t, torch.t)  # type: ignore[attr-defined]
_DETACHES = (Tensor.data.__get__, Tensor.detach, torch.detach)  # type: ignore[attr-defined]
_NEED_STORAGE = (Tensor.numpy, Tensor.tolist, Tensor.__array__)

_above_autograd: ContextVar[bool] = ContextVar("optlinear_above_autograd", default=False)


class _NeedsValuesError(Exception):
    """Leaves an operation that turns out to read an adapted weight, so that it can be called again."""


class ViewedLayer(Protocol):
    """The layer whose weight a view shows. `active` names the adapters that are on."""

    active: tuple[str, ...]

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias`, with those adapters."""

    def parameters(self) -> Iterator[Tensor]: ...


def is_transpose(func: object, args: Sequence[Any]) -> bool:
    """Whether this call of a torch function swaps the two dimensions of the matrix `args[0]`."""
    swaps = func in (Tensor.transpose, torch.transpose) and len(args) == 3 and (args[1] - args[2]) % 2 == 1
    return swaps or func in _TRANSPOSES


def refuse_write(name: str) -> NoReturn:
    raise StateError(
        f"{name} is frozen and packed, so it cannot be written to or trained. To replace it use "
        "load_state_dict. To merge an adapter use optlinear.merge_adapters, merge_and_dequantize_lora or "
        "merge_and_overwrite_lora."
    )


@mark_initialized
class WeightView(Tensor):
    """`F.linear(x, w)` and `x @ w.T` use the packed bytes. Any other read decodes a temporary copy.

    The values include the layer's active adapters, which get their gradients through it.
    Views and slices are `WeightView`s too, so that a write through one raises and is not lost.
    """

    base: Matrix
    produce: Callable[[], Tensor]
    layer: ViewedLayer | None
    # False for the matrix itself, True for its transpose, None for any other view.
    flipped: bool | None
    # Whether it was read with gradients on, and has not been detached.
    is_tracked = False
    _is_param = True

    @staticmethod
    def __new__(
        cls: type["WeightView"],
        base: Matrix,
        like: Tensor,
        produce: Callable[[], Tensor],
        flipped: bool | None = None,
        layer: ViewedLayer | None = None,
    ) -> "WeightView":
        view = Tensor._make_wrapper_subclass(
            cls, like.shape, strides=like.stride(), dtype=like.dtype, device=base.device
        )
        view.base, view.produce, view.flipped, view.layer = base, produce, flipped, layer
        return view

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def of(cls, base: Matrix) -> "WeightView":
        like = torch.empty(base.rows, base.width, dtype=base.dtype, device="meta")
        return cls(base, like, base.dense, False)

    @property
    def is_adapted(self) -> bool:
        return self.layer is not None and bool(self.layer.active)

    def read(self) -> Tensor:
        """A dense copy of the values, outside any graph."""
        with torch.no_grad():
            return self.produce()

    def _meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta")

    def _derive(self, view: Callable[[Tensor], Tensor], flipped: bool | None = None) -> "WeightView":
        derived = WeightView(self.base, view(self._meta()), lambda: view(self.produce()), flipped, self.layer)
        derived.is_tracked = self.is_tracked and view is not Tensor.detach
        return derived

    def _check_in_graph(self) -> None:
        """The view is no part of the graph, so an autograd function can pass no gradient on to it."""
        if self.layer is None or not self.is_tracked or not is_in_function():
            return
        if any(parameter.requires_grad for parameter in self.layer.parameters()):
            raise UnsupportedError(
                f"{self.base.name} is used inside an autograd function, where its adapter would get no "
                "gradient. Call the layer, or pass weight.clone() to that function."
            )

    def _values(self) -> Tensor:
        if self.is_adapted:
            self._check_in_graph()
        return self.produce()

    def _times(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if isinstance(x, WeightView):
            x = x._values()
        if self.layer is not None and self.layer.active:
            self._check_in_graph()
            return self.layer.multiply(x, bias)
        return linear(x, self.base, bias)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WeightView({self.base.name}, {tuple(self.shape)}, {self.dtype}, {self.base.format.name})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.read()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    # Compiled, this would be cached for one of torch's property getters and then be used for another.
    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A subclass's views are of this class.
        cls, kwargs = WeightView, kwargs or {}
        if func is F.linear:
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            if isinstance(given["weight"], cls) and given["weight"].flipped is False:
                return given["weight"]._times(given["input"], given.get("bias"))
        if func in MATMULS and not kwargs and isinstance(args[1], cls) and args[1].flipped:
            return args[1]._times(args[0])
        first = args[0] if args else None
        if isinstance(first, cls):
            if func == Tensor.data.__set__:  # type: ignore[attr-defined]
                refuse_write(first.base.name)
            if func in (Tensor.requires_grad_, Tensor.requires_grad.__set__):  # type: ignore[attr-defined]
                if [*args[1:], *kwargs.values(), True][0]:
                    refuse_write(first.base.name)
            if func in _DETACHES:
                return first._derive(Tensor.detach) if first.is_adapted else first
            if func is Tensor.contiguous and first.flipped is False:
                return first
            if first.flipped is not None and is_transpose(func, args):
                return first._derive(Tensor.t, not first.flipped)
            if func in _NEED_STORAGE:
                return func(first.read(), *args[1:], **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            if any(isinstance(one, cls) and one.is_adapted for one in tree_leaves((args, kwargs))):
                return _with_adapters(func, args, kwargs)
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        cls, kwargs = WeightView, kwargs or {}
        for position, parameter in enumerate(func._schema.arguments):
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                value = args[position] if position < len(args) else kwargs.get(parameter.name)
                for written in tree_leaves(value):
                    if isinstance(written, cls):
                        refuse_write(written.base.name)
        if func.is_view and isinstance(args[0], cls):
            # Views that need a copy, such as a cast, are composites and arrive here in inference mode.
            parts = func.decompose(*args, **kwargs)
            if parts is not NotImplemented:
                return parts
            return _lazy_view(args[0], lambda tensor: func(tensor, *args[1:], **kwargs))
        if _above_autograd.get():
            raise _NeedsValuesError
        args, kwargs = tree_map_only(cls, cls.read, (args, kwargs))
        return func(*args, **kwargs)


def _with_adapters(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `func` so that the adapters get their gradients, and decode nothing for a shape or a view.

    Only `__torch_dispatch__` learns whether the values are needed, and autograd cannot see a read from there.
    """
    with scoped(_above_autograd, True), suppress(_NeedsValuesError):
        return func(*args, **kwargs)
    args, kwargs = tree_map_only(WeightView, WeightView._values, (args, kwargs))
    return func(*args, **kwargs)


def _lazy_view(source: WeightView, view: Callable[[Tensor], Any]) -> Any:
    shaped = view(source._meta())
    if isinstance(shaped, Tensor):
        return source._derive(view)
    return [source._derive(lambda tensor, i=i: view(tensor)[i]) for i in range(len(shaped))]  # type: ignore[misc]
