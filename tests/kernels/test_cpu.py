"""Each C++ path that this CPU can run, and the reference's own matmuls, against float64."""

from concurrent.futures import ThreadPoolExecutor

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from optlinear.formats import (
    FLOAT_DTYPES,
    FORMAT_NAMES,
    Fields,
    Format,
    blocks,
    dense_format,
    get_format,
    reference,
)
from optlinear.kernels import library
from optlinear.kernels.backend import Backend
from optlinear.kernels.cpu import CpuBackend
from optlinear.kernels.self_checks import sample_rows
from tests.kernels import cases
from tests.kernels.cases import assert_product, assert_same_bits, gaussian, label, rounding

F32, BF16, F16 = FLOAT_DTYPES
NATIVE = library.instruction_sets(library.load())
X86 = [name for name in NATIVE if name.startswith("avx")]
ORDERED = [fmt for fmt in cases.SHIPPED if fmt.orders]


def native(name=NATIVE[-1], gemm_rows=float("inf")):
    backend = CpuBackend(library.load(), name)
    backend.gemm_rows = gemm_rows
    return backend


@pytest.mark.parametrize("fmt", cases.DEFAULTS + cases.UNUSUAL + cases.SHIPPED, ids=label)
@pytest.mark.parametrize("path", [*NATIVE, "panels", "reference"])
def test_path_matches_the_reference(path, fmt):
    backend = Backend() if path == "reference" else native(gemm_rows=0) if path == "panels" else native(path)
    cases.check_backend(backend, fmt)


@pytest.mark.parametrize("fmt", cases.BLOCKS, ids=label)
def test_ggufs_blocks_decode_as_in_the_gguf_package_on_every_path(fmt):
    packed = blocks.random_rows(fmt.name, 40, 768)
    expected = gguf.quants.dequantize(packed.numpy(), gguf.GGMLQuantizationType[fmt.name.upper()])
    assert_same_bits(reference.decode(packed, fmt, 768, F32), torch.from_numpy(expected))
    for backend in (*map(native, NATIVE), native(gemm_rows=0), Backend()):
        cases.check_blocks(backend, fmt)
    cases.check_matmuls(native(), fmt, (40, 70, 2304), BF16, F32)
    x = gaussian(2, 768)
    x[0, 300] = torch.nan
    y = native().matmul(x, packed, fmt, 768, BF16)
    assert y[0].isnan().all() and y[1].isfinite().all()


@pytest.mark.parametrize("fmt", cases.FUSED_DOT, ids=label)
@pytest.mark.parametrize("path", NATIVE)
def test_few_rows_match_float64(path, fmt):
    cases.check_fused_dot(native(path), fmt)


@pytest.mark.parametrize("fmt", cases.SHIPPED, ids=label)
@pytest.mark.parametrize("path", X86)
def test_shipped_formats_take_the_fused_dot(path, fmt):
    assert native(path).plan(cases.at_width(fmt, 512), 512, BF16).dot_rows >= 8


formats = st.builds(
    Format,
    st.sampled_from(FORMAT_NAMES),
    st.integers(1, 200) | st.sampled_from([16, 32, 64, 128, 512, 2**70]),
    st.sampled_from([F32, BF16]),
) | st.builds(get_format, st.sampled_from(["mxfp4", "nvfp4"]), st.sampled_from([None, 7, 48]))


@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(st.data(), formats, st.integers(1, 600), st.sampled_from(FLOAT_DTYPES), st.integers(1, 8))
def test_shards_encode_and_decode_as_the_whole_matrix_does(data, fmt, width, dtype, shards):
    weights = cases.awkward(width, dtype)[
        data.draw(st.lists(st.integers(0, 9), min_size=shards, max_size=12))
    ]
    limit = torch.finfo(dtype).max
    for column, value in data.draw(
        st.dictionaries(st.integers(0, width - 1), st.floats(-limit, limit))
    ).items():
        weights[0, column] = value
    whole = reference.encode(weights, fmt)
    decoded = reference.decode(whole, fmt, width, dtype)
    assert decoded.isfinite().all()
    for backend in map(native, NATIVE):
        packed, out = torch.empty_like(whole), torch.empty_like(weights)
        for rows, shard, target in zip(
            *(t.tensor_split(shards) for t in (weights, packed, out)), strict=True
        ):
            assert backend.encode(rows, fmt, shard)
            backend.decode(shard, fmt, width, target)
        assert_same_bits(packed, whole)
        assert_same_bits(out, decoded)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    formats | st.sampled_from(cases.DEFAULTS + cases.SHIPPED),
    st.tuples(st.integers(1, 40), st.integers(1, 300), st.integers(1, 600)),
    st.sampled_from(FLOAT_DTYPES),
    st.sampled_from(NATIVE),
)
def test_matmuls_of_any_shape_match_float64(fmt, shape, dtype, path):
    cases.check_matmuls(native(path), fmt, shape, dtype, F32)


@pytest.mark.parametrize("path", NATIVE)
def test_every_16_bit_float_converts_as_in_torch(path):
    for source in (BF16, F16):
        values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(source)[None]
        for target in FLOAT_DTYPES:
            finite = values[values.to(target).isfinite()][None]
            cases.check_round_trip(native(path), finite, dense_format(target))


@pytest.mark.parametrize("path", [*NATIVE, "reference"])
@pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
def test_dense_encode_refuses_exactly_the_values_that_overflow(path, dtype):
    backend, fmt = Backend() if path == "reference" else native(path), dense_format(dtype)
    tie = torch.tensor([[65520.0 if dtype == F16 else 2.0**128 - 2.0**119]])
    out = torch.empty(1, 2, dtype=torch.uint8)
    assert not backend.encode(tie, fmt, out)
    assert backend.encode(tie.nextafter(torch.zeros(1)), fmt, out)


@pytest.mark.parametrize("work", FLOAT_DTYPES, ids=label)
@pytest.mark.parametrize("shape", [(9000, 1100), (1100, 9000)], ids=str)
def test_products_that_span_several_panels_add_up(shape, work):
    # Called directly, because only a CPU with bf16 or fp16 instructions sends those dtypes this way.
    backend, fmt, (rows, width) = native(), get_format("nf4", 96), shape
    packed = torch.empty(rows, fmt.row_bytes(width), dtype=torch.uint8)
    backend.encode(gaussian(9, width).repeat(rows // 9 + 1, 1)[:rows], fmt, packed)
    weights = torch.empty(shape, dtype=work)
    backend.decode(packed, fmt, width, weights)
    for matrix, transposed in ((weights.T, True), (weights, False)):
        x = gaussian(2, len(matrix), work)
        y = backend._multiply_panels(x, packed, fmt, width, work, transposed)
        assert_product(y, x, matrix, rounding(work, work))


def test_reference_products_that_span_several_panels_add_up():
    backend = Backend()
    backend.panel_weights = 1000
    cases.check_matmuls(backend, get_format("fp8"), (20, 50, 130), BF16, F32)


@pytest.mark.parametrize("path", NATIVE)
def test_fused_4_bit_matmul_errs_less_than_rounding_the_weights_would(path):
    fmt = get_format("nf4")
    packed = reference.encode(gaussian(64, 512), fmt)
    weights = reference.decode(packed, fmt, 512, F32)
    x = gaussian(4, 512, seed=1) * torch.tensor([[1], [1e-30], [1e30], [1]])
    x[3, ::50] *= 1e4
    assert_product(native(path).matmul(x, packed, fmt, 512, F16), x, weights.T, rounding(F16) / 8)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
@pytest.mark.parametrize("fmt", ORDERED, ids=label)
@pytest.mark.parametrize("path", X86)
def test_small_groups_of_a_column_order_keep_their_precision_beside_large_ones(path, fmt, dtype):
    fmt = cases.at_width(fmt, 384)
    fields = Fields.of(sample_rows(40, fmt, 384), fmt, 384)
    groups = torch.arange(fmt.groups(384))
    scales = fields.scales.float() * (-3.0) ** (groups - 6)
    packed = fields._replace(scales=scales.to(fmt.scale_dtype), order=fields.order * 0).joined()
    # Each row of input meets one group alone.
    x = gaussian(len(groups), 384) * (fmt.orders.table[0] == groups[:, None])
    weights = reference.decode(packed, fmt, 384, F32)
    assert_product(native(path).matmul(x, packed, fmt, 384, dtype), x, weights.T, rounding(dtype))


@pytest.mark.parametrize("fmt", [fmt for fmt in cases.SHIPPED if fmt.scale_dtype in FLOAT_DTYPES], ids=label)
@pytest.mark.parametrize("path", NATIVE)
def test_nan_in_a_scale_or_an_input_spoils_its_own_results_only(path, fmt):
    fmt, x = cases.at_width(fmt, 200), gaussian(3, 200)
    fields = Fields.of(sample_rows(9, fmt, 200), fmt, 200)
    fields.scales[2:5, 0] = cases.odd_nans(fmt.scale_dtype)
    x[1, 70] = torch.nan
    spoilt = torch.zeros(3, 9, dtype=torch.bool)
    spoilt[1] = spoilt[:, 2:5] = True
    assert torch.equal(native(path).matmul(x, fields.joined(), fmt, 200, BF16).isnan(), spoilt)


@pytest.mark.parametrize("fmt", cases.SHIPPED, ids=label)
@pytest.mark.parametrize("path", X86)
def test_a_row_of_weights_gives_the_same_bits_whatever_its_neighbours(path, fmt):
    fmt, x = cases.at_width(fmt, 333), gaussian(2, 333)
    fields = Fields.of(sample_rows(37, fmt, 333), fmt, 333)
    fields.scales[5, 0] = 2.0**12
    packed, backend = fields.joined(), native(path)
    alone = [backend.matmul(x, row[None], fmt, 333, BF16) for row in packed]
    assert_same_bits(backend.matmul(x, packed, fmt, 333, BF16), torch.cat(alone, dim=1))


@pytest.mark.parametrize("scale_dtype", FLOAT_DTYPES, ids=label)
@pytest.mark.parametrize("path", NATIVE)
def test_fused_dot_rounds_every_fp8_code_less_every_zero_point_as_decoding_does(path, scale_dtype):
    fmt = Format("fp8", 256, scale_dtype, zero_point=True)
    codes = torch.arange(256, dtype=torch.uint8)
    codes[codes % 128 == 127] = 0
    packed = Fields(codes.repeat(256, 1), torch.ones(256, 1, dtype=scale_dtype), codes[:, None]).joined()
    columns = [native(path).matmul(x, packed, fmt, 256, F32) for x in torch.eye(256).split(8)]
    assert torch.equal(torch.cat(columns).T, reference.decode(packed, fmt, 256, F32))


@pytest.mark.parametrize("fmt", [fmt for fmt in cases.FUSED_DOT if fmt.name != "fp8"], ids=label)
@pytest.mark.parametrize("path", X86)
def test_largest_codes_times_equal_inputs_do_not_overflow(path, fmt):
    fmt, x = cases.at_width(fmt, 256), torch.tensor([[1.0], [-1.0], [1e-30], [1e30]]).repeat(1, 256)
    fields = Fields.of(sample_rows(2, fmt, 256), fmt, 256)
    stream = torch.full_like(fields.stream, 0x80 if fmt.bits == 8 else 0)
    stream[1] ^= 0xFF
    packed = fields._replace(stream=stream, scales=torch.ones_like(fields.scales)).joined()
    weights = reference.decode(packed, fmt, 256, F32)
    assert_product(native(path).matmul(x, packed, fmt, 256, F16), x, weights.T, rounding(F16))


@pytest.mark.parametrize("m", [2, 40])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_input_spoils_its_own_row_only(value, m):
    fmt, x = get_format("nf4"), gaussian(m, 128)
    x[1, 70] = value
    y = native().matmul(x, reference.encode(gaussian(8, 128), fmt), fmt, 128, BF16)
    assert y.isfinite().any(dim=1).tolist() == [row != 1 for row in range(m)]


def test_results_do_not_depend_on_the_thread_count():
    backend, fmt, before = native(), get_format("nf4"), torch.get_num_threads()
    weights, x = gaussian(700, 700), gaussian(200, 700, seed=1)
    results = []
    try:
        for threads in (1, 3, 16):
            torch.set_num_threads(threads)
            packed = torch.empty(700, fmt.row_bytes(700), dtype=torch.uint8)
            backend.encode(weights, fmt, packed)
            products = [backend.matmul(x[:m], packed, fmt, 700, BF16) for m in (1, 200)]
            results.append([packed, *products, backend.matmul_backward(x, packed, fmt, 700, BF16)])
    finally:
        torch.set_num_threads(before)
    for other in results[1:]:
        assert all(map(torch.equal, other, results[0]))


@pytest.mark.parametrize("gemm_rows", [0, float("inf")], ids=["panels", "tiles"])
def test_python_threads_do_not_share_buffers(gemm_rows):
    backend, fmt, x = native(gemm_rows=gemm_rows), get_format("int8"), gaussian(40, 512)
    matrices = [reference.encode(gaussian(512, 512, seed=seed), fmt) for seed in range(4)] * 10

    def multiply(packed):
        return backend.matmul(x, packed, fmt, 512, F32)

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(
            list(pool.map(multiply, matrices)), list(map(multiply, matrices)), atol=1e-3, rtol=0
        )


def test_panel_first_used_for_inference_serves_training():
    def evaluate_then_train():
        with torch.inference_mode():
            cases.check_matmuls(native(gemm_rows=0), get_format("nf4"), (20, 8, 64), F32, F32)
        cases.check_matmuls(native(gemm_rows=0), get_format("nf4"), (20, 8, 64), F32, F32)

    # A new thread has no panel yet.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(evaluate_then_train).result()
