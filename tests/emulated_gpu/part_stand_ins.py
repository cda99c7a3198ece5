"""Stand-ins for the kernels of a block's fused parts. Each takes its kernel's arguments, as host tensors."""

import math

import torch

from optlinear.kernels.parts.reference import Parts
from optlinear.kernels.parts.specs import GateKind, Mask, Norm, Pairing, Rotation

_REFERENCE = Parts()


def _norm(backend, fmt, x, weight, bias, out, EPSILON, OFFSET, CENTERS, **_):
    out.copy_(_REFERENCE.norm(x, weight, bias, Norm(EPSILON, OFFSET, CENTERS)))


def _norm_backward(backend, fmt, x, weight, grad, out, EPSILON, OFFSET, CENTERS, **_):
    out.copy_(_REFERENCE.norm_backward(x, weight, grad, Norm(EPSILON, OFFSET, CENTERS)))


def _rotation(backend, fmt, q, k, q_out, k_out, cos, sin, PAIRS, BACKWARD, **given):
    reads, writes, angles = (
        Pairing(given[f"{name}_STEP"], given[f"{name}_GAP"]) for name in ("READ", "WRITE", "ANGLE")
    )
    spec = Rotation(PAIRS, writes, reads, angles) if BACKWARD else Rotation(PAIRS, reads, writes, angles)
    results = _REFERENCE.rotate((q, k), cos, sin, spec, q_out.dtype, BACKWARD)
    q_out.copy_(results[0])
    k_out.copy_(results[1])


def _gate(backend, fmt, gates, ups, grad, grad_gates, grad_ups, out, ACTIVATION, SLOPE, LIMIT, SHIFT, **_):
    spec = GateKind(ACTIVATION, SLOPE, math.inf if LIMIT is None else LIMIT, SHIFT)
    if grad is None:
        out.copy_(_REFERENCE.gate(gates, ups, spec))
    else:
        _REFERENCE.gate_backward(gates, ups, grad, spec, (grad_gates, grad_ups, out))


def _kept(like, seed, threshold, **_):
    return _REFERENCE.kept(Mask(seed, threshold / 2**24), *like.shape, like.device)


def _mask(backend, fmt, out, **given):
    out.copy_(_kept(out, **given))


def _masked_hidden(backend, fmt, x, a, hidden, **given):
    hidden.copy_((x.float() * _kept(x, **given)) @ a.to(x.dtype).float().T)


def _masked_a_gradient(backend, fmt, x, a, hidden, **given):
    a.copy_(hidden.float().T @ (x.float() * _kept(x, **given)))


def _masked_x_gradient(backend, fmt, out, x, a, hidden, **given):
    out.copy_(x + (hidden.float() @ a.float()) * _kept(x, **given))


def _panel(backend, fmt, packed, second, third, rows, runs, out, all_a, all_b, **given):
    if packed is not None:
        backend.decode(torch.cat((packed, second, third))[:rows], fmt, 32 * runs, out)
    if all_a is not None:
        slots = [slot for slot in range(3) if given[f"rank_{slot}"]]
        all_a.copy_(torch.cat([given[f"a_{slot}"] for slot in slots]))
        all_b.copy_(torch.block_diag(*(given[f"b_{slot}"] for slot in slots)))


# Each stand-in, and the arguments that the kernel writes.
STAND_INS = {
    "norm_kernel": (_norm, ("out",)),
    "norm_backward_kernel": (_norm_backward, ("out",)),
    "rotation_kernel": (_rotation, ("q_out", "k_out")),
    "gate_kernel": (_gate, ("grad_gates", "grad_ups", "out")),
    "mask_kernel": (_mask, ("out",)),
    "masked_hidden_kernel": (_masked_hidden, ("hidden",)),
    "masked_a_gradient_kernel": (_masked_a_gradient, ("a",)),
    "masked_x_gradient_kernel": (_masked_x_gradient, ("out",)),
    "panel_kernel": (_panel, ("out", "all_a", "all_b")),
}
