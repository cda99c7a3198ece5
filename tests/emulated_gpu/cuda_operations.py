"""The operations that only CUDA has, or has in more dtypes."""

import warnings

import torch

from tests.emulated_gpu.launches import launch

_library = torch.library.Library("aten", "IMPL")


def _into(out, name, compute, *inputs):
    with torch.accelerator.device_index(out.device.index):
        launch(name, lambda target, *given: target.copy_(compute(*given)), (out, *inputs), [out])
    return out


def _addmm(total, a, b, out_dtype, *, beta=1, alpha=1, out=None):
    """A product of 16-bit matrices that is accumulated and returned in fp32."""
    if (
        a.dtype != b.dtype
        or out_dtype not in (a.dtype, torch.float32)
        or total.dtype not in (a.dtype, out_dtype)
    ):
        raise RuntimeError(f"addmm cannot add {a.dtype} @ {b.dtype} to {total.dtype} and give {out_dtype}.")
    out = a.new_empty(len(a), b.shape[1], dtype=out_dtype) if out is None else out

    def compute(*matrices):
        return torch.addmm(*(matrix.float() for matrix in matrices), beta=beta, alpha=alpha)

    return _into(out, "addmm", compute, total, a, b)


def _mm(a, b, out_dtype, *, out=None):
    return _addmm(a.new_empty(()), a, b, out_dtype, beta=0, out=out)


def _softmax(name):
    """CUDA's can take fp16 and give fp32."""
    operation = getattr(torch.ops.aten, name)
    backward = getattr(torch.ops.aten, f"{name}_backward_data")

    def run(x, dim, half_to_float):
        out = x.new_empty(x.shape, dtype=torch.float32 if half_to_float else x.dtype)
        return _into(out, name, lambda x: operation(x.to(out.dtype), dim, False), x)

    def run_backward(grad, y, dim, dtype):
        out = grad.new_empty(grad.shape, dtype=dtype)
        return _into(out, f"{name}_backward", lambda grad, y: backward(grad, y, dim, grad.dtype), grad, y)

    return {name: run, f"{name}_backward_data": run_backward}


def install(_):
    products = {"addmm.dtype": _addmm, "addmm.dtype_out": _addmm, "mm.dtype": _mm, "mm.dtype_out": _mm}
    with warnings.catch_warnings(action="ignore"):
        for name, function in (products | _softmax("_softmax") | _softmax("_log_softmax")).items():
            _library.impl(name, function, "CUDA")
