"""A tensor that has no memory until its values are needed, and is an ordinary tensor from then on."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_aten = torch.ops.aten


class Contents:
    """The values that a deferred tensor shares with its aliases."""

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        self.compute = compute
        self.values: Tensor | None = None


def _filled_first(method: Any) -> Any:
    """For the methods that reach a tensor's memory without going through the dispatcher."""

    def call(self: "Deferred", *args: Any, **kwargs: Any) -> Any:
        self.fill()
        return method(self, *args, **kwargs)

    return call


def _as_plain(method: Any) -> Any:
    """For the methods that refuse a subclass."""
    return lambda self, *args, **kwargs: method(self.plain(), *args, **kwargs)


class Deferred(Tensor):
    """A tensor whose values are computed on first use. To autograd, hooks and engines it looks ordinary.

    Beneath autograd, an operation that `defer` does not accept computes the values and gives the tensor
    real memory. Native code that takes its address before that gets an error, never stale memory.
    """

    contents: Contents
    is_filled = False
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: type[Self], contents: Contents, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Self:  # type: ignore[misc]
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        torch._C._set_throw_on_mutable_data_ptr(tensor)  # type: ignore[attr-defined]
        tensor.contents = contents
        return tensor

    def __init__(self, *args: object) -> None:
        pass

    @property
    def is_pending(self) -> bool:
        """Whether nobody has needed the values, through this tensor or an alias."""
        return self.contents.values is None

    def defer(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Deferred | None":
        """`func(self, *args, **kwargs)` as another deferred tensor, or None if that needs the values."""
        return None

    def fill(self) -> None:
        if self.is_filled:
            return
        contents = self.contents
        if contents.values is None:
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                torch.autocast(self.device.type, enabled=False),
            ):
                values = contents.compute().to(self.dtype).contiguous().view(self.shape)
            # Another thread may have been quicker, and be reading its own.
            contents.values = values if contents.values is None else contents.values
        # Unlike `set_`, this is no write in autograd's eyes, so nodes that saved the tensor stay valid.
        torch._functionalize_unsafe_set(self, contents.values)  # type: ignore[attr-defined]
        self.is_filled = True

    def plain(self) -> Tensor:
        """A `torch.Tensor` on the same memory, without history."""
        self.fill()
        return self.detach().requires_grad_(self.requires_grad)

    def detach(self) -> Tensor:
        # ZeRO-3 detaches each module's output inside an autograd function, the only place where forward-mode
        # gradients are off while training. Anywhere else the caller wants the values.
        if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
            self.fill()
        return super().detach()

    @property
    def data(self) -> Tensor:
        self.fill()
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        self.fill()
        self.contents = Contents(lambda: value)
        self.contents.values = value
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    contiguous, data_ptr, untyped_storage, __dlpack__ = map(
        _filled_first, (Tensor.contiguous, Tensor.data_ptr, Tensor.untyped_storage, Tensor.__dlpack__)
    )
    numpy, tolist, __repr__, __reduce_ex__ = map(
        _as_plain, (Tensor.numpy, Tensor.tolist, Tensor.__repr__, Tensor.__reduce_ex__)
    )

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.plain().__deepcopy__(memo)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, Deferred) and first.is_pending:
            keeps_shape = func is _aten.view.default and tuple(args[1]) == first.shape
            if keeps_shape or func in (_aten.detach.default, _aten.alias.default):
                alias = type(first)(first.contents, first.shape, first.dtype, first.device)
                vars(alias).update(vars(first))
                return alias
            if func is _aten.slice_copy.Tensor and tuple(args[1:]) == (0, 0, 0):
                # An empty slice needs no values. `apply_node` takes one of each input.
                return torch.empty((0, *first.shape[1:]), dtype=first.dtype, device=first.device)
            later = first.defer(func, args[1:], kwargs)
            if later is not None:
                return later
        for tensor in tree_leaves((args, kwargs)):
            if isinstance(tensor, Deferred):
                tensor.fill()
        if any(not issubclass(other, Deferred) for other in types):
            # Another subclass must see the call too.
            args, kwargs = tree_map_only(Deferred, lambda t: t.contents.values, (args, kwargs))
            return func(*args, **kwargs)
        with torch._C._DisableTorchDispatch():
            return func(*args, **kwargs)
