"""Folding adapters into an unquantized base in place, and taking them out again exactly."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from optlinear.adapters.updates import RowUpdate, apply_all
from optlinear.errors import ConfigError, NonFiniteError, StateError
from optlinear.interop.engines import unwrap, whole
from optlinear.layers.frozen_host import FrozenHost
from optlinear.layers.host import AdapterHost, adapter_names, hosts, selected_names
from optlinear.weight import ranks
from optlinear.weight.frozen import FrozenWeight, row_chunks

# The layers of models that have a reference model, and of those references.
sharers: WeakSet[FrozenHost] = WeakSet()


def resolve_names(model: nn.Module, names: str | Iterable[str] | None) -> list[str]:
    known = adapter_names(model)
    chosen = selected_names(model) if names is None else [names] if isinstance(names, str) else list(names)
    for name in chosen:
        if name not in known:
            raise ConfigError(f"There is no adapter {name!r}. The model has {known or 'none'}.")
    return list(dict.fromkeys(chosen))


@dataclass
class _Undo:
    """Reverting the update restores most values. Those that it misses are kept, chunk by chunk."""

    update: RowUpdate
    repairs: list[tuple[Tensor, Tensor]]
    edition: int


def _own_chunks(base: FrozenWeight) -> Iterator[tuple[int, Tensor]]:
    """This rank's rows of an unquantized base, in the dtype that they are stored in."""
    for start, stop in row_chunks(base.own, base.width):
        packed = base.own_packed(start - base.own.start, stop - base.own.start)
        yield start, packed.view(base.format.scale_dtype)


def _reverted(update: RowUpdate, merged: Tensor, start: int) -> Tensor:
    return update.revert(merged.float(), start).to(merged.dtype, copy=True)


def _merge(base: FrozenWeight, update: RowUpdate, adapter: nn.Module) -> _Undo:
    undo = _Undo(update, [], base.edition)
    if base.placement.shards > 1:
        base.note_change(base.edition, *map(whole, adapter.parameters()))
    for start, rows in _own_chunks(base):
        merged = apply_all([update], rows, start).contiguous()
        lost = _reverted(update, merged, start).ne(rows).view(-1).nonzero().view(-1)
        undo.repairs.append((lost.int().cpu(), rows.view(-1)[lost].cpu()))
        base.write_own(start - base.own.start, merged.view(torch.uint8))
    return undo


def _unmerge(base: FrozenWeight, undo: _Undo) -> None:
    for (start, merged), (lost, values) in zip(_own_chunks(base), undo.repairs, strict=True):
        rows = _reverted(undo.update, merged, start).contiguous()
        rows.view(-1)[lost.to(rows.device)] = values.to(rows.device)
        base.write_own(start - base.own.start, rows.view(torch.uint8))
    base.edition = undo.edition


def _merge_order(host: AdapterHost, names: list[str]) -> list[str]:
    """An adapter that is not additive depends on the unmerged base, and on the adapters before it."""
    involved = dict.fromkeys([*host.merged, *host.selected, *names])
    dependent = [name for name in involved if not getattr(host.adapters[name], "is_additive", True)]
    if not names or not dependent:
        return names
    if host.merged or len(names) < len(involved):
        raise StateError(
            f"Adapter {dependent[0]!r} rescales what the others add, so {list(involved)} can only be merged "
            "in one call. Call unmerge_adapters(model) or set_adapter first."
        )
    return list(involved)


def _check_finite(work: Sequence[tuple[FrozenWeight, list[RowUpdate]]]) -> None:
    bad = None
    for base, updates in work:
        for start, rows in _own_chunks(base):
            if bad is None and not apply_all(updates, rows, start).isfinite().all():
                bad = base.name
    if any(base.placement.shards > 1 for base, _ in work):
        bad = next(filter(None, ranks.exchange("merge_adapters", bad)), None)
    if bad is not None:
        raise NonFiniteError(f"Merging would give {bad} NaN or infinite values. Nothing was changed.")


@torch.no_grad()
def merge_adapters(
    model: nn.Module, names: str | Iterable[str] | None = None, safe_merge: bool = False
) -> None:
    """Add adapters to an unquantized base in place, so that they cost nothing to run.

    `unmerge_adapters` undoes it exactly. For a quantized base use `merge_and_dequantize_lora`.

    Args:
        model: A model with adapters.
        names: The adapters to merge. By default the active ones. One that is merged already is skipped.
        safe_merge: First check that all results are finite.

    Raises:
        StateError: The base is quantized, or only some of the adapters on a layer with DoRA would be merged.
        NonFiniteError: With `safe_merge`, a result would not be finite. Nothing is changed.

    Examples:
        >>> with optlinear.Init(optlinear.LoRAConfig(8)):
        ...     model = AutoModelForCausalLM.from_pretrained(name)
        >>> optlinear.merge_adapters(model)
    """
    model = unwrap(model)
    chosen = resolve_names(model, names)
    if not chosen:
        raise StateError("The model has no active adapter to merge.")
    todo = [
        (host, _merge_order(host, [n for n in chosen if n in host.adapters and n not in host.merged]))
        for _, host in hosts(model)
    ]
    work: dict[AdapterHost, tuple[FrozenWeight, list[RowUpdate]]] = {}
    users = Counter(id(host.base) for host in sharers)
    for host, own in todo:
        if own and isinstance(host, FrozenHost) and host.base is not None:
            if not host.base.format.is_dense:
                raise StateError(
                    f"{host.base.name} is {host.base.format.name}: merging in place would round the adapter "
                    "away. Use merge_and_dequantize_lora(model) or merge_and_overwrite_lora."
                )
            if host in sharers and users[id(host.base)] > 1:
                # The other model must not change with this one.
                host.base = copy.deepcopy(host.base)
            adapters: list[Any] = [host.adapters[name] for name in own]
            work[host] = host.base, [a.row_update(_own_chunks(host.base)) for a in adapters]
    if safe_merge:
        _check_finite(list(work.values()))
    for host, own in todo:
        for position, name in enumerate(own):
            base, updates = work.get(host, (None, []))
            host.merged[name] = None if base is None else _merge(base, updates[position], host.adapters[name])
        host.refresh()


@torch.no_grad()
def unmerge_adapters(model: nn.Module) -> None:
    """Undo `merge_adapters`. The base returns to exactly the values that it had.

    Args:
        model: Any model. If it has no merged adapter, nothing happens.

    Examples:
        >>> optlinear.unmerge_adapters(model)
    """
    for _, host in hosts(unwrap(model)):
        while host.merged:
            _, undo = host.merged.popitem()
            if undo is not None:
                _unmerge(host.base, undo)  # type: ignore[arg-type]
        host.refresh()


def merged_names(model: nn.Module) -> list[str]:
    return list(dict.fromkeys(name for _, host in hosts(model) for name in host.merged))


def require_unmerged(model: nn.Module, action: str) -> None:
    merged = merged_names(model)
    if merged:
        raise StateError(f"Cannot {action} while {merged} are merged. Call unmerge_adapters(model) first.")
