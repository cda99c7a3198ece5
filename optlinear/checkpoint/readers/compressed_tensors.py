"""compressed-tensors checkpoints: INT4, INT8, FP8, MXFP4 and NVFP4, by group, channel, block or tensor."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from optlinear.checkpoint.readers.entries import (
    BLOCK,
    FLAG,
    GROUP,
    NAMES,
    SECTION,
    SECTION_LIST,
    SECTIONS,
    SIZE,
    TEXT,
    pattern_of,
)
from optlinear.checkpoint.readers.parts import (
    Grid,
    Orders,
    PartReader,
    Sources,
    as_stream,
    drop_activation_scales,
    from_parts,
    global_factor,
    planned_orders,
    rows_of,
    take_matrix,
)
from optlinear.checkpoint.readers.quantized import take
from optlinear.checkpoint.readers.reader import Reader, StoredLayer, register_reader, unsupported
from optlinear.errors import CheckpointError
from optlinear.formats import FLOAT_DTYPES, ColumnOrders, Format
from optlinear.formats.format import E4M3, E8M0

# The config names this file, which never exists, so that plain transformers stops and shows the reason.
SERVERS_ONLY_FILE = "transformers-misreads-these-experts--use-vLLM-SGLang-or-optlinear.Init.safetensors"
# By the config's `format`, `type` and `num_bits`. An integer that is not packed takes a byte.
_NAMES = {
    ("pack-quantized", "int", 4): "int4",
    ("pack-quantized", "int", 8): "int8",
    **{
        (layout, "int", bits): "int8"
        for layout in ("int-quantized", "naive-quantized")
        for bits in range(2, 9)
    },
    **{(layout, "float", 8): "fp8" for layout in ("float-quantized", "naive-quantized", "mxfp8-quantized")},
    ("mxfp4-pack-quantized", "float", 4): "mxfp4",
    ("nvfp4-pack-quantized", "float", 4): "nvfp4",
}
# Transforms in these places are part of the stored weights. Any other must be applied as the model runs.
_FOLDED = ("weight_input", "weight_output")


class _Scheme:
    """How the weights of one config group are stored."""

    def __init__(self, group: Mapping[str, Any], default_layout: str) -> None:
        self.targets: Sequence[str] = NAMES.read(group, "targets", ())
        self.args: Mapping[str, Any] = SECTION.read(group, "weights")
        self.layout: str = TEXT.read(group, "format") or default_layout
        kind = TEXT.read(self.args, "type", "int").lower()
        self.bits: int = SIZE.read(self.args, "num_bits", 8)
        self.name = _NAMES.get((self.layout, kind, self.bits), "")
        self.is_symmetric: bool = FLAG.read(self.args, "symmetric", True)
        self.group_size: int | None = (
            GROUP.read(self.args, "group_size") if self.args.get("group_size") else None
        )
        self.block_shape = _block_shape(self.args)
        self.byte_scale = E8M0 if self.layout.startswith("mx") else E4M3 if self.name == "nvfp4" else None
        if not self.name or (self.byte_scale and not self.is_symmetric):
            shape = "symmetric" if self.is_symmetric else "asymmetric"
            raise unsupported(f"compressed-tensors' {self.layout} format of {shape} {kind}{self.bits}")

    def block(self, rows: int, width: int) -> Sequence[int]:
        """The rows and columns that share a scale."""
        if self.block_shape:
            return self.block_shape
        if self.group_size:
            return 1, width if self.group_size == -1 else self.group_size
        return 1 if self.args.get("strategy") == "channel" else rows, width

    def format(self, width: int, scale_dtype: torch.dtype, orders: ColumnOrders | None) -> Format:
        group = self.block(1, width)[1]
        return Format(self.name, group, self.byte_scale or scale_dtype, not self.is_symmetric, orders=orders)


def _block_shape(args: Mapping[str, Any]) -> Sequence[int] | None:
    block = args.get("block_structure") or None
    # Early versions wrote it as "128x128".
    if isinstance(block, str) and re.fullmatch(r"\d{1,9}x\d{1,9}", block):
        block = [int(side) for side in block.split("x")]
    return BLOCK.read({"block_structure": block}, "block_structure")


@register_reader
class CompressedTensors(Reader):
    method = "compressed-tensors"
    description = "compressed-tensors"
    companions = (".weight_shape",)

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        sparsity = SECTION.read(config, "sparsity_config", {}).get("format", "dense")
        if sparsity != "dense":
            raise unsupported(f"compressed-tensors' {sparsity} sparsity")
        transforms = SECTION.read(config, "transform_config", {})
        for scheme in SECTIONS.read(transforms, "config_groups", {}).values():
            if any(use.get("location") not in _FOLDED for use in SECTION_LIST.read(scheme, "apply", ())):
                raise unsupported("compressed-tensors, and transforms that rotate activations")
        groups = SECTIONS.read(config, "config_groups", {}).values()
        layout = TEXT.read(config, "format", "dense")
        self.schemes = [_Scheme(group, layout) for group in groups if group.get("weights")]

    def _scheme(self, *names: str) -> _Scheme | None:
        """Find a layer's scheme. A target that names the layer wins over a pattern, and that over a class."""
        kind = "Embedding" if re.search(r"(embed\w*|wte)$", names[0]) else "Linear"
        for matches in (names.__contains__, lambda target: _is_named(target, names), kind.__eq__):
            found = [scheme for scheme in self.schemes if any(map(matches, scheme.targets))]
            if found:
                return found[0]
        return None

    def combine(self, sources: Sources, dtype: torch.dtype, metadata: Mapping[str, Any]) -> None:
        orders, found = Orders(), []
        for key, source in list(sources.items()):
            stem, _, part = key.rpartition(".")
            if self.schemes and (
                part == "weight_packed" or (part == "weight" and source.dtype.itemsize == 1)
            ):
                # The config may know the layer by a name that saving has changed. Its shapes must then fit.
                scheme = self._scheme(stem) or self.schemes[0]
                shape, stream = _codes(f"{stem}.weight", sources, scheme)
                name = f"{stem}.weight_g_idx"
                needs_order = name in sources or scheme.args.get("actorder") in (True, "group", "dynamic")
                orders.add(
                    name,
                    take(sources, name) if needs_order else None,
                    shape[-1],
                    scheme.block(*shape[-2:])[1],
                )
                found.append((f"{stem}.weight", scheme, shape, stream))
        for key, scheme, shape, stream in found:
            block, (table, order) = scheme.block(*shape[-2:]), orders.of(f"{key}_g_idx")
            allowed = (scheme.byte_scale,) if scheme.byte_scale else FLOAT_DTYPES
            scales = Grid(
                sources,
                f"{key}_scale",
                shape,
                block,
                allowed,
                allowed[0] if scheme.byte_scale else torch.uint8,
            )
            factors = (
                global_factor(sources, f"{key}_global_scale", shape, True) if scheme.name == "nvfp4" else None
            )
            parts = {
                "zeros": _zeros(f"{key}_zero_point", sources, scheme, shape),
                "factors": factors,
                "order": order,
            }
            fmt = scheme.format(shape[-1], scales.dtype, table)
            sources[key] = from_parts(fmt, shape, dtype, False, stream=stream, scales=scales, **parts)
        drop_activation_scales(sources)

    def planned_format(self, layer: StoredLayer) -> Format | None:
        scheme = self._scheme(*layer.names)
        ignored = NAMES.read(self.config, "ignore", ())
        if scheme is None or any(_is_named(entry, layer.names) for entry in ignored):
            return None
        is_ordered = scheme.args.get("actorder") in (True, "group", "dynamic")
        scale_dtype = getattr(torch, str(scheme.args.get("scale_dtype")).removeprefix("torch."), layer.dtype)
        return scheme.format(layer.width, scale_dtype, planned_orders(layer.width) if is_ordered else None)


def _is_named(entry: str, names: Sequence[str]) -> bool:
    return any(map(pattern_of(entry[3:]).match, names)) if entry.startswith("re:") else entry in names


def _codes(key: str, sources: Sources, scheme: _Scheme) -> tuple[tuple[int, ...], PartReader]:
    """The weight's shape, and the reader of its codes."""
    if not scheme.layout.endswith("pack-quantized"):
        data = take_matrix(sources, key, E4M3 if scheme.name == "fp8" else torch.int8)
        return tuple(data.shape), rows_of(as_stream(data))
    if scheme.byte_scale:
        data = take_matrix(sources, f"{key}_packed", torch.uint8)
        return (*data.shape[:-1], 2 * data.shape[-1]), rows_of(data)
    data, bits = take_matrix(sources, f"{key}_packed", torch.int32), scheme.bits
    shape = tuple(map(int, take(sources, f"{key}_shape", data.ndim).read().view(-1).tolist()))
    if (*shape[:-1], -(-shape[-1] * bits // 32)) != tuple(data.shape):
        raise CheckpointError(
            f"{key}_packed has shape {tuple(data.shape)}, which does not hold the {shape} codes of {bits} "
            f"bits that {key}_shape and the config give."
        )
    read, length = rows_of(as_stream(data)), -(-shape[-1] * bits // 8)
    return shape, lambda *rows: _unshifted(read(*rows)[:, :length], scheme)


def _unshifted(codes: Tensor, scheme: _Scheme) -> Tensor:
    """Undo the offset of packed integers, which count from 0.

    Our int4 does too, but int8 is two's complement.
    """
    return codes.bitwise_xor_(0x80) if scheme.name == "int8" else codes


def _zeros(key: str, sources: Sources, scheme: _Scheme, shape: Sequence[int]) -> PartReader | None:
    if scheme.is_symmetric:
        # Early versions stored them all the same.
        if key in sources and sources.pop(key).read(torch.float32).any():
            raise CheckpointError(f"{key} is not zero, but the config says that its weight is symmetric.")
        return None
    block = scheme.block(*shape[-2:])
    if key not in sources or sources[key].dtype != torch.int32:
        grid = Grid(sources, key, shape, block, (E4M3 if scheme.name == "fp8" else torch.int8,))
        return lambda *rows: grid(*rows).view(torch.uint8) + 8 * (scheme.name == "int4")
    # A word holds the zero points of several rows.
    bits = scheme.bits
    words = Grid(sources, key, shape, (32 // bits, block[1]), (torch.int32,))

    def read(matrix: int, start: int, stop: int) -> Tensor:
        shifts = torch.arange(start, stop, dtype=torch.int32, device="cpu")[:, None] * bits % 32
        return _unshifted((words(matrix, start, stop) >> shifts & 2**bits - 1).to(torch.uint8), scheme)

    return read
