"""What is exported, and what the writer for one kind of server provides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from optlinear import kernels
from optlinear.errors import UnsupportedError
from optlinear.formats import Fields, Format, get_format
from optlinear.layers.frozen_host import as_stored
from optlinear.layers.sites import Site

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# `(left [out, r], right [r, in])` in fp32, for each expert.
Factors = Sequence[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Weight:
    """One tensor of the base, not yet read.

    Attributes:
        like: Its shape and dtype in a plain model, on the meta device.
        read: Gives its packed rows if it has a `format`, and otherwise its values, on the CPU.
        site: Set for a frozen layer.
    """

    key: str
    like: Tensor
    read: Callable[[], Tensor]
    site: Site | None = None
    format: Format | None = None

    @property
    def width(self) -> int:
        return self.like.shape[-1] if self.site is None else self.site.matrix[1]

    def decoded(self) -> "Weight":
        """The same values, unquantized."""
        site, fmt = self.site, self.format
        if site is None or fmt is None:
            return self

        def read() -> Tensor:
            matrix = kernels.decode(self.read(), fmt, self.width, self.like.dtype)
            return as_stored(matrix, site.stored_shape, site.transposed)

        return Weight(self.key, self.like, read, site)


@dataclass
class Trained:
    """A fine-tuned model, as a base and plain LoRA.

    Attributes:
        model: Gives the config and the names. Its tensors are not read.
        weights: A writer reads each once, in this order: other ranks may be gathering them in step.
        terms: What the adapter adds to each layer that has one.
        write_companions: Writes all of a model's folder but the weights.
    """

    model: "PreTrainedModel"
    weights: list[Weight]
    terms: list[tuple[Site, Factors]]
    write_companions: Callable[[Path], None]

    @property
    def rank(self) -> int:
        return max(len(factors[0][1]) for _, factors in self.terms)

    def padded(self, factors: Factors) -> tuple[Tensor, Tensor]:
        """`[experts, out, rank]` and `[experts, rank, in]`. Servers take one rank for the whole adapter."""
        left, right = (torch.stack(side).cpu() for side in zip(*factors, strict=True))
        extra = self.rank - right.shape[1]
        return torch.nn.functional.pad(left, (0, extra)), torch.nn.functional.pad(right, (0, 0, 0, extra))


class ExportTarget:
    """Writes one kind of server's files. Its constructor refuses what it cannot write, before any is.

    Attributes:
        name: What `export` calls it.
        formats: Those that it can hold exactly.
    """

    name: ClassVar[str]
    formats: ClassVar[tuple[str, ...]]

    def __init__(self, trained: Trained) -> None:
        self.trained = trained

    @classmethod
    def merged_format(cls, name: str, width: int, dtype: torch.dtype) -> Format:
        """What a merged layer is quantized to. `name` is "int8" or one of `formats`."""
        return get_format(name)

    @classmethod
    def packs(cls, site: Site) -> bool:
        """Whether its layout has a quantized form for this kind of layer."""
        return True

    def write_merged(self, folder: Path, shard_bytes: int) -> None:
        raise NotImplementedError

    def write_apart(self, folder: Path, shard_bytes: int) -> None:
        """Write the base, and the adapter if there is one, into `folder`."""
        raise NotImplementedError

    def inexact(self, key: str, why: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.name} cannot hold {key} exactly: {why}. It holds the formats {', '.join(self.formats)}. "
            "Train on one of those, choose another target, or pass merge=True (--merge), which quantizes "
            "the merged weights again."
        )

    def exactly(self, key: str, scales: Tensor, dtype: torch.dtype) -> Tensor:
        converted = scales.to(dtype)
        if not torch.equal(converted.float(), scales.float()):
            raise self.inexact(key, f"one of its {scales.dtype} scales would be rounded to {dtype}")
        return converted


def regrouped(fields: Fields, fmt: Format, width: int, group_size: int) -> Fields:
    """The same weight with a scale for every `group_size` columns, which must divide its rows and groups."""
    owners = torch.arange(0, width, group_size, device="cpu") // fmt.group_size
    zeros = None if fields.zeros is None else fields.zeros[:, owners]
    return fields._replace(scales=fields.scales[:, owners], zeros=zeros)
