"""Buckets, rows in host memory, and the default device."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from optlinear.weight.buckets import BUCKET_BYTES, partition
from optlinear.weight.host_rows import HostRows
from tests.support import NF4, load

quick = settings(max_examples=50, derandomize=True, deadline=None, database=None)


@quick
@given(st.lists(st.integers(0, 2 * BUCKET_BYTES) | st.integers(0, BUCKET_BYTES // 8), max_size=40))
def test_buckets_hold_every_weight_once_and_are_bounded(sizes):
    spans = partition(sizes)
    assert [index for span in spans for bucket in span for index in bucket] == list(range(len(sizes)))
    for span in spans:
        totals = [sum(sizes[index] for index in bucket) for bucket in span]
        assert all(
            len(bucket) == 1 or total <= BUCKET_BYTES for bucket, total in zip(span, totals, strict=True)
        )
        assert sum(totals) <= max(BUCKET_BYTES, 5 * max(sizes))


@quick
@given(st.sets(st.integers(0, 70)), st.integers(0, 10), st.integers(0, 10))
def test_host_rows_in_pieces_act_as_one_matrix(cuts, start, count):
    expected = torch.arange(70, dtype=torch.uint8).view(10, 7)
    rows = HostRows(list(expected.clone().view(-1).tensor_split(sorted(cuts))), 7)
    expected[start : start + count] += 100
    rows.write(start, expected[start : start + count])
    for one in (rows, copy.deepcopy(rows), pickle.loads(pickle.dumps(rows))):
        one.read(count, out := torch.empty_like(expected[count:]))
        assert torch.equal(out, expected[count:])


@pytest.mark.parametrize("options", [{}, {"device_map": "auto"}])
def test_on_a_mac_the_default_is_the_cpu(llama, options, monkeypatch):
    monkeypatch.setattr(
        torch.accelerator, "current_accelerator", lambda check_available=False: torch.device("mps")
    )
    assert load(llama, None, NF4, init={"device": None}, **options).device.type == "cpu"
