"""Choosing a format from the registry, by name or by its bits."""

import re

import torch

from optlinear.basics.assignable import config_class
from optlinear.basics.checks import check_int, normalize
from optlinear.errors import ConfigError
from optlinear.formats.codebooks import CODEBOOKS
from optlinear.formats.format import Format
from optlinear.log import logger

_DEEPSPEED_MANTISSA = 3


def _bits(name: str) -> tuple[int, int | None]:
    return CODEBOOKS[name].bits, CODEBOOKS[name].mantissa_bits or None


@config_class()
class QuantizationConfig:
    """The number format of the frozen weights. Give either `format`, or `q_bits` and `mantissa_bits`.

    Attributes:
        q_bits: 8 (the default), 6, 12 or 4 bits for each weight, as a small float.
        mantissa_bits: At 8 bits, 3 for E4M3 or 2 for E5M2. The other widths have one format each.
        group_size: How many weights share a scale. None takes the format's own default.
        q_dtype: How the codes are stored. It exists for DeepSpeed's configs, and needs no change.
        format: The name of a format, such as "nf4", "int4", "int8" or "fp8", in upper or lower case.

    Raises:
        ConfigError: The format is unknown, or the fields contradict each other.

    Examples:
        >>> optlinear.QuantizationConfig(format="nf4").q_bits
        4
    """

    q_bits: int | None = None
    mantissa_bits: int | None = None
    group_size: int | None = None
    q_dtype: torch.dtype = torch.uint8
    format: str | None = None

    def __post_init__(self) -> None:
        if self.q_bits is not None:
            check_int("q_bits", self.q_bits, 1)
        name = self._by_bits() if self.format is None else self._by_name()
        for field, value in zip(("format", "q_bits", "mantissa_bits"), (name, *_bits(name)), strict=True):
            normalize(self, field, value)
        if self.group_size is not None:
            normalize(self, "group_size", check_int("group_size", self.group_size, 1, 2**31 - 1))
        if self.q_dtype != torch.uint8 and (self.q_dtype, name) != (torch.float8_e4m3fn, "fp8"):
            raise ConfigError(f"q_dtype={self.q_dtype!r}, but packed weights are stored as torch.uint8.")

    def _assigned(self, name: str, previous: object) -> None:
        """The format and its bits follow from each other, so the field that was set last decides."""
        follows: dict[str, tuple[str, ...]]
        follows = {"format": ("q_bits", "mantissa_bits"), "q_bits": ("format", "mantissa_bits")}
        if name == "mantissa_bits" and previous is not None:
            follows[name] = ("format",)
        for field in follows.get(name, ()) if getattr(self, name) != previous else ():
            normalize(self, field, None)
        self.__post_init__()

    def accepts(self, stored: Format) -> bool:
        """Whether weights that are in the quantized format `stored` already are what this asks for."""
        names = (stored.name, None if stored.is_blocks else CODEBOOKS[stored.name].variant_of)
        return self.format in names and self.group_size in (None, stored.group_size)

    def _by_name(self) -> str:
        given = str(self.format).strip().lower()
        name = next((own for own, book in CODEBOOKS.items() if given in (own, *book.aliases)), None)
        if name is None and re.fullmatch(r"i?q\d_\w+", given):
            raise ConfigError(
                f"format={self.format!r} is one of llama.cpp's, which optlinear only opens. Give "
                "from_pretrained such a file as gguf_file=, and Init no format."
            )
        if name is None:
            raise ConfigError(f"format={self.format!r} is unknown. Use one of {', '.join(CODEBOOKS)}.")
        if given == "fp8" and self.mantissa_bits == 2:
            name = "fp8_e5m2"
        for field, own in zip(("q_bits", "mantissa_bits"), _bits(name), strict=True):
            if getattr(self, field) not in (None, own):
                raise ConfigError(
                    f"{field}={getattr(self, field)!r} contradicts format={self.format!r}. Leave it out."
                )
        return name

    def _by_bits(self) -> str:
        bits = 8 if self.q_bits is None else self.q_bits
        floats = {name: book for name, book in CODEBOOKS.items() if book.mantissa_bits}
        choices: dict[int, str] = {}
        for name, book in floats.items():
            if book.bits == bits:
                choices.setdefault(book.mantissa_bits, name)
        if not choices:
            widths = sorted({book.bits for book in floats.values()})
            raise ConfigError(f"q_bits={bits!r}, but it must be one of {widths}.")
        default = next(iter(choices.values()))
        if self.mantissa_bits is None:
            return default
        if self.mantissa_bits in choices:
            return choices[self.mantissa_bits]
        if self.mantissa_bits != _DEEPSPEED_MANTISSA:
            raise ConfigError(
                f"mantissa_bits={self.mantissa_bits!r}, but at {bits} bits it must be one of {list(choices)}."
            )
        logger.warning("mantissa_bits counts only at 8 bits, as in deepspeed.linear: using %s.", default)
        return default
