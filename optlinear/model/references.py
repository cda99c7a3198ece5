"""Reference models for preference training: frozen copies of the adapters, on the same base."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from torch import Tensor, nn

from optlinear.adapters.method import Adapter
from optlinear.basics.scoped import scoped
from optlinear.errors import ConfigError, StateError
from optlinear.layers.copying import copy_modules
from optlinear.layers.frozen_host import FrozenHost
from optlinear.layers.host import adapter_names, hosts, named_adapters, selected_names
from optlinear.layers.merge import require_unmerged, resolve_names, sharers
from optlinear.layers.ownership import ownership
from optlinear.layers.state import state_of
from optlinear.model.manage import (
    changes_nothing,
    check_together,
    ready_for,
    remove_adapter,
    require_no_engine,
)
from optlinear.model.refresh import refresh

REFERENCE = "ref"

_making: ContextVar[bool] = ContextVar("optlinear_making_reference", default=False)


def _frozen_copies(model: nn.Module, names: Iterable[str]) -> dict[int, Tensor]:
    """A copy of each tensor of these adapters, by the `id` of the original."""
    adapters = [adapter for _, _, name, adapter in named_adapters(model, nn.Module) if name in names]
    copies: dict[int, Tensor] = {id(b): b.clone() for adapter in adapters for b in adapter.buffers()}
    return copies | {id(p): nn.Parameter(p.detach().clone(), False) for a in adapters for p in a.parameters()}


def reference_model(model: nn.Module, keep: Iterable[str] = ()) -> nn.Module:
    """Make a frozen model to compare the policy against, which shares the base's memory.

    Pass it as `ref_model` to TRL's trainers. Without one they compare against the model as it was when the
    trainer was made.

    Args:
        model: A model that `Init` made.
        keep: Adapters to leave on, with the values that they have now. By default the result is the bare
            base.

    Returns:
        A new model in eval mode, in which nothing is trainable.

    Raises:
        StateError: The base is not frozen, adapters are merged, or ZeRO-3 or FSDP2 has split the model.
        ConfigError: The model has no adapter of such a name.

    Examples:
        >>> reference = optlinear.reference_model(model, keep=["default"])
        >>> optlinear.is_frozen(reference)
        True
    """
    model = ready_for(model, "default")
    if not ownership(model).has_base:
        raise StateError("The model's base is not frozen, so training would change the reference too.")
    kept = resolve_names(model, keep)
    check_together(model, kept)
    require_unmerged(model, "make a reference model")
    require_no_engine(model, "make a reference model")
    reference = copy_modules(model, _frozen_copies(model, kept))[model]
    sharers.update(m for one in (model, reference) for m in one.modules() if isinstance(m, FrozenHost))
    for name in adapter_names(reference):
        if name not in kept:
            remove_adapter(reference, name)
    for _, host in hosts(reference):
        host.disabled = False
        host.select(kept)
    state_of(reference).references.is_reference = True
    refresh(reference)
    return reference.eval()


def making() -> AbstractContextManager[None]:
    """Inside the block, a trainer's call to add the adapter "ref" runs `add_reference`."""
    return scoped(_making, True)


def is_being_made() -> bool:
    return _making.get()


def add_reference(model: nn.Module) -> None:
    """Put a frozen copy of each active adapter on the model, in place of any that an earlier call made.

    The adapter "default" is always copied, as "ref": TRL fills that from it, even if it is not active.
    """
    state, active = state_of(model), selected_names(model)
    if REFERENCE in adapter_names(model) and REFERENCE not in state.references.copies:
        raise ConfigError(
            f"TRL names its reference adapter {REFERENCE!r}, and the model has one of that name already. "
            "Give yours another name."
        )
    require_unmerged(model, "make a reference")
    require_no_engine(model, "make a reference")
    drop_copies(model)
    sources = [name for name in active if name != "default"]
    if "default" in adapter_names(model):
        sources.insert(0, "default")
    names = {
        source: f"{REFERENCE}-{source}" if position else REFERENCE for position, source in enumerate(sources)
    }
    memo: dict[int, object] = {
        id(t): t for _, _, _, a in named_adapters(model, Adapter) for t in a.shared_tensors()
    }
    memo |= _frozen_copies(model, names)
    for _, host, name, adapter in list(named_adapters(model, nn.Module)):
        if name in names:
            host.adapters[names[name]] = copy.deepcopy(adapter, memo)
    state.references.copies = {copy_name: source for source, copy_name in names.items()}
    refresh(model)


def drop_copies(model: nn.Module) -> bool:
    """Make the bare base the reference. Returns whether it was another."""
    state = state_of(model)
    copies, state.references.copies = state.references.copies, {}
    for name in copies:
        remove_adapter(model, name)
    return bool(copies)


def drop_if_idle(model: nn.Module) -> None:
    """Remove reference adapters that have no effect. The bare base gives the same results, faster."""
    copies = state_of(model).references.copies
    if copies and changes_nothing(model, copies):
        drop_copies(model)


def adopt(model: nn.Module, loaded: Sequence[str]) -> None:
    """If these adapters from a checkpoint include a trainer's copies, treat them as such."""
    if REFERENCE in loaded:
        prefix, state = f"{REFERENCE}-", state_of(model)
        others = {name: name.removeprefix(prefix) for name in loaded if name.startswith(prefix)}
        sources = [name for name in ("default", *selected_names(model)) if name in adapter_names(model)]
        state.references.copies = {REFERENCE: next(iter(sources), "default"), **others}
        for _, host, name, adapter in named_adapters(model, Adapter):
            source = state.references.copies.get(name, "")
            if source in host.adapters:
                adapter.dropout = host.adapters[source].dropout  # type: ignore[assignment]


def without_copies(model: nn.Module) -> list[str]:
    """The names of the model's adapters, less the copies that a trainer made."""
    copies = state_of(model).references.copies
    return [name for name in adapter_names(model) if name not in copies]


def switch(model: nn.Module, names: Sequence[str]) -> bool:
    """Change from the policy to its copies, or back. Returns False if `names` asks for anything else.

    Unlike `set_adapter` this leaves alone what is trainable, which engines and optimizers have seen.
    """
    state = state_of(model)
    if list(names) == [REFERENCE] and REFERENCE in state.references.copies:
        require_unmerged(model, "switch adapters")
        state.references.policy = state.references.policy or tuple(selected_names(model))
        copies = {source: name for name, source in state.references.copies.items()}
        names = [copies[source] for source in state.references.policy if source in copies] or names
    elif state.references.policy and tuple(names) == state.references.policy:
        state.references.policy = ()
    else:
        return False
    for _, host in hosts(model):
        host.select(names)
    return True


@contextmanager
def hidden(model: nn.Module) -> Iterator[None]:
    """Inside the block, the reference adapters are taken off the model."""
    copies = state_of(model).references.copies
    held = {host: dict(host.adapters) for _, host in hosts(model)}
    for host, adapters in held.items():
        for name in adapters.keys() & copies:
            del host.adapters[name]
    try:
        yield
    finally:
        for host, adapters in held.items():
            host.adapters.clear()
            host.adapters.update(adapters)
