"""Checks of the C++ kernels' sums of products, experts and PVeRA's steps, whichever process runs them."""

import itertools

import torch

from optlinear.formats import FLOAT_DTYPES, get_format, reference
from optlinear.kernels import cpu_gaussian
from optlinear.kernels.groups import Groups
from optlinear.kernels.products import Packed
from tests.kernels.cases import gaussian, odd_nans, rounding

F32, BF16, F16 = FLOAT_DTYPES
NF4 = get_format("nf4")
# What multiplying in 16-bit integers may add, as a share of a typical result.
INTEGER_ERROR = 4e-4


def assert_near(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert (actual.double() - expected).norm() <= tolerance * expected.norm()


def weight(rows, width, seed=0, dtype=BF16):
    """Packed rows, and their float64 values."""
    packed = reference.encode(gaussian(rows, width, seed=seed) / width**0.5, NF4)
    return packed, reference.decode(packed, NF4, width, dtype).double()


def check_sum(backend, m, n, depth, rank, transposed, dtype=BF16):
    """A packed term, a low-rank one and a bias. Every dense matrix is part of a wider one."""
    packed, values = weight(*((n, depth) if transposed else (depth, n)), dtype=dtype)
    x, hidden = gaussian(m, depth + 3, dtype, 1)[:, 3:], gaussian(rank, m + 1, seed=2)[:, 1:].T
    up = gaussian(n, rank + 2, seed=3)[:, 2:].T if transposed else gaussian(rank, n + 2, seed=3)[:, 2:]
    bias = gaussian(1, n, F16, 4)[0]
    right = Packed(packed, NF4, depth if transposed else n, dtype, transposed)
    actual = backend.multiply([(x, right, 1.0), (hidden, up, 0.25)], F32, bias)
    expected = x.double() @ (values.T if transposed else values) + hidden.double() @ up.double() / 4 + bias
    # The fused dot does not round the weights.
    assert_near(actual, expected, rounding(dtype) if m <= 16 else INTEGER_ERROR if dtype == BF16 else 1e-6)


def check_experts(backend, counts=(3, 0, 21, 1, 0), spare=2, n=37, depth=70):
    groups, m = Groups.of_counts(counts, torch.device("cpu")), sum(counts) + spare
    x, other, addend = gaussian(m, depth, BF16, 1), gaussian(m, n, BF16, 2), gaussian(m, n, seed=3)
    packed, values = weight(len(counts) * n, depth)
    stack = values.view(len(counts), n, depth)
    forward, backward = torch.zeros(m, n).double(), torch.zeros(m, depth).double()
    outer = torch.zeros_like(stack)
    for expert, rows in groups.spans():
        forward[rows] = x[rows].double() @ stack[expert].T
        backward[rows] = other[rows].double() @ stack[expert]
        outer[expert] = other[rows].double().T @ x[rows].double()
    for left, transposed, expected in ((x, True, forward), (other, False, backward)):
        term = left, Packed(packed, NF4, depth, BF16, transposed), 1.0
        assert_near(backend.multiply([term], F32, groups=groups), expected, rounding(BF16))
    dense = backend.multiply([(x, stack.float().mT, 2.0)], F32, addend, groups)
    assert_near(dense, 2 * forward + addend, 1e-6)
    for left, tolerance in ((other, INTEGER_ERROR), (other.float(), 1e-6)):
        sums = backend.multiply([(left.T, x, 0.5)], F32, groups=groups, splits_depth=True)
        assert_near(sums, outer / 2, tolerance)


def check_gaussian(backend, tokens, rank, has_noise, spread):
    """Against autograd in float64. `spread` is the size of the log-variances."""
    hidden, gains = gaussian(tokens, 2 * rank), gaussian(1, 2 * rank, seed=1)[0] * spread
    up, row_gains = gaussian(9, rank, BF16, 2), gaussian(1, 9, seed=3)[0]
    eps, grad_z, grad_up = (gaussian(n, rank, seed=seed) for seed, n in enumerate((tokens, tokens, 9), 4))
    leaves = [leaf.double().requires_grad_() for leaf in (hidden, gains, row_gains)]
    mu, logvar = (leaves[0] * leaves[1]).chunk(2, 1)
    logvar = logvar.clamp(max=16)
    z, scaled = mu + has_noise * eps * (logvar / 2).exp(), up * leaves[2][:, None]
    kl, grad_kl = (logvar.exp() - 1 - logvar + mu**2).mean() / 2, torch.tensor(3.0 * tokens * rank)
    exact = torch.autograd.grad((z * grad_z).sum() + kl * grad_kl + (scaled * grad_up).sum(), leaves)
    given = backend, hidden, gains, eps if has_noise else None, up
    drawn = cpu_gaussian.draw(*given, row_gains)
    assert_near(drawn.z, z, rounding(BF16))
    assert_near(drawn.scaled_up, scaled, rounding(BF16))
    assert_near(drawn.kl_parts.sum(), kl, 1e-4)
    grads = cpu_gaussian.gradients(*given, grad_z, grad_kl, grad_up, 0.5)
    assert_near(grads.hidden, 2 * exact[0], rounding(BF16))
    assert_near(grads.gains, exact[1], 1e-5)
    assert_near(grads.row_gains, exact[2], 1e-5)


def check_nans(backend, m, dtype):
    """A NaN in the input, a factor or the bias of a product reaches the results that it is part of."""
    right = Packed(weight(20, 128)[0], NF4, 128, BF16, True)
    x, hidden, up = gaussian(m, 128, dtype), gaussian(m, 4), gaussian(4, 20)
    bias = gaussian(1, 20, dtype)[0]
    x[:3, 70], up[1, 3:6], bias[17:] = odd_nans(dtype), odd_nans(F32), odd_nans(dtype)
    expected = torch.zeros(m, 20, dtype=torch.bool)
    expected[:3] = expected[:, 3:6] = expected[:, 17:] = True
    for out_dtype in FLOAT_DTYPES:
        actual = backend.multiply([(x, right, 1.0), (hidden, up, 0.5)], out_dtype, bias)
        assert torch.equal(actual.isnan(), expected)


def check_gaussian_nans(backend):
    hidden, gains, eps = gaussian(3, 32), torch.ones(32), gaussian(3, 16)
    hidden[:, 0] = hidden[:, 17] = odd_nans(F32)
    up = gaussian(3, 16, BF16)
    drawn = cpu_gaussian.draw(backend, hidden, gains, eps, up, odd_nans(F32))
    assert drawn.z[:, :2].isnan().all() and drawn.kl_parts.isnan().all() and drawn.scaled_up.isnan().all()
    grads = cpu_gaussian.gradients(backend, hidden, gains, eps, up, eps, torch.ones(()), None, 1.0)
    assert grads.hidden[:, [0, 17]].isnan().all()


def check_fused(backend):
    for m, dtype in itertools.product((4, 20), FLOAT_DTYPES):
        check_nans(backend, m, dtype)
    check_gaussian_nans(backend)
    for tokens, rank, has_noise, spread in ((1, 16, True, 1), (70, 48, True, 0.01), (33, 32, False, 100)):
        check_gaussian(backend, tokens, rank, has_noise, spread)
    stack = gaussian(35 * 3, 18).view(35, 3, 18)
    backend.run("ol_swap_ends", *stack.shape, stack, swapped := torch.empty(18, 3, 35))
    assert torch.equal(swapped, stack.permute(2, 1, 0))
    for transposed in (True, False):
        check_sum(backend, 9, 35, 168, 16, transposed)
        check_sum(backend, 29, 70, 291, 3, transposed)
        check_sum(backend, 19, 33, 65, 16, transposed, F32)
    left, right = gaussian(291, 45, BF16).T, gaussian(291, 35, BF16, 1)
    assert_near(backend.multiply([(left, right, 1.0)], F32), left.double() @ right.double(), INTEGER_ERROR)
    check_experts(backend)
