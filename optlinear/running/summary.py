"""Telling the user what `optlinear run` has changed."""

import sys
from collections import Counter
from typing import Any

from torch import nn

from optlinear.basics.sizes import format_size
from optlinear.interop.engines import full_shape
from optlinear.layers.host import named_adapters
from optlinear.layers.sites import frozen_weights
from optlinear.log import is_first_rank
from optlinear.model.report import report


class Summary:
    """Prints each thing once, on the first rank, to the standard error."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def say(self, *sentences: str) -> None:
        text = " ".join(sentences)
        if text not in self._said and is_first_rank():
            print(f"optlinear run: {text}", file=sys.stderr, flush=True)
        self._said.add(text)


def describe_base(model: Any) -> str:
    weights, facts = frozen_weights(model), report(model)
    formats = Counter("unquantized" if w.format.is_dense else f"in {w.format.name}" for w in weights)
    parts = [f"{count} frozen weights {name}" for name, count in formats.most_common()]
    parts.append(f"dtype {str(model.dtype).removeprefix('torch.')}")
    if facts.shards > 1:
        parts.append(f"split over {facts.shards} ranks")
    if facts.calibration_tokens:
        parts.append(f"calibrated on {facts.calibration_tokens:,} tokens")
    parts.append(f"{format_size(facts.base_bytes + facts.dense_bytes)} on this rank")
    if facts.offloaded_bytes:
        parts.append(f"of which {format_size(facts.offloaded_bytes)} is offloaded")
    return ", ".join(parts)


def describe_adapter(model: nn.Module, name: str) -> str:
    parts = [adapter for _, _, own, adapter in named_adapters(model, nn.Module) if own == name]
    count = sum(full_shape(p).numel() for p in {p for part in parts for p in part.parameters()})
    return f"optlinear's adapter {name!r}, with {count:,} parameters in {len(parts)} layers"
