"""The registry of formats: what each code stands for, before its group's scale is applied."""

import math
import re
from dataclasses import dataclass
from typing import Literal

import torch

from optlinear.errors import ConfigError
from optlinear.formats.block_types import BLOCK_TYPES


@dataclass(frozen=True)
class Codebook:
    """The values of a format's codes, and the format's defaults.

    `kind` chooses the kernels: a "table" holds any 8 or 16 values, an "integer" is two's
    complement, and a "float" is a sign, an exponent and `mantissa_bits`.

    Attributes:
        mantissa_bits: Set for a small float, also one held as a table. `QuantizationConfig(q_bits=...)`
            chooses among these, and takes the first of a width by default.
        aliases: Other names that `QuantizationConfig` accepts.
        variant_of: A format that this one satisfies, when a checkpoint is stored in it already.
        suggested: Whether the planner tries it when it looks for settings that fit.
        half_scales: Whether small scales are rounded to what fp16 holds too, as GGUF and fp16 models need.
    """

    kind: Literal["table", "integer", "float"]
    values: tuple[float, ...]
    group_size: int
    scale_dtype: torch.dtype
    mantissa_bits: int = 0
    aliases: tuple[str, ...] = ()
    variant_of: str | None = None
    suggested: bool = False
    half_scales: bool = False

    @property
    def bits(self) -> int:
        return len(self.values).bit_length() - 1

    @property
    def exponent_bits(self) -> int:
        return self.bits - 1 - self.mantissa_bits

    @property
    def largest(self) -> float:
        """The greatest magnitude that the encoder gives a code. An integer never gets its lowest value."""
        finite = [value for value in self.values if math.isfinite(value)]
        return max(map(abs, finite) if self.kind == "table" else finite)


def _minifloat(exponent_bits: int, mantissa_bits: int, top: tuple[float, ...] = ()) -> tuple[float, ...]:
    """Every value of a small IEEE-style float, by code. `top` replaces the highest magnitudes."""
    bias = 2 ** (exponent_bits - 1) - 1
    steps = 2**mantissa_bits
    magnitudes = [
        math.ldexp(mantissa + (steps if exponent else 0), max(exponent, 1) - bias - mantissa_bits)
        for exponent in range(2**exponent_bits)
        for mantissa in range(steps)
    ]
    magnitudes[len(magnitudes) - len(top) :] = top
    return (*magnitudes, *(-magnitude for magnitude in magnitudes))


# The NormalFloat quantiles of QLoRA (Dettmers et al., 2023), numbered as in bitsandbytes.
_NF4 = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)
_BNB_FP4 = tuple(
    twelfths / 12 for twelfths in (0, 1 / 16, 8, 12, 4, 6, 2, 3, 0, -1 / 16, -8, -12, -4, -6, -2, -3)
)
# The levels with a zero that Lloyd's iteration finds for normal weights, with searched scales for every 32.
_NF3 = (-1.0, -0.637, -0.386, -0.182, 0.0, 0.206, 0.436, 0.747)
# The 16 levels of llama.cpp's IQ4_NL.
_IQ4_NL = tuple(map(float, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)))
_INT4 = tuple(map(float, range(-8, 8)))
_INT8 = tuple(float(value) for value in (*range(128), *range(-128, 0)))

_E2M1 = _minifloat(2, 1)
_E4M3, _E5M2 = _minifloat(4, 3, (math.nan,)), _minifloat(5, 2, (math.inf, *[math.nan] * 3))

CODEBOOKS: dict[str, Codebook] = {
    "nf4": Codebook("table", _NF4, 32, torch.bfloat16, suggested=True),
    "nf3": Codebook("table", _NF3, 32, torch.bfloat16),
    "fp4": Codebook("table", _E2M1, 32, torch.bfloat16, 1),
    "bnb_fp4": Codebook("table", _BNB_FP4, 64, torch.float32, variant_of="fp4"),
    "int4": Codebook("table", _INT4, 32, torch.bfloat16, half_scales=True),
    "iq4_nl": Codebook("table", _IQ4_NL, 32, torch.bfloat16, half_scales=True),
    "mxfp4": Codebook("table", _E2M1, 32, torch.float8_e8m0fnu, 1, variant_of="fp4"),
    "nvfp4": Codebook("table", _E2M1, 16, torch.float8_e4m3fn, 1, variant_of="fp4"),
    "fp6": Codebook("float", _minifloat(3, 2), 64, torch.bfloat16, 2, suggested=True),
    "int8": Codebook("integer", _INT8, 64, torch.bfloat16, suggested=True),
    "fp8": Codebook("float", _E4M3, 512, torch.float32, 3, ("fp8_e4m3", "e4m3"), suggested=True),
    "fp8_e5m2": Codebook("float", _E5M2, 512, torch.float32, 2, ("e5m2",)),
    "fp12": Codebook("float", _minifloat(4, 7), 512, torch.float32, 7, suggested=True),
}
_LARGEST_TABLE_VALUE = 128


def register_format(name: str, book: Codebook) -> None:
    """Make `book` a format that configs, kernels, files and the planner all accept.

    It is a new table of 3 or 4 bits, or the codes of an existing format with other defaults.

    Raises:
        ConfigError: The name is taken or malformed, or the kernels cannot run these codes.
    """
    taken = {
        "dense",
        "none",
        *CODEBOOKS,
        *BLOCK_TYPES,
        *(alias for b in CODEBOOKS.values() for alias in b.aliases),
    }
    for own in (name, *book.aliases):
        if own in taken or not re.fullmatch(r"[a-z0-9_]+", own):
            raise ConfigError(f"{own!r} cannot name a format. Use a new name of a-z, 0-9 and '_'.")
    if book.kind == "table":
        valid = len(book.values) in (8, 16) and all(map(math.isfinite, book.values))
        if not valid or not 0 < book.largest <= _LARGEST_TABLE_VALUE:
            raise ConfigError(
                f"The table of {name} must hold 8 or 16 finite values, whose largest magnitude is above 0 "
                f"and at most {_LARGEST_TABLE_VALUE}."
            )
    elif not any(
        (b.kind, b.values, b.mantissa_bits) == (book.kind, book.values, book.mantissa_bits)
        for b in CODEBOOKS.values()
    ):
        raise ConfigError(f"No kernel decodes the codes of {name}. Only a table can have new values.")
    CODEBOOKS[name] = book
