"""Codes and scales to and from packed rows.

Code `i` of a row occupies bits `[i * bits, (i + 1) * bits)` of a little-endian bit stream. The scales
start at the next whole byte.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from optlinear.errors import ConfigError, NonFiniteError
from optlinear.formats.codebooks import CODEBOOKS
from optlinear.formats.format import Format


def code_values(fmt: Format) -> Tensor:
    """The fp32 value of each code, `[2 ** bits]`, on the CPU."""
    _require_codes(fmt)
    return torch.tensor(CODEBOOKS[fmt.name].values, dtype=torch.float32, device="cpu")


def pack(codes: Tensor, scales: Tensor, fmt: Format) -> Tensor:
    """Packs integer `codes` `[rows, width]` and `scales` `[rows, groups]` into `[rows, row_bytes]`.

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
    needed = [codes.shape[0], fmt.groups(codes.shape[1])]
    if list(scales.shape) != needed:
        raise ConfigError(
            f"scales is {list(scales.shape)}, but {fmt.spec} codes {list(codes.shape)} need {needed}."
        )
    scales = scales.detach().to(fmt.scale_dtype)
    if codes.numel() and not codes.is_meta:
        _check_values(codes, scales, fmt)
    return torch.cat([pack_bits(codes, fmt.bits), as_bytes(scales)], dim=1)


def unpack(packed: Tensor, fmt: Format, width: int) -> tuple[Tensor, Tensor]:
    """The inverse of `pack`. Codes are uint8, or int16 when they have more than 8 bits."""
    _require_codes(fmt)
    check_packed(packed, fmt, width)
    split = fmt.code_bytes(width)
    return _unpack_bits(packed[:, :split], fmt.bits, width), from_bytes(packed[:, split:], fmt.scale_dtype)


def check_packed(packed: Tensor, fmt: Format, width: int) -> None:
    """Raises `ConfigError` unless `packed` has the dtype and shape of rows of `width` weights."""
    if width < 0:
        raise ConfigError(f"width={width}, but it must be at least 0.")
    if packed.dtype != torch.uint8 or packed.dim() != 2 or packed.shape[1] != fmt.row_bytes(width):
        raise ConfigError(
            f"The packed matrix is {packed.dtype} {list(packed.shape)}, but {fmt.spec} at width {width} "
            f"needs torch.uint8 [rows, {fmt.row_bytes(width)}]. Pass the format and width that encoded it."
        )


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


def _unpack_bits(data: Tensor, bits: int, width: int) -> Tensor:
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
    if fmt.is_dense:
        raise ConfigError(f"{fmt.spec} has no codes or scales. Use a quantized format, or kernels.encode.")


def _check_values(codes: Tensor, scales: Tensor, fmt: Format) -> None:
    low, high = (int(bound) for bound in codes.aminmax())
    if low < 0 or high >= 2**fmt.bits:
        raise ConfigError(
            f"codes range from {low} to {high}, but {fmt.name} numbers them 0 to {2**fmt.bits - 1}. "
            "View signed bytes as torch.uint8."
        )
    reserved = code_values(fmt).isfinite().logical_not().nonzero().flatten().tolist()
    if not scales.isfinite().all() or any((codes == code).any() for code in reserved):
        raise NonFiniteError(
            f"The {fmt.name} codes or scales hold NaN or infinity, but weights must be finite. "
            "Check the checkpoint that they came from."
        )
