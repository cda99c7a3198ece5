"""The gate and its gradients in Triton. Bounds are applied with `where`, which keeps a NaN."""

import triton
import triton.language as tl

from optlinear.kernels.parts.triton_tiles import indices, tile_at
from optlinear.kernels.triton_decode import load_floats, store_floats

_MATRICES = ["gates", "ups", "grad", "grad_gates", "grad_ups", "out"]


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr, SLOPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The activation and its derivative."""
    if ACTIVATION == "silu":
        share = tl.sigmoid(SLOPE * x)
        return x * share, share + x * share * (1 - share) * SLOPE
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2 * u), and the factor is 2 * sqrt(2 / pi).
        share = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        return x * share, share + x * share * (1 - share) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    elif ACTIVATION == "gelu":
        # The factors are 1 / sqrt(2) and 1 / sqrt(2 * pi).
        share = (1 + tl.erf(0.7071067811865476 * x)) / 2
        return x * share, share + x * tl.exp(-0.5 * x * x) * 0.3989422804014327
    elif ACTIVATION == "relu":
        return tl.where(x <= 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    else:
        tl.static_assert(ACTIVATION == "relu_squared")
        positive = tl.where(x <= 0, 0.0, x)
        return positive * positive, 2 * positive


@triton.jit(
    do_not_specialize=[*(f"{name}_stride" for name in _MATRICES), "m"],
    do_not_specialize_on_alignment=_MATRICES,
)
def gate_kernel(
    gates: tl.tensor,
    ups: tl.tensor,
    grad: tl.tensor,
    grad_gates: tl.tensor,
    grad_ups: tl.tensor,
    out: tl.tensor,
    gates_stride: tl.int64,
    ups_stride: tl.int64,
    grad_stride: tl.int64,
    grad_gates_stride: tl.int64,
    grad_ups_stride: tl.int64,
    out_stride: tl.int64,
    m: tl.int64,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Fills those of `grad_gates`, `grad_ups` and `out` that are not None. `LIMIT` may be None too."""
    across = (WIDTH + COLUMNS - 1) // COLUMNS
    row = indices(tl.program_id(0) // across, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < m) & (column < WIDTH)

    gate = load_floats(tile_at(gates, row, gates_stride, column, ALIGNED), inside)
    if LIMIT is None:
        active, by_gate = activated(gate, ACTIVATION, SLOPE)
    else:
        active, by_gate = activated(tl.where(gate > LIMIT, LIMIT, gate), ACTIVATION, SLOPE)
        by_gate = tl.where(gate > LIMIT, 0.0, by_gate)
    by_up = active
    if ups is not None:
        up = load_floats(tile_at(ups, row, ups_stride, column, ALIGNED), inside)
        if LIMIT is not None:
            by_up = tl.where(tl.abs(up) > LIMIT, 0.0, by_up)
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        active *= up + SHIFT
        by_gate *= up + SHIFT

    if grad is not None:
        given = load_floats(tile_at(grad, row, grad_stride, column, ALIGNED), inside)
        store_floats(tile_at(grad_gates, row, grad_gates_stride, column, ALIGNED), given * by_gate, inside)
        if grad_ups is not None:
            store_floats(tile_at(grad_ups, row, grad_ups_stride, column, ALIGNED), given * by_up, inside)
        # `out` may be `grad`, and the thread that writes a value need not be the one that read it.
        tl.debug_barrier()
    if out is not None:
        store_floats(tile_at(out, row, out_stride, column, ALIGNED), active, inside)
