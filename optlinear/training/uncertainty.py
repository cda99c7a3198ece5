"""Predictions that are sampled from PVeRA's posterior."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optlinear.adapters.method import Adapter
from optlinear.basics.checks import check_int, check_number
from optlinear.errors import ConfigError, StateError
from optlinear.interop.engines import unwrap
from optlinear.layers.host import named_adapters
from optlinear.selection.names import first_match, has_segments


class Prediction(NamedTuple):
    """What `predict_with_uncertainty` returns. Each tensor has the shape of the model's prediction.

    Attributes:
        mean: The mean of the samples.
        lower: The lower end of the interval.
        upper: Its upper end.
        std: The samples' standard deviation.
    """

    mean: Tensor
    lower: Tensor
    upper: Tensor
    std: Tensor


@contextmanager
def sampling(model: nn.Module, layers: Iterable[str] | str | None = None) -> Iterator[None]:
    """A `with` block in which PVeRA samples in eval mode too, instead of using its mean.

    Args:
        model: A model with an active PVeRA adapter.
        layers: Sample only in layers whose names have one of these parts, such as "v_proj". By default in
            all.

    Yields:
        Nothing. The earlier setting is restored when the block ends.

    Raises:
        StateError: No PVeRA adapter is active, or it is merged.
        ConfigError: An entry of `layers` matches no PVeRA layer.

    Examples:
        >>> with optlinear.Init(optlinear.PVeRAConfig(r=16)):
        ...     model = AutoModelForCausalLM.from_pretrained(name)
        >>> with optlinear.sampling(model):
        ...     one_sample = model(ids).logits
    """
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
    """Run a PVeRA model several times with sampling, and summarise its predictions.

    The model runs in eval mode without gradients, and is left in the mode that it had.

    Args:
        model: A model with an active PVeRA adapter.
        inputs: A tensor, or a mapping of keyword arguments for the model.
        samples: How many times to run it, at least 2.
        confidence: The share of the samples that the interval holds.
        select: A function that takes the prediction from the model's output. By default it is the logits.

    Returns:
        The mean, the interval and the standard deviation.

    Raises:
        StateError: No PVeRA adapter is active, or it is merged.
        ConfigError: `samples` or `confidence` is out of range.

    Examples:
        >>> with optlinear.Init(optlinear.PVeRAConfig(r=16)):
        ...     model = AutoModelForCausalLM.from_pretrained(name)
        >>> prediction = optlinear.predict_with_uncertainty(model, ids, samples=8)
        >>> width = prediction.upper - prediction.lower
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
