"""Triton kernels on the device. They run in Triton's interpreter, over the same memory."""

import threading

import numpy
import torch

from tests.emulated_gpu.launches import launch

# The interpreter takes seconds for optlinear's kernels that encode and decode, so the C++ kernels stand in.
# A test can turn this off.
uses_stand_ins = True


def interpret(interpreter):
    from triton.language import core
    from triton.language.extra import libdevice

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
    non_finite.fill_(not backend.encode(source, fmt, packed))


def _done_with_the_scales(backend, fmt, **_):
    """The stand-in for the scales writes the whole row."""


def _decode_kernel(backend, fmt, packed, width, out, skipped, **given):
    whole = out.new_empty(len(out), width)
    backend.decode(packed, fmt, width, whole)
    out.copy_(whole[:, skipped : skipped + out.shape[1]])
    for name in ("first", "second") if given["first"] is not None else ():
        given[f"{name}_out"].copy_(given[name])


def _matmul_kernel(backend, fmt, x, packed, width, out, **_):
    out.copy_(backend.matmul(x.float(), packed, fmt, width, torch.float32))


# Each stand-in, and the arguments that the kernel writes.
_STAND_INS = {
    "scales_kernel": (_scales_kernel, ("packed", "non_finite")),
    "factors_kernel": (_done_with_the_scales, ("packed",)),
    "codes_kernel": (_done_with_the_scales, ("packed",)),
    "decode_kernel": (_decode_kernel, ("out", "first_out", "second_out")),
    "matmul_kernel": (_matmul_kernel, ("out",)),
}


def shorten(triton_launch):
    stock = triton_launch.Launch.run

    def run(own, device):
        from optlinear.kernels.dispatch import backend_for

        name, arguments = own.kernel.fn.__name__, {key: own.arguments[key] for key in own.kernel.arg_names}
        if name not in _STAND_INS or not uses_stand_ins or device.type != "cuda":
            return stock(own, device)
        stand_in, written = _STAND_INS[name]

        def compute(*given):
            stand_in(
                backend_for(torch.device("cpu")),
                own.arguments["format"],
                **dict(zip(arguments, given, strict=True)),
            )

        with torch.accelerator.device_index(device.index):
            return launch(f"triton {name}", compute, arguments.values(), [arguments[key] for key in written])

    triton_launch.Launch.run = run
