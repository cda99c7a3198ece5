"""Telling one checkpoint from another by the first values of each tensor."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from optlinear.checkpoint.sources import Source
from optlinear.log import warn
from optlinear.weight.digests import digest

# The entry that holds the marks, in an adapter's notes and in a packed base's index.
MARKS = "base_marks"
_VALUES = 2048


@dataclass
class Fingerprint:
    """Digests of a checkpoint's samples, by the model's keys.

    Attributes:
        exact: Of each tensor's values. For ranks, which must have the very same files.
        marks: Of the signs in each unquantized matrix. Another dtype keeps them, and training flips some.
    """

    exact: dict[str, str] = field(default_factory=dict)
    marks: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, sources: Mapping[str, Source], metadata: Mapping[str, Any] | None) -> "Fingerprint":
        """Take a checkpoint's fingerprint. A packed base keeps its original's marks in its `metadata`."""
        found = cls()
        for key, source in sources.items():
            if source.reads_in_parts() and all(source.shape):
                sample = _sample(source)
                found.exact[key] = f"{digest(sample):x}"
                if source.ndim > 1 and sample.is_floating_point() and not source.is_quantized():
                    found.marks[key] = f"{digest(sample.signbit()):x}"[:8]
        if isinstance(inherited := (metadata or {}).get(MARKS), dict):
            found.marks |= inherited
        return found


def _sample(source: Source) -> Tensor:
    box: list[int] = []
    left = _VALUES
    for size in reversed(source.shape):
        box.insert(0, max(1, min(size, left)))
        left //= size
    out = torch.empty(box, dtype=source.dtype, device="cpu")
    source.read_into(out, (0,) * source.ndim)
    return out


def warn_of_other_base(marks: Mapping[str, str], notes: Mapping[str, Any], fields: Mapping[str, Any]) -> None:
    """Compare the marks of the present base with those in an adapter's notes, where both have one."""
    trained = notes.get(MARKS)
    shared = [key for key in marks if key in trained] if isinstance(trained, dict) else []
    if other := [key for key in shared if marks[key] != notes[MARKS][key]]:
        warn(
            f"The adapter was trained on another base than this one: {len(other)} of {len(shared)} weights "
            f"differ, such as {other[0]}. So its outputs will differ too. Its config names the base "
            f"{fields.get('base_model_name_or_path')!r}."
        )
