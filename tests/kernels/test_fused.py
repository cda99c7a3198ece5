"""The C++ kernels' sums of products and their experts, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from optlinear.errors import ConfigError, StateError
from optlinear.kernels import library
from optlinear.kernels.cpu import CpuBackend
from optlinear.kernels.groups import Groups
from tests.kernels.cases import assert_product, gaussian
from tests.kernels.fused_cases import (
    BF16,
    F16,
    F32,
    INTEGER_ERROR,
    assert_near,
    check_experts,
    check_fused,
    check_sum,
)

BACKENDS = {name: CpuBackend(library.load(), name) for name in library.instruction_sets(library.load())}
on_each = pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
backends = st.sampled_from(list(BACKENDS.values()))


@on_each
def test_sums_and_experts_match_float64(backend):
    check_fused(backend)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    backends,
    st.integers(1, 60),
    st.integers(8, 600),
    st.integers(1, 600),
    st.integers(1, 40),
    st.booleans(),
    st.sampled_from([BF16, F16, F32]),
)
def test_sums_of_any_shape_match_float64(backend, m, n, depth, rank, transposed, dtype):
    check_sum(backend, m, n, depth, rank, transposed, dtype)


@on_each
@pytest.mark.parametrize("transposed", [True, False])
def test_a_sum_of_more_rows_and_columns_than_a_thread_holds_matches_float64(backend, transposed):
    check_sum(backend, 2100, 1100, 70, 2, transposed)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    backends,
    st.lists(st.integers(0, 30), min_size=1, max_size=9).filter(any),
    st.integers(0, 3),
    st.integers(1, 300),
    st.integers(8, 300),
)
def test_any_routing_matches_float64(backend, counts, spare, n, depth):
    check_experts(backend, counts, spare, n, depth)


@on_each
@pytest.mark.parametrize("transposed", [True, False])
def test_bf16_rows_and_columns_of_any_magnitude_keep_their_accuracy(backend, transposed):
    sizes = torch.tensor([0, 1e-32, 1e-20, 1e-9, 1, 1e9, 1e19, 1e30]).repeat(3)[:, None]
    x, ordinary = (gaussian(24, 300) * sizes).to(BF16), gaussian(24, 300, BF16, 1)
    for left, right in ((x, ordinary), (ordinary, x)):
        out = backend.multiply([(left, right.T if transposed else right.T.contiguous(), 1.0)], F32)
        assert_product(out if left is x else out.T, x.float(), ordinary.T, INTEGER_ERROR / 2)


@on_each
def test_the_largest_possible_sums_do_not_overflow(backend):
    x = torch.cat([torch.ones(20, 512), -torch.ones(20, 512), torch.eye(20, 512)]).to(BF16)
    assert_near(backend.multiply([(x, x.T, 1.0)], F32), x.double() @ x.double().T, INTEGER_ERROR)


@on_each
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("transposed", [True, False])
def test_a_non_finite_bf16_value_spoils_just_its_row_or_column(backend, value, transposed):
    x, right = gaussian(40, 300, BF16), gaussian(50, 300, BF16, 1)
    x[7, 290] = right[33, 5] = value
    out = backend.multiply([(x, right.T if transposed else right.T.contiguous(), 1.0)], BF16)
    assert torch.equal(out.isfinite(), torch.arange(40).ne(7)[:, None] & torch.arange(50).ne(33))


@on_each
def test_a_row_has_the_same_bits_in_any_batch_and_with_any_thread_count(backend):
    x, right, before = gaussian(300, 700, BF16), gaussian(700, 700, BF16, 1), torch.get_num_threads()
    hidden, up = gaussian(300, 16), gaussian(700, 16)
    results = []
    try:
        for threads, first in ((1, 0), (3, 5), (16, 101)):
            torch.set_num_threads(threads)
            terms = [(x[first:], right.T, 1.0), (hidden[first:], up.T, 0.3)]
            results.append(backend.multiply(terms, F32)[-100:])
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(other, results[0]) for other in results[1:])


@on_each
def test_matrices_with_any_strides_are_read_as_torch_reads_them(backend):
    base = gaussian(40, 40)
    views = (
        base[::2, ::2],
        base[:1, :1].expand(20, 20),
        base[:1, :20].expand(20, 20),
        base[:20, :1].expand(20, 20),
    )
    for view in (*views, base[:20, :20].T, torch._neg_view(base[:20, :20])):
        exact = view.double()
        assert_near(backend.multiply([(view, view, 1.0)], F32, view), exact @ exact + exact, 1e-6)


def test_sizes_that_do_not_fit_are_refused():
    backend, x = BACKENDS["portable"], gaussian(4, 8)
    with pytest.raises(ConfigError, match=r"\[4, 8\] times \[4, 8\]"):
        backend.multiply([(x, x, 1.0)], F32)
    with pytest.raises(ConfigError, match=r"does not give a \[4, 4\]"):
        backend.multiply([(x, x.T, 1.0), (x, gaussian(8, 5), 1.0)], F32)
    with pytest.raises(StateError, match="more rows"):
        backend.multiply([(x, x.T[None], 1.0)], F32, groups=Groups.of_counts([5], x.device))
