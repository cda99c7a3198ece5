"""Folding adapters into an unquantized base in place, and taking them out again exactly."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from optlinear.errors import ConfigError, NonFiniteError, StateError
from optlinear.layers.frozen import FrozenHost
from optlinear.layers.host import adapter_names, hosts, selected_names
from optlinear.layers.state import unwrap
from optlinear.weight import ranks
from optlinear.weight.frozen import FrozenWeight, row_chunks

# For each expert, fp32 `(left [out, r], right [r, in])`.
Factors = Sequence[tuple[Tensor, Tensor]]


def all_factors(adapter: Any) -> Factors:
    return [adapter.factors(expert) for expert in range(getattr(adapter, "experts", 1))]


def delta_rows(factors: Factors, start: int, stop: int) -> Tensor:
    """Rows `[start, stop)` of the experts' stacked updates."""
    height = len(factors[0][0])
    parts = []
    with torch.autocast(factors[0][0].device.type, enabled=False):
        for expert in range(start // height, (stop - 1) // height + 1):
            left, right = factors[expert]
            parts.append(left[max(0, start - expert * height) : stop - expert * height] @ right)
    return torch.cat(parts)


def add_deltas(rows: Tensor, start: int, updates: Iterable[Factors]) -> Tensor:
    """`rows`, which begin at row `start`, plus every update, in fp32."""
    total = rows.to(torch.float32, copy=True)
    for factors in updates:
        total += delta_rows(factors, start, start + len(rows)).to(total.device)
    return total


def resolve_names(model: nn.Module, names: str | Iterable[str] | None) -> list[str]:
    known = adapter_names(model)
    chosen = selected_names(model) if names is None else [names] if isinstance(names, str) else list(names)
    for name in chosen:
        if name not in known:
            raise ConfigError(f"There is no adapter {name!r}. The model has {known or 'none'}.")
    return list(dict.fromkeys(chosen))


@dataclass
class _Undo:
    """Subtraction restores most values. The few that rounding changed are kept, chunk by chunk."""

    factors: Factors
    repairs: list[tuple[Tensor, Tensor]]


def _own_chunks(base: FrozenWeight) -> Iterator[tuple[int, Tensor]]:
    for start, stop in row_chunks(base.own, base.width):
        yield (
            start,
            base.own_packed(start - base.own.start, stop - base.own.start).view(base.format.scale_dtype),
        )


def _shift(rows: Tensor, delta: Tensor) -> Tensor:
    return (rows.float() + delta.to(rows.device)).to(rows.dtype)


def _merge(base: FrozenWeight, factors: Factors) -> _Undo:
    undo = _Undo(factors, [])
    for start, rows in _own_chunks(base):
        delta = delta_rows(factors, start, start + len(rows))
        merged = _shift(rows, delta)
        lost = _shift(merged, -delta).ne(rows).view(-1).nonzero().view(-1)
        undo.repairs.append((lost.int().cpu(), rows.view(-1)[lost].cpu()))
        base.write_own(start - base.own.start, merged.view(torch.uint8))
    return undo


def _unmerge(base: FrozenWeight, undo: _Undo) -> None:
    for (start, merged), (lost, values) in zip(_own_chunks(base), undo.repairs, strict=True):
        rows = _shift(merged, -delta_rows(undo.factors, start, start + len(merged)))
        rows.view(-1)[lost.to(rows.device)] = values.to(rows.device)
        base.write_own(start - base.own.start, rows.view(torch.uint8))


def _check_finite(work: Sequence[tuple[FrozenWeight, list[Factors]]]) -> None:
    bad = None
    for base, updates in work:
        for start, rows in _own_chunks(base):
            if bad is None and not add_deltas(rows, start, updates).to(rows.dtype).isfinite().all():
                bad = base.name
    if any(base.placement.shards > 1 for base, _ in work):
        bad = next(filter(None, ranks.exchange("merge_adapters", bad)), None)
    if bad is not None:
        raise NonFiniteError(f"Merging would give {bad} NaN or infinite values. Nothing was changed.")


@torch.no_grad()
def merge_adapters(
    model: nn.Module, names: str | Iterable[str] | None = None, safe_merge: bool = False
) -> None:
    """Add the active adapters, or `names`, to the base in place. One that is merged already is skipped.

    Raises:
        StateError: The base is quantized.
        NonFiniteError: With `safe_merge`, a result would not be finite. Nothing is changed.
    """
    model = unwrap(model)
    chosen = resolve_names(model, names)
    if not chosen:
        raise StateError("The model has no active adapter to merge.")
    todo = [
        (host, [n for n in chosen if n in host.adapters and n not in host.merged]) for _, host in hosts(model)
    ]
    work = {}
    for host, own in todo:
        if own and isinstance(host, FrozenHost) and host.base is not None:
            if not host.base.format.is_dense:
                raise StateError(
                    f"{host.base.name} is {host.base.format.name}: merging in place would round the adapter "
                    "away. Use merge_and_dequantize_lora(model) or merge_and_overwrite_lora."
                )
            work[host] = host.base, [all_factors(host.adapters[name]) for name in own]
    if safe_merge:
        _check_finite(list(work.values()))
    for host, own in todo:
        for position, name in enumerate(own):
            host.merged[name] = _merge(work[host][0], work[host][1][position]) if host in work else None
        host.refresh()


@torch.no_grad()
def unmerge_adapters(model: nn.Module) -> None:
    """Take every merged adapter out again. The base returns to the values that it had."""
    for _, host in hosts(unwrap(model)):
        while host.merged:
            _, undo = host.merged.popitem()
            if undo is not None:
                _unmerge(host.base, undo)  # type: ignore[arg-type]
        host.refresh()


def merged_names(model: nn.Module) -> list[str]:
    return list(dict.fromkeys(name for _, host in hosts(model) for name in host.merged))


def require_unmerged(model: nn.Module, action: str) -> None:
    if merged := merged_names(model):
        raise StateError(f"Cannot {action} while {merged} are merged. Call unmerge_adapters(model) first.")
