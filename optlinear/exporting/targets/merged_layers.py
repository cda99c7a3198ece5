"""A frozen layer with its adapters merged in: unquantized, or quantized again without losing them.

docs/serving.md has the measurements by which each way was chosen.
"""

import zlib
from collections.abc import Iterator

import torch
from torch import Tensor

from optlinear import kernels
from optlinear.adapters.updates import apply_all
from optlinear.errors import UnsupportedError
from optlinear.exporting.trained import Held, TrainedLayer, Weight
from optlinear.formats import Format
from optlinear.formats.chance import add_on_blocks, add_on_grid, round_on_grid, round_to_int8
from optlinear.layers.frozen_host import as_stored
from optlinear.weight.finite_checks import non_finite_error
from optlinear.weight.frozen import RowReader, row_chunks

# A change of this many steps, as a row's root mean square, no longer rounds back. It may need new scales.
_LARGE_CHANGE = 0.5
KEEP_8_BITS = "With no merge_format the merge keeps 8 bits, which is always safe."


def _chunks(layer: TrainedLayer, held: Held, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Runs of rows, with their values in `dtype` before and after the merge."""
    for start, stop in row_chunks(range(len(held.rows)), layer.width):
        base = kernels.decode(held.rows[start:stop], layer.format, layer.width, dtype)
        merged = apply_all(held.updates, base, start) if held.updates else base
        if not merged.isfinite().all():
            raise non_finite_error(f"The merged {layer.key}", layer.like.dtype)
        yield slice(start, stop), base, merged


def as_trained(layer: TrainedLayer) -> Weight:
    """The base's own packed rows."""
    return Weight(layer.key, layer.like, lambda: layer.read().rows, layer.site, layer.format)


def unquantized(layer: TrainedLayer, merge: bool) -> Weight:
    """The values that the base decodes to, with the adapters if `merge` is set."""
    site = layer.site

    def read() -> Tensor:
        held = layer.read()
        matrix = torch.empty(site.matrix, dtype=layer.like.dtype, device="cpu")
        for rows, _, values in _chunks(layer, held if merge else Held(held.rows), matrix.dtype):
            matrix[rows] = values
        return as_stored(matrix, site.stored_shape, site.transposed).contiguous()

    return Weight(layer.key, layer.like, read, site)


def needs_originals(layer: TrainedLayer, fmt: Format) -> bool:
    """Whether quantizing the layer's own values to `fmt` would add one coarse rounding to another."""
    return fmt != layer.format and fmt.bits < 8 and layer.format.bits < 6


def requantized(layer: TrainedLayer, fmt: Format, read_original: RowReader | None = None) -> Weight:
    """The merged layer in `fmt`. The same layer always gives the same bytes.

    Args:
        read_original: Gives the rows that were quantized for training, if `needs_originals`.
    """

    def encode(held: Held, rows: slice, base: Tensor, merged: Tensor, generator: torch.Generator) -> Tensor:
        if fmt.name == "int8":
            return round_to_int8(merged, fmt, generator)
        if fmt.name == layer.format.name == "fp8":
            return round_on_grid(merged, kernels.encode(merged, fmt), fmt, generator)[0]
        if fmt == layer.format or read_original is not None:
            # A repair is finer than a step, so rounding it would add more error than it takes away.
            for repair in held.repairs:
                merged = repair.revert(merged, rows.start)
        if fmt == layer.format:
            return _on_own_grid(layer, held.rows[rows], merged - base, merged, generator)
        if read_original is not None:
            # An original weight lies anywhere within a step, so a small change moves the right share.
            merged = _checked(layer, read_original(rows.start, rows.stop), held.rows[rows]) + (merged - base)
        return kernels.encode(merged, fmt)

    def read() -> Tensor:
        held = layer.read()
        if fmt == layer.format and not held.updates:
            return held.rows
        packed = torch.empty(len(held.rows), fmt.row_bytes(layer.width), dtype=torch.uint8, device="cpu")
        generator = _generator(layer)
        for rows, base, merged in _chunks(layer, held, torch.float32):
            packed[rows] = encode(held, rows, base, merged, generator)
        return packed

    return Weight(layer.key, layer.like, read, layer.site, fmt)


def for_a_quantizer(layer: TrainedLayer, read_original: RowReader | None) -> Weight:
    """The merged layer in fp16, as values in which another program's rounding keeps the fine-tune.

    Args:
        read_original: As for `requantized`. Without it the values are put on the layer's own grid.
    """
    like = layer.like.to(torch.float16)

    def values(held: Held, rows: slice, base: Tensor, merged: Tensor, generator: torch.Generator) -> Tensor:
        for repair in held.repairs:
            merged = repair.revert(merged, rows.start)
        packed, change = held.rows[rows], merged - base
        if read_original is not None:
            return _checked(layer, read_original(rows.start, rows.stop), packed) + change
        if not held.updates:
            return base
        if layer.format.is_blocks:
            rounded, steps = add_on_blocks(change, packed, layer.format.name, generator)
        else:
            codes, steps = add_on_grid(change, packed, layer.format, generator)
            rounded = kernels.decode(codes, layer.format, layer.width, torch.float32)
        return torch.where(_is_large(change, steps)[:, None], merged, rounded)

    def read() -> Tensor:
        held, matrix = layer.read(), torch.empty(layer.site.matrix, dtype=like.dtype, device="cpu")
        generator = _generator(layer)
        for rows, base, merged in _chunks(layer, held, torch.float32):
            matrix[rows] = values(held, rows, base, merged, generator)
            if not matrix[rows].isfinite().all():
                raise non_finite_error(f"The merged {layer.key}", like.dtype)
        return as_stored(matrix, layer.site.stored_shape, layer.site.transposed).contiguous()

    return Weight(layer.key, like, read, layer.site)


def _generator(layer: TrainedLayer) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(layer.key.encode()))


def _is_large(change: Tensor, steps: Tensor) -> Tensor:
    return change.norm(dim=1) > _LARGE_CHANGE * steps.norm(dim=1)


def _checked(layer: TrainedLayer, originals: Tensor, packed: Tensor) -> Tensor:
    """The original rows in fp32, if they are those that the base's were made of."""
    if not torch.equal(kernels.encode(originals, layer.format), packed):
        raise UnsupportedError(
            f"{layer.key} has been changed since it was loaded, so the checkpoint's weights are not its "
            f"originals. Without those, another format would lose much of the fine-tune. {KEEP_8_BITS}"
        )
    return originals.float()


def _on_own_grid(
    layer: TrainedLayer, packed: Tensor, change: Tensor, merged: Tensor, generator: torch.Generator
) -> Tensor:
    """Keep most of the codes of training. A row that has changed much is encoded anew."""
    fmt = layer.format
    rounded, steps = add_on_grid(change, packed, fmt, generator)
    is_large = _is_large(change, steps)
    if not is_large.any():
        return rounded
    if not fmt.is_encodable:
        raise UnsupportedError(
            f"The adapter has moved {layer.key} too far for the checkpoint's scales, and new ones cannot be "
            f"made in its format, {fmt.spec}. {KEEP_8_BITS}"
        )
    rounded[is_large] = kernels.encode(merged[is_large], fmt)
    return rounded
