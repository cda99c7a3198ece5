"""The operations on one matrix: their argument checks, and their registration with `torch.library`.

An eager call goes straight to its backend, because the dispatcher costs more than a one-row matmul
of a small layer. Tracing goes through the custom ops, which call the same functions.
"""

from functools import lru_cache

import torch
from torch import Tensor
from torch.compiler import is_compiling

from optlinear.errors import ConfigError, NonFiniteError, UnsupportedError
from optlinear.formats import FLOAT_DTYPES, Format, reference
from optlinear.formats.packing import check_packed
from optlinear.interop.transforms import may_be_transformed
from optlinear.kernels.backend import GPU_FEW_ROWS, Backend, Copies, LoRAFactors
from optlinear.kernels.cpu import CpuBackend
from optlinear.kernels.dispatch import backend_for
from optlinear.kernels.hardware import compute_dtype
from optlinear.kernels.self_checks import SelfChecks

# A subclass, such as a fake tensor, may have no memory behind its pointer.
PLAIN = (Tensor, torch.nn.Parameter)
_REFERENCE = Backend()


def encode(rows: Tensor, fmt: Format, out: Tensor | None = None, non_finite: Tensor | None = None) -> Tensor:
    """Packs `rows` `[n, width]` into uint8 `[n, fmt.row_bytes(width)]`.

    Args:
        non_finite: One int32 on the device of `rows`, to set to 1 in place of raising `NonFiniteError`. The
            host then does not wait for a GPU.

    Raises:
        NonFiniteError: A weight is NaN or infinite, or overflows a dense format. `out` is then undefined.
    """
    if is_traced() or type(rows) not in PLAIN:
        return _deliver(torch.ops.optlinear.encode(rows.detach(), fmt.key), out)
    return _encode(rows, fmt, out, non_finite)


def decode(packed: Tensor, fmt: Format, width: int, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """The `[rows, width]` weights of `packed`, in `out` or in new memory."""
    if is_traced() or type(packed) not in PLAIN:
        return _deliver(torch.ops.optlinear.decode(packed, fmt.key, width, dtype), out)
    return _decode(packed, fmt, width, dtype, out)


def matmul(
    x: Tensor, packed: Tensor, fmt: Format, width: int, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    """`x @ W.T` in the dtype of `x` `[m, width]`, where `W` is `packed` decoded to `dtype`.

    Neither autograd nor autocast sees this product.
    """
    if is_traced() or type(x) not in PLAIN or type(packed) not in PLAIN:
        return _deliver(torch.ops.optlinear.matmul(x.detach(), packed, fmt.key, width, dtype), out)
    return _matmul(x, packed, fmt, width, dtype, out)


def matmul_backward(
    g: Tensor, packed: Tensor, fmt: Format, width: int, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    """`g @ W` in the dtype of `g` `[m, rows]`: the gradient of `matmul` with respect to `x`."""
    if is_traced() or type(g) not in PLAIN or type(packed) not in PLAIN:
        return _deliver(torch.ops.optlinear.matmul_backward(g.detach(), packed, fmt.key, width, dtype), out)
    return _matmul_backward(g, packed, fmt, width, dtype, out)


def matmul_and_cast(
    x: Tensor, packed: Tensor, fmt: Format, width: int, dtype: torch.dtype, first: Tensor, second: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`matmul`, and two tensors in the dtype of `x`. On a GPU the casts need no launch of their own."""
    backend = gpu_backend(x, packed, first, second)
    if backend is None or first.dtype != second.dtype or first.dtype == x.dtype:
        return matmul(x, packed, fmt, width, dtype), first.to(x.dtype), second.to(x.dtype)
    _check_weight(packed, fmt, width, dtype)
    _check_input(x, width, packed)
    copies: Copies = [(_plain(source), x.new_empty(source.shape)) for source in (first, second)]
    return backend.matmul_and_copy(_plain(x), packed, fmt, width, dtype, copies), copies[0][1], copies[1][1]


def has_few_rows(x: Tensor) -> bool:
    """Whether `adapted_matmul` and `add_lora` are the fastest way to apply LoRA to `x`."""
    is_narrow = x.is_cuda and x.dtype.itemsize == 2 and compute_dtype(x.device, x.dtype) == x.dtype
    return is_narrow and 0 < x.shape[0] <= GPU_FEW_ROWS


def adapted_matmul(
    x: Tensor,
    packed: Tensor,
    fmt: Format,
    width: int,
    dtype: torch.dtype,
    lora: LoRAFactors,
    bias: Tensor | None = None,
) -> Tensor:
    """`matmul` plus LoRA's term and `bias`. For a few rows, a GPU reads A and B with no cast."""
    if is_traced() or any(type(t) not in PLAIN for t in (x, packed, lora.a, lora.b)):
        a, b, bias = lora.a.detach(), lora.b.detach(), None if bias is None else bias.detach()
        return torch.ops.optlinear.adapted_matmul(
            x.detach(), packed, fmt.key, width, dtype, a, b, lora.scale, bias
        )
    return _adapted_matmul(x, packed, fmt, width, dtype, lora, bias)


def add_lora(y: Tensor | None, x: Tensor, lora: LoRAFactors) -> Tensor:
    """`y`, if it is given, plus LoRA's term for `x`, in new memory and in the dtype of `x`."""
    _check_lora(x, lora.b.shape[0] if y is None else y.shape[1], lora, None)
    return (gpu_backend(x, y, lora.a, lora.b) or _REFERENCE).add_lora(y, x, lora)


def scaled_product(a: Tensor, b: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """`scale * a @ b` as `dtype`, for two dense matrices. On a GPU it is one launch."""
    return (gpu_backend(a, b) or _REFERENCE).scaled_product(a, b, scale, dtype)


def cpp_backend(first: Tensor, *others: Tensor | None) -> CpuBackend | None:
    """The C++ backend, if it may take these tensors' addresses: all are floats with values, on the CPU."""
    if not first.is_cpu or is_traced():
        return None
    for tensor in (first, *others):
        if tensor is not None and not (
            type(tensor) in PLAIN and tensor.is_cpu and tensor.dtype in FLOAT_DTYPES and tensor.numel()
        ):
            return None
    backend = backend_for(first.device)
    return backend if isinstance(backend, CpuBackend) else None


def fusing_backend(first: Tensor, *others: Tensor | None) -> CpuBackend | None:
    """`cpp_backend`, on a CPU where its `multiply` is the fastest way to multiply bf16."""
    backend = cpp_backend(first, *others)
    return backend if backend is not None and backend.fuses else None


def gpu_checks(first: Tensor, *others: Tensor | None) -> SelfChecks | None:
    """The self-checks of these tensors' device, if Triton kernels can run on them."""
    backend = gpu_backend(first, *others)
    return None if backend is None else backend.checks


def gpu_backend(first: Tensor, *others: Tensor | None) -> Backend | None:
    """The Triton backend, if it may take these tensors' addresses: all have values, on one GPU."""
    if not first.is_cuda or is_traced():
        return None
    for tensor in (first, *others):
        if tensor is not None and not (
            type(tensor) in PLAIN and tensor.numel() and tensor.device == first.device
        ):
            return None
    backend = backend_for(first.device)
    return None if backend.checks is None else backend


def is_traced() -> bool:
    """Whether something is recording operations. It could not see a write through a raw pointer."""
    return is_compiling() or torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def _encode(rows: Tensor, fmt: Format, out: Tensor | None, non_finite: Tensor | None = None) -> Tensor:
    if rows.dim() != 2 or not rows.is_floating_point():
        raise ConfigError(f"rows is {rows.dtype} {list(rows.shape)}, but must be a floating-point matrix.")
    if not fmt.is_encodable:
        raise ConfigError(
            f"Weights cannot be quantized to {fmt.spec}, which only holds what a checkpoint had. To change "
            "them, load the unquantized checkpoint."
        )
    out = _output(out, rows, fmt.row_bytes(rows.shape[1]), torch.uint8)
    if _has_data(rows):
        rows = _plain(rows if rows.dtype in FLOAT_DTYPES else rows.float())
        backend = backend_for(rows.device)
        if non_finite is not None:
            _check_flag(non_finite, rows)
            backend.encode_and_flag(rows, fmt, out, non_finite)
        elif not backend.encode(rows, fmt, out):
            cause = f", or a value too large for {fmt.scale_dtype}" if fmt.is_dense else ""
            raise NonFiniteError(
                f"The weight holds NaN or infinity{cause}, but every value must be finite. "
                "Check the checkpoint that it came from, and the dtype that it is loaded in."
            )
    elif _has_data(out):
        # Rows of width 0 still have their tail bytes.
        out.copy_(reference.encode(rows, fmt))
    return out


def _decode(packed: Tensor, fmt: Format, width: int, dtype: torch.dtype, out: Tensor | None) -> Tensor:
    _check_weight(packed, fmt, width, dtype)
    out = _output(out, packed, width, dtype)
    if _has_data(packed):
        backend_for(packed.device).decode(packed, fmt, width, out)
    return out


def _matmul(
    x: Tensor, packed: Tensor, fmt: Format, width: int, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    _check_weight(packed, fmt, width, dtype)
    _check_input(x, width, packed)
    if not (_has_data(x) and packed.numel()):
        return _output(out, x, packed.shape[0], x.dtype).zero_()
    out = None if out is None else _output(out, x, packed.shape[0], x.dtype)
    return _deliver(backend_for(x.device).matmul(_plain(x), packed, fmt, width, dtype, out), out)


def _adapted_matmul(
    x: Tensor,
    packed: Tensor,
    fmt: Format,
    width: int,
    dtype: torch.dtype,
    lora: LoRAFactors,
    bias: Tensor | None,
) -> Tensor:
    _check_weight(packed, fmt, width, dtype)
    _check_input(x, width, packed)
    _check_lora(x, packed.shape[0], lora, bias)
    if _has_data(x) and packed.numel() and lora.a.numel() and (bias is None or type(bias) in PLAIN):
        return backend_for(x.device).adapted_matmul(_plain(x), packed, fmt, width, dtype, lora, bias)
    y = _matmul(x, packed, fmt, width, dtype)
    return _REFERENCE.add_lora(y if bias is None else y.add_(bias), x, lora)


def _matmul_backward(
    g: Tensor, packed: Tensor, fmt: Format, width: int, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    _check_weight(packed, fmt, width, dtype)
    _check_input(g, packed.shape[0], packed)
    if not (_has_data(g) and packed.numel()):
        return _output(out, g, width, g.dtype).zero_()
    out = None if out is None else _output(out, g, width, g.dtype)
    return _deliver(backend_for(g.device).matmul_backward(_plain(g), packed, fmt, width, dtype, out), out)


def _has_data(tensor: Tensor) -> bool:
    return not tensor.is_meta and tensor.numel() > 0


def _plain(tensor: Tensor) -> Tensor:
    """A tensor whose memory, read in order, is its values."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    return tensor.resolve_neg() if tensor.is_neg() else tensor.contiguous()


def _check_weight(packed: Tensor, fmt: Format, width: int, dtype: torch.dtype) -> None:
    check_packed(packed, fmt, width)
    if not packed.is_contiguous():
        raise ConfigError(f"The packed matrix has strides {packed.stride()}. Call .contiguous() on it first.")
    if dtype not in FLOAT_DTYPES:
        raise ConfigError(f"Weights cannot be decoded to {dtype}. Use one of {FLOAT_DTYPES}.")


def _check_input(x: Tensor, columns: int, packed: Tensor) -> None:
    if x.dim() != 2 or x.shape[1] != columns or x.dtype not in FLOAT_DTYPES:
        raise ConfigError(
            f"The input is {x.dtype} {list(x.shape)}, but this weight needs [m, {columns}] "
            f"in one of {FLOAT_DTYPES}."
        )
    if x.device != packed.device:
        raise ConfigError(
            f"The input is on {x.device}, but the weight is on {packed.device}. Move one of them."
        )


def _check_lora(x: Tensor, rows: int, lora: LoRAFactors, bias: Tensor | None) -> None:
    rank, device = lora.a.shape[0], x.device
    for name, tensor, shape in (
        ("A", lora.a, (rank, x.shape[1])),
        ("B", lora.b, (rows, rank)),
        ("bias", bias, (rows,)),
    ):
        if tensor is not None and (tensor.shape != shape or tensor.device != device):
            raise ConfigError(
                f"{name} is {list(tensor.shape)} on {tensor.device}, but this product needs {list(shape)} on "
                f"{device}."
            )


def _check_flag(flag: Tensor, rows: Tensor) -> None:
    if (flag.dtype, flag.numel(), flag.device) != (torch.int32, 1, rows.device):
        raise ConfigError(
            f"non_finite is {flag.dtype} {list(flag.shape)} on {flag.device}, but must be one torch.int32 on "
            f"{rows.device}."
        )


def _output(out: Tensor | None, source: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    shape = [source.shape[0], columns]
    if out is None:
        return source.new_empty(shape, dtype=dtype)
    fits = list(out.shape) == shape and out.dtype == dtype and out.device == source.device
    if not (fits and out.is_contiguous() and (type(out) in PLAIN or type(out) is type(source))):
        raise ConfigError(
            f"out is {out.dtype} {list(out.shape)} on {out.device} with strides {out.stride()}, "
            f"but must be a plain, contiguous {dtype} {shape} on {source.device}."
        )
    return out


def _deliver(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None or out is result:
        return result
    return _output(out, result, result.shape[1], result.dtype).copy_(result)


_cached_format = lru_cache(maxsize=256)(Format.from_spec)


def _from_spec(spec: str) -> Format:
    """`spec` is a format's `key`. One with column orders is not cached, which would keep them alive."""
    return Format.from_key(spec) if "#" in spec else _cached_format(spec)


def _refuse_tangents(name: str) -> None:
    """torch refuses the backward of a custom op that has no formula, but gives it a tangent of zero."""
    if may_be_transformed():
        raise UnsupportedError(
            f"torch.ops.optlinear.{name} has no derivative, so it cannot run under forward-mode "
            "differentiation or torch.func. Multiply by the result of optlinear.kernels.decode instead."
        )


@torch.library.custom_op("optlinear::encode", mutates_args=())
def _encode_op(rows: Tensor, spec: str) -> Tensor:
    return _encode(rows, _from_spec(spec), None)


@torch.library.custom_op("optlinear::decode", mutates_args=())
def _decode_op(packed: Tensor, spec: str, width: int, dtype: torch.dtype) -> Tensor:
    return _decode(packed, _from_spec(spec), width, dtype, None)


@torch.library.custom_op("optlinear::matmul", mutates_args=())
def _matmul_op(x: Tensor, packed: Tensor, spec: str, width: int, dtype: torch.dtype) -> Tensor:
    _refuse_tangents("matmul")
    return _matmul(x, packed, _from_spec(spec), width, dtype)


@torch.library.custom_op("optlinear::matmul_backward", mutates_args=())
def _matmul_backward_op(g: Tensor, packed: Tensor, spec: str, width: int, dtype: torch.dtype) -> Tensor:
    _refuse_tangents("matmul_backward")
    return _matmul_backward(g, packed, _from_spec(spec), width, dtype)


@torch.library.custom_op("optlinear::adapted_matmul", mutates_args=())
def _adapted_matmul_op(
    x: Tensor,
    packed: Tensor,
    spec: str,
    width: int,
    dtype: torch.dtype,
    a: Tensor,
    b: Tensor,
    scale: float,
    bias: Tensor | None,
) -> Tensor:
    _refuse_tangents("adapted_matmul")
    return _adapted_matmul(x, packed, _from_spec(spec), width, dtype, LoRAFactors(a, b, scale), bias)


@_encode_op.register_fake
def _encode_fake(rows: Tensor, spec: str) -> Tensor:
    return rows.new_empty(rows.shape[0], _from_spec(spec).row_bytes(rows.shape[1]), dtype=torch.uint8)


@_decode_op.register_fake
def _decode_fake(packed: Tensor, spec: str, width: int, dtype: torch.dtype) -> Tensor:
    return packed.new_empty(packed.shape[0], width, dtype=dtype)


def _matmul_fake(x: Tensor, packed: Tensor, *others: object) -> Tensor:
    return x.new_empty(x.shape[0], packed.shape[0])


_matmul_op.register_fake(_matmul_fake)
_adapted_matmul_op.register_fake(_matmul_fake)


@_matmul_backward_op.register_fake
def _matmul_backward_fake(g: Tensor, packed: Tensor, spec: str, width: int, dtype: torch.dtype) -> Tensor:
    return g.new_empty(g.shape[0], width)
