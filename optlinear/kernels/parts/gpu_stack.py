"""A stack on a GPU. cuBLAS multiplies all its layers at once, and Triton the terms that have dropout."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from optlinear.kernels.backend import LoRAFactors
from optlinear.kernels.gpu import TritonBackend
from optlinear.kernels.hardware import compute_dtype
from optlinear.kernels.ops import has_few_rows
from optlinear.kernels.parts.dropout_jobs import MaskedAGradientJob, MaskedHiddenJob, MaskedXGradientJob
from optlinear.kernels.parts.panel_job import SLOTS, Factors
from optlinear.kernels.parts.panels import Panels, columns_of
from optlinear.kernels.parts.specs import LoRATerm, Mask, StackLayer
from optlinear.kernels.parts.stack import MakeMask, Stack, StackGradients

# Beyond this many ranks in all, multiplying by the zeros around the Bs costs more than the launches it saves.
_MOST_JOINED_RANKS = 96
_KEEPS_ALL = Mask(0, 0.0)


class GpuStack(Stack):
    """Each layer has at most one term. `hidden` is laid out as the reference's, which can thus stand in."""

    def __init__(
        self, layers: Sequence[StackLayer], make_mask: MakeMask, backend: TritonBackend, dtype: torch.dtype
    ) -> None:
        super().__init__(layers, make_mask)
        self._backend = backend
        self._panels = Panels(backend, [layer.weight for layer in layers], dtype)
        self._heights = [layer.weight.rows for layer in layers]
        # Attention keeps v for backward. As columns of one matrix with q and k, it would keep those too.
        self._joined = [self._heights[:2], self._heights[2:]] if len(layers) > 2 else [self._heights]
        self._has_dropout = any(term.mask is not None for term in self.terms)

    @staticmethod
    def takes(layers: Sequence[StackLayer], x: Tensor) -> bool:
        """Whether this form can serve. Where `x` must be widened, the reference needs less memory."""
        terms = [term for layer in layers for term in layer.terms]
        if len(terms) > SLOTS or len({term.a.dtype for term in terms}) > 1:
            return False
        return compute_dtype(x.device, x.dtype) == x.dtype and all(len(layer.terms) <= 1 for layer in layers)

    def forward(self, x: Tensor) -> tuple[list[Tensor], Tensor]:
        factors = self._factors(x)
        products = self._base_products(x, factors)
        hidden = self.hidden(x) if factors is None or self._has_dropout else torch.mm(x, factors.a.T)
        return self._finished(products, hidden, factors), hidden

    def infer(self, x: Tensor) -> list[Tensor]:
        if self._has_dropout or not has_few_rows(x):
            return self.forward(x)[0]
        return [layer.weight.use(partial(self._few_rows, x, layer)) for layer in self.layers]

    def hidden(self, x: Tensor) -> Tensor:
        if not self.terms:
            return x.new_empty(x.shape[0], 0)
        if not self._has_dropout:
            a = self.terms[0].a if len(self.terms) == 1 else torch.cat([term.a for term in self.terms])
            return torch.mm(x, a.to(x.dtype).T)
        hidden = x.new_empty(x.shape[0], sum(self.ranks))
        for term, own in self._by_term(hidden):
            if not self._backend.jobs.run(MaskedHiddenJob(x, term.a.contiguous(), own, _mask_of(term))):
                return super().hidden(x)
        return hidden

    def outputs(self, x: Tensor, hidden: Tensor) -> list[Tensor]:
        factors = self._factors(x)
        return self._finished(self._base_products(x, factors), hidden, factors)

    def backward(self, hidden: Tensor, grads: Sequence[Tensor], needs_x: bool) -> StackGradients:
        grad = _side_by_side(grads)
        factors = self._factors(grad)
        grad_x = self._panels.input_gradient(grad, factors) if needs_x else None
        if factors is None:
            return StackGradients(grad_x, hidden, [])

        self._panels.cast(factors)
        grad_hidden = grad.new_empty(hidden.shape)
        for own_grad, target, b, scale in self._b_products([grad], grads, grad_hidden, factors):
            target.addmm_(own_grad, b, beta=0, alpha=scale)
        grad_b = [
            self._backend.scaled_product(own_grad.T, own, term.scale, term.b.dtype)
            for own_grad, (term, own) in zip(self._adapted(grads), self._by_term(hidden), strict=True)
        ]
        if grad_x is not None:
            self._add_terms_gradient(grad_x, grad_hidden, factors)
        return StackGradients(grad_x, grad_hidden, grad_b)

    def a_gradients(self, x: Tensor, grad_hidden: Tensor) -> list[Tensor]:
        if not self.terms:
            return []
        if not self._has_dropout:
            stacked = self._backend.scaled_product(grad_hidden.T, x, 1.0, self.terms[0].a.dtype)
            return [stacked] if len(self.terms) == 1 else list(stacked.split_with_sizes(self.ranks))
        grads = [term.a.new_empty(term.a.shape) for term in self.terms]
        for grad, (term, own) in zip(grads, self._by_term(grad_hidden), strict=True):
            if not self._backend.jobs.run(MaskedAGradientJob(x, grad, own, _mask_of(term))):
                return super().a_gradients(x, grad_hidden)
        return grads

    def _few_rows(self, x: Tensor, layer: StackLayer, packed: Tensor) -> Tensor:
        weight, bias, terms = layer
        layout = weight.format, weight.width, weight.dtype
        if terms:
            lora = LoRAFactors(terms[0].a, terms[0].b, terms[0].scale)
            return self._backend.adapted_matmul(x, packed, *layout, lora, bias)
        y = self._backend.matmul(x, packed, *layout)
        return y if bias is None else y.add_(bias)

    def _factors(self, like: Tensor) -> Factors | None:
        return Factors(self.terms, like) if self.terms else None

    def _base_products(self, x: Tensor, factors: Factors | None) -> list[Tensor]:
        products = [x.new_empty(x.shape[0], sum(heights)) for heights in self._joined]
        self._panels.product(x, products, factors)
        return products

    def _finished(self, products: Sequence[Tensor], hidden: Tensor, factors: Factors | None) -> list[Tensor]:
        """Each layer's columns of the base's `products`, with its bias and its term added."""
        outputs: list[Tensor] = []
        for product, heights in zip(products, self._joined, strict=True):
            outputs += columns_of(product, heights)
        for output, layer in zip(outputs, self.layers, strict=True):
            if layer.bias is not None:
                output.add_(layer.bias)
        if factors is not None:
            for target, own, b, scale in self._b_products(products, outputs, hidden, factors):
                target.addmm_(own, b.T, alpha=scale)
        return outputs

    def _b_products(
        self, matrices: Sequence[Tensor], by_layer: Sequence[Tensor], hidden: Tensor, factors: Factors
    ) -> list[tuple[Tensor, Tensor, Tensor, float]]:
        """For each product with B: its columns of the outputs and of `hidden`, its B, and its scale.

        Args:
            matrices: The outputs, or their gradients, in as few pieces as can be.
            by_layer: The same, in one piece for each layer.
        """
        scale = self.terms[0].scale
        if len(self.layers) == 1:
            return [(matrices[0], hidden, factors.b, scale)]
        is_uniform = len(self.terms) == len(self.layers) and all(term.scale == scale for term in self.terms)
        if is_uniform and hidden.shape[1] <= _MOST_JOINED_RANKS:
            every_b = factors.b.split_with_sizes([matrix.shape[1] for matrix in matrices])
            return [(matrix, hidden, b, scale) for matrix, b in zip(matrices, every_b, strict=True)]
        products, row, rank = [], 0, 0
        for columns, (term, own) in zip(self._adapted(by_layer), self._by_term(hidden), strict=True):
            height, ranks = term.b.shape
            products.append((columns, own, factors.b[row : row + height, rank : rank + ranks], term.scale))
            row, rank = row + height, rank + ranks
        return products

    def _add_terms_gradient(self, grad_x: Tensor, grad_hidden: Tensor, factors: Factors) -> None:
        if not self._has_dropout:
            grad_x.addmm_(grad_hidden, factors.a)
            return
        for a, (term, own) in zip(factors.a.split(self.ranks), self._by_term(grad_hidden), strict=True):
            if not self._backend.jobs.run(MaskedXGradientJob(grad_x, a, own, _mask_of(term))):
                grad_x += self._dropped(own @ a, term)

    def _by_term(self, hidden: Tensor) -> Iterator[tuple[LoRATerm, Tensor]]:
        return zip(self.terms, columns_of(hidden, self.ranks), strict=True)

    def _adapted(self, by_layer: Sequence[Tensor]) -> list[Tensor]:
        """Those of the layers that have a term."""
        return [own for own, layer in zip(by_layer, self.layers, strict=True) if layer.terms]


def _mask_of(term: LoRATerm) -> Mask:
    return _KEEPS_ALL if term.mask is None else term.mask


def _side_by_side(matrices: Sequence[Tensor]) -> Tensor:
    """One matrix with the columns of all. It is a view if they already lie so."""
    first = matrices[0]
    if len(matrices) == 1:
        return first
    width = sum(matrix.shape[1] for matrix in matrices)
    if first.stride(0) >= width and all(_are_neighbours(*pair) for pair in pairwise(matrices)):
        return first.as_strided((first.shape[0], width), (first.stride(0), 1))
    return torch.cat(list(matrices), 1)


def _are_neighbours(left: Tensor, right: Tensor) -> bool:
    follows = right.storage_offset() == left.storage_offset() + left.shape[1]
    shares_memory = left.untyped_storage().data_ptr() == right.untyped_storage().data_ptr()
    return follows and shares_memory and left.stride(0) == right.stride(0)
