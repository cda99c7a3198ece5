"""Products in which each expert multiplies its own rows. Each is one launch on a GPU, or one call of
the C++ kernels, for any number of experts.

Rows that belong to no expert give zeros. Neither autograd nor autocast sees these products.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from optlinear.formats import Format
from optlinear.kernels import ops
from optlinear.kernels.backend import dense_view
from optlinear.kernels.groups import Groups
from optlinear.kernels.hardware import compute_dtype
from optlinear.kernels.products import Packed


def packed_matmul(
    x: Tensor, packed: Tensor, fmt: Format, width: int, dtype: torch.dtype, groups: Groups, backward: bool
) -> Tensor:
    """`x @ W.T`, or `x @ W` if `backward`. The experts' matrices are stacked along the rows of `packed`."""
    work, height = compute_dtype(x.device, x.dtype), len(packed) // groups.experts
    if (gpu := ops.gpu_backend(x, packed, groups.offsets)) is not None:
        if not fmt.is_dense:
            out = gpu.experts_matmul(x.to(work), packed, fmt, width, groups, backward)
        elif (dense := dense_view(packed, fmt, fmt.scale_dtype)) is not None:
            stack = dense.view(groups.experts, height, width)
            out = matmul(x.to(work), stack.mT if backward else stack, groups)
        else:
            out = None
        if out is not None:
            return out.to(x.dtype)
    if (backend := ops.fusing_backend(x)) is not None and packed.is_cpu and packed.numel():
        return backend.multiply(
            [(x, Packed(packed, fmt, width, dtype, not backward), 1.0)], x.dtype, groups=groups
        )
    return by_expert(
        x, lambda e: packed[e * height : (e + 1) * height], height, fmt, width, dtype, groups, backward
    )


def by_expert(
    x: Tensor,
    packed_of: Callable[[int], Tensor],
    height: int,
    fmt: Format,
    width: int,
    dtype: torch.dtype,
    groups: Groups,
    backward: bool,
) -> Tensor:
    """`packed_matmul`, one expert at a time. `packed_of` is asked only for experts that have rows."""
    product, work = ops.matmul_backward if backward else ops.matmul, compute_dtype(x.device, x.dtype)
    out = x.new_zeros(len(x), width if backward else height)
    for expert, rows in groups.spans():
        out[rows] = product(x[rows].to(work), packed_of(expert), fmt, width, dtype)
    return out


def matmul(
    x: Tensor, stack: Tensor, groups: Groups, scale: float = 1.0, addend: Tensor | None = None
) -> Tensor:
    """`addend + scale * x @ M.T`, for dense matrices `stack` `[experts, out, in]` of any float dtype."""
    if (checks := ops.gpu_checks(x, stack, groups.offsets, addend)) is not None:
        from optlinear.kernels import gpu_grouped

        if (out := gpu_grouped.matmul(checks, x, stack, groups, scale, addend)) is not None:
            return out
    if (backend := ops.fusing_backend(x, stack, addend)) is not None:
        return backend.multiply([(x, stack.mT, scale)], x.dtype, addend, groups)
    out = x.new_zeros(len(x), stack.shape[1]) if addend is None else addend.to(x.dtype, copy=True)
    for expert, rows in groups.spans():
        out[rows].addmm_(x[rows], stack[expert].to(x.dtype).T, alpha=scale)
    return out


def outer_sums(left: Tensor, right: Tensor, groups: Groups, scale: float = 1.0) -> Tensor:
    """`scale * left.T @ right` over each expert's rows, as fp32 `[experts, left's width, right's width]`."""
    if (checks := ops.gpu_checks(left, right, groups.offsets)) is not None:
        from optlinear.kernels import gpu_grouped

        if (out := gpu_grouped.outer_sums(checks, left, right, groups, scale)) is not None:
            return out
    if (backend := ops.fusing_backend(left, right)) is not None:
        # The kernels read the transposed side slowly, so that is to be the narrower one.
        flips = left.shape[1] > right.shape[1]
        term = (right.T, left, scale) if flips else (left.T, right, scale)
        out = backend.multiply([term], torch.float32, groups=groups, splits_depth=True)
        return out.mT if flips else out
    out = left.new_zeros(groups.experts, left.shape[1], right.shape[1], dtype=torch.float32)
    for expert, rows in groups.spans():
        out[expert] = ops.scaled_product(left[rows].T, right[rows], scale, torch.float32)
    return out


def swap_ends(stack: Tensor) -> Tensor:
    """`stack.permute(2, 1, 0)`, contiguous."""
    backend = ops.cpp_backend(stack) if stack.dtype == torch.float32 and stack.is_contiguous() else None
    if backend is None:
        return stack.permute(2, 1, 0).contiguous()
    backend.run("ol_swap_ends", *stack.shape, stack, out := stack.new_empty(stack.shape[::-1]))
    return out
