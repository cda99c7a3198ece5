"""The fused parts' reference and C++ forms."""

import pytest
import torch

from optlinear.errors import StateError
from optlinear.kernels.parts.cpu import CpuParts
from optlinear.kernels.parts.reference import Parts
from optlinear.kernels.parts.specs import GateKind, Mask, Norm
from tests.kernels.fused_cases import BF16
from tests.kernels.part_formulas import CPU, check_gate, check_norm, check_parts, check_stack
from tests.kernels.test_fused import BACKENDS

FORMS = {"reference": Parts()} | {name: CpuParts(backend) for name, backend in BACKENDS.items()}
FASTEST = list(FORMS.values())[-1]


@pytest.mark.parametrize("parts", FORMS.values(), ids=FORMS)
def test_each_form_matches_float64(parts):
    check_parts(parts)


def test_work_that_is_shared_among_threads_matches_float64():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        check_norm(FASTEST, 150, 1100, BF16, Norm(1e-5), 1)
        check_gate(FASTEST, 150, 1100, BF16, GateKind("silu"), True)
        check_stack(FASTEST, 1100, 1100, BF16, True, 0.1)
    finally:
        torch.set_num_threads(before)


def test_a_mask_drops_its_share_with_no_pattern_in_rows_columns_or_seeds():
    dropped = [~FASTEST.kept(Mask(seed, 0.25), 1024, 1024, CPU) for seed in (0, 2**32)]
    first, second = (own.double() - 0.25 for own in dropped)
    # Five standard deviations, for independent draws.
    deviation = (0.25 * 0.75) ** 0.5
    assert first.mean().abs() < 5 * deviation / 1024
    for means in (first.mean(0), first.mean(1)):
        assert means.abs().max() < 5 * deviation / 32 and means.std() == pytest.approx(
            deviation / 32, rel=0.1
        )
    for other in (first.roll(1, 0), first.roll(1, 1), first.roll(16, 1), second):
        assert (first * other).mean().abs() < 5 * deviation**2 / 1024


def test_a_tile_gets_its_rows_of_the_whole_mask():
    whole = FASTEST.kept(Mask(7, 0.5), 30, 50, CPU)
    assert torch.equal(FASTEST.kept(Mask(7, 0.5, 12), 9, 50, CPU), whole[12:21])


def test_a_weight_whose_memory_was_freed_is_not_taken_for_no_weight():
    weight = torch.ones(8)
    weight.untyped_storage().resize_(0)
    with pytest.raises(StateError, match="no memory"):
        FASTEST.norm(torch.ones(2, 8), weight, None, Norm(1e-5))
