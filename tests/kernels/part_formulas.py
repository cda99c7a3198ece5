"""Checks of the fused parts against torch's own functions in float64, whichever process runs them."""

import itertools
import math

import torch
import torch.nn.functional as F

from optlinear.formats import FLOAT_DTYPES, get_format, reference
from optlinear.kernels.parts.reference import Parts
from optlinear.kernels.parts.specs import GateKind, LoRATerm, Mask, Norm, Pairing, Rotation, StackLayer
from tests.kernels.cases import gaussian, rounding
from tests.kernels.fused_cases import BF16, F16, F32, assert_near

CPU = torch.device("cpu")
ACTIVATIONS = {
    GateKind("silu"): F.silu,
    GateKind("gelu"): F.gelu,
    GateKind("gelu_tanh"): lambda x: F.gelu(x, approximate="tanh"),
    GateKind("relu"): F.relu,
    GateKind("relu_squared"): lambda x: F.relu(x) ** 2,
    GateKind("silu", 1.702, 2.0, 1.0): lambda x: x * torch.sigmoid(1.702 * x),
}


def sample(*shape, dtype, seed=0):
    """Some columns of a wider tensor."""
    wider = gaussian(math.prod(shape[:-1]), shape[-1] + 3, dtype, seed)
    return wider.view(*shape[:-1], -1)[..., 3:]


def leaf(x):
    return x.double().requires_grad_()


def tolerance(dtype):
    return max(rounding(dtype), 1e-6)


def check_norm(parts, m, width, dtype, spec, tensors):
    x, grad = sample(m, width, dtype=dtype) + 0.5, sample(m, width, dtype=dtype, seed=1)
    weight, bias = (gaussian(1, width, own, seed)[0] for seed, own in ((2, BF16), (3, F32)))
    weight, bias = weight if tensors > 0 else None, bias if tensors > 1 else None
    exact = leaf(x)
    y = (F.layer_norm if spec.centers else F.rms_norm)(exact, [width], eps=spec.epsilon)
    y = y if weight is None else y * (weight.double() + spec.offset)
    y = y if bias is None else y + bias
    assert_near(parts.norm(x, weight, bias, spec), y, tolerance(dtype))
    (expected,) = torch.autograd.grad(y, exact, grad.double())
    assert_near(parts.norm_backward(x, weight, grad, spec), expected, tolerance(dtype))


def columns(pairing, pairs):
    first = torch.arange(pairs) * pairing.step
    return first, first + pairing.gap


def check_rotation(parts, width, spec, dtype, out_dtype, angle_batches):
    tensors = [sample(2, heads, 3, width, dtype=dtype, seed=heads).transpose(1, 2) for heads in (4, 1)]
    cos, sin = (
        gaussian(angle_batches * 3, 2 * spec.pairs, F32, n).view(angle_batches, 3, -1) for n in (5, 6)
    )
    reads, writes, angles = (columns(pairing, spec.pairs) for pairing in spec[1:])
    results = parts.rotate(tensors, cos, sin, spec, out_dtype, False)
    grads = [sample(*x.shape, dtype=out_dtype, seed=7) for x in tensors]
    returned = parts.rotate(grads, cos, sin, spec, dtype, True)
    for x, result, grad, grad_x in zip(map(leaf, tensors), results, grads, returned, strict=True):
        a, b, y = x[..., reads[0]], x[..., reads[1]], x.clone()
        y[..., writes[0]] = a * cos[:, :, None, angles[0]] - b * sin[:, :, None, angles[0]]
        y[..., writes[1]] = b * cos[:, :, None, angles[1]] + a * sin[:, :, None, angles[1]]
        assert (result.dtype, grad_x.dtype) == (out_dtype, dtype)
        assert_near(result, y, tolerance(out_dtype))
        assert_near(grad_x, torch.autograd.grad(y, x, grad.double())[0], tolerance(dtype))


def check_gate(parts, m, width, dtype, spec, has_ups):
    gates, ups, grad = (3 * sample(m, width, dtype=dtype, seed=seed) for seed in range(3))
    exact = leaf(gates), leaf(ups)
    y = ACTIVATIONS[spec](exact[0].clamp(max=spec.limit))
    y = y * (exact[1].clamp(-spec.limit, spec.limit) + spec.shift) if has_ups else y
    ups = ups if has_ups else None
    assert_near(parts.gate(gates, ups, spec), y, tolerance(dtype))
    outs = [sample(m, width, dtype=dtype) for _ in range(3)]
    parts.gate_backward(gates, ups, grad, spec, (outs[0], outs[1] if has_ups else None, outs[2]))
    for out, expected in zip(outs, torch.autograd.grad(y, exact[: 1 + has_ups], grad.double()), strict=False):
        assert_near(out, expected, tolerance(dtype))
    assert_near(outs[2], y, tolerance(dtype))


def check_extreme_gates(parts):
    gates = torch.tensor([[torch.nan, 1e30, -1e30, 0.0, 100.0, -100.0]])
    for spec in list(ACTIVATIONS)[:4]:
        found = parts.gate(gates, None, spec)
        torch.testing.assert_close(found, gates.relu(), rtol=1e-6, atol=1e-30, equal_nan=True)


class Matrix:
    """A packed weight. One that is not whole can be read only through `use`."""

    def __init__(self, name, rows, width, dtype, is_whole, uses):
        self.format, self.rows, self.width, self.dtype = get_format(name), rows, width, dtype
        self._packed = reference.encode(gaussian(rows, width, seed=rows) / width**0.5, self.format)
        self.is_whole, self.resident, self._uses = is_whole, self._packed[: rows * is_whole], uses
        self.values = reference.decode(self._packed, self.format, width, dtype).double()

    def use(self, compute):
        self._uses.append(self.rows)
        return compute(self._packed)


def check_stack(parts, m, width, dtype, is_whole, probability):
    """Three layers: with a bias and two terms, with nothing, and with one term in bf16."""
    uses = []
    sizes = (("nf4", 70), ("int8", 9), ("nf4", 33))
    weights = [Matrix(name, rows, width, dtype, is_whole, uses) for name, rows in sizes]

    def term(rows, rank, own):
        mask = Mask(2**61 + rank, probability, 5) if probability else None
        return LoRATerm(
            gaussian(rank, width, own, rank) / width**0.5, gaussian(rows, rank, own, 1), 0.25, mask
        )

    layers = [
        StackLayer(weights[0], gaussian(1, 70, F16)[0], (term(70, 16, F32), term(70, 3, F32))),
        StackLayer(weights[1], None, ()),
        StackLayer(weights[2], None, (term(33, 5, BF16),)),
    ]
    x = gaussian(m, width, dtype, 4)
    leaves, expected = [leaf(x)], []
    for weight, bias, terms in layers:
        expected.append(F.linear(leaves[0], weight.values, None if bias is None else bias.double()))
        for a, b, scale, mask in terms:
            kept = 1 if mask is None else Parts().kept(mask, m, width, CPU)
            leaves += leaf(a), leaf(b)
            expected[-1] = expected[-1] + scale * (leaves[0] * kept) @ leaves[-2].T @ leaves[-1].T
    stack, near = parts.stack(layers, x), max(2 * rounding(dtype), 1e-5)
    outputs, hidden = stack.forward(x)
    for own, its in zip(outputs, expected, strict=True):
        assert_near(own, its, near)
    assert all(map(torch.equal, stack.infer(x), outputs))
    assert all(map(torch.equal, stack.outputs(x, stack.hidden(x)), outputs))
    grads = gaussian(m, 112, dtype, 5).split([70, 9, 33], 1)
    exact = torch.autograd.grad(expected, leaves, [grad.double() for grad in grads])
    grad_x, grad_hidden, grad_b = stack.backward(hidden, grads, True)
    assert_near(grad_x, exact[0], near)
    for found, own in ((stack.a_gradients(x, grad_hidden), exact[1::2]), (grad_b, exact[2::2])):
        assert [grad.dtype for grad in found] == [F32, F32, BF16]
        for grad, its in zip(found, own, strict=True):
            assert_near(grad, its, max(near, rounding(grad.dtype)))
    assert is_whole or uses == [70, 9, 33] * 3 + [33, 9, 70]


def check_parts(parts):
    dtypes = itertools.cycle(FLOAT_DTYPES)
    for spec, tensors in ((Norm(0.1), 1), (Norm(1e-6, 1.0), 1), (Norm(0.1), 0), (Norm(0.1, 0.0, True), 2)):
        check_norm(parts, 3, 37 + tensors, next(dtypes), spec, tensors)
    for width, pairs in ((8, 4), (50, 19)):
        halves, neighbours, shared = Pairing(1, pairs), Pairing(2, 1), Pairing(1, 0)
        layouts = [(halves,) * 3, (neighbours,) * 3, (neighbours, halves, shared), (halves, halves, shared)]
        for turn, layout in enumerate(layouts):
            dtype = next(dtypes)
            check_rotation(
                parts, width, Rotation(pairs, *layout), dtype, F32 if turn else dtype, 1 + turn % 2
            )
    for spec, has_ups in itertools.product(ACTIVATIONS, (True, False)):
        check_gate(parts, 3, 37, next(dtypes) if has_ups else F32, spec, has_ups)
    check_extreme_gates(parts)
    mask = Mask(2**62 - 1, 0.3, 2**33)
    assert torch.equal(parts.kept(mask, 5, 37, CPU), Parts().kept(mask, 5, 37, CPU))
    for m, dtype, is_whole, probability in (
        (1, BF16, True, 0),
        (3, F32, False, 0.3),
        (5, F16, True, 0.3),
        (21, BF16, True, 0.3),
        (21, BF16, False, 0),
    ):
        check_stack(parts, m, 291, dtype, is_whole, probability)
