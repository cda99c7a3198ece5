"""The parts in plain torch. The other forms subclass these, and replace what they can do faster.

Arguments arrive checked: not empty, on one device, of a float dtype, and with neighbouring columns next to
each other in memory. Rows may lie further apart. Autograd and autocast are off. Each result is worked out in
fp32 and rounded once.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from optlinear.kernels.parts.specs import GateKind, Gating, Mask, Norm, Pairing, Rotation, StackLayer, Step
from optlinear.kernels.parts.stack import Stack

_LOW_BITS = 0xFFFFFFFF
# 2^32 over the golden ratio, which spreads neighbouring columns over all the bits.
_COLUMN_STEP = 0x9E3779B9


class Parts:
    """The kernels for one kind of device."""

    def norm(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, spec: Norm) -> Tensor:
        """For `x` `[m, width]`. The result is contiguous, and has the dtype of `x`."""
        y, _ = _normalized(x, spec)
        if weight is not None:
            y = y * (weight.float() + spec.offset)
        return (y if bias is None else y + bias).to(x.dtype).contiguous()

    def norm_backward(self, x: Tensor, weight: Tensor | None, grad: Tensor, spec: Norm) -> Tensor:
        """The gradient of `x`."""
        unit, factor = _normalized(x, spec)
        weighted = grad.float() if weight is None else grad * (weight.float() + spec.offset)
        across = weighted - unit * (weighted * unit).mean(1, keepdim=True)
        if spec.centers:
            across = across - weighted.mean(1, keepdim=True)
        return (across * factor).to(x.dtype).contiguous()

    def rotate(
        self,
        tensors: Sequence[Tensor],
        cos: Tensor,
        sin: Tensor,
        spec: Rotation,
        dtype: torch.dtype,
        backward: bool,
    ) -> list[Tensor]:
        """Rotate one or two tensors `[batch, tokens, heads, width]`, or with `backward` their gradients.

        They have one dtype and differ only in their heads and strides. `cos` and `sin` are contiguous, of
        one dtype, and `[batch or 1, tokens, columns]`. The results are contiguous, and have `dtype`.
        """
        cos1, cos2 = _pair(cos.float()[:, :, None], spec.angles, spec.pairs)
        sin1, sin2 = _pair(sin.float()[:, :, None], spec.angles, spec.pairs)
        reads, writes = spec.reads, spec.writes
        if backward:
            reads, writes, sin1, sin2 = writes, reads, -sin2, -sin1
        results = []
        for x in tensors:
            out = x.to(dtype, copy=True, memory_format=torch.contiguous_format)
            a, b = _pair(x.float(), reads, spec.pairs)
            first, second = _pair(out, writes, spec.pairs)
            first.copy_(a * cos1 - b * sin1)
            second.copy_(b * cos2 + a * sin2)
            results.append(out)
        return results

    def gate(self, gates: Tensor, ups: Tensor | None, spec: GateKind) -> Tensor:
        """For `gates` and `ups` `[m, width]`, of one dtype. The result is contiguous."""
        return gated(gates.float(), None if ups is None else ups.float(), spec).to(gates.dtype).contiguous()

    def gate_backward(
        self,
        gates: Tensor,
        ups: Tensor | None,
        grad: Tensor,
        spec: GateKind,
        outs: tuple[Tensor, Tensor | None, Tensor | None],
    ) -> None:
        """Fill `outs` with the gradients of `gates` and `ups`, and with what `gate` gives.

        All have one dtype. The last may be None, or be `grad` itself.
        """
        with torch.enable_grad():
            inputs = [given.detach().float().requires_grad_() for given in (gates, ups) if given is not None]
            active = gated(inputs[0], None if ups is None else inputs[1], spec)
        grads = torch.autograd.grad(active, inputs, grad.float())
        for out, result in zip(outs, (grads[0], grads[-1], active.detach()), strict=True):
            if out is not None:
                out.copy_(result)

    def kept(self, mask: Mask, m: int, width: int, device: torch.device) -> Tensor:
        """The mask as bool `[m, width]`. Every form gives the same."""
        tokens = torch.arange(m, device=device)[:, None] + mask.first_token
        keys = _mixed(_mixed(tokens + mask.seed & _LOW_BITS) ^ mask.seed >> 32)
        columns = torch.arange(width, device=device) * _COLUMN_STEP & _LOW_BITS
        return _mixed(keys ^ columns) >> 8 >= mask.threshold

    def stack(self, layers: Sequence[StackLayer], x: Tensor) -> Stack:
        """These layers, for inputs with the shape and dtype of `x`. Equal arguments get the same form."""
        return Stack(layers, self.kept)

    # A form may have a quicker way to repeat a call in `generate`. `x` has any leading sizes.

    def norm_step(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, spec: Norm) -> Step | None:
        return None

    def stack_step(self, x: Tensor, layers: Sequence[StackLayer]) -> Step | None:
        return None

    def mlp_step(
        self, x: Tensor, first: Sequence[StackLayer], gating: Gating, last: StackLayer
    ) -> Step | None:
        return None

    def rotation_step(
        self, tensors: Sequence[Tensor], cos: Tensor, spec: Rotation, dtype: torch.dtype, heads_first: bool
    ) -> Step | None:
        """For tensors as `rotate` takes them. With `heads_first` the step's have their heads first."""
        return None


def gated(gates: Tensor, ups: Tensor | None, spec: GateKind) -> Tensor:
    """The gate's formula, in the dtype of its inputs."""
    gates = gates.clamp(max=spec.limit)
    if spec.activation == "silu":
        active = gates * torch.sigmoid(spec.slope * gates)
    elif spec.activation in ("gelu", "gelu_tanh"):
        active = F.gelu(gates, approximate="none" if spec.activation == "gelu" else "tanh")
    else:
        active = gates.relu() if spec.activation == "relu" else gates.relu().square()
    return active if ups is None else active * (ups.clamp(-spec.limit, spec.limit) + spec.shift)


def _normalized(x: Tensor, spec: Norm) -> tuple[Tensor, Tensor]:
    """`x` at unit size, and what it was multiplied by."""
    x = x.float()
    if spec.centers:
        x = x - x.mean(1, keepdim=True)
    factor = (x.square().mean(1, keepdim=True) + spec.epsilon).rsqrt()
    return x * factor, factor


def _pair(x: Tensor, pairing: Pairing, pairs: int) -> tuple[Tensor, Tensor]:
    """Views of the first and the second column of each pair."""
    step, gap = pairing
    return x[..., : pairs * step : step], x[..., gap : gap + pairs * step : step]


def _mixed(bits: Tensor) -> Tensor:
    """Chris Wellons's public-domain hash `lowbias32`, on the low 32 bits of int64 values."""
    bits = (bits ^ bits >> 16) * 0x7FEB352D & _LOW_BITS
    bits = (bits ^ bits >> 15) * 0x846CA68B & _LOW_BITS
    return bits ^ bits >> 16
