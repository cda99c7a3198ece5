"""Error feedback, and the start that repairs what is left, against their textbook forms in fp64."""

import pytest
import torch

from optlinear import kernels
from optlinear.formats import FORMAT_NAMES, code_values, get_format, unpack
from optlinear.formats.feedback import Feedback, column_spans, encode_with_feedback
from optlinear.weight.frozen import FrozenWeight
from optlinear.weight.moments import Moments, damped
from optlinear.weight.placement import Placement
from optlinear.weight.residual import fit_to_inputs

ROWS, WIDTH = 48, 150
FORMATS = [
    *map(get_format, FORMAT_NAMES),
    get_format("nf4", 4096),
    get_format("nvfp4", 300),
    get_format("int4", 7),
]


def problem(count=2000, width=WIDTH):
    """Weights, and inputs whose columns are correlated and of very different sizes."""
    generator = torch.Generator().manual_seed(0)
    weights, source, mix = (torch.randn(n, width, generator=generator) for n in (ROWS, count, width))
    x = (source * torch.logspace(0, -2, width)) @ mix
    return weights / 50, x * torch.randn(width, generator=generator).exp()


def moments_of(x, fmt, most=8192):
    moments = Moments(column_spans(x.shape[1], fmt, most))
    for batch in x.split(70):
        moments.add(batch)
    return moments


def encoded(weights, x, fmt, most=8192):
    spans = [Feedback.of(span, block, fmt) for span, block in damped([moments_of(x, fmt, most)])]
    return encode_with_feedback(weights, fmt, spans), spans


def output_error(packed, fmt, weights, x):
    return (x @ (weights - kernels.decode(packed, fmt, x.shape[1], weights.dtype)).float().T).norm()


@pytest.mark.parametrize("count", [20, 1500])
def test_moments_are_the_diagonal_blocks_however_they_are_held(count):
    x = problem(count, 1300)[1]
    moments = moments_of(x, get_format("nf4"), 1000)
    assert moments.spans == [range(672), range(672, 1300)]
    for index, own in enumerate(x.double().split(672, dim=1)):
        expected = (own.T @ own).tril()
        assert (moments.lower_half(index).tril() - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("name", ["nf4", "nf3", "mxfp4", "int8"])
def test_codes_are_those_of_gptq_for_the_same_scales_and_order(name):
    (weights, x), fmt = problem(), get_format(name)
    packed, (span,) = encoded(weights, x, fmt)
    ((_, moments),) = damped([moments_of(x, fmt)])
    scales = unpack(packed, fmt, WIDTH)[1].double().repeat_interleave(fmt.group_size, dim=1)
    levels = code_values(fmt).double()
    levels, inverse, left = levels[levels > -128], moments.double().inverse(), weights.double()
    expected = torch.zeros_like(left)
    for column in span.columns.tolist():
        choices = scales[:, column, None] * levels
        nearest = (choices - left[:, column, None]).abs().argmin(dim=1, keepdim=True)
        expected[:, column] = choices.gather(1, nearest)[:, 0]
        shares = inverse[column] / inverse[column, column]
        left = left - (left[:, column] - expected[:, column]).outer(shares)
        inverse = inverse - inverse[:, column].outer(shares)
    same_rows = torch.isclose(kernels.decode(packed, fmt, WIDTH, torch.float32), expected.float()).all(dim=1)
    assert same_rows.float().mean() > 0.9


@pytest.mark.parametrize("fmt", FORMATS, ids=lambda fmt: fmt.spec)
def test_every_format_gets_much_nearer_outputs_on_unseen_inputs(fmt):
    weights, x = problem(4000)
    weights[0], weights[1, :64] = 0, 0
    packed = encoded(weights, x[:2000], fmt)[0]
    plain = output_error(kernels.encode(weights, fmt), fmt, weights, x[2000:])
    assert output_error(packed, fmt, weights, x[2000:]) < 0.7 * plain
    assert not kernels.decode(packed, fmt, WIDTH, torch.float32)[0].any()


def test_narrower_spans_give_up_a_part_of_the_gain():
    (weights, x), fmt = problem(), get_format("nf4")
    errors = [output_error(encoded(weights, x, fmt, most)[0], fmt, weights, x) for most in (150, 100, 1)]
    assert [len(span) for span in column_spans(53248, fmt, 8192)] == [7616] * 6 + [7552]
    assert errors == sorted(errors)
    assert errors[-1] < output_error(kernels.encode(weights, fmt), fmt, weights, x)


@pytest.mark.parametrize("count", [1, 5, 30])
def test_a_handful_of_inputs_does_no_harm(count):
    (weights, x), fmt = problem(), get_format("nf4")
    plain = output_error(kernels.encode(weights, fmt), fmt, weights, x[30:])
    assert output_error(encoded(weights, x[:count], fmt)[0], fmt, weights, x[30:]) < 1.03 * plain


@pytest.mark.parametrize("name", ["nf4", "fp8", "nvfp4"])
def test_weights_at_the_limit_of_fp16_stay_finite(name):
    (weights, x), fmt = problem(), get_format(name)
    weights = (weights.sign() * 65504).half()
    assert kernels.decode(encoded(weights, x, fmt)[0], fmt, WIDTH, torch.float16).isfinite().all()


@pytest.mark.parametrize("most", [150, 100])
def test_the_start_is_the_best_repair_of_its_rank(most):
    (weights, x), fmt = problem(), get_format("nf3")
    base = FrozenWeight("w", (ROWS, WIDTH), fmt, torch.float32, torch.device("cpu"), Placement())
    base.fill(lambda start, stop: weights[start:stop])
    moments = list(damped([moments_of(x, fmt, most)]))
    left, right = fit_to_inputs(base, lambda start, stop: weights[start:stop], 4, moments)
    root = torch.linalg.cholesky(torch.block_diag(*(block.double() for _, block in moments)))
    error = (weights - base.dense()).double()
    least = torch.linalg.svdvals(error @ root)[4:].norm()
    assert least <= ((error - (left @ right).double()) @ root).norm() < 1.002 * least
