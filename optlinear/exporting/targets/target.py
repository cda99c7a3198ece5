"""What the writer for one kind of server provides, and how it settles the form of each layer."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from optlinear.errors import UnsupportedError
from optlinear.exporting.targets import merged_layers
from optlinear.exporting.trained import Trained, TrainedLayer, Weight
from optlinear.formats import Fields, Format, get_format
from optlinear.log import warn
from optlinear.weight.frozen import RowReader


class ExportTarget:
    """Writes one kind of server's files. Its constructor refuses what it cannot write, before any is.

    Attributes:
        name: What `export` calls it.
        formats: Those that it can hold exactly.
        mixes: More names that `merge_format` may be.
        merge_format: What the merged model is quantized to. None if the adapter stays apart.
        lora: The layers whose adapters the server is to apply. Those of the others go into the base.
        weights: The base's tensors, in the form in which they are written.
    """

    name: ClassVar[str]
    formats: ClassVar[tuple[str, ...]]
    mixes: ClassVar[tuple[str, ...]] = ()

    def __init__(self, trained: Trained, merge_format: str | None) -> None:
        self.trained, self.merge_format = trained, merge_format
        layers = trained.layers
        self.lora = [layer for layer in layers if layer.factors is not None and self.applies(layer)]
        apart = {layer.key for layer in self.lora}
        # The base is no longer on its grid where an adapter goes into it.
        packable = [layer for layer in layers if layer.factors is None or layer.key in apart]
        is_quantized = any(not layer.format.is_dense for layer in layers)
        wanted = {layer.key: self._format_for(layer, is_quantized) for layer in packable}
        wanted = {key: fmt for key, fmt in wanted.items() if not fmt.is_dense}
        packed = self.choose_packed([layer for layer in layers if layer.key in wanted], wanted)
        unpacked = wanted.keys() - packed
        self.warn_of_unpacked([layer for layer in layers if layer.key in unpacked])
        self.weights = []
        for tensor in trained.tensors:
            if isinstance(tensor, Weight):
                self.weights.append(tensor)
            elif tensor.key not in packed:
                self.weights.append(self.unpacked(tensor, merge=tensor.key not in apart))
            elif merge_format is None:
                self.weights.append(merged_layers.as_trained(tensor))
            else:
                self.weights.append(self._requantized(tensor, wanted[tensor.key]))
        _warn_of_moved_layers([layer for layer in layers if layer.key in packed], wanted)

    # What a subclass says of its server

    def obstacle(self, fmt: Format, width: int) -> str | None:
        """Why the target cannot hold this format, if it cannot."""
        raise NotImplementedError

    def merged_format(self, name: str, width: int, dtype: torch.dtype) -> Format:
        """What a merged layer is quantized to. `name` is "int8" or one of `formats`."""
        return get_format(name)

    def choose_packed(self, layers: Sequence[TrainedLayer], formats: dict[str, Format]) -> set[str]:
        """The keys of those of these quantized layers that its layout can pack. The others are decoded."""
        raise NotImplementedError

    def applies(self, layer: TrainedLayer) -> bool:
        """Whether the server applies LoRA to this layer."""
        return True

    def unpacked(self, layer: TrainedLayer, merge: bool) -> Weight:
        return merged_layers.unquantized(layer, merge)

    def folders_in_use(self) -> dict[str, Path]:
        """Those that the output must not be, by their roles, beyond the base's and the adapter's own."""
        return {}

    def warn_of_unpacked(self, layers: Sequence[TrainedLayer]) -> None:
        if layers:
            warn(
                f"{self.name} has no packed form for {len(layers)} weight(s), such as {layers[0].key}. They "
                "are written unquantized, which is exact and takes more room."
            )

    def write_merged(self, folder: Path, shard_bytes: int) -> None:
        raise NotImplementedError

    def write_apart(self, folder: Path, shard_bytes: int) -> None:
        """Write the base, and the adapter if there is one, into `folder`."""
        raise NotImplementedError

    def advice(self, folder: Path) -> list[str]:
        """The lines that say how to serve the export, once it is in `folder`."""
        raise NotImplementedError

    # What subclasses share

    @property
    def rank(self) -> int:
        """Servers take one rank for the whole adapter."""
        return max(len(layer.factors[0][1]) for layer in self.lora if layer.factors is not None)

    def padded(self, layer: TrainedLayer) -> tuple[Tensor, Tensor]:
        """A layer's factors as `[experts, out, rank]` and `[experts, rank, in]`. Zeros if it has none."""
        experts, outputs, inputs = layer.site.shape
        if layer.factors is None:
            left = torch.zeros(experts, outputs, 0, dtype=torch.float32, device="cpu")
            right = left.new_zeros(experts, 0, inputs)
        else:
            left, right = (torch.stack(side) for side in zip(*layer.factors, strict=True))
        extra = self.rank - right.shape[1]
        return F.pad(left, (0, extra)), F.pad(right, (0, 0, 0, extra))

    def inexact(self, key: str, why: str) -> UnsupportedError:
        remedy = "pass merge=True (--merge), which quantizes the merged weights again"
        if self.merge_format is not None:
            remedy = "leave merge_format out, which keeps 8 bits"
        return UnsupportedError(
            f"{self.name} cannot hold {key} exactly: {why}. It holds the formats {', '.join(self.formats)}. "
            f"Train on one of those, choose another target, or {remedy}."
        )

    def exactly(self, key: str, scales: Tensor, dtype: torch.dtype) -> Tensor:
        converted = scales.to(dtype)
        if not torch.equal(converted.float(), scales.float()):
            raise self.inexact(key, f"one of its {scales.dtype} scales would be rounded to {dtype}")
        return converted

    def _format_for(self, layer: TrainedLayer, is_quantized: bool) -> Format:
        """`is_quantized` is whether the model has layers that are."""
        own = layer.format
        obstacle = None if own.is_dense else self.obstacle(own, layer.width)
        if self.merge_format is None:
            if obstacle is not None:
                raise self.inexact(layer.key, obstacle)
            return own
        merged = self.merged_format(self.merge_format, layer.width, layer.like.dtype)
        if merged.bits == 8:
            return merged
        # A layer that was spared in training stays so, and one in the very format keeps its scales.
        is_kept = is_quantized if own.is_dense else own.name == merged.name and obstacle is None
        return own if is_kept else merged

    def _requantized(self, layer: TrainedLayer, fmt: Format) -> Weight:
        if not merged_layers.needs_originals(layer, fmt):
            return merged_layers.requantized(layer, fmt)
        return merged_layers.requantized(layer, fmt, self.originals(layer, fmt.spec))

    def originals(self, layer: TrainedLayer, wanted: str) -> RowReader:
        """The weights that were quantized for training, from which a merge into `wanted` must start."""
        read_original = None if layer.is_calibrated else self.trained.read_original(layer)
        if read_original is None:
            why = "it was calibrated" if layer.is_calibrated else "its checkpoint has no unquantized weights"
            raise UnsupportedError(
                f"{layer.key} was trained as {layer.format.spec}, and {why}. Quantizing it again, to "
                f"{wanted}, would lose much of the fine-tune. Merge into the format of training, if a "
                f"target holds that. {merged_layers.KEEP_8_BITS}"
            )
        return read_original


def _warn_of_moved_layers(layers: Sequence[TrainedLayer], formats: dict[str, Format]) -> None:
    moved = [layer for layer in layers if merged_layers.needs_originals(layer, formats[layer.key])]
    if moved:
        warn_of_other_errors(moved[0].format.spec, formats[moved[0].key].spec)


def warn_of_other_errors(trained: str, merged: str) -> None:
    warn(
        f"The adapter was trained on {trained}, and has partly learned its errors. {merged} has others, so "
        "this merge may lose a fifth of the fine-tune's gain. Train on the format that you serve. "
        f"{merged_layers.KEEP_8_BITS}"
    )


def regrouped(fields: Fields, fmt: Format, width: int, group_size: int) -> Fields:
    """The same weight with a scale for every `group_size` columns, which must divide its rows and groups."""
    owners = torch.arange(0, width, group_size, device="cpu") // fmt.group_size
    zeros = None if fields.zeros is None else fields.zeros[:, owners]
    return fields._replace(scales=fields.scales[:, owners], zeros=zeros)


def argument(path: Path) -> str:
    """A path that no program takes for an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def command(*words: str | Path) -> str:
    return "  " + shlex.join(argument(word) if isinstance(word, Path) else word for word in words)
