"""Decoding GGUF's blocks in plain torch. The C++ and Triton kernels give the same values."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from optlinear.formats.block_types import BLOCK_TYPES
from optlinear.formats.codebooks import CODEBOOKS
from optlinear.formats.once import one_for_all
from optlinear.interop.gguf_package import code_grid


class BlockParts(NamedTuple):
    """For each block: its integer codes, and the fp32 scale and minimum of each of its equal runs."""

    codes: Tensor
    scales: Tensor
    minimums: Tensor | None = None

    def values(self) -> Tensor:
        runs = self.codes.unflatten(1, (self.scales.shape[1], -1)) * self.scales[:, :, None]
        return (runs if self.minimums is None else runs - self.minimums[:, :, None]).flatten(1)


@one_for_all
def code_table(name: str, device: torch.device) -> Tensor:
    """The int8 entries that a type's indices choose from, one after another. A uniform type has none."""
    if BLOCK_TYPES[name].is_uniform:
        entries = torch.zeros(1, device="cpu")
    elif name == "iq4_xs":
        entries = torch.tensor(CODEBOOKS["iq4_nl"].values, device="cpu")
    else:
        entries = code_grid(name)
    return entries.flatten().to(device, torch.int8)


def _half(blocks: Tensor, byte: int) -> Tensor:
    bits = blocks[:, byte : byte + 1] | blocks[:, byte + 1 : byte + 2] << 8
    return bits.to(torch.int16).view(torch.float16).float()


def _fields(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """Split bytes into fields. Of each `run` bytes come all the lowest fields first, then the next."""
    shifts = torch.arange(0, 8, bits, dtype=data.dtype, device=data.device)[:, None]
    return (data.unflatten(1, (-1, 1, run)) >> shifts & 2**bits - 1).flatten(1)


def _q4_1(b: Tensor) -> BlockParts:
    return BlockParts(_fields(b[:, 4:], 4, 16), _half(b, 0), -_half(b, 2))


def _five_bits(b: Tensor) -> Tensor:
    return _fields(b[:, -16:], 4, 16) | _fields(b[:, -20:-16], 1) << 4


def _q5_0(b: Tensor) -> BlockParts:
    return BlockParts(_five_bits(b) - 16, _half(b, 0))


def _q5_1(b: Tensor) -> BlockParts:
    return BlockParts(_five_bits(b), _half(b, 0), -_half(b, 2))


def _q2_k(b: Tensor) -> BlockParts:
    return BlockParts(
        _fields(b[:, 16:80], 2, 32), _half(b, 80) * (b[:, :16] & 15), _half(b, 82) * (b[:, :16] >> 4)
    )


def _q3_k(b: Tensor) -> BlockParts:
    small = _fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4
    codes = _fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2
    return BlockParts(codes - 4, _half(b, 108) * (small - 32))


def _six_bit_scales(b: Tensor) -> tuple[Tensor, Tensor]:
    """Of the last four runs, the two high bits lie above those of the first four."""
    first, second, last = b[:, 4:16].chunk(3, dim=1)
    scales = torch.cat([first & 63, last & 15 | first >> 6 << 4], dim=1)
    minimums = torch.cat([second & 63, last >> 4 | second >> 6 << 4], dim=1)
    return _half(b, 0) * scales, _half(b, 2) * minimums


def _q4_k(b: Tensor) -> BlockParts:
    return BlockParts(_fields(b[:, 16:], 4, 32), *_six_bit_scales(b))


def _q5_k(b: Tensor) -> BlockParts:
    return BlockParts(_fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4, *_six_bit_scales(b))


def _q6_k(b: Tensor) -> BlockParts:
    codes = _fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4
    return BlockParts(codes - 32, _half(b, 208) * b[:, 192:208].to(torch.int8))


def _iq4_xs(b: Tensor) -> BlockParts:
    small = _fields(b[:, 4:8], 4) | _fields(b[:, 2:4], 2) << 4
    return BlockParts(code_table("iq4_xs", b.device)[_fields(b[:, 8:], 4, 16)], _half(b, 0) * (small - 32))


def _on_grid(name: str, indices: Tensor, signs: Tensor, factor: Tensor, small: Tensor) -> BlockParts:
    """An index chooses 4 or 8 magnitudes. `signs` has a bit for each weight, and scales are odd multiples."""
    magnitudes = code_table(name, indices.device).view(-1, 256 // indices.shape[1])[indices].flatten(1)
    return BlockParts(magnitudes * (1 - 2 * _fields(signs, 1)), factor * (2 * small + 1))


def _with_parity(sevens: Tensor) -> Tensor:
    """The eighth sign is the one that makes the number of negative weights even."""
    return sevens | (_fields(sevens, 1).unflatten(1, (-1, 8)).sum(2, dtype=sevens.dtype) & 1) << 7


def _signs_and_scale(words: Tensor) -> tuple[Tensor, Tensor]:
    """`words` is `[blocks, 8, 4 bytes]`. Each has seven signs four times, and then a scale."""
    whole = (words << torch.arange(0, 32, 8, device=words.device)).sum(2, keepdim=True)
    sevens = (whole >> torch.arange(0, 28, 7, device=words.device) & 127).flatten(1)
    return _with_parity(sevens.int()), words[:, :, 3] >> 4


def _iq3_s(b: Tensor) -> BlockParts:
    indices = b[:, 2:66] | _fields(b[:, 66:74], 1) << 8
    return _on_grid("iq3_s", indices, b[:, 74:106], _half(b, 0), _fields(b[:, 106:], 4))


def _iq3_xxs(b: Tensor) -> BlockParts:
    signs, small = _signs_and_scale(b[:, 66:].unflatten(1, (8, 4)))
    return _on_grid("iq3_xxs", b[:, 2:66], signs, _half(b, 0) / 4, small)


def _iq2_s(b: Tensor) -> BlockParts:
    indices = b[:, 2:34] | _fields(b[:, 66:74], 2) << 8
    return _on_grid("iq2_s", indices, b[:, 34:66], _half(b, 0) / 8, _fields(b[:, 74:], 4))


def _iq2_xs(b: Tensor) -> BlockParts:
    low, high = b[:, 2:66:2], b[:, 3:66:2]
    signs, small = _with_parity(high >> 1), _fields(b[:, 66:], 4)
    return _on_grid("iq2_xs", low | (high & 1) << 8, signs, _half(b, 0) / 8, small)


def _iq2_xxs(b: Tensor) -> BlockParts:
    indices, words = b[:, 2:].unflatten(1, (8, 2, 4)).unbind(2)
    signs, small = _signs_and_scale(words)
    return _on_grid("iq2_xxs", indices.flatten(1), signs, _half(b, 0) / 8, small)


_READERS: dict[str, Callable[[Tensor], BlockParts]] = {
    **{"q4_1": _q4_1, "q5_0": _q5_0, "q5_1": _q5_1},
    **{"q2_k": _q2_k, "q3_k": _q3_k, "q4_k": _q4_k, "q5_k": _q5_k, "q6_k": _q6_k},
    **{"iq4_xs": _iq4_xs, "iq3_s": _iq3_s, "iq3_xxs": _iq3_xxs},
    **{"iq2_s": _iq2_s, "iq2_xs": _iq2_xs, "iq2_xxs": _iq2_xxs},
}


def parts_of(packed: Tensor, name: str) -> BlockParts:
    """Of all the blocks of these rows, in order."""
    return _READERS[name](packed.reshape(-1, BLOCK_TYPES[name].size).int())


def _halves(packed: Tensor, name: str) -> Tensor:
    """A view of the high bytes of the blocks' fp16 numbers, which lie side by side."""
    kind = BLOCK_TYPES[name]
    return packed.unflatten(1, (-1, kind.size))[:, :, kind.halves[0] + 1 : kind.halves[-1] + 2 : 2]


def are_finite(packed: Tensor, name: str) -> bool:
    """Any bytes are valid codes, so only the fp16 numbers can be wrong."""
    return not ((_halves(packed, name) & 0x7C) == 0x7C).any()


def random_rows(name: str, rows: int, width: int, seed: int = 0) -> Tensor:
    """Packed rows of any codes, with small scales of both signs."""
    kind, generator = BLOCK_TYPES[name], torch.Generator("cpu").manual_seed(seed)
    shape = rows, width // kind.weights * kind.size
    packed = torch.randint(256, shape, generator=generator, dtype=torch.uint8, device="cpu")
    _halves(packed, name).bitwise_and_(0x87).bitwise_or_(0x08)
    return packed
