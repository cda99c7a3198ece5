"""Differentiable products with a frozen weight. Backward gathers and decodes again; nothing is saved."""

from typing import Any

import torch
from torch import Tensor

from optlinear import kernels
from optlinear.kernels.cpu import CpuBackend
from optlinear.kernels.groups import Groups
from optlinear.kernels.products import Packed, Term
from optlinear.weight import scratch
from optlinear.weight.derivatives import apply_node, plain_backward, refuse_tracing, refuse_transforms
from optlinear.weight.frozen import FrozenWeight
from optlinear.weight.postponing import complete
from optlinear.weight.sliced import SlicedWeight

_FEW_ROWS = 2

Matrix = FrozenWeight | SlicedWeight


def widen(x: Tensor, slot: int | None = None) -> Tensor:
    """`x` in the dtype in which this device multiplies fastest; with a `slot`, perhaps in scratch memory."""
    # For a row or two, casting the adapter's weights would take most of a CPU's time, so stay in fp32.
    few = x.is_cpu and x.numel() <= _FEW_ROWS * x.shape[-1]
    dtype = torch.float32 if few else kernels.compute_dtype(x.device, x.dtype)
    if dtype == x.dtype:
        return x
    reused = None if slot is None or few else scratch.borrow(slot, x, x.shape[1])
    return x.to(dtype) if reused is None else reused.copy_(x)


def native_backend(
    x: Tensor, weight: FrozenWeight | None, exact: bool, *others: Tensor | None
) -> CpuBackend | None:
    """The C++ kernels, if `native_product` is the fastest way to multiply `x`, which then needs no widening.

    With `exact`, an unquantized weight is left to torch, whose result is the plain model's bit for bit.
    """
    if x.dtype != torch.bfloat16 or not x.is_cpu:
        return None
    if weight is not None and (
        weight.dtype != x.dtype or not weight.rows or (exact and weight.format.is_dense)
    ):
        return None
    return kernels.fusing_backend(x, *others) if weight is None or weight.resident.is_cpu else None


def native_product(
    backend: CpuBackend,
    x: Tensor,
    weight: FrozenWeight | None,
    terms: list[Term],
    addend: Tensor | None = None,
    backward: bool = False,
) -> Tensor:
    """`x @ W.T`, or `x @ W` if `backward`, plus `terms` and `addend`, in one call and rounded once."""
    if weight is None:
        return backend.multiply(terms, x.dtype, addend)
    layout = weight.format, weight.width, weight.dtype, not backward
    return weight.use(
        lambda packed: backend.multiply([(x, Packed(packed, *layout), 1.0), *terms], x.dtype, addend)
    )


def run(function: Any, x: Tensor, *args: Any) -> Any:
    """Apply an autograd function to `x` as a matrix, under autocast's dtype but outside autocast.

    `function.compute(x, *args)` is its forward with nothing saved, which is cheaper to call.
    """
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        x = x.to(torch.get_autocast_dtype(device))
        with torch.autocast(device, enabled=False):
            return run(function, x, *args)
    if not torch.compiler.is_compiling() and type(x) is Tensor and torch._C._is_torch_function_mode_enabled():
        # A mode, such as attention's, would add a Python call to each of the small operations inside.
        with torch._C.DisableTorchFunction():
            return run(function, x, *args)
    x = x.reshape(-1, x.shape[-1])
    if not torch.is_grad_enabled():
        refuse_transforms(x, *args)
        return function.compute(x, *args)
    outputs = apply_node(function, x, *args)
    if not torch.compiler.is_compiling():
        complete(outputs)
    return outputs


def bias_gradient(grad: Tensor, needed: bool) -> Tensor | None:
    return grad.sum(0, dtype=kernels.compute_dtype(grad.device, grad.dtype)) if needed else None


class _Linear(torch.autograd.Function):
    @staticmethod
    def compute(x: Tensor, weight: Matrix, bias: Tensor | None, exact: bool) -> Tensor:
        if isinstance(weight, FrozenWeight) and (backend := native_backend(x, weight, exact, bias)):
            return native_product(backend, x, weight, [], bias)
        return weight.product(x, widen(x, scratch.INPUT), bias, exact).to(x.dtype)

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Matrix, bias: Tensor | None, exact: bool) -> Tensor:
        ctx.weight = weight
        return _Linear.compute(x, weight, bias, exact)

    @staticmethod
    @plain_backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, (need_x, _, need_bias, _) = ctx.weight, ctx.needs_input_grad
        if isinstance(weight, FrozenWeight) and (backend := native_backend(grad, weight, False)):
            grad_x = native_product(backend, grad, weight, [], backward=True) if need_x else None
            return grad_x, None, bias_gradient(grad, need_bias), None
        wide = widen(grad, scratch.INPUT)
        grad_x = weight.input_gradient(wide, grad.dtype).to(grad.dtype) if need_x else None
        return grad_x, None, bias_gradient(wide, need_bias), None


def check_input(x: Tensor, weight: Matrix) -> None:
    if x.dim() == 0 or x.shape[-1] != weight.width or not x.is_floating_point():
        raise RuntimeError(
            f"{weight.name} takes floating-point inputs of width {weight.width}, but got {x.dtype} of "
            f"shape {tuple(x.shape)}."
        )
    if not weight.is_whole:
        refuse_tracing("the fetching of a sharded or offloaded weight")


def linear(x: Tensor, weight: Matrix, bias: Tensor | None = None, exact: bool = True) -> Tensor:
    """`x @ weight.T + bias`."""
    check_input(x, weight)
    return run(_Linear, x, weight, bias, exact).view(*x.shape[:-1], weight.rows)


class _GroupedLinear(torch.autograd.Function):
    # Sharded experts are all fetched whatever the routing, so ranks that route differently stay in step.

    @staticmethod
    def compute(x: Tensor, weight: FrozenWeight, groups: Groups) -> Tensor:
        return weight.grouped_product(x, groups, backward=False)

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: FrozenWeight, groups: Groups) -> Tensor:
        ctx.weight, ctx.groups = weight, groups
        return _GroupedLinear.compute(x, weight, groups)

    @staticmethod
    @plain_backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.weight.grouped_product(grad, ctx.groups, backward=True), None, None


def grouped_linear(x: Tensor, weight: FrozenWeight, groups: Groups) -> Tensor:
    """Each expert's matrix times its own rows of `x`. Idle experts are not decoded."""
    check_input(x, weight)
    refuse_tracing("which experts get which tokens")
    return run(_GroupedLinear, x, weight, groups)
