"""The elementwise steps of a probabilistic adapter. On a GPU they are one launch in each direction.

    mu, logvar = split(gains * hidden)
    z = mu + eps * exp(logvar / 2)
    term = z @ (up * row_gains[:, None]).T

`hidden` is `[tokens, 2r]`, `eps` fp32 `[tokens, r]` or None, and `up` `[out, r]`.
"""

from torch import Tensor

from optlinear.kernels import gaussian_reference, ops
from optlinear.kernels.gaussian_reference import Draw, DrawGradients


def draw(hidden: Tensor, gains: Tensor, eps: Tensor | None, up: Tensor | None, row_gains: Tensor) -> Draw:
    """Without `up`, the caller applies `row_gains` itself."""
    if (checks := ops.gpu_checks(hidden, gains, eps, up, row_gains)) is not None:
        from optlinear.kernels import gpu_gaussian

        if (result := gpu_gaussian.draw(checks, hidden, gains, eps, up, row_gains)) is not None:
            return result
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
    """`grad_kl` is that of the mean KL, and `grad_up` that of the scaled `up`. Dropout kept `kept` of `x`."""
    given = hidden, gains, eps, up, grad_z, grad_kl, grad_up
    if (checks := ops.gpu_checks(*given)) is not None:
        from optlinear.kernels import gpu_gaussian

        if (result := gpu_gaussian.gradients(checks, given, kept)) is not None:
            return result
    return gaussian_reference.gradients(*given, kept)
