"""Launching the grouped kernels. Each product returns None if its kernel has failed its self-check."""

from functools import partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from optlinear.formats import Format, dense_format, reference
from optlinear.kernels import triton_grouped
from optlinear.kernels.groups import Groups
from optlinear.kernels.hardware import Gpu, gpu_of
from optlinear.kernels.self_checks import SelfChecks, as_checked, is_near, repeated_rows, sample, shortened
from optlinear.kernels.triton_launch import Launch, aligned, layout, tile

# The rows of a check's first experts. It has one more row, which belongs to none.
_CHECK_COUNTS = (3, 0, 18)


class Product(NamedTuple):
    """The parameters of one compiled variant of the grouped matmul. An expert has `height` stored rows.

    Attributes:
        interleaved: The matrix is dense, and its memory is `[height, width, experts]`, as PEFT stores B.
    """

    format: Format
    height: int
    width: int
    backward: bool
    dtype: torch.dtype
    addend: torch.dtype | None
    slots: int
    tokens: int
    has_tensor_cores: bool
    interleaved: bool = False

    @classmethod
    def of(
        cls,
        x: Tensor,
        fmt: Format,
        matrix: Tensor,
        width: int,
        groups: Groups,
        backward: bool,
        addend: Tensor | None,
        gpu: Gpu,
    ) -> "Product":
        height, slots = len(matrix) // groups.experts, triton.next_power_of_2(groups.experts + 1)
        has_tensor_cores = gpu.has_bf16 and x.dtype != torch.float32
        tokens = 64 if has_tensor_cores and len(x) > 16 * groups.experts else 16
        added = None if addend is None else addend.dtype
        return cls(fmt, height, width, backward, x.dtype, added, slots, tokens, has_tensor_cores)

    def launch(
        self, x: Tensor, matrix: Tensor, groups: Groups, scale: float, addend: Tensor | None
    ) -> Launch:
        """`matrix` is all the experts' rows, as packed bytes or as floats."""
        outputs, depth = (self.width, self.height) if self.backward else (self.height, self.width)
        widest, deepest, stages = self._limits()
        across, deep = _side(outputs, widest), _side(depth, deepest)
        arguments: dict[str, Any] = dict.fromkeys(triton_grouped.grouped_kernel.arg_names)
        if self.format.is_dense:
            arguments["stack"] = matrix
        else:
            arguments |= layout(matrix, self.format, self.width)
            arguments |= tile(self.format, self.width, 0, across if self.backward else deep)
        arguments |= {
            "x": x,
            "addend": addend,
            "out": x.new_empty(len(x), outputs),
            "offsets": groups.offsets,
        }
        arguments |= {"m": len(x), "experts": groups.experts, "outputs": outputs, "depth": depth}
        arguments |= {"scale": float(scale), "BACKWARD": self.backward, "SLOTS": self.slots}
        arguments |= {
            "INTERLEAVED": self.interleaved,
            "TOKENS": self.tokens,
            "OUTPUTS": across,
            "DEPTH": deep,
        }
        # Each expert's last tile may be nearly empty, and so may that of the rows which have none.
        tiles = min(len(x), len(x) // self.tokens + groups.experts + 1)
        programs = tiles * triton.cdiv(outputs, across)
        return Launch(triton_grouped.grouped_kernel, programs, arguments, fuse=True, stages=stages)

    def _limits(self) -> tuple[int, int, int]:
        """A tile's most outputs and depth, and its stages. Larger ones spill, or overfill shared memory."""
        if not self.has_tensor_cores:
            return 32, 16, 1
        if not self.format.is_dense:
            return 32, 32, 1
        return 128, 128 // self.format.scale_dtype.itemsize, 3


def outer_launch(left: Tensor, right: Tensor, groups: Groups, scale: float, gpu: Gpu) -> Launch:
    height, width = left.shape[1], right.shape[1]
    most = 64 if gpu.has_bf16 and left.dtype != torch.float32 else 32
    rows, columns = _side(height, most), _side(width, most)
    out = left.new_empty(groups.experts, height, width, dtype=torch.float32)
    arguments = {"left": left, "right": right, "out": out, "offsets": groups.offsets, "scale": float(scale)}
    arguments |= {"height": height, "width": width, "TOKENS": 32, "ROWS": rows, "COLUMNS": columns}
    programs = groups.experts * triton.cdiv(height, rows) * triton.cdiv(width, columns)
    return Launch(triton_grouped.outer_kernel, programs, arguments, fuse=True)


def packed_matmul(
    checks: SelfChecks,
    x: Tensor,
    matrix: Tensor,
    fmt: Format,
    width: int,
    groups: Groups,
    backward: bool,
    scale: float = 1.0,
    addend: Tensor | None = None,
    interleaved: bool = False,
) -> Tensor | None:
    product = Product.of(x, fmt, matrix, width, groups, backward, addend, checks.gpu)
    product = product._replace(interleaved=interleaved)
    small = product._replace(
        format=as_checked(fmt, width),
        height=shortened(product.height),
        width=shortened(width) if fmt.is_dense else width,
    )
    if not checks.passes("grouped matmul", partial(_check_product, checks.device), small):
        return None
    addend = None if addend is None else aligned(addend)
    return _result(product.launch(aligned(x), aligned(matrix), groups, scale, addend), checks.device)


def matmul(
    checks: SelfChecks, x: Tensor, stack: Tensor, groups: Groups, scale: float, addend: Tensor | None
) -> Tensor | None:
    backward = not stack.is_contiguous() and stack.mT.is_contiguous()
    stack = stack.mT if backward else stack
    interleaved = not stack.is_contiguous() and stack.permute(1, 2, 0).is_contiguous()
    matrix = (stack.permute(1, 2, 0) if interleaved else stack.contiguous()).view(-1, stack.shape[2])
    fmt = dense_format(matrix.dtype)
    return packed_matmul(
        checks, x, matrix, fmt, matrix.shape[1], groups, backward, scale, addend, interleaved
    )


def outer_sums(
    checks: SelfChecks, left: Tensor, right: Tensor, groups: Groups, scale: float
) -> Tensor | None:
    case = shortened(left.shape[1]), shortened(right.shape[1]), left.dtype, right.dtype
    if not checks.passes("grouped outer product", partial(_check_outer, checks.device), *case):
        return None
    return _result(outer_launch(aligned(left), aligned(right), groups, scale, checks.gpu), checks.device)


def _side(length: int, most: int) -> int:
    """A side of a tile. `tl.dot` takes none below 16."""
    return max(16, min(most, triton.next_power_of_2(length)))


def _result(launch: Launch, device: torch.device) -> Tensor:
    launch.run(device)
    return launch.arguments["out"]


def _check_product(device: torch.device, product: Product) -> bool:
    counts, fmt = _CHECK_COUNTS[: product.slots - 1], product.format
    if fmt.is_dense:
        matrix = weights = sample(len(counts) * product.height, product.width, dtype=fmt.scale_dtype)
    else:
        matrix = repeated_rows(len(counts) * product.height, fmt, product.width)
        weights = reference.decode(matrix, fmt, product.width, torch.float32)
    stack = weights.double().view(len(counts), product.height, product.width)
    if product.interleaved:
        matrix = matrix.view_as(stack).permute(1, 2, 0).contiguous()
    stack = stack if product.backward else stack.mT
    x = sample(sum(counts) + 1, stack.shape[1], dtype=product.dtype)
    addend = None if product.addend is None else sample(len(x), stack.shape[2], dtype=product.addend)
    expected = stack.new_zeros(len(x), stack.shape[2]) if addend is None else addend.double()
    groups = Groups.of_counts(counts, device)
    for expert, rows in groups.spans():
        expected[rows] += 0.5 * x[rows].double() @ stack[expert]
    launch = product.launch(
        x.to(device), matrix.to(device), groups, 0.5, None if addend is None else addend.to(device)
    )
    return is_near(_result(launch, device), expected, product.dtype)


def _check_outer(
    device: torch.device, height: int, width: int, dtype: torch.dtype, other: torch.dtype
) -> bool:
    left, right = sample(41, height, dtype=dtype), sample(41, width, dtype=other)
    groups, expected = Groups.of_counts((0, 40), device), 0.5 * left[:40].double().T @ right[:40].double()
    out = _result(outer_launch(left.to(device), right.to(device), groups, 0.5, gpu_of(device)), device)
    return is_near(out, torch.stack([torch.zeros_like(expected), expected]), dtype)
