"""The elementwise steps of a probabilistic adapter. On a GPU they are one launch in each direction.

    mu, logvar = split(gains * hidden)
    z = mu + eps * exp(logvar / 2)
    term = z @ (up * row_gains[:, None]).T

`hidden` is `[tokens, 2r]`, `eps` fp32 `[tokens, r]` or None, and `up` `[out, r]`.
"""

import torch
from torch import Tensor

from optlinear.kernels import cpu_gaussian, gaussian_reference, ops
from optlinear.kernels.gaussian_reference import Draw, DrawGradients


def draw(hidden: Tensor, gains: Tensor, eps: Tensor | None, up: Tensor | None, row_gains: Tensor) -> Draw:
    """Sample `z` and compute the KL. If `up` is None, the caller applies `row_gains` itself."""
    if (checks := ops.gpu_checks(hidden, gains, eps, up, row_gains)) is not None:
        from optlinear.kernels import gpu_gaussian

        if (result := gpu_gaussian.draw(checks, hidden, gains, eps, up, row_gains)) is not None:
            return result
    if up is not None and (backend := cpu_gaussian.backend_for(up, hidden, gains, eps, row_gains)):
        return cpu_gaussian.draw(backend, hidden, gains, eps, up, row_gains)
    return gaussian_reference.draw(hidden, gains, eps, up, row_gains)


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
    """The gradients of `draw`.

    `grad_kl` is the gradient of the mean KL, and `grad_up` that of the scaled `up`. `kept` is the share of
    the input that dropout kept.
    """
    given = hidden, gains, eps, up, grad_z, grad_kl, grad_up
    if (checks := ops.gpu_checks(*given)) is not None:
        from optlinear.kernels import gpu_gaussian

        if (result := gpu_gaussian.gradients(checks, given, kept)) is not None:
            return result
    if grad_z is not None and (backend := cpu_gaussian.backend_for(up, hidden, gains, eps, grad_z, grad_up)):
        return cpu_gaussian.gradients(backend, hidden, gains, eps, up, grad_z, grad_kl, grad_up, kept)
    return gaussian_reference.gradients(*given, kept)


def scaled_rows(up: Tensor, row_gains: Tensor) -> Tensor:
    """Each row of `up` times its gain, in the dtype of `up`."""
    if backend := cpu_gaussian.backend_for(up, row_gains):
        return cpu_gaussian.scaled_rows(backend, up, row_gains)
    return torch.mul(up, row_gains[:, None], out=torch.empty_like(up))
