"""The record of a calibrated weight. Its bytes depend on a sample, so they cannot be derived again."""

from collections.abc import Iterable
from typing import NamedTuple

from optlinear.weight.digests import digest


class Calibrated(NamedTuple):
    """One weight's record.

    Attributes:
        digest: Of all its packed rows.
        tokens: In the sample.
        idle_experts: How many of its experts saw no token, and were encoded as without calibration.
    """

    digest: str
    tokens: int
    idle_experts: int


def base_digest(weights: Iterable[Calibrated | None]) -> str | None:
    """One digest of all a base's calibrated weights, independent of their keys. None if it has none."""
    digests = sorted(weight.digest for weight in weights if weight is not None)
    return f"{digest(digests):014x}" if digests else None
