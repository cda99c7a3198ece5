"""The C++ parts for a few tokens, with all but their input settled beforehand.

In `generate` on a small model, Python takes as long as the arithmetic. A step allocates its outputs in their
final shape, and makes its calls. It holds addresses, so it is good only while none of its tensors moves.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from optlinear.kernels.cpu import CpuBackend
from optlinear.kernels.parts.cpu_stack import MOST_LAYERS, CpuStack
from optlinear.kernels.parts.specs import Step


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def norm_step(
    backend: CpuBackend, norm: bytes, like: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Step:
    width = like.shape[-1]
    call = backend.bind("ol_norm", norm, like.numel() // width)
    weight_address, bias_address = _address(weight), _address(bias)

    def step(x: Tensor) -> Sequence[Tensor]:
        out = torch.empty_like(x)
        call(x.data_ptr(), width, weight_address, bias_address, out.data_ptr())
        return (out,)

    return step


def stack_step(backend: CpuBackend, stack: CpuStack, like: Tensor) -> Step:
    call = backend.bind("ol_project", stack.description, like.numel() // like.shape[-1])
    shapes = [(*like.shape[:-1], layer.weight.rows) for layer in stack.layers]
    absent = [0] * (MOST_LAYERS - len(shapes))

    def step(x: Tensor) -> Sequence[Tensor]:
        outs = list(map(x.new_empty, shapes))
        call(x.data_ptr(), 0, False, *map(Tensor.data_ptr, outs), *absent)
        return outs

    return step


class MlpStep:
    """Two stacks with a gate between them. What passes from one to the next has memory of its own.

    Args:
        between: The first stack's outputs, then the gates, the ups and the gate's output.
    """

    def __init__(
        self,
        backend: CpuBackend,
        first: CpuStack,
        gate: bytes,
        last: CpuStack,
        like: Tensor,
        between: Sequence[Tensor | None],
    ) -> None:
        m = like.numel() // like.shape[-1]
        self._between, self._shape = between, (*like.shape[:-1], last.layers[0].weight.rows)
        *outs, gates, ups, active = map(_address, between)
        self._outs = (*outs, *[0] * (MOST_LAYERS - len(outs)))
        self._first = backend.bind("ol_project", first.description, m)
        self._gate = backend.bind("ol_gate", gate, m, gates, ups, 0, 0, 0, active)
        self._last = backend.bind("ol_project", last.description, m, active, 0, False)

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        out = x.new_empty(self._shape)
        self._first(x.data_ptr(), 0, False, *self._outs)
        self._gate()
        self._last(out.data_ptr(), 0, 0)
        return (out,)


def rotation_step(
    backend: CpuBackend, rotation: bytes, likes: Sequence[Tensor], heads_first: bool, dtype: torch.dtype
) -> Step:
    """`likes` are `[batch, tokens, heads, width]`. The step takes the tensors, and then `cos` and `sin`."""
    call, layouts = backend.bind("ol_rotate", rotation), []
    for like in likes:
        out = torch.empty(like.shape, device="meta")
        out = out.transpose(1, 2) if heads_first else out
        layouts.append((out.shape, out.stride(), (like.shape[2], *like.stride()[:3])))

    def step(*given: Tensor) -> Sequence[Tensor]:
        cos, sin, outs = given[-2].data_ptr(), given[-1].data_ptr(), []
        for x, (shape, strides, heads) in zip(given, layouts, strict=False):
            out = x.new_empty_strided(shape, strides, dtype=dtype)
            call(cos, sin, x.data_ptr(), *heads, out.data_ptr())
            outs.append(out)
        return outs

    return step
