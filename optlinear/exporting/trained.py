"""A fine-tuned model as an export reads it, whether it is live or in files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from optlinear.adapters.updates import RowUpdate
from optlinear.exporting.published import Published
from optlinear.formats import Format
from optlinear.layers.sites import Site
from optlinear.layers.state import BaseSource
from optlinear.weight.frozen import RowReader

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# `(left [out, r], right [r, in])` in fp32, for each expert.
Factors = Sequence[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Weight:
    """One tensor, not yet read.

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


class Held(NamedTuple):
    """A frozen layer's packed rows on the CPU, and what its adapters do to their values.

    Attributes:
        repairs: The parts of the `updates` that only repair the base's quantization error.
    """

    rows: Tensor
    updates: Sequence[RowUpdate] = ()
    repairs: Sequence[RowUpdate] = ()


@dataclass(frozen=True)
class TrainedLayer:
    """A frozen layer as it was trained, not yet read.

    Attributes:
        like: As for a `Weight`.
        factors: What its adapters add. None if it has none, or if they are to be merged.
        is_calibrated: Whether a sample chose its codes. Its adapters then fit no other rounding.
    """

    site: Site
    like: Tensor
    format: Format
    read: Callable[[], Held]
    factors: Factors | None
    is_calibrated: bool

    @property
    def key(self) -> str:
        return self.site.key

    @property
    def width(self) -> int:
        return self.site.matrix[1]


@dataclass
class Trained:
    """The model, its tensors and its other files.

    Attributes:
        model: Gives the config and the names. Its tensors are not read.
        tensors: Each may be read once, in this order: other ranks may be gathering them in step.
        changed_in_towers: The keys of what training has changed outside the language model.
        open_published: Gives the checkpoint that it was made from.
        read_original: Gives a reader of the rows that were quantized for a layer, if the checkpoint has them.
        write_companions: Writes all of a model's folder but the weights.
        base: Where the checkpoint is, if that is known.
    """

    model: "PreTrainedModel"
    tensors: list[Weight | TrainedLayer]
    changed_in_towers: list[str]
    open_published: Callable[[], Published]
    read_original: Callable[[TrainedLayer], RowReader | None]
    write_companions: Callable[[Path], None]
    base: BaseSource | None

    @property
    def layers(self) -> list[TrainedLayer]:
        return [tensor for tensor in self.tensors if isinstance(tensor, TrainedLayer)]

    def without(self, is_left_out: Callable[[str], bool]) -> "Trained":
        return replace(self, tensors=[tensor for tensor in self.tensors if not is_left_out(tensor.key)])
