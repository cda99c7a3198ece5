"""The Triton form of a block's fused parts against the CPU's reference. The `checks` part runs this."""

from typing import NamedTuple

import torch

from optlinear.formats import Format, get_format
from optlinear.kernels.parts.choice import parts_for
from optlinear.kernels.parts.reference import Parts
from optlinear.kernels.parts.specs import GateKind, LoRATerm, Mask, Norm, Pairing, Rotation, StackLayer
from optlinear.kernels.self_checks import repeated_rows

_TOKENS, _RANK, _HEAD_WIDTH = 70, 16, 128


class _Weight(NamedTuple):
    resident: torch.Tensor
    format: Format
    dtype: torch.dtype
    rows: int
    width: int
    is_whole: bool = True

    def use(self, compute):
        return compute(self.resident)


def results_and_expected(dtype, height, width):
    """Each result's name, with the GPU's matrix and the reference's."""
    gpu = torch.device("cuda", torch.cuda.current_device())
    found = _results(parts_for(gpu), gpu, dtype, height, width)
    expected = _results(Parts(), torch.device("cpu"), dtype, height, width)
    return {name: (found[name].to(dtype), expected[name].double()) for name in found}


def _results(parts, device, dtype, height, width):
    generator = torch.Generator().manual_seed(width)

    def random(*shape, dtype=dtype):
        return torch.randn(shape, generator=generator).to(device, dtype)

    x, other, weight = random(_TOKENS, width), random(_TOKENS, width), random(width)
    results = {"norm": parts.norm(x, weight, None, Norm(1e-5))}
    results["norm's gradient"] = parts.norm_backward(x, weight, other, Norm(1e-5))

    halves = Pairing(1, _HEAD_WIDTH // 2)
    rotation = Rotation(_HEAD_WIDTH // 2, halves, halves, halves)
    heads = [matrix.view(1, _TOKENS, -1, _HEAD_WIDTH) for matrix in (x, other)]
    cos, sin = random(2, 1, _TOKENS, _HEAD_WIDTH)
    for name, backward in (("rotation", False), ("rotation's gradient", True)):
        results[name] = torch.cat(parts.rotate(heads, cos, sin, rotation, dtype, backward)).view(-1, width)

    results["gate"] = parts.gate(x, other, GateKind("silu"))
    outs = x.new_empty(3, _TOKENS, width)
    parts.gate_backward(x, other, random(_TOKENS, width), GateKind("silu"), outs.unbind())
    results["gate's gradients"] = outs.view(-1, width)

    fmt = get_format("nf4")
    base = _Weight(repeated_rows(height, fmt, width).to(device), fmt, dtype, height, width)
    # Large enough that a fault in a term shows beside the base's product.
    factors = [(random(_RANK, width).float() / 4, random(height, _RANK).float()) for _ in range(3)]
    grads = [random(_TOKENS, height) / 4 for _ in factors]
    for name, mask in (("stack", None), ("stack with dropout", Mask(2**61 + 1, 0.25))):
        stack = parts.stack([StackLayer(base, None, (LoRATerm(a, b, 0.5, mask),)) for a, b in factors], x)
        outputs, hidden = stack.forward(x)
        gradients = stack.backward(hidden, grads, True)
        results[name] = torch.cat(outputs, 1)
        results[f"{name}: x's gradient"] = gradients.x
        results[f"{name}: A's gradient"] = torch.cat(stack.a_gradients(x, gradients.hidden))
        results[f"{name}: B's gradient"] = torch.cat(gradients.b).T
    return results
