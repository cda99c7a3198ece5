"""The formats and their reference, against torch, bitsandbytes and brute force."""

import pickle

import pytest
import torch

from optlinear import kernels
from optlinear.errors import CheckpointError, ConfigError, NonFiniteError
from optlinear.formats import (
    FLOAT_DTYPES,
    ColumnOrders,
    Format,
    code_values,
    dense_format,
    get_format,
    pack,
    reference,
    unpack,
)
from tests.kernels.cases import DEFAULTS, QUANTIZED, UNUSUAL, assert_same_bits, awkward, gaussian, label

FLOAT8 = [("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)]
# Relative RMS error on Gaussian weights.
ERROR_BUDGETS = {
    "nf4": 0.077,
    "nf3": 0.155,
    "fp4": 0.092,
    "bnb_fp4": 0.116,
    "int4": 0.083,
    "iq4_nl": 0.077,
    "mxfp4": 0.114,
    "nvfp4": 0.083,
    "fp6": 0.052,
    "int8": 0.0062,
    "fp8": 0.027,
    "fp8_e5m2": 0.054,
    "fp12": 0.0017,
}


@pytest.mark.parametrize(
    ("name", "bits"),
    [("nf3", 3.5), ("nf4", 4.5), ("fp6", 6.25), ("int8", 8.25), ("FP8", 8.0625), ("fp12", 12.0625)],
)
def test_rows_are_really_bit_packed(name, bits):
    assert kernels.encode(gaussian(2, 1024), get_format(name)).shape == (2, 1024 * bits / 8)


@pytest.mark.parametrize("fmt", DEFAULTS + UNUSUAL, ids=label)
def test_format_survives_its_spec_and_pickling(fmt):
    assert {Format.from_spec(fmt.spec), pickle.loads(pickle.dumps(fmt))} == {fmt}


@pytest.mark.parametrize(
    "spec",
    ["", "nf4", "nf5/32/bfloat16", "nf4/0/bfloat16", "nf4/3_2/bfloat16", "nf4/32/int8", "a/b/c/d", None, 4],
)
def test_damaged_spec_is_refused(spec):
    with pytest.raises(CheckpointError, match="stored format"):
        Format.from_spec(spec)


def test_wrong_settings_are_refused():
    with pytest.raises(ConfigError, match="Use one of nf4"):
        get_format("int3")
    for size in (0, -1, 2.0, True):
        with pytest.raises(ConfigError, match="group_size"):
            get_format("nf4", size)
    with pytest.raises(ConfigError, match="float64"):
        dense_format(torch.float64)


def test_stored_bytes_never_change_meaning():
    assert get_format("nf4").spec == "nf4/32/bfloat16"
    scale = torch.tensor([[-2.0]])
    assert pack(torch.tensor([[1, 2, 15]]), scale, get_format("nf4")).tolist() == [[0x21, 0x0F, 0x00, 0xC0]]
    nf3 = pack(torch.tensor([[1, 2, 7, 4]]), scale, get_format("nf3"))
    assert nf3.tolist() == [[0xD1, 0x09, 0x00, 0xC0]]
    levels = (-1, -0.637, -0.386, -0.182, 0, 0.206, 0.436, 0.747)
    assert torch.equal(code_values(get_format("nf3")), torch.tensor(levels))
    assert pack(torch.tensor([[63, 0, 21]]), scale, get_format("fp6")).tolist() == [
        [0x3F, 0x50, 0x01, 0x00, 0xC0]
    ]
    assert pack(torch.tensor([[0x123, 0xABC]]), scale, get_format("fp12")).tolist() == [
        [0x23, 0xC1, 0xAB, 0, 0, 0, 0xC0]
    ]


def test_scales_zero_points_and_tails_keep_their_places():
    codes, one = torch.tensor([[1, 2]]), torch.ones(1, 1)
    assert pack(codes, 4 * one, get_format("mxfp4")).tolist() == [[0x21, 129]]
    assert pack(codes, one, get_format("nvfp4"), factors=torch.tensor([[2.0, 0.5]])).tolist() == [
        [0x21, 0x38, 0, 0, 0, 0x40, 0, 0, 0, 0x3F]
    ]
    orders = ColumnOrders(torch.tensor([[0, 1], [1, 0]], dtype=torch.int16))
    fmt = Format("int4", 1, torch.float16, zero_point=True, orders=orders)
    assert fmt.spec == "int4/1/float16/zero_point/ordered"
    packed = pack(codes, torch.tensor([[1, 2]]), fmt, zeros=torch.tensor([[5, 9]]), order=one)
    assert packed.tolist() == [[0x21, 0, 0x3C, 5, 0, 0x40, 9, 1, 0, 0, 0]]
    assert kernels.decode(packed, fmt, 2, torch.float32).tolist() == [[(1 - 9) * 2, 2 - 5]]
    with pytest.raises(ConfigError, match="outside the 2"):
        pack(codes, torch.ones(1, 2), fmt, zeros=codes, order=2 * one)
    with pytest.raises(ConfigError, match="cannot be quantized"):
        kernels.encode(torch.ones(1, 2), fmt)
    assert Format.from_spec(fmt.spec, orders) == pickle.loads(pickle.dumps(fmt)) == fmt
    with pytest.raises(CheckpointError, match="column orders"):
        Format.from_spec(fmt.spec)


@pytest.mark.parametrize("name", ["int4", "iq4_nl"])
def test_scales_meant_for_gguf_are_exact_in_both_16_bit_dtypes(name):
    weights = gaussian(40, 64) * torch.logspace(-10, 3, 40)[:, None]
    _, scales = unpack(kernels.encode(weights, get_format(name)), get_format(name), 64)
    assert torch.equal(scales.half().float(), scales.float())


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_the_search_comes_near_the_best_of_all_one_byte_scales(name):
    fmt, weights = get_format(name), 0.02 * gaussian(8, 512)
    scales = torch.arange(1, 127, dtype=torch.uint8).view(fmt.scale_dtype).float()
    levels = (scales * (2**-7 if name == "nvfp4" else 1))[:, None] * code_values(fmt)
    errors = (weights.view(-1, fmt.group_size, 1, 1) - levels).square().amin(dim=3).sum(dim=1)
    decoded = kernels.decode(kernels.encode(weights, fmt), fmt, 512, torch.float32)
    assert (decoded - weights).norm() < 1.01 * errors.amin(dim=1).sum().sqrt()


def test_small_floats_have_their_standard_values():
    assert code_values(get_format("fp4"))[:8].tolist() == [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    assert code_values(get_format("fp6"))[[1, 4, 12, 31, 63]].tolist() == [0.0625, 0.25, 1, 28, -28]
    # E4M7 is E4M3 with four more mantissa bits.
    assert torch.equal(code_values(get_format("fp12"))[::16][:127], code_values(get_format("fp8"))[:127])


@pytest.mark.parametrize(("name", "float8"), FLOAT8, ids=label)
def test_fp8_rounds_and_decodes_as_torch_does(name, float8):
    fmt, largest = Format(name, 1 << 20, torch.float32), torch.finfo(float8).max
    values = torch.arange(256, dtype=torch.uint8).view(float8).float()
    assert_same_bits(code_values(fmt)[None], values[None])
    # Every finite bf16 in range, which includes every tie.
    weights = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()
    weights = weights[weights.abs() <= largest][None]
    packed = kernels.encode(weights, fmt)
    codes, scales = unpack(packed, fmt, weights.shape[1])
    expected = (weights / scales).clamp(-largest, largest).to(float8)
    assert torch.equal(codes, expected.view(torch.uint8))
    assert_same_bits(kernels.decode(packed, fmt, weights.shape[1], torch.float32), expected.float() * scales)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=label)
@pytest.mark.parametrize(("name", "quant_type"), [("nf4", "nf4"), ("bnb_fp4", "fp4")])
def test_bitsandbytes_codes_decode_to_its_own_values(name, quant_type, dtype):
    functional = pytest.importorskip("bitsandbytes.functional")
    data, state = functional.quantize_4bit(gaussian(64, 256, dtype), blocksize=64, quant_type=quant_type)
    data.view(-1)[:256] = torch.arange(256)
    codes = torch.stack([data >> 4, data & 15], dim=-1).view(64, 256)
    fmt = Format(name, 64, torch.float32)
    decoded = kernels.decode(pack(codes, state.absmax.view(64, 4), fmt), fmt, 256, dtype)
    assert torch.equal(decoded, functional.dequantize_4bit(data, state))


def test_bitsandbytes_decodes_our_nf4_to_the_same_values():
    functional = pytest.importorskip("bitsandbytes.functional")
    fmt = get_format("nf4")
    packed = kernels.encode(gaussian(8, 256), fmt)
    codes, scales = unpack(packed, fmt, 256)
    assert (scales < 0).any()
    state = functional.QuantState(
        scales.float().flatten(), shape=codes.shape, blocksize=32, quant_type="nf4", dtype=torch.float32
    )
    theirs = functional.dequantize_4bit((codes[:, ::2] << 4 | codes[:, 1::2]).reshape(-1, 1), state)
    assert torch.equal(kernels.decode(packed, fmt, 256, torch.float32), theirs)


@pytest.mark.parametrize("fmt", QUANTIZED, ids=label)
def test_each_weight_gets_the_nearest_code(fmt):
    weights = gaussian(2, 512) ** 3
    codes, scales = unpack(reference.encode(weights, fmt), fmt, 512)
    scaled = weights / scales.float().repeat_interleave(fmt.group_size, dim=1)
    distances = (scaled[:, :, None] - code_values(fmt)).abs().nan_to_num(torch.inf)
    chosen = distances.gather(2, codes.long()[:, :, None])[:, :, 0]
    # A table's codes are chosen in fixed point.
    assert (chosen <= distances.amin(dim=2) + (2**-10 if fmt.bits <= 4 else 0)).all()


@pytest.mark.parametrize("fmt", QUANTIZED, ids=label)
def test_error_is_within_the_budget_of_the_format(fmt):
    weights = gaussian(64, 1024)
    decoded = kernels.decode(kernels.encode(weights, fmt), fmt, 1024, torch.float32)
    assert (decoded - weights).norm() / weights.norm() < ERROR_BUDGETS[fmt.name]


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=label)
@pytest.mark.parametrize("fmt", QUANTIZED + UNUSUAL, ids=label)
def test_extremes_stay_finite_and_close_and_zeros_stay_zero(fmt, dtype):
    weights = awkward(200, dtype)
    decoded = kernels.decode(kernels.encode(weights, fmt), fmt, 200, dtype).double()
    assert decoded.isfinite().all()
    assert (decoded[weights == 0] == 0).all() or 0 not in code_values(fmt)
    assert not decoded[1].any()
    extreme = weights[4:7].double()
    # With a power of two for its scale, or with nf3's top level, a weight gets to 3/4 of a dtype's limit.
    limit = 0.26 if fmt.name in ("mxfp4", "nf3") else 0.15
    assert ((decoded[4:7] - extreme).norm(dim=1) < limit * extreme.norm(dim=1)).all()


@pytest.mark.parametrize("fmt", QUANTIZED + UNUSUAL, ids=label)
@pytest.mark.parametrize("shape", [(3, 77), (1, 1), (0, 5), (2, 0)], ids=str)
def test_pack_is_the_inverse_of_unpack(fmt, shape):
    packed = kernels.encode(gaussian(*shape), fmt)
    codes, scales = unpack(packed, fmt, shape[1])
    assert codes.shape == shape
    assert torch.equal(pack(codes, scales, fmt), packed)
    assert torch.equal(pack(codes.long(), scales.double(), fmt), packed)


def test_pack_refuses_what_would_decode_wrongly():
    nf4, codes, scales = get_format("nf4"), torch.zeros(2, 64, dtype=torch.uint8), torch.ones(2, 2)
    with pytest.raises(ConfigError, match=r"need \[2, 2\]"):
        pack(codes, scales[:, :1], nf4)
    with pytest.raises(ConfigError, match="0 to 15"):
        pack(codes + 16, scales, nf4)
    with pytest.raises(ConfigError, match="integer"):
        pack(codes.float(), scales, nf4)
    with pytest.raises(ConfigError, match="no codes"):
        pack(codes, scales, dense_format(torch.float32))
    with pytest.raises(NonFiniteError):
        pack(codes, scales / 0, nf4)
    with pytest.raises(NonFiniteError):
        pack(codes + 0x7F, scales, get_format("fp8", 32))
