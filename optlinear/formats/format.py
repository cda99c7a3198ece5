"""The description of a format, and the size of a row stored in it."""

from dataclasses import dataclass, field

import torch

from optlinear.errors import CheckpointError, ConfigError
from optlinear.formats.codebooks import CODEBOOKS

# The built-in formats. `CODEBOOKS` also has those registered since.
FORMAT_NAMES = tuple(CODEBOOKS)
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_DENSE = "dense"
_SCALE_DTYPES = (torch.float32, torch.bfloat16)
_DTYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in FLOAT_DTYPES}
DTYPES_BY_NAME = {name: dtype for dtype, name in _DTYPE_NAMES.items()}


@dataclass(frozen=True)
class Format:
    """How one row of a weight is stored: bit-packed codes, then one scale for each group of columns.

    Attributes:
        name: A registered format, or "dense" for unquantized values.
        group_size: Columns that share a scale. The last group of a row may be short.
        scale_dtype: The dtype of the scales. A dense format has none, and stores its values in this dtype.
        bits: Bits in one code, scales not counted.
        spec: A stable string for checkpoints, such as "nf4/32/bfloat16".

    Raises:
        ConfigError: A field has a value that no kernel implements.
    """

    name: str
    group_size: int
    scale_dtype: torch.dtype
    bits: int = field(init=False, repr=False, compare=False)
    spec: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not self.is_dense and self.name not in CODEBOOKS:
            raise ConfigError(f"Unknown format {self.name!r}. Use one of {', '.join(CODEBOOKS)}.")
        if type(self.group_size) is not int or self.group_size < 1:
            raise ConfigError(f"group_size={self.group_size!r}, but it must be an integer of at least 1.")
        if self.is_dense and self.group_size != 1:
            raise ConfigError(f"group_size={self.group_size}, but a dense format has no groups. Use 1.")
        allowed = FLOAT_DTYPES if self.is_dense else _SCALE_DTYPES
        if self.scale_dtype not in allowed:
            raise ConfigError(
                f"The {self.name} format cannot store {self.scale_dtype}. Use one of {allowed}."
            )
        bits = 8 * self.scale_dtype.itemsize if self.is_dense else CODEBOOKS[self.name].bits
        object.__setattr__(self, "bits", bits)
        object.__setattr__(self, "spec", f"{self.name}/{self.group_size}/{_DTYPE_NAMES[self.scale_dtype]}")

    @property
    def is_dense(self) -> bool:
        return self.name == _DENSE

    def groups(self, width: int) -> int:
        """The number of scales in a row of `width` weights."""
        return 0 if self.is_dense else (width + self.group_size - 1) // self.group_size

    def group_width(self, width: int) -> int:
        """The columns in a full group, which is never longer than the row."""
        return max(1, min(self.group_size, width))

    def code_bytes(self, width: int) -> int:
        """The bytes that come before the scales in a row of `width` weights."""
        return (width * self.bits + 7) // 8

    def row_bytes(self, width: int) -> int:
        """The bytes in a row of `width` weights."""
        return self.code_bytes(width) + self.groups(width) * self.scale_dtype.itemsize

    @classmethod
    def from_spec(cls, spec: str) -> "Format":
        """The inverse of `spec`. Raises `CheckpointError` for any other string."""
        try:
            name, group_size, dtype = spec.split("/")
            fmt = cls(name, int(group_size), DTYPES_BY_NAME[dtype])
        except (AttributeError, KeyError, TypeError, ValueError):
            fmt = None
        if fmt is None or fmt.spec != spec:
            raise CheckpointError(
                f"The stored format {spec!r:.80} is not a known name/group size/dtype, such as "
                "'nf4/32/bfloat16'. The file is damaged, or needs a newer optlinear."
            )
        return fmt


def get_format(name: str, group_size: int | None = None) -> Format:
    """The format called `name` (in any case), with its own group size unless one is given."""
    book = CODEBOOKS.get(str(name).lower())
    if book is None:
        raise ConfigError(f"Unknown format {name!r}. Use one of {', '.join(CODEBOOKS)}.")
    return Format(name.lower(), book.group_size if group_size is None else group_size, book.scale_dtype)


def dense_format(dtype: torch.dtype) -> Format:
    """The unquantized format: a row is the raw bytes of its `dtype` values."""
    return Format(_DENSE, 1, dtype)
