"""What each code of each format stands for, before its group's scale is applied."""

import math
from dataclasses import dataclass
from typing import Literal

import torch


@dataclass(frozen=True)
class Codebook:
    """The values of a format's codes, and the format's defaults.

    `kind` chooses the kernels: a "table" holds any 16 values that include zero, an "integer" is two's
    complement, and a "float" is a sign, an exponent and `mantissa_bits`.
    """

    kind: Literal["table", "integer", "float"]
    values: tuple[float, ...]
    group_size: int
    scale_dtype: torch.dtype
    mantissa_bits: int = 0

    @property
    def bits(self) -> int:
        return len(self.values).bit_length() - 1

    @property
    def exponent_bits(self) -> int:
        return self.bits - 1 - self.mantissa_bits

    @property
    def largest(self) -> float:
        return max(value for value in self.values if math.isfinite(value))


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
_INT8 = tuple(float(value) for value in (*range(128), *range(-128, 0)))

CODEBOOKS: dict[str, Codebook] = {
    "nf4": Codebook("table", _NF4, 32, torch.bfloat16),
    "fp4": Codebook("table", _minifloat(2, 1), 32, torch.bfloat16),
    "bnb_fp4": Codebook("table", _BNB_FP4, 64, torch.float32),
    "fp6": Codebook("float", _minifloat(3, 2), 64, torch.bfloat16, 2),
    "int8": Codebook("integer", _INT8, 64, torch.bfloat16),
    "fp8": Codebook("float", _minifloat(4, 3, (math.nan,)), 512, torch.float32, 3),
    "fp8_e5m2": Codebook("float", _minifloat(5, 2, (math.inf, *[math.nan] * 3)), 512, torch.float32, 2),
    "fp12": Codebook("float", _minifloat(4, 7), 512, torch.float32, 7),
}
