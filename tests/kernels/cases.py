"""Inputs, and the checks that every backend must pass, whichever process or emulator runs it."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from optlinear.formats import (
    FLOAT_DTYPES,
    FORMAT_NAMES,
    ColumnOrders,
    Format,
    dense_format,
    get_format,
    reference,
)
from optlinear.formats.block_types import BLOCK_TYPES
from optlinear.formats.format import E4M3, E8M0, block_format
from optlinear.formats.packing import Fields, as_bytes, pack_bits
from optlinear.kernels.backend import Backend
from optlinear.kernels.self_checks import sample_rows

QUANTIZED = [get_format(name) for name in FORMAT_NAMES]
DEFAULTS = QUANTIZED + [dense_format(dtype) for dtype in FLOAT_DTYPES]
# Groups that are shorter than a vector, odd, longer than a tile and longer than the row; both scale dtypes.
UNUSUAL = [
    Format("nf4", 64, torch.float32),
    Format("nf4", 32, torch.float32),
    Format("nf4", 1, torch.bfloat16),
    Format("nf4", 4096, torch.bfloat16),
    Format("nf3", 12, torch.float32),
    Format("fp4", 192, torch.bfloat16),
    Format("bnb_fp4", 45, torch.float32),
    Format("fp6", 7, torch.float32),
    Format("int8", 24, torch.float32),
    Format("fp8", 96, torch.bfloat16),
    Format("fp12", 3, torch.bfloat16),
    Format("nvfp4", 45, E4M3),
]
# What only checkpoints hold. `at_width` gives each of those with column orders ones that fit.
_ORDERS = ColumnOrders(torch.zeros(1, 1, dtype=torch.int16))
SHIPPED = [
    Format("int4", 128, torch.float16, zero_point=True),
    Format("int4", 32, torch.float16),
    Format("int4", 32, torch.float16, zero_point=True, orders=_ORDERS),
    Format("int4", 24, torch.bfloat16, orders=_ORDERS),
    Format("int8", 64, torch.float32, zero_point=True, orders=_ORDERS),
    Format("int8", 32, torch.bfloat16, zero_point=True),
    Format("int8", 4096, torch.float32, over_127=True),
    Format("fp8", 32, E8M0),
    Format("fp8", 4096, torch.bfloat16, zero_point=True),
]
BLOCKS = [block_format(name) for name in BLOCK_TYPES]
# Each way in which the fused dot reads scales and zero points.
FUSED_DOT = [
    *(get_format(name) for name in ("nf4", "mxfp4", "nvfp4", "int8")),
    *SHIPPED,
    Format("nf4", 48, torch.float32),
    Format("nf4", 1024, torch.bfloat16),
    Format("int4", 16, torch.bfloat16, zero_point=True),
    Format("int4", 32, torch.bfloat16, zero_point=True),
    Format("int4", 96, torch.float32, zero_point=True),
    Format("int4", 4096, torch.float16, zero_point=True),
    Format("int4", 1, torch.float32, zero_point=True, orders=_ORDERS),
    Format("int8", 128, torch.float16, zero_point=True),
    Format("int8", 32, torch.bfloat16, over_127=True, orders=_ORDERS),
    Format("fp8", 64, torch.float32, zero_point=True),
    Format("fp8", 32, torch.float16, zero_point=True),
]


def at_width(fmt: Format, width: int) -> Format:
    if fmt.orders is None:
        return fmt
    groups = gaussian(3, width).argsort(dim=1) // fmt.group_width(width)
    return dataclasses.replace(fmt, orders=ColumnOrders(groups.to(torch.int16)))


def some_rows(rows: int, fmt: Format, width: int) -> Tensor:
    return reference.encode(gaussian(rows, width), fmt) if fmt.is_dense else sample_rows(rows, fmt, width)


def label(value: object) -> str:
    return value.spec if isinstance(value, Format) else str(value).removeprefix("torch.")


def gaussian(rows: int, width: int, dtype: torch.dtype = torch.float32, seed: int = 0) -> Tensor:
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed)).to(dtype)


def awkward(width: int, dtype: torch.dtype) -> Tensor:
    """Rows of ordinary weights, signed zeros, subnormals, extremes, ties and every magnitude between."""
    info = torch.finfo(dtype)
    noise = gaussian(10, width).double()
    unit = noise / noise.abs().amax(dim=1, keepdim=True)
    exponents = torch.linspace(0, 1, width, dtype=torch.float64)
    rows = [
        noise[0] * 0.02,
        noise[1] * 0.0,
        unit[2] * info.smallest_normal,
        noise[3].round() * info.smallest_normal * info.eps,
        unit[4] * info.max,
        noise[5].sign() * info.max,
        noise[6].sign() * 65504,
        noise[7].sign() * info.smallest_normal ** (1 - exponents) * (info.max / 2) ** exponents,
        (noise[8] * 64).round().clamp(-254, 254) / 2,
        noise[9] ** 9 / 64,
    ]
    return torch.stack(rows).clamp(-info.max, info.max).to(dtype)


def assert_same_bits(actual: Tensor, expected: Tensor) -> None:
    """Equal down to the sign of zero. Any NaN matches any other."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = actual.cpu(), expected.cpu()
    assert torch.equal(actual.isnan(), expected.isnan())
    wrong = as_bytes(actual.masked_fill(actual.isnan(), 0)) != as_bytes(
        expected.masked_fill(actual.isnan(), 0)
    )
    assert not wrong.any(), f"{int(wrong.sum())} bytes differ, first at {wrong.nonzero()[0].tolist()}"


def assert_product(actual: Tensor, x: Tensor, weights: Tensor, tolerance: float) -> None:
    """`actual` is `x @ weights` in float64, within `tolerance` of each row's size."""
    expected = x.double() @ weights.double()
    assert (actual.dtype, actual.shape) == (x.dtype, expected.shape)
    # What the products add up to when nothing cancels beyond chance.
    size = (x.double().square() @ weights.double().square()).sum(dim=1).sqrt()
    error = (actual.cpu().double() - expected).norm(dim=1)
    assert (error <= tolerance * (size + expected.norm(dim=1))).all(), (error / size).max()


def rounding(*dtypes: torch.dtype) -> float:
    """The error of rounding once to each of `dtypes`, and of summing in fp32."""
    return 1e-6 + sum(torch.finfo(dtype).eps / 2 for dtype in dtypes)


def check_round_trip(backend: Backend, weights: Tensor, fmt: Format, device: str = "cpu") -> None:
    expected = reference.encode(weights, fmt)
    packed = torch.full_like(expected, 0xA5, device=device)
    assert backend.encode(weights.to(device), fmt, packed)
    assert_same_bits(packed, expected)
    for dtype in FLOAT_DTYPES:
        check_decode(backend, expected, fmt, weights.shape[1], dtype, device)


def check_decode(
    backend: Backend, packed: Tensor, fmt: Format, width: int, dtype: torch.dtype, device: str = "cpu"
) -> None:
    out = torch.full((len(packed), width), 7.0, dtype=dtype, device=device)
    backend.decode(packed.to(device), fmt, width, out)
    assert_same_bits(out, reference.decode(packed, fmt, width, dtype))


def check_every_code(
    backend: Backend, fmt: Format, device: str = "cpu", dtypes: Sequence[torch.dtype] = FLOAT_DTYPES
) -> None:
    """Includes the NaN and infinite codes that only a damaged file could hold."""
    width = max(64, 2**fmt.bits)
    fmt, stream = at_width(fmt, width), pack_bits(torch.arange(width)[None] % 2**fmt.bits, fmt.bits)
    packed = Fields.of(sample_rows(1, fmt, width), fmt, width)._replace(stream=stream).joined()
    for dtype in dtypes:
        check_decode(backend, packed, fmt, width, dtype, device)


def check_every_small_scale(backend: Backend, fmt: Format, device: str = "cpu") -> None:
    """Every finite scale of one byte, and fp16's subnormals."""
    bits = torch.arange(256, dtype=torch.uint8 if fmt.scale_dtype.itemsize == 1 else torch.int16)
    scales = bits.view(fmt.scale_dtype)[bits.view(fmt.scale_dtype).float().isfinite()][:, None]
    fmt = at_width(fmt, 16)
    fields = Fields.of(sample_rows(len(scales), fmt, 16), fmt, 16)
    check_decode(backend, fields._replace(scales=scales).joined(), fmt, 16, torch.float32, device)


def check_non_finite(backend: Backend, fmt: Format, dtype: torch.dtype, device: str = "cpu") -> None:
    for column, value in ((0, "nan"), (40, "inf"), (76, "-inf"), (76, "nan")):
        weights = gaussian(3, 77, dtype)
        weights[2, column] = float(value)
        out = torch.empty(3, fmt.row_bytes(77), dtype=torch.uint8, device=device)
        assert not backend.encode(weights.to(device), fmt, out)


def odd_nans(dtype: torch.dtype) -> Tensor:
    """NaNs that careless rounding makes zero or infinite: with every bit set, and with only the last."""
    integer = torch.int32 if dtype == torch.float32 else torch.int16
    infinity = int(torch.tensor(torch.inf, dtype=dtype).view(integer))
    return torch.tensor([torch.iinfo(integer).max, -1, infinity + 1], dtype=integer).view(dtype)


def check_nan_weights(backend: Backend, fmt: Format, device: str = "cpu") -> None:
    """A NaN scale, or a NaN in a dense row, decodes to NaN."""
    nans, width = odd_nans(fmt.scale_dtype)[:, None], 64
    fmt = at_width(fmt, width)
    if fmt.is_dense:
        packed = as_bytes(nans.repeat(1, width))
    else:
        fields = Fields.of(sample_rows(len(nans), fmt, width), fmt, width)
        packed = fields._replace(scales=nans.repeat(1, fmt.groups(width))).joined()
    for dtype in FLOAT_DTYPES:
        out = torch.zeros(len(nans), width, dtype=dtype, device=device)
        backend.decode(packed.to(device), fmt, width, out)
        assert out.isnan().all()


def check_matmuls(
    backend: Backend,
    fmt: Format,
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    x_dtype: torch.dtype,
    device: str = "cpu",
) -> None:
    m, rows, width = shape
    fmt = at_width(fmt, width)
    packed = some_rows(rows, fmt, width)
    weights = reference.decode(packed, fmt, width, dtype)
    x, g = gaussian(m, width, x_dtype, seed=1), gaussian(m, rows, x_dtype, seed=2)
    y = backend.matmul(x.to(device), packed.to(device), fmt, width, dtype)
    dx = backend.matmul_backward(g.to(device), packed.to(device), fmt, width, dtype)
    # Only the fused kernels, which take 16 rows at most, may skip rounding the weights.
    assert_product(y, x, weights.T, rounding(x_dtype, dtype) if m <= 16 else rounding(x_dtype))
    assert_product(dx, g, weights, rounding(x_dtype))


def check_fused_dot(backend: Backend, fmt: Format) -> None:
    """Few rows of input, on shapes that end inside a run, a vector of groups and a panel of rows."""
    for m, rows, width in ((1, 67, 1061), (1, 2, 128), (2, 33, 160), (7, 1, 333), (16, 5, 544)):
        own = at_width(fmt, width)
        fields = Fields.of(sample_rows(rows, own, width), own, width)
        if fields.zeros is not None and fmt.name != "fp8":
            every_code = torch.arange(fields.zeros.numel()).view(fields.zeros.shape) * 37 % 2**fmt.bits
            fields = fields._replace(zeros=every_code.to(torch.uint8))
        # With a mean, the inputs of a group do not cancel, and a wrong zero point shows.
        packed, x = fields.joined(), gaussian(m, width, seed=1) + 0.5
        for dtype in (torch.bfloat16, torch.float16):
            y = backend.matmul(x, packed, own, width, dtype)
            assert_product(y, x, reference.decode(packed, own, width, torch.float32).T, rounding(dtype))


def check_blocks(backend: Backend, fmt: Format, device: str = "cpu") -> None:
    """Every kernel of one of GGUF's types. Those with short blocks end inside a run of 256."""
    width = 512 if fmt.group_size == 256 else 352
    f32, bf16, f16 = FLOAT_DTYPES
    for dtype in FLOAT_DTYPES:
        check_decode(backend, sample_rows(5, fmt, width), fmt, width, dtype, device)
    check_matmuls(backend, fmt, (1, 5, width), bf16, bf16, device)
    check_matmuls(backend, fmt, (7, 3, width), f16, f32, device)
    check_matmuls(backend, fmt, (2, 3, width), f32, f32, device)
    check_matmuls(backend, fmt, (18, 21, width), bf16, f32, device)


def check_backend(backend: Backend, fmt: Format, device: str = "cpu") -> None:
    """Every kernel of one format, on shapes that end inside a vector, a group and a tile."""
    for dtype, width in zip(FLOAT_DTYPES, (333, 576, 5), strict=True):
        if not fmt.is_encodable:
            own = at_width(fmt, width)
            check_decode(backend, sample_rows(5, own, width), own, width, dtype, device)
            continue
        storable = fmt.scale_dtype if fmt.is_dense else dtype
        check_round_trip(backend, awkward(width, storable), fmt, device)
        check_round_trip(backend, gaussian(2, 64, dtype), fmt, device)
    if fmt.is_encodable:
        check_non_finite(backend, fmt, torch.bfloat16, device)
    if not fmt.is_dense:
        check_every_code(backend, fmt, device)
    if not fmt.is_dense and fmt.scale_dtype in (E8M0, E4M3, torch.float16):
        check_every_small_scale(backend, fmt, device)
    if fmt.scale_dtype in FLOAT_DTYPES:
        check_nan_weights(backend, fmt, device)
    f32, bf16, f16 = FLOAT_DTYPES
    check_matmuls(backend, fmt, (1, 5, 576), bf16, bf16, device)
    check_matmuls(backend, fmt, (7, 9, 333), f32, f32, device)
    check_matmuls(backend, fmt, (7, 3, 200), f16, f32, device)
    check_matmuls(backend, fmt, (2, 1, 1), bf16, f16, device)
    check_matmuls(backend, fmt, (17, 70, 270), bf16, f32, device)
    check_matmuls(backend, fmt, (21, 261, 67), f16, f32, device)
    check_matmuls(backend, fmt, (18, 37, 99), bf16, bf16, device)
