"""Codes and scales to and from packed rows.

Code `i` of a row occupies bits `[i * bits, (i + 1) * bits)` of a little-endian bit stream. The scales
start at the next whole byte, each followed by its zero point if it has one. The row's tail comes last.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from optlinear.errors import ConfigError, NonFiniteError
from optlinear.formats import blocks
from optlinear.formats.codebooks import CODEBOOKS
from optlinear.formats.format import E4M3, Format

# What a row's E4M3 scales are multiplied by, unless it needs a higher power of two. With one factor for
# every row, shards encode alike, and a whole model has the single factor that servers need.
ROW_FACTOR = 2.0**-7
LARGEST_E4M3 = 448.0


class Fields(NamedTuple):
    """The parts of packed rows. Those that the format lacks are None.

    Attributes:
        stream: The codes, bit-packed: uint8 `[rows, code_bytes]`.
        scales: `[rows, groups]`, in the format's `scale_dtype`.
        zeros: The code of each group's zero point: uint8 `[rows, groups]`.
        factors: What a row's E4M3 scales are multiplied by, and then divided by: fp32 `[rows, 2]`.
        order: The number of each row's column order: int32 `[rows, 1]`.
    """

    stream: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    factors: Tensor | None = None
    order: Tensor | None = None

    @classmethod
    def of(cls, packed: Tensor, fmt: Format, width: int) -> "Fields":
        _require_codes(fmt)
        check_packed(packed, fmt, width)
        groups, size = fmt.groups(width), fmt.scale_dtype.itemsize
        stream, middle, tail = packed.split(
            [fmt.code_bytes(width), groups * fmt.group_bytes, fmt.tail_bytes], dim=1
        )
        records = middle.unflatten(1, (groups, fmt.group_bytes))
        return cls(
            stream,
            from_bytes(records[:, :, :size].flatten(1), fmt.scale_dtype),
            records[:, :, size] if fmt.zero_point else None,
            from_bytes(tail, torch.float32) if fmt.scale_dtype == E4M3 else None,
            from_bytes(tail, torch.int32) if fmt.orders else None,
        )

    def joined(self) -> Tensor:
        """The packed rows, `[rows, row_bytes]`."""
        middle = as_bytes(self.scales)
        if self.zeros is not None:
            records = middle.view(*self.scales.shape, self.scales.element_size())
            middle = torch.cat([records, self.zeros[:, :, None]], dim=2).flatten(1)
        tail = [as_bytes(part) for part in (self.factors, self.order) if part is not None]
        return torch.cat([self.stream, middle, *tail], dim=1)

    def full_scales(self) -> Tensor:
        """The fp32 number that each group's values are multiplied by."""
        scales = self.scales.float()
        return scales if self.factors is None else scales * self.factors[:, :1] / self.factors[:, 1:]


def row_factors(rows: Tensor, reach: float) -> Tensor:
    """Each row's factors: the smallest power of two, at least `ROW_FACTOR`, that covers peak / `reach`."""
    peaks = F.pad(rows, (0, 1)).abs().amax(dim=1, keepdim=True).float()
    # By a tensor: torch divides by a plain number inexactly on a GPU.
    bits = ((peaks / peaks.new_full((1,), reach)).view(torch.int32) + 0x007FFFFF) & 0x7F800000
    return F.pad(bits.view(torch.float32).clamp(min=ROW_FACTOR), (0, 1), value=1)


def code_values(fmt: Format) -> Tensor:
    """The fp32 value of each code, `[2 ** bits]`, on the CPU."""
    _require_codes(fmt)
    return torch.tensor(CODEBOOKS[fmt.name].values, dtype=torch.float32, device="cpu")


def pack(codes: Tensor, scales: Tensor, fmt: Format, **more: Tensor) -> Tensor:
    """Packs integer `codes` `[rows, width]` and `scales` `[rows, groups]` into `[rows, row_bytes]`.

    Args:
        more: The `zeros`, `factors` or `order` of `Fields`, for a format that has them. Without
            `factors`, E4M3 scales get those that an encoder would choose.

    Raises:
        ConfigError: The shapes disagree, or a code is outside `[0, 2 ** bits)`.
        NonFiniteError: A scale, or the value of a code, is NaN or infinite.
    """
    _require_codes(fmt)
    if codes.dim() != 2 or codes.is_floating_point():
        raise ConfigError(
            f"codes is {codes.dtype} {list(codes.shape)}, but must be an integer matrix. "
            "View float8 codes as torch.uint8."
        )
    rows, width = codes.shape
    blank = Fields.of(torch.empty(0, fmt.row_bytes(width), dtype=torch.uint8, device="cpu"), fmt, width)
    named = zip(("scales", "zeros", "factors", "order"), blank[1:], strict=True)
    needed = {name: like for name, like in named if like is not None}
    given = {"scales": scales, **more}
    if fmt.scale_dtype == E4M3 and "factors" not in more and scales.dim() == 2:
        factors = row_factors(scales.float(), LARGEST_E4M3)
        given |= {"scales": scales.float() / factors[:, :1], "factors": factors}
    if given.keys() != needed.keys():
        raise ConfigError(f"{fmt.spec} needs {', '.join(needed)}, but was given {', '.join(given)}.")
    for name, like in needed.items():
        if list(given[name].shape) != (shape := [rows, like.shape[1]]):
            raise ConfigError(
                f"{name} is {list(given[name].shape)}, but {fmt.spec} codes {list(codes.shape)} need {shape}."
            )
    has_values = codes.numel() > 0 and not codes.is_meta
    for part in (codes, more.get("zeros")) if has_values else ():
        _check_range(part, fmt)
    parts = {name: given[name].detach().to(like.dtype) for name, like in needed.items()}
    fields = Fields(pack_bits(codes, fmt.bits), **parts)
    if has_values:
        check_fields(fields, fmt)
    return fields.joined()


def unpack(packed: Tensor, fmt: Format, width: int) -> tuple[Tensor, Tensor]:
    """The inverse of `pack`. Codes are uint8, or int16 when they have more than 8 bits.

    E4M3 scales come as fp32, with their row's factors applied. `Fields.of` gives every part as it is stored.
    """
    fields = Fields.of(packed, fmt, width)
    scales = fields.scales if fields.factors is None else fields.full_scales()
    return unpack_bits(fields.stream, fmt.bits, width), scales


def check_packed(packed: Tensor, fmt: Format, width: int) -> None:
    """Raises `ConfigError` unless `packed` has the dtype and shape of rows of `width` weights."""
    if width < 0:
        raise ConfigError(f"width={width}, but it must be at least 0.")
    if packed.dtype != torch.uint8 or packed.dim() != 2 or packed.shape[1] != fmt.row_bytes(width):
        raise ConfigError(
            f"The packed matrix is {packed.dtype} {list(packed.shape)}, but {fmt.spec} at width {width} "
            f"needs torch.uint8 [rows, {fmt.row_bytes(width)}]. Pass the format and width that encoded it."
        )
    if fmt.is_blocks and width % fmt.group_size:
        raise ConfigError(
            f"The width {width} is not a whole number of {fmt.name}'s blocks of {fmt.group_size}."
        )
    if fmt.orders and (fmt.orders.table.shape[1] != width or fmt.orders.groups > fmt.groups(width)):
        raise ConfigError(
            f"The column orders have {fmt.orders.table.shape[1]} columns in {fmt.orders.groups} groups, but "
            f"{fmt.spec} at width {width} has {fmt.groups(width)} groups."
        )


def check_values(packed: Tensor, fmt: Format, width: int) -> None:
    """As `check_fields`, for packed rows in any quantized format."""
    if not fmt.is_blocks:
        return check_fields(Fields.of(packed, fmt, width), fmt)
    check_packed(packed, fmt, width)
    if not blocks.are_finite(packed, fmt.name):
        raise NonFiniteError(f"A scale of these {fmt.name} blocks is NaN or infinite.")


def check_fields(fields: Fields, fmt: Format) -> None:
    """Raises `NonFiniteError` or `ConfigError` if the rows would not decode to finite weights."""
    if not fields.full_scales().isfinite().all() or any(
        has_reserved_codes(codes, fmt) for codes in (fields.stream, fields.zeros) if codes is not None
    ):
        raise NonFiniteError(
            f"The {fmt.name} codes or scales hold NaN or infinity, but weights must be finite. "
            "Check the checkpoint that they came from."
        )
    if fmt.orders and fields.order is not None:
        if ((fields.order < 0) | (fields.order >= len(fmt.orders.table))).any():
            raise ConfigError(f"A row names a column order outside the {len(fmt.orders.table)} that exist.")


def has_reserved_codes(stream: Tensor, fmt: Format) -> bool:
    """Whether a code stands for NaN or infinity. Only 8-bit floats have such codes: their highest."""
    finite = sum(map(math.isfinite, CODEBOOKS[fmt.name].values)) // 2 if fmt.bits == 8 else 128
    return finite < 128 and stream.numel() > 0 and int((stream & 0x7F).max()) >= finite


def as_bytes(values: Tensor) -> Tensor:
    """The bytes of a matrix, `[rows, columns * itemsize]`, in new memory."""
    rows, columns = values.shape
    flat = values.new_empty(rows * columns)
    flat.view(rows, columns).copy_(values)
    return flat.view(torch.uint8).view(rows, columns * values.element_size())


def from_bytes(data: Tensor, dtype: torch.dtype) -> Tensor:
    """The inverse of `as_bytes`. `data` need not be aligned."""
    rows, columns = data.shape
    flat = data.new_empty(rows * columns // dtype.itemsize, dtype=dtype)
    flat.view(torch.uint8).view(rows, columns).copy_(data)
    return flat.view(rows, columns // dtype.itemsize)


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """The bit stream of each row of valid `codes`, padded with zeros to a whole byte."""
    width = codes.shape[1]
    word_codes, word_bytes, word_dtype = _word(bits)
    padded = F.pad(codes.to(word_dtype), (0, -width % word_codes))
    words = padded[:, ::word_codes]
    for index in range(1, word_codes):
        words = words | (padded[:, index::word_codes] << (index * bits))
    data = torch.stack(
        [((words >> (8 * index)) & 0xFF).to(torch.uint8) for index in range(word_bytes)], dim=2
    )
    return data.flatten(1)[:, : (width * bits + 7) // 8]


def unpack_bits(data: Tensor, bits: int, width: int) -> Tensor:
    """The inverse of `pack_bits`."""
    word_codes, word_bytes, word_dtype = _word(bits)
    padded = F.pad(data.to(word_dtype), (0, -data.shape[1] % word_bytes))
    words = padded[:, ::word_bytes]
    for index in range(1, word_bytes):
        words = words | (padded[:, index::word_bytes] << (8 * index))
    codes = torch.stack([(words >> (index * bits)) & (2**bits - 1) for index in range(word_codes)], dim=2)
    return codes.flatten(1)[:, :width].to(torch.uint8 if bits <= 8 else torch.int16)


def _word(bits: int) -> tuple[int, int, torch.dtype]:
    """The shortest run of codes that fills whole bytes: its codes, its bytes and a dtype that holds it."""
    word_bits = math.lcm(bits, 8)
    return word_bits // bits, word_bits // 8, torch.uint8 if word_bits == 8 else torch.int32


def _require_codes(fmt: Format) -> None:
    if fmt.is_blocks:
        raise ConfigError(f"{fmt.spec} keeps its codes and scales in GGUF's blocks. Use kernels.decode.")
    if fmt.is_dense:
        raise ConfigError(f"{fmt.spec} has no codes or scales. Use a quantized format, or kernels.encode.")


def _check_range(codes: Tensor | None, fmt: Format) -> None:
    low, high = (0, 0) if codes is None else (int(bound) for bound in codes.aminmax())
    if low < 0 or high >= 2**fmt.bits:
        raise ConfigError(
            f"codes range from {low} to {high}, but {fmt.name} numbers them 0 to {2**fmt.bits - 1}. "
            "View signed bytes as torch.uint8."
        )
