"""Each PTX instruction against the manual's definition: the real one on a GPU, and else its stand-in."""

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from optlinear.kernels.triton_ptx import as_dot_operand, lane_table, permute, round_pair, shuffle  # noqa: E402
from tests.kernels.cases import assert_same_bits, gaussian  # noqa: E402

NAMES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@triton.jit
def _permute(a, b, selectors, out, SIZE: tl.constexpr):
    index = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(out + index, permute(tl.load(a + index), tl.load(b + index), tl.load(selectors + index)))


@triton.jit
def _round_pair(low, high, out, DTYPE: tl.constexpr, SIZE: tl.constexpr):
    index = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(out + index, round_pair(tl.load(low + index), tl.load(high + index), DTYPE))


@triton.jit
def _shuffle(values, lanes, out, ENTRIES: tl.constexpr, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    tl.store(out + index, shuffle(lane_table(values, ENTRIES), tl.load(lanes + index)))


@triton.jit
def _as_dot_operand(pairs, out, DTYPE: tl.constexpr):
    row = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None]
    halves = as_dot_operand(tl.load(pairs + row * 64 + tl.arange(0, 64)), DTYPE)
    tl.store(out + row * 128 + tl.arange(0, 128), halves.to(tl.float32))


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def test_permute_with_every_selector():
    source, selectors = random_bytes(2**16, 8), torch.arange(2**16)
    nibbles = (selectors[:, None] >> torch.tensor([0, 4, 8, 12])) & 15
    chosen = source.gather(1, nibbles & 7)
    expected = torch.where(nibbles < 8, chosen, torch.where(chosen < 128, 0, 255).byte())
    # The selector's high half is ignored.
    selectors = (selectors | (selectors.flip(0) << 16)).to(torch.uint32)
    a, b = (half.contiguous().view(torch.uint32).cuda() for half in source.chunk(2, dim=1))
    out = torch.empty_like(a)
    _permute[(16,)](a, b, selectors.cuda(), out, 4096)
    assert torch.equal(out.cpu().view(torch.uint8), expected)


@pytest.mark.filterwarnings("ignore:.*encountered in cast")
@pytest.mark.parametrize("dtype", NAMES, ids=str)
def test_round_pair_at_and_around_every_tie(dtype):
    every = torch.arange(2**16).to(torch.int16).view(dtype).float()
    ties = every / 2 + every.roll(-1) / 2
    values = torch.cat([every, ties, ties.nextafter(every), ties.nextafter(every.roll(-1))])
    out = torch.empty(len(values), dtype=torch.uint32, device="cuda")
    _round_pair[(64,)](values.cuda(), values.flip(0).cuda(), out, NAMES[dtype], 4096)
    assert_same_bits(out.cpu().view(dtype).view(-1, 2), torch.stack([values, values.flip(0)], 1).to(dtype))


@pytest.mark.parametrize("entries", [8, 16])
def test_shuffle_reads_every_entry_and_ignores_higher_bits(entries):
    values, lanes = gaussian(1, entries)[0], torch.arange(1024) * 4194301 % 2**32
    out = torch.empty(1024, device="cuda")
    _shuffle[(1,)](values.cuda(), lanes.to(torch.uint32).cuda(), out, entries, 1024)
    assert len((lanes % 32).unique()) == 32 and torch.equal(out.cpu(), values[lanes % entries])


@pytest.mark.filterwarnings("ignore:.*encountered in cast")
@pytest.mark.parametrize("dtype", NAMES, ids=str)
def test_a_dot_operand_keeps_every_value_in_its_place(dtype):
    every = torch.arange(2**16).to(torch.int16).view(dtype)
    out = torch.empty(2**16, device="cuda")
    _as_dot_operand[(32,)](every.view(torch.uint32).cuda(), out, NAMES[dtype])
    assert_same_bits(out[None], every.float()[None])
