"""What every module that carries adapters has in common, and how a model's own modules gain it."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, TypeVar

from torch import nn

from optlinear.interop.engines import plain_name
from optlinear.layers import call_adapters

_Kind = TypeVar("_Kind", bound=nn.Module)


class AdapterHost(nn.Module):
    """A module with named adapters.

    Attributes:
        selected: Its adapters that `set_adapter` switched on.
        merged: For each merged adapter, what undoes the merge.
        is_added: It is no module of the plain model, but a child that optlinear gave to one.
    """

    adapters: nn.ModuleDict
    selected: tuple[str, ...] = ()
    _active: tuple[str, ...] = ()
    disabled = False
    merged: dict[str, object]
    original_class: Any = None
    is_added = False

    @property
    def active(self) -> tuple[str, ...]:
        """The adapters that `forward` applies. Inside a call with `adapter_names=`, those of its rows."""
        if call_adapters.running and not self.disabled:
            return call_adapters.names_for_call(self.adapters, self._active)
        return self._active

    @active.setter
    def active(self, names: tuple[str, ...]) -> None:
        self._active = names

    def start_hosting(self) -> None:
        self.adapters = nn.ModuleDict()
        self.merged = {}

    def stop_hosting(self, original_class: type) -> None:
        del self.adapters
        for name in ("selected", "_active", "disabled", "merged"):
            vars(self).pop(name, None)
        self.__class__ = original_class  # type: ignore[assignment]

    def select(self, names: Sequence[str]) -> None:
        self.selected = tuple(name for name in names if name in self.adapters)
        self.refresh()

    def refresh(self) -> None:
        self.active = () if self.disabled else tuple(n for n in self.selected if n not in self.merged)

    def active_adapters(self) -> list[Any]:
        adapters = self._modules["adapters"]._modules  # type: ignore[union-attr]
        if not call_adapters.running:
            return [adapters[name] for name in self._active]
        call_adapters.require_rows_alike(self.adapters)
        return [adapters[name] for name in self.active]

    def excuse_absent_adapters(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Let a strict `load_state_dict` of plain weights pass.

        Adapters missing from it keep their values.
        """
        own = f"{prefix}adapters."
        if not any(key.startswith(own) for key in state_dict):
            state_dict.update(self.adapters.state_dict(prefix=own, keep_vars=True))
        for name, child in self.added_children().items():
            child.excuse_absent_adapters(state_dict, f"{prefix}{name}.")

    def added_children(self) -> dict[str, "AdapterHost"]:
        return {n: m for n, m in self._modules.items() if isinstance(m, AdapterHost) and m.is_added}


class DenseHost(AdapterHost):
    """A host on dense parameters. Merging does not change those: a merged adapter simply stays active."""

    def refresh(self) -> None:
        self.active = () if self.disabled else tuple(dict.fromkeys((*self.merged, *self.selected)))


def _outside_adapters(model: nn.Module) -> dict[str, Any]:
    found: dict[str, Any] = {}
    adapters: set[int] = set()
    for name, module in model.named_modules():
        if isinstance(module, AdapterHost):
            adapters.update(map(id, module.adapters.modules()))
        if id(module) not in adapters:
            found[plain_name(name)] = module
    return found


def plain_modules(model: nn.Module) -> dict[str, Any]:
    """Modules by the names that the plain model has: without adapters, and without torch's wrappers."""
    modules = _outside_adapters(model).items()
    return {name: m for name, m in modules if not (isinstance(m, AdapterHost) and m.is_added)}


def hosts(model: nn.Module) -> Iterator[tuple[str, AdapterHost]]:
    return ((name, m) for name, m in _outside_adapters(model).items() if isinstance(m, AdapterHost))


def named_adapters(model: nn.Module, kind: type[_Kind]) -> Iterator[tuple[str, AdapterHost, str, _Kind]]:
    """`(module path, host, adapter name, adapter)` for each adapter of class `kind`."""
    for path, host in hosts(model):
        yield from ((path, host, n, a) for n, a in host.adapters.items() if isinstance(a, kind))


class WeaklyBound:
    """A function bound to one module. Unlike a bound method it does not keep that module alive."""

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self.function, self.module = function, weakref.ref(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module(), *args, **kwargs)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.function, self.module())


def has_hook(module: nn.Module, hook: Callable[..., object]) -> bool:
    return hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())


def adapter_tensor_ids(model: nn.Module) -> set[int]:
    """The `id` of every parameter and buffer that belongs to an adapter."""
    return {
        id(t) for _, host in hosts(model) for t in (*host.adapters.parameters(), *host.adapters.buffers())
    }


def adapter_names(model: nn.Module) -> list[str]:
    return list(dict.fromkeys(name for _, _, name, _ in named_adapters(model, nn.Module)))


def selected_names(model: nn.Module) -> list[str]:
    return list(dict.fromkeys(name for _, host in hosts(model) for name in host.selected))


def _extended_class(mixin: type, original: type, inserted: tuple[type, type] | None = None) -> type:
    """`original` with `mixin` over it.

    `inserted` is another mixin, and the ancestor of `original` that it goes directly over. What a subclass
    of that ancestor overrides still runs first, and reaches the inserted mixin through `super()`.
    """

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (mixin, original, inserted), self.__getstate__()

    bases = [mixin, original]
    if inserted is not None:
        beneath = type(inserted[1].__name__, inserted, {})
        bases = [mixin, beneath] if inserted[1] is original else [*bases, beneath]
    own = {"__reduce_ex__": reduce, "original_class": original, "inserted_mixin": inserted}
    return type(original.__name__, tuple(bases), own)


extended_class: Callable[..., Any] = cache(_extended_class)


def _blank(*classes: object) -> nn.Module:
    return object.__new__(extended_class(*classes))
