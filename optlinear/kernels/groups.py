"""Which rows of a matrix belong to which expert."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


class Groups:
    """Rows sorted by expert. Those after the last expert's belong to none.

    A GPU's kernels read `offsets` where they are, so the host never has to wait for the routing.
    """

    def __init__(self, offsets: Tensor, bounds: list[int] | None = None) -> None:
        """`offsets` is int64 `[experts + 1]`: where each expert's rows begin, and where the last end."""
        self.offsets, self.experts, self._bounds = offsets, len(offsets) - 1, bounds

    @classmethod
    def of_sorted(cls, chosen: Tensor, experts: int) -> "Groups":
        """From the expert of each row, in rising order."""
        return cls(torch.searchsorted(chosen, torch.arange(experts + 1, device=chosen.device)))

    @classmethod
    def of_counts(cls, counts: Sequence[int], device: torch.device) -> "Groups":
        bounds = [0, *itertools.accumulate(counts)]
        return cls(torch.tensor(bounds, device="cpu").to(device, non_blocking=device.type == "cuda"), bounds)

    def spans(self) -> Iterator[tuple[int, slice]]:
        """Each expert that has rows, and those rows. This waits for a GPU."""
        if self._bounds is None:
            self._bounds = self.offsets.tolist()
        pairs = enumerate(itertools.pairwise(self._bounds))
        return ((expert, slice(start, stop)) for expert, (start, stop) in pairs if stop > start)
