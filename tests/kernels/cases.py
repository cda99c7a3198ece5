"""Inputs, and the checks that every backend must pass, whichever process or emulator runs it."""

import torch
from torch import Tensor

from optlinear.formats import FLOAT_DTYPES, FORMAT_NAMES, Format, dense_format, get_format, reference
from optlinear.formats.packing import as_bytes, pack_bits
from optlinear.kernels.backend import Backend

QUANTIZED = [get_format(name) for name in FORMAT_NAMES]
DEFAULTS = QUANTIZED + [dense_format(dtype) for dtype in FLOAT_DTYPES]
# Groups that are shorter than a vector, odd, longer than a tile and longer than the row; both scale dtypes.
UNUSUAL = [
    Format("nf4", 64, torch.float32),
    Format("nf4", 32, torch.float32),
    Format("nf4", 1, torch.bfloat16),
    Format("nf4", 4096, torch.bfloat16),
    Format("fp4", 192, torch.bfloat16),
    Format("bnb_fp4", 45, torch.float32),
    Format("fp6", 7, torch.float32),
    Format("int8", 24, torch.float32),
    Format("fp8", 96, torch.bfloat16),
    Format("fp12", 3, torch.bfloat16),
]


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


def check_every_code(backend: Backend, fmt: Format, device: str = "cpu") -> None:
    """Includes the NaN and infinite codes that only a damaged file could hold."""
    codes = torch.arange(max(64, 2**fmt.bits))[None] % 2**fmt.bits
    scales = gaussian(1, fmt.groups(codes.shape[1]), fmt.scale_dtype)
    packed = torch.cat([pack_bits(codes, fmt.bits), as_bytes(scales)], dim=1)
    for dtype in FLOAT_DTYPES:
        check_decode(backend, packed, fmt, codes.shape[1], dtype, device)


def check_non_finite(backend: Backend, fmt: Format, dtype: torch.dtype, device: str = "cpu") -> None:
    for column, value in ((0, "nan"), (40, "inf"), (76, "-inf"), (76, "nan")):
        weights = gaussian(3, 77, dtype)
        weights[2, column] = float(value)
        out = torch.empty(3, fmt.row_bytes(77), dtype=torch.uint8, device=device)
        assert not backend.encode(weights.to(device), fmt, out)


def check_matmuls(
    backend: Backend,
    fmt: Format,
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    x_dtype: torch.dtype,
    device: str = "cpu",
) -> None:
    m, rows, width = shape
    packed = reference.encode(gaussian(rows, width), fmt)
    weights = reference.decode(packed, fmt, width, dtype)
    x, g = gaussian(m, width, x_dtype, seed=1), gaussian(m, rows, x_dtype, seed=2)
    y = backend.matmul(x.to(device), packed.to(device), fmt, width, dtype)
    dx = backend.matmul_backward(g.to(device), packed.to(device), fmt, width, dtype)
    # Only the fused kernels, which take 16 rows at most, may skip rounding the weights.
    assert_product(y, x, weights.T, rounding(x_dtype, dtype) if m <= 16 else rounding(x_dtype))
    assert_product(dx, g, weights, rounding(x_dtype))


def check_backend(backend: Backend, fmt: Format, device: str = "cpu") -> None:
    """Every kernel of one format, on shapes that end inside a vector, a group and a tile."""
    for dtype, width in zip(FLOAT_DTYPES, (333, 576, 5), strict=True):
        storable = fmt.scale_dtype if fmt.is_dense else dtype
        check_round_trip(backend, awkward(width, storable), fmt, device)
        check_round_trip(backend, gaussian(2, 64, dtype), fmt, device)
    check_non_finite(backend, fmt, torch.bfloat16, device)
    if not fmt.is_dense:
        check_every_code(backend, fmt, device)
    f32, bf16, f16 = FLOAT_DTYPES
    check_matmuls(backend, fmt, (1, 5, 576), bf16, bf16, device)
    check_matmuls(backend, fmt, (7, 9, 333), f32, f32, device)
    check_matmuls(backend, fmt, (7, 3, 200), f16, f32, device)
    check_matmuls(backend, fmt, (2, 1, 1), bf16, f16, device)
    check_matmuls(backend, fmt, (17, 70, 270), bf16, f32, device)
    check_matmuls(backend, fmt, (21, 261, 67), f16, f32, device)
