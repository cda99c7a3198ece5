"""Every public operation against the CPU's reference. Several workers share the cases."""

import warnings
from functools import partial

import torch

from benchmarks.gpu import fused_checks
from benchmarks.gpu.installed import OURS
from benchmarks.gpu.matrices import format_named, format_names
from optlinear import kernels
from optlinear.formats import reference
from optlinear.kernels import grouped
from optlinear.kernels.groups import Groups
from optlinear.kernels.self_checks import sample_rows

TABLE = "Checks"
_FUSED_PARTS = "fused parts"
# One row, a few, a full tile, several tiles, and enough to decode and leave the product to cuBLAS.
_ROWS = (1, 5, 16, 40, 200)
# The rows of three experts, as in training and as in generation.
_MANY_ROUTED = (70, 0, 27)
_FEW_ROUTED = (1, 0, 5)
# The largest relative error of a row, in units of the dtype's epsilon: a rounding or two.
_TOLERANCE = 2
# The width of gpt-oss, which ships in mxfp4. It is no multiple of 128.
_MXFP4_WIDTH = 2880


def run(bench):
    for name, dtype_name, width in _cases(bench.sizes):
        case = f"{name}, {dtype_name}, width {width}"
        if not bench.claim(case):
            continue
        work = partial(_check, name, getattr(torch, dtype_name), bench.sizes.check_height, width)
        error = bench.attempt(TABLE, case, OURS, work)
        if error is not None:
            bench.write_result(TABLE, case, OURS, epsilons=round(error, 2))


def _cases(sizes):
    """All of NF4 and the fused parts first. Then every format gets one case before any gets a second."""
    cases = []
    for dtype_name in sizes.check_dtypes:
        for width in sizes.check_widths:
            cases += [(name, dtype_name, width) for name in (*format_names(sizes), _FUSED_PARTS)]
    cases.sort(key=lambda case: case[0] not in ("nf4", _FUSED_PARTS))
    if "mxfp4" in format_names(sizes):
        cases += [("mxfp4", dtype_name, _MXFP4_WIDTH) for dtype_name in sizes.check_dtypes]
    return cases


def _check(name, dtype, height, width):
    """Returns the products' largest error in epsilons. Raises if any operation is wrong or falls back."""
    backend = kernels.describe("cuda")
    if not backend.startswith("Triton"):
        raise AssertionError(f"the GPU is served by the {backend}, not by Triton")

    torch.manual_seed(width)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if name == _FUSED_PARTS:
            pairs = fused_checks.results_and_expected(dtype, height, width)
            errors, problems = {operation: _error(*pair) for operation, pair in pairs.items()}, []
        else:
            errors, problems = _check_format(format_named(name, width), dtype, height, width)

    for operation, error in errors.items():
        # Written so that NaN fails too.
        if not error <= _TOLERANCE:
            problems.append(f"{operation} is off by {error:.3g} epsilons")
    for warning in caught:
        if "self-check" in str(warning.message):
            problems.append(" ".join(str(warning.message).split()))
    if problems:
        raise AssertionError("; ".join(problems))
    return max(errors.values())


def _check_format(fmt, dtype, height, width):
    """Returns each product's error, and a list of problems."""
    packed, problems = _check_encode(fmt, dtype, height, width)
    weights = reference.decode(packed, fmt, width, dtype)
    packed = packed.cuda()
    problems += _check_decode(packed, fmt, weights)
    return _matrix_errors(packed, fmt, weights) | _expert_errors(packed, fmt, weights), problems


def _check_encode(fmt, dtype, height, width):
    """Returns the reference's packed rows, and a list of problems."""
    if not fmt.is_encodable:
        return sample_rows(height, fmt, width), []
    weights = torch.randn(height, width).to(dtype)
    expected = reference.encode(weights, fmt)
    # Every byte starts wrong, so one that is not written shows.
    out = (~expected).cuda()
    kernels.encode(weights.cuda(), fmt, out)
    wrong = int((out.cpu() != expected).sum())
    return expected, [f"encode gives {wrong} wrong bytes"] if wrong else []


def _check_decode(packed, fmt, weights):
    out = torch.full_like(weights, torch.nan, device="cuda")
    kernels.decode(packed, fmt, weights.shape[1], weights.dtype, out)
    wrong = int((out.cpu() != weights).sum())
    return [f"decode gives {wrong} wrong weights"] if wrong else []


def _matrix_errors(packed, fmt, weights):
    height, width = weights.shape
    dtype = weights.dtype
    exact = weights.double()
    errors = {}
    for rows in _ROWS:
        x = torch.randn(rows, width).to(dtype)
        y = kernels.matmul(x.cuda(), packed, fmt, width, dtype)
        errors[f"matmul of {rows} rows"] = _error(y, x.double() @ exact.T)
    g = torch.randn(_ROWS[-1], height).to(dtype)
    dx = kernels.matmul_backward(g.cuda(), packed, fmt, width, dtype)
    errors["matmul_backward"] = _error(dx, g.double() @ exact)
    return errors


def _expert_errors(packed, fmt, weights):
    width = weights.shape[1]
    dtype = weights.dtype
    errors = {}
    for counts, backward in ((_MANY_ROUTED, False), (_MANY_ROUTED, True), (_FEW_ROUTED, False)):
        stack = weights.double().view(len(counts), -1, width)
        stack = stack if backward else stack.mT
        x = torch.randn(sum(counts), stack.shape[1]).to(dtype)
        expected = [rows.double() @ matrix for rows, matrix in zip(x.split(counts), stack, strict=True)]
        groups = Groups.of_counts(counts, packed.device)
        y = grouped.packed_matmul(x.cuda(), packed, fmt, width, dtype, groups, backward)
        direction = "backward" if backward else "forward"
        errors[f"experts' {direction} of {len(x)} rows"] = _error(y, torch.cat(expected))
    return errors


def _error(result, expected):
    """The worst row's relative error, in epsilons. One norm over all rows could hide a wrong one."""
    relative = (result.cpu().double() - expected).norm(dim=1) / expected.norm(dim=1)
    return relative.max().item() / torch.finfo(result.dtype).eps
