"""Predictions that are sampled from PVeRA's posterior."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optlinear.adapters.method import Adapter
from optlinear.checks import check_int, check_number
from optlinear.errors import ConfigError, StateError
from optlinear.integrations.internals.engines import unwrap
from optlinear.layers.host import named_adapters
from optlinear.selection.names import first_match, has_segments


class Prediction(NamedTuple):
    """Each has the shape of the model's prediction."""

    mean: Tensor
    lower: Tensor
    upper: Tensor
    std: Tensor


@contextmanager
def sampling(model: nn.Module, layers: Iterable[str] | str | None = None) -> Iterator[None]:
    """Inside the block PVeRA samples in eval mode too: in all layers, or only in those that `layers`
    names by whole segments."""
    adapters = {
        adapter: path
        for path, host, name, adapter in named_adapters(unwrap(model), Adapter)
        if name in host.active and adapter.sampling is not None
    }
    if not adapters:
        raise StateError("Sampling needs a model with an active PVeRA adapter that is not merged.")
    patterns = None if layers is None else [layers] if isinstance(layers, str) else list(layers)
    for pattern in patterns or ():
        if not any(has_segments(path, pattern) for path in adapters.values()):
            raise ConfigError(f"{pattern!r} matches no PVeRA layer. One is {next(iter(adapters.values()))}.")
    before = {adapter: adapter.sampling for adapter in adapters}
    try:
        for adapter, path in adapters.items():
            adapter.sampling = patterns is None or first_match(path, patterns) is not None
        yield
    finally:
        for adapter, value in before.items():
            adapter.sampling = value


@torch.no_grad()
def predict_with_uncertainty(
    model: nn.Module,
    inputs: Tensor | Mapping[str, Any],
    samples: int = 16,
    *,
    confidence: float = 0.95,
    select: Callable[[Any], Tensor] | None = None,
) -> Prediction:
    """The mean of `samples` predictions in eval mode, and the interval that holds `confidence` of them.

    Args:
        inputs: A tensor, or a mapping of keyword arguments.
        select: Takes the prediction from the model's output. By default the logits.
    """
    check_int("samples", samples, 2)
    check_number("confidence", confidence, 0, 1)
    modes = {module: module.training for module in model.modules()}
    drawn = []
    try:
        model.eval()
        with sampling(model):
            for _ in range(samples):
                output = model(**inputs) if isinstance(inputs, Mapping) else model(inputs)
                drawn.append((select(output) if select else getattr(output, "logits", output)).float())
    finally:
        for module, mode in modes.items():
            module.training = mode
    ordered = torch.stack(drawn).sort(dim=0).values

    def quantile(share: float) -> Tensor:
        # torch.quantile refuses tensors as large as logits.
        below, fraction = divmod(share * (samples - 1), 1)
        return ordered[int(below)].lerp(ordered[min(int(below) + 1, samples - 1)], fraction)

    tail = (1 - confidence) / 2
    return Prediction(ordered.mean(0), quantile(tail), quantile(1 - tail), ordered.std(0))
