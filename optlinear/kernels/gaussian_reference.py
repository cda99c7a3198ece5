"""The steps of `gaussian.py` in plain torch."""

from typing import NamedTuple

import torch
from torch import Tensor

# A standard deviation of e^8 = 2981 leaves room for the noise's tails below fp16's 65504.
MAX_LOGVAR = 16.0


class Draw(NamedTuple):
    """`z` and `scaled_up` have the dtype of `hidden`, or with the C++ kernels that of `up`.

    Attributes:
        kl_parts: Their sum is the mean KL to N(0, 1).
        gains: A copy.
    """

    z: Tensor
    kl_parts: Tensor
    gains: Tensor
    scaled_up: Tensor | None


class DrawGradients(NamedTuple):
    """The gradients of `draw`. That of `hidden` is for its value before dropout's rescaling."""

    hidden: Tensor
    gains: Tensor
    row_gains: Tensor | None


def _posterior(hidden: Tensor, gains: Tensor) -> tuple[Tensor, Tensor]:
    mu, logvar = (hidden.float() * gains).chunk(2, dim=-1)
    return mu, logvar.clamp(max=MAX_LOGVAR)


def draw(hidden: Tensor, gains: Tensor, eps: Tensor | None, up: Tensor | None, row_gains: Tensor) -> Draw:
    mu, logvar = _posterior(hidden, gains)
    kl = logvar.expm1().sub_(logvar).addcmul_(mu, mu).mean() / 2
    z = (mu if eps is None else torch.addcmul(mu, eps, (logvar / 2).exp_())).to(hidden.dtype)
    return Draw(z, kl, gains.clone(), None if up is None else (up * row_gains[:, None]).to(hidden.dtype))


def gradients(
    hidden: Tensor,
    gains: Tensor,
    eps: Tensor | None,
    up: Tensor,
    grad_z: Tensor | None,
    grad_kl: Tensor | None,
    grad_up: Tensor | None,
    kept: float,
) -> DrawGradients:
    mu, logvar = _posterior(hidden, gains)
    grad_both = torch.zeros_like(hidden, dtype=torch.float32)
    grad_mu, grad_logvar = grad_both[:, : mu.shape[1]], grad_both[:, mu.shape[1] :]
    if grad_z is not None:
        grad_mu += grad_z
        if eps is not None:
            grad_logvar.addcmul_(grad_mu, (logvar / 2).exp_().mul_(eps), value=0.5)
    if grad_kl is not None:
        each = grad_kl / max(1, mu.numel())
        grad_mu += each * mu
        grad_logvar += each * logvar.expm1() / 2
    grad_logvar *= logvar < MAX_LOGVAR
    grad_rows = None if grad_up is None else (grad_up.float() * up).sum(1)
    return DrawGradients(
        (grad_both * (gains / kept)).to(hidden.dtype), (grad_both * hidden).sum(0), grad_rows
    )
