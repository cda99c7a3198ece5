"""Triton kernels on the device. They run in Triton's interpreter, over the same memory."""

import itertools
import threading

import numpy
import torch

from tests.emulated_gpu.launches import launch, on_host
from tests.kernels.interpreting import patch_once_for_each_launch

# The interpreter takes seconds for optlinear's kernels that encode and decode, so the C++ kernels stand in.
# A test can turn this off.
uses_stand_ins = True


def interpret(interpreter):
    from triton.language import core
    from triton.language.extra import libdevice

    patch_once_for_each_launch(interpreter)
    # The interpreter keeps its state in globals, and backward has a thread for each device.
    stock, turn = interpreter.InterpretedFunction.run, threading.Lock()
    # TRL's loss needs this, and the interpreter has none of CUDA's math library.
    libdevice.expm1 = lambda x: core.tensor(
        interpreter.interpreter_builder.unary_op(x.handle, numpy.expm1), x.type
    )

    def run(kernel, *args, **kwargs):
        named = {name: value for name, value in kwargs.items() if torch.is_tensor(value)}
        if not any(torch.is_tensor(value) and value.is_cuda for value in (*args, *named.values())):
            return stock(kernel, *args, **kwargs)

        def compute(*given):
            with turn:
                stock(
                    kernel, *given[: len(args)], **kwargs | dict(zip(named, given[len(args) :], strict=True))
                )

        return launch(f"triton {kernel.fn.__name__}", compute, (*args, *named.values()))

    interpreter.InterpretedFunction.run = run


def _scales_kernel(backend, fmt, source, packed, non_finite, **_):
    if not backend.encode(source, fmt, packed):
        non_finite.fill_(1)


def _done_with_the_scales(backend, fmt, **_):
    """The stand-in for the scales writes the whole row."""


def _decoded(backend, fmt, packed, width, dtype):
    weights = packed.new_empty(len(packed), width, dtype=dtype)
    backend.decode(packed, fmt, width, weights)
    return weights


def _decode_kernel(backend, fmt, packed, width, out, skipped, **given):
    out.copy_(_decoded(backend, fmt, packed, width, out.dtype)[:, skipped : skipped + out.shape[1]])
    for name in ("first", "second") if given["first"] is not None else ():
        given[f"{name}_out"].copy_(given[name])


def _matmul_kernel(backend, fmt, x, packed, width, out, **_):
    out.copy_(backend.matmul(x.float(), packed, fmt, width, torch.float32))


def _decode_runs_kernel(backend, fmt, runs, skipped, **given):
    _decode_kernel(backend, fmt, width=32 * runs, skipped=32 * skipped, **given)


def _one_row_kernel(backend, fmt, x, packed, runs, **given):
    product = backend.matmul(x.float(), packed, fmt, 32 * runs, torch.float32)
    _finish_kernel(backend, fmt, product[None], **given)


def _rows_kernel(backend, fmt, x, packed, runs, share, parts, **_):
    weights = _decoded(backend, fmt, packed, 32 * runs, x.dtype)
    pieces = (matrix.float().split(32 * share, dim=1) for matrix in (x, weights))
    for part, inputs, columns in zip(parts, *pieces, strict=True):
        part.copy_(inputs @ columns.T)


def _down_kernel(backend, fmt, x, a, hidden, **_):
    hidden.copy_(x.float() @ a.float().T)


def _finish_kernel(backend, fmt, parts, hidden, b, bias, scale, out, **_):
    total = torch.zeros(out.shape) if parts is None else parts.float().sum(0)
    if b is not None:
        total += scale * hidden @ b.float().T
    out.copy_(total if bias is None else total + bias)


def _rows_by_expert(offsets):
    return enumerate(itertools.starmap(slice, itertools.pairwise(offsets.tolist())))


def _grouped_kernel(backend, fmt, x, packed, stack, addend, out, offsets, experts, scale, **given):
    shape = [given["outputs"], given["depth"]][:: -1 if given["BACKWARD"] else 1]
    if packed is not None:
        stack = _decoded(backend, fmt, packed, shape[1], x.dtype)
    stack = stack.view(*shape, experts).movedim(2, 0) if given["INTERLEAVED"] else stack.view(experts, *shape)
    stack = (stack if given["BACKWARD"] else stack.mT).to(x.dtype).float()
    total = torch.zeros(out.shape) if addend is None else addend.to(torch.float32, copy=True)
    for expert, rows in _rows_by_expert(offsets):
        total[rows] += scale * (x[rows].float() @ stack[expert])
    out.copy_(total)


def _outer_kernel(backend, fmt, left, right, out, offsets, scale, **_):
    for expert, rows in _rows_by_expert(offsets):
        out[expert] = scale * (left[rows].float().T @ right[rows].to(left.dtype).float())


# Each stand-in, and the arguments that the kernel writes.
STAND_INS = {
    "scales_kernel": (_scales_kernel, ("packed", "non_finite")),
    "factors_kernel": (_done_with_the_scales, ("packed",)),
    "codes_kernel": (_done_with_the_scales, ("packed",)),
    "decode_kernel": (_decode_kernel, ("out", "first_out", "second_out")),
    "matmul_kernel": (_matmul_kernel, ("out",)),
    "decode_runs_kernel": (_decode_runs_kernel, ("out", "first_out", "second_out")),
    "one_row_kernel": (_one_row_kernel, ("out",)),
    "rows_kernel": (_rows_kernel, ("parts",)),
    "down_kernel": (_down_kernel, ("hidden",)),
    "finish_kernel": (_finish_kernel, ("out",)),
    "grouped_kernel": (_grouped_kernel, ("out",)),
    "outer_kernel": (_outer_kernel, ("out",)),
}


def _format_of(arguments):
    from optlinear.formats import ColumnOrders, Format

    if arguments.get("CODING") is None:
        return arguments.get("format")
    orders = on_host(arguments["orders"])
    return Format.from_spec(
        arguments["CODING"].spec, None if orders is None else ColumnOrders(orders.clone())
    )


def shorten(triton_launch):
    stock = triton_launch.Launch.run

    def run(own, device):
        from optlinear.kernels.dispatch import backend_for
        from tests.emulated_gpu import part_stand_ins

        stand_ins = STAND_INS | part_stand_ins.STAND_INS
        name, arguments = own.kernel.fn.__name__, {key: own.arguments[key] for key in own.kernel.arg_names}
        if name not in stand_ins or not uses_stand_ins or device.type != "cuda":
            return stock(own, device)
        stand_in, written = stand_ins[name]

        def compute(*given):
            named = dict(zip(arguments, given, strict=True))
            with torch.autocast("cpu", enabled=False):
                stand_in(backend_for(torch.device("cpu")), _format_of(own.arguments), **named)

        with torch.accelerator.device_index(device.index):
            return launch(f"triton {name}", compute, arguments.values(), [arguments[key] for key in written])

    triton_launch.Launch.run = run
