"""The arithmetic of `add_weighted_adapter` for one matrix. Pruning and the choice of signs are PEFT's own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from optlinear.basics.checks import check_int, check_number
from optlinear.config import MAX_RANK
from optlinear.errors import ConfigError

# These prune their inputs: A and B apart, or with "_svd" their product.
_PRUNING = ("ties", "dare_ties", "dare_linear", "magnitude_prune")
KINDS = ("svd", "linear", "cat", *_PRUNING, *(f"{kind}_svd" for kind in _PRUNING))
_SIGN_METHODS = ("total", "frequency")


class MatrixPair(NamedTuple):
    """The term `b [out, r] @ a [r, in]`."""

    a: Tensor
    b: Tensor


def side_by_side(terms: Sequence[MatrixPair]) -> MatrixPair:
    """The sum of the terms, whose ranks add up."""
    return MatrixPair(torch.cat([term.a for term in terms]), torch.cat([term.b for term in terms], dim=1))


@dataclass(frozen=True)
class Combination:
    """The options of `add_weighted_adapter`, which mean what they do in PEFT."""

    kind: str
    svd_rank: int | None = None
    svd_clamp: float | None = None
    svd_full_matrices: bool = True
    svd_driver: str | None = None
    density: float | None = None
    majority_sign_method: str = "total"

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ConfigError(f"combination_type={self.kind!r}, but it must be one of {KINDS}.")
        if self.majority_sign_method not in _SIGN_METHODS:
            raise ConfigError(
                f"majority_sign_method={self.majority_sign_method!r}, but it must be one of {_SIGN_METHODS}."
            )
        if self.svd_rank is not None:
            check_int("svd_rank", self.svd_rank, 1, MAX_RANK)
        if self.svd_clamp is not None:
            check_number("svd_clamp", self.svd_clamp, 0, 1)

    @property
    def is_svd(self) -> bool:
        return self.kind.endswith("svd")

    @property
    def needs_equal_ranks(self) -> bool:
        return self.kind != "cat" and not self.is_svd

    @property
    def is_random(self) -> bool:
        return self.kind.startswith("dare")

    def check_density(self) -> None:
        if self.kind.removesuffix("_svd") not in _PRUNING:
            return
        if self.density is None or self.density == 0:
            raise ConfigError(
                f"combination_type={self.kind!r} needs a density: the share of values to keep, such as 0.5."
            )
        check_number("density", self.density, 0, 1)

    def of(
        self, terms: Sequence[MatrixPair], scales: Sequence[float], weights: Sequence[float], rank: int
    ) -> MatrixPair:
        """Combine the terms, each of which is multiplied by its scale. `rank` is what an SVD keeps."""
        gains = [scale * weight for scale, weight in zip(scales, weights, strict=True)]
        if self.needs_equal_ranks:
            roots = [math.sqrt(abs(gain)) for gain in gains]
            signed = list(map(math.copysign, roots, gains))
            return MatrixPair(self._sum([t.a for t in terms], signed), self._sum([t.b for t in terms], roots))
        joined = side_by_side([MatrixPair(t.a * gain, t.b) for t, gain in zip(terms, gains, strict=True)])
        if self.kind == "cat":
            return joined
        if self.kind == "svd" and self.svd_clamp is None and rank <= len(joined.a):
            return self._shortened(joined, rank)
        # The scales count in the choice of signs, and the weights do not.
        products = [term.b @ (term.a * scale) for term, scale in zip(terms, scales, strict=True)]
        return self._factored(self._sum(products, weights), rank)

    def _sum(self, tensors: list[Tensor], weights: Sequence[float]) -> Tensor:
        from peft.utils import merge_utils

        name, device = self.kind.removesuffix("_svd"), tensors[0].device
        if self.is_random:
            # So that ranks with any devices draw the same masks.
            tensors = [tensor.cpu() for tensor in tensors]
        factors = tensors[0].new_tensor(weights)
        if name not in _PRUNING:
            return merge_utils.task_arithmetic(tensors, factors)
        signs = {"majority_sign_method": self.majority_sign_method} if name.endswith("ties") else {}
        return getattr(merge_utils, name)(tensors, factors, self.density, **signs).to(device)

    def _shortened(self, term: MatrixPair, rank: int) -> MatrixPair:
        """The truncated SVD of a term, without the memory and the time that its whole product would take."""
        (left, left_rest), (right, right_rest) = torch.linalg.qr(term.b), torch.linalg.qr(term.a.T)
        core = self._factored(left_rest @ right_rest.T, rank)
        return MatrixPair(core.a @ right.T, left @ core.b)

    def _factored(self, matrix: Tensor, rank: int) -> MatrixPair:
        # The further vectors of a full SVD are dropped. It can only change signs, which a clamp would see.
        is_full = self.svd_full_matrices and self.svd_clamp is not None
        u, sizes, a = torch.linalg.svd(matrix, full_matrices=is_full, driver=self.svd_driver)
        kept = min(rank, len(sizes))
        a, b = a[:kept], u[:, :kept] * sizes[:kept]
        if self.svd_clamp is not None:
            limit = torch.cat([a.flatten(), b.flatten()]).quantile(self.svd_clamp)
            a, b = a.clamp(-limit, limit), b.clamp(-limit, limit)
        return MatrixPair(a, b)
