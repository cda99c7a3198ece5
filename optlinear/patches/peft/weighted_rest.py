"""For `add_weighted_adapter`, what adapters train beside LoRA: copies of modules, token rows and biases.

Each becomes the base's value plus the weighted sum of the adapters' changes to it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from optlinear.adapters.rows import TokenRows
from optlinear.errors import ConfigError
from optlinear.interop.engines import whole
from optlinear.layers.host import AdapterHost, plain_modules
from optlinear.layers.overlays import Copy, Overlaid, adapt_parameter, base_weight, overlay, own_tensors
from optlinear.layers.packed_table import rows_of
from optlinear.layers.parameters import OwnBias, parameter_host
from optlinear.layers.pending import peek_parameters
from optlinear.layers.sites import Site

# Each adapter's name and weight.
Shares = list[tuple[str, float]]
# The same for one module, with what the adapter holds there in place of its name.
_Held = list[tuple[Any, float]]


@dataclass
class CombinedRest:
    """The new adapter's parts, by their modules."""

    overlays: dict[nn.Module, nn.Module] = field(default_factory=dict)
    biases: dict[nn.Module, OwnBias] = field(default_factory=dict)

    def attach(self, name: str) -> None:
        for module, part in self.overlays.items():
            overlay(module, name, part.requires_grad_(False))
        for module, bias in self.biases.items():
            adapt_parameter(module, "bias", name, bias.requires_grad_(False))


def _held(host: AdapterHost | None, shares: Shares) -> _Held:
    adapters: Any = {} if host is None else host.adapters
    return [(adapters[name], weight) for name, weight in shares if name in adapters]


def _moved(base: Tensor, values: Sequence[tuple[Tensor, float]]) -> Tensor:
    start = whole(base).float()
    return sum((weight * (value.float() - start) for value, weight in values), start).clone()


def _rows(module: nn.Module, held: _Held) -> TokenRows:
    ids = sorted({token for rows, _ in held for token in rows.ids})
    places = {token: place for place, token in enumerate(ids)}
    start = rows_of(base_weight(module), ids).float()
    values = start.clone()
    for rows, weight in held:
        own = [places[token] for token in rows.ids]
        values[own] += weight * (rows.token_rows - start[own])
    return TokenRows(ids, values)


def _copy(module: nn.Module, source: Copy, weight: float, made: dict[int, nn.Parameter]) -> Copy:
    """`made` has the parameters so far by the `id` of their source, so that tied ones stay so."""
    originals, (parameters, buffers) = own_tensors(module)[0], own_tensors(source)
    copy = Copy({}, {name: buffer.clone() for name, buffer in buffers.items()}, source.group)
    for name, value in parameters.items():
        if id(value) not in made:
            is_trained = source.group is not None and value.is_floating_point()
            new = _moved(originals[name], [(value, weight)]) if is_trained else value.clone()
            made[id(value)] = nn.Parameter(new, False)
        copy.register_parameter(name, made[id(value)])
    return copy


def _is_one_stored_table(held: _Held) -> bool:
    """Whether each is the same untrained table, as PEFT stores beside every adapter of a resized model."""
    first = held[0][0]
    return all(
        isinstance(part, Copy)
        and part.group is None
        and all(map(torch.equal, part.parameters(), first.parameters()))
        for part, _ in held
    )


def combined_rest(model: nn.Module, shares: Shares, targets: Sequence[Site]) -> CombinedRest:
    rest, adapted = CombinedRest(), {site.module for site in targets}
    parameters: dict[int, nn.Parameter] = {}
    rows: dict[tuple[int, ...], TokenRows] = {}
    held_biases = {}
    modules = plain_modules(model)
    for path, module in modules.items():
        held = _held(module if isinstance(module, Overlaid) else None, shares)
        held_biases[module] = _held(parameter_host(module, "bias"), shares)
        copies = [part for part, _ in held if isinstance(part, Copy)]
        if copies:
            is_shared = len(held) > 1 or module in adapted or held_biases[module]
            if is_shared and not _is_one_stored_table(held):
                raise ConfigError(
                    f"One adapter holds its own copy of {path}, as with modules_to_save, and another changes "
                    "that module too. As in PEFT, such adapters cannot be combined. Leave one of them out."
                )
            rest.overlays[module] = _copy(module, *held[0], parameters)
        elif held:
            key = tuple(id(part) for part, _ in held)
            rest.overlays[module] = rows[key] = rows.get(key) or _rows(module, held)
    biased = {module for module, held in held_biases.items() if held}
    # A file has the biases of all adapted layers, or all of the model's.
    needed = (adapted if biased <= adapted else modules.values()) if biased else ()
    biases: dict[int, OwnBias] = {}
    for module in needed:
        bias = peek_parameters(module).get("bias")
        if bias is not None and not getattr(rest.overlays.get(module), "group", None):
            values = [(own.bias, weight) for own, weight in held_biases[module]]
            rest.biases[module] = biases.setdefault(id(bias), OwnBias(_moved(bias, values)))
    return rest
