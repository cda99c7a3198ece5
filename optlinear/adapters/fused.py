"""Parts of an autograd node that computes the base's product and a low-rank term together."""

import torch
from torch import Tensor

from optlinear.kernels.cpu import CpuBackend
from optlinear.kernels.ops import PLAIN, is_traced
from optlinear.kernels.parts.choice import has_kernels, parts_for
from optlinear.kernels.parts.reference import Parts
from optlinear.kernels.parts.specs import Mask
from optlinear.weight.frozen import FrozenWeight
from optlinear.weight.matmul import native_product
from optlinear.weight.tiles import current_tile


def _new_seed() -> int:
    # From torch's own generator, because that is the one that checkpointing replays.
    return int(torch.randint(2**62, (), device="cpu"))


def new_mask(owner: object, probability: float, tokens: int) -> Mask:
    """For one call of the adapter `owner`. The tiles of a call get their rows of one mask."""
    tile = current_tile()
    seed = None if tile is None or tile.size != tokens else tile.seed(owner, "mask", _new_seed)
    if tile is None or seed is None:
        return Mask(_new_seed(), probability)
    return Mask(seed, probability, tile.start)


def dropout_mask(owner: object, x: Tensor, probability: float, training: bool) -> Tensor | None:
    """A mask of the inputs that dropout keeps. The caller scales by `1 / (1 - probability)`."""
    if not training or probability == 0:
        return None
    if not _may_use_seed(x):
        return torch.rand(x.shape, device=x.device).ge(probability).reshape(-1, x.shape[-1])
    width = x.shape[-1]
    tokens = x.numel() // width
    parts = Parts() if is_traced() else parts_for(x.device)
    return parts.kept(new_mask(owner, probability, tokens), tokens, width, x.device)


def _may_use_seed(x: Tensor) -> bool:
    """Whether the mask can be the one that a fused layer would get. A graph would keep its seed for good."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(x) not in PLAIN or not x.numel():
        return False
    return has_kernels(x.device) and not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def add_product(
    base: FrozenWeight | None,
    x: Tensor,
    wide: Tensor,
    bias: Tensor | None,
    exact: bool,
    a: Tensor,
    b: Tensor,
    scale: float = 1.0,
) -> Tensor:
    """`base(x) + scale * a @ b`, accumulated in place and rounded once."""
    y = (a * scale) @ b if base is None else base.product(x, wide, bias, exact).addmm_(a, b, alpha=scale)
    return y.to(x.dtype)


def input_gradient(
    base: FrozenWeight | None,
    grad: Tensor | None,
    grad_hidden: Tensor,
    down: Tensor,
    mask: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """The gradient of `x`, in `dtype`, through the base and through `hidden = (x * mask) @ down.T`."""
    if base is not None and grad is not None and mask is None:
        return base.input_gradient(grad, dtype).addmm_(grad_hidden, down).to(dtype)
    own = grad_hidden @ down
    if mask is not None:
        own.mul_(mask)
    return (own if base is None or grad is None else own.add_(base.input_gradient(grad, dtype))).to(dtype)


def native_input_gradient(
    backend: CpuBackend,
    base: FrozenWeight | None,
    grad: Tensor,
    grad_hidden: Tensor,
    down: Tensor,
    mask: Tensor | None,
) -> Tensor:
    """`input_gradient` by the C++ kernels."""
    if mask is None:
        return native_product(backend, grad, base, [(grad_hidden, down, 1.0)], backward=True)
    own = backend.multiply([(grad_hidden, down, 1.0)], torch.float32).mul_(mask)
    return own.to(grad.dtype) if base is None else native_product(backend, grad, base, [], own, backward=True)
