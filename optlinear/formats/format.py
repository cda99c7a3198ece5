"""The description of a format, and the size of a row stored in it."""

from dataclasses import dataclass, field

import torch

from optlinear.errors import CheckpointError, ConfigError
from optlinear.formats.block_types import BLOCK_TYPES
from optlinear.formats.codebooks import CODEBOOKS
from optlinear.formats.orders import ColumnOrders

# The built-in formats. `CODEBOOKS` also has those registered since.
FORMAT_NAMES = tuple(CODEBOOKS)
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# A power of two, and a small float that is scaled in turn by two factors at the end of its row.
E8M0, E4M3 = torch.float8_e8m0fnu, torch.float8_e4m3fn
SCALE_DTYPES = (*FLOAT_DTYPES, E8M0, E4M3)

_DENSE = "dense"
_ORDERED = "ordered"
_FLAGS = ("zero_point", "over_127")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


DTYPES_BY_NAME = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}
_SCALES_BY_NAME = {dtype_name(dtype): dtype for dtype in SCALE_DTYPES}


@dataclass(frozen=True)
class Format:
    """How one row of a weight is stored: bit-packed codes, then one scale for each group of columns.

    The last three arguments describe what other libraries' checkpoints hold. Nothing is encoded with them.

    Attributes:
        name: A registered format, or "dense" for unquantized values. With the name of one of GGUF's types of
            block, such as "q4_k", a row is a run of those blocks instead, each of which is one group.
        group_size: Columns that share a scale. The last group of a row may be short.
        scale_dtype: The dtype of the scales. A dense format has none, and stores its values in this dtype.
        zero_point: Each scale is followed by a code, whose value is taken from those of its group.
        over_127: The product of code and scale is multiplied by 1/127, as in bitsandbytes' 8 bits.
        orders: Each row ends with the number of one of these, which gives the group of each column.
        bits: Bits in one code, scales not counted.
        spec: A stable string for checkpoints, such as "nf4/32/bfloat16".
        key: The spec, with the name of the column orders if there are any.

    Raises:
        ConfigError: A field has a value that no kernel implements.
    """

    name: str
    group_size: int
    scale_dtype: torch.dtype
    zero_point: bool = False
    over_127: bool = False
    orders: ColumnOrders | None = None
    bits: int = field(init=False, repr=False, compare=False)
    spec: str = field(init=False, repr=False, compare=False)
    key: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.is_blocks:
            if (self.group_size, self.scale_dtype) != (BLOCK_TYPES[self.name].weights, torch.float16):
                raise ConfigError(
                    f"{self.name} has blocks of {BLOCK_TYPES[self.name].weights} and fp16 scales."
                )
        elif not self.is_dense and self.name not in CODEBOOKS:
            raise ConfigError(f"Unknown format {self.name!r}. Use one of {', '.join(CODEBOOKS)}.")
        if type(self.group_size) is not int or self.group_size < 1:
            raise ConfigError(f"group_size={self.group_size!r}, but it must be an integer of at least 1.")
        if self.is_dense and self.group_size != 1:
            raise ConfigError(f"group_size={self.group_size}, but a dense format has no groups. Use 1.")
        is_plain = not (self.is_dense or self.zero_point or self.orders)
        if self.scale_dtype not in (allowed := SCALE_DTYPES if is_plain else FLOAT_DTYPES):
            raise ConfigError(
                f"The {self.name} format cannot store {self.scale_dtype}. Use one of {allowed}."
            )
        for option, names in (
            ("zero_point", ("int4", "int8", "fp8")),
            ("over_127", ("int8",)),
            ("orders", ("int4", "int8")),
        ):
            if getattr(self, option) and self.name not in names:
                raise ConfigError(f"The {self.name} format cannot have {option}. Use one of {names}.")
        parts = [self.name, str(self.group_size), dtype_name(self.scale_dtype)]
        spec = "/".join(parts + [flag for flag in _FLAGS if getattr(self, flag)])
        codes = BLOCK_TYPES.get(self.name) or CODEBOOKS.get(self.name)
        bits = 8 * self.scale_dtype.itemsize if codes is None else codes.bits
        object.__setattr__(self, "bits", bits)
        object.__setattr__(self, "spec", f"{spec}/{_ORDERED}" if self.orders else spec)
        object.__setattr__(self, "key", f"{self.spec}#{self.orders.name}" if self.orders else spec)

    @property
    def is_dense(self) -> bool:
        return self.name == _DENSE

    @property
    def is_blocks(self) -> bool:
        return self.name in BLOCK_TYPES

    @property
    def is_encodable(self) -> bool:
        """Whether weights can be quantized to it. Other formats only hold what a checkpoint had."""
        if self.zero_point or self.over_127 or self.orders:
            return False
        if self.scale_dtype in (E8M0, E4M3):
            return self.bits == 4 and CODEBOOKS[self.name].mantissa_bits > 0
        return self.is_dense or self.scale_dtype != torch.float16

    @property
    def group_bytes(self) -> int:
        """The bytes of one group's scale and zero point, or of a whole block."""
        return BLOCK_TYPES[self.name].size if self.is_blocks else self.scale_dtype.itemsize + self.zero_point

    @property
    def tail_bytes(self) -> int:
        """The bytes that end a row: the two factors of E4M3 scales, or the number of its column order."""
        return 8 if self.scale_dtype == E4M3 else 4 if self.orders else 0

    def groups(self, width: int) -> int:
        """The number of scales in a row of `width` weights."""
        return 0 if self.is_dense else (width + self.group_size - 1) // self.group_size

    def group_width(self, width: int) -> int:
        """The columns in a full group, which is never longer than the row."""
        return max(1, min(self.group_size, width))

    def code_bytes(self, width: int) -> int:
        """The bytes that come before the scales in a row of `width` weights."""
        return 0 if self.is_blocks else (width * self.bits + 7) // 8

    def row_bytes(self, width: int) -> int:
        """The bytes in a row of `width` weights."""
        return self.code_bytes(width) + self.groups(width) * self.group_bytes + self.tail_bytes

    @classmethod
    def from_spec(cls, spec: str, orders: ColumnOrders | None = None) -> "Format":
        """The inverse of `spec`. Raises `CheckpointError` for any other string.

        Args:
            orders: The column orders, for a spec that ends in "ordered". They are stored apart from it.
        """
        try:
            name, group_size, dtype, *options = spec.split("/")
            flags = {flag: flag in options for flag in _FLAGS}
            fmt = cls(name, int(group_size), _SCALES_BY_NAME[dtype], orders=orders, **flags)
        except (AttributeError, KeyError, TypeError, ValueError):
            fmt = None
        if fmt is None or fmt.spec != spec:
            raise CheckpointError(
                f"The stored format {spec!r:.80} is not a known name/group size/dtype, such as "
                "'nf4/32/bfloat16', or lacks its column orders. The file is damaged, or needs a newer "
                "optlinear."
            )
        return fmt

    @classmethod
    def from_key(cls, key: str) -> "Format":
        """The inverse of `key`, while a format with those column orders exists."""
        spec, _, orders = key.partition("#")
        return cls.from_spec(spec, ColumnOrders.named(orders) if orders else None)


def get_format(name: str, group_size: int | None = None) -> Format:
    """The format called `name` (in any case), with its own group size unless one is given."""
    book = CODEBOOKS.get(str(name).lower())
    if book is None:
        raise ConfigError(f"Unknown format {name!r}. Use one of {', '.join(CODEBOOKS)}.")
    return Format(name.lower(), book.group_size if group_size is None else group_size, book.scale_dtype)


def block_format(name: str) -> Format:
    """The format of one of GGUF's types of block."""
    return Format(name, BLOCK_TYPES[name].weights, torch.float16)


def dense_format(dtype: torch.dtype) -> Format:
    """The unquantized format: a row is the raw bytes of its `dtype` values."""
    return Format(_DENSE, 1, dtype)
