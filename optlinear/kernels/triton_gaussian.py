"""The steps of `gaussian.py` as Triton kernels. The first `tiles` programs take tokens, and the rest `up`."""

import triton
import triton.language as tl

from optlinear.kernels.triton_decode import load_floats, store_floats


@triton.jit
def curve(logvar: tl.tensor) -> tl.tensor:
    """`exp(logvar) - 1 - logvar`. Near zero that would cancel, so the series is used there."""
    series = logvar * logvar / 2 * (1 + logvar / 3 * (1 + logvar / 4 * (1 + logvar / 5 * (1 + logvar / 6))))
    return tl.where(tl.abs(logvar) < 0.2, series, tl.exp(logvar) - 1 - logvar)


@triton.jit
def load_halves(pointers: tl.tensor, mask: tl.tensor, r: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return load_floats(pointers, mask), load_floats(pointers + r, mask)


@triton.jit(do_not_specialize=["m", "rows", "tiles"])
def draw_kernel(
    hidden: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    up: tl.tensor,
    row_gains: tl.tensor,
    z: tl.tensor,
    kl_parts: tl.tensor,
    gains_copy: tl.tensor,
    scaled_up: tl.tensor,
    m: tl.tensor,
    r: tl.tensor,
    rows: tl.tensor,
    tiles: tl.tensor,
    share: tl.tensor,
    MAX_LOGVAR: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """`share` is one over the number of values in `z`."""
    program, across = tl.program_id(0).to(tl.int64), (r - 1) // RANKS + 1
    rank = program % across * RANKS + tl.arange(0, RANKS)[None, :]
    if program < tiles:
        token = program // across * ROWS + tl.arange(0, ROWS)[:, None]
        mask = (token < m) & (rank < r)
        mu_gain, logvar_gain = load_halves(gains + rank, rank < r, r)
        if program < across:
            store_floats(gains_copy + rank, mu_gain, rank < r)
            store_floats(gains_copy + r + rank, logvar_gain, rank < r)
        mu, logvar = load_halves(hidden + token * 2 * r + rank, mask, r)
        mu, logvar = mu * mu_gain, logvar * logvar_gain
        # Unlike `minimum`, this keeps a NaN.
        logvar = tl.where(logvar > MAX_LOGVAR, MAX_LOGVAR, logvar)
        tl.store(kl_parts + program, tl.sum(curve(logvar) + mu * mu) * share / 2)
        if eps is not None:
            mu += load_floats(eps + token * r + rank, mask) * tl.exp(logvar / 2)
        store_floats(z + token * r + rank, mu, mask)
    elif up is not None:
        row = (program - tiles) // across * ROWS + tl.arange(0, ROWS)[:, None]
        inside = (row < rows) & (rank < r)
        scaled = load_floats(up + row * r + rank, inside) * load_floats(row_gains + row, row < rows)
        store_floats(scaled_up + row * r + rank, scaled, inside)


@triton.jit(do_not_specialize=["m", "rows", "tiles"])
def draw_backward_kernel(
    hidden: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    up: tl.tensor,
    grad_z: tl.tensor,
    grad_kl: tl.tensor,
    grad_up: tl.tensor,
    grad_hidden: tl.tensor,
    grad_gains: tl.tensor,
    grad_row_gains: tl.tensor,
    m: tl.tensor,
    r: tl.tensor,
    rows: tl.tensor,
    tiles: tl.tensor,
    share: tl.tensor,
    kept: tl.tensor,
    MAX_LOGVAR: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """A program takes a few ranks of all tokens, or all ranks of a few rows, so it completes its own sums."""
    program = tl.program_id(0).to(tl.int64)
    if program < tiles:
        rank = program * RANKS + tl.arange(0, RANKS)[None, :]
        mu_gain, logvar_gain = load_halves(gains + rank, rank < r, r)
        mu_sums, logvar_sums = tl.zeros((ROWS, RANKS), tl.float32), tl.zeros((ROWS, RANKS), tl.float32)
        for block in range((m - 1) // ROWS + 1):
            token = tl.cast(block, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
            mask, place = (token < m) & (rank < r), token * 2 * r + rank
            raw_mu, raw_logvar = load_halves(hidden + place, mask, r)
            logvar = raw_logvar * logvar_gain
            grad_mu, grad_logvar = tl.zeros((ROWS, RANKS), tl.float32), tl.zeros((ROWS, RANKS), tl.float32)
            if grad_z is not None:
                grad_mu = load_floats(grad_z + token * r + rank, mask)
                if eps is not None:
                    grad_logvar = grad_mu * load_floats(eps + token * r + rank, mask) * tl.exp(logvar / 2) / 2
            if grad_kl is not None:
                each = tl.load(grad_kl) * share
                grad_mu += each * raw_mu * mu_gain
                grad_logvar += each * (curve(logvar) + logvar) / 2
            grad_logvar = tl.where(logvar >= MAX_LOGVAR, 0.0, grad_logvar)
            mu_sums += grad_mu * raw_mu
            logvar_sums += grad_logvar * raw_logvar
            store_floats(grad_hidden + place, grad_mu * mu_gain / kept, mask)
            store_floats(grad_hidden + place + r, grad_logvar * logvar_gain / kept, mask)
        tl.store(grad_gains + rank, tl.sum(mu_sums, axis=0)[None, :], mask=rank < r)
        tl.store(grad_gains + r + rank, tl.sum(logvar_sums, axis=0)[None, :], mask=rank < r)
    elif grad_up is not None:
        row = (program - tiles) * ROWS + tl.arange(0, ROWS)
        sums = tl.zeros((ROWS, RANKS), tl.float32)
        for start in range(0, r, RANKS):
            column = start + tl.arange(0, RANKS)[None, :]
            inside, at = (row[:, None] < rows) & (column < r), row[:, None] * r + column
            sums += load_floats(grad_up + at, inside) * load_floats(up + at, inside)
        tl.store(grad_row_gains + row, tl.sum(sums, axis=1), mask=row < rows)
