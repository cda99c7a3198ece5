"""Cross-entropy and its gradient over a sharded or offloaded head, which is fetched once, slice by slice.

For each token the sweep keeps a running softmax over the wrong tokens: its largest logit, its sum, and the
sum of the table's rows, each weighted by its term's derivative. What remains is a small softmax over that
sum, the right token, and the trainable rows.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from optlinear.routes.logits import Head, Recipe, apply_operations
from optlinear.weight.matmul import widen
from optlinear.weight.sliced import SlicedWeight

_CPU_LOGITS, GPU_LOGITS = 1 << 22, 1 << 24


class SlicedSoftmax:
    """The constructor goes through the table once for the tokens `used`. If it is sharded, on every rank."""

    def __init__(self, recipe: Recipe, labels: Tensor, used: Tensor) -> None:
        hidden, head, table = recipe.hidden, recipe.head, recipe.head.weight
        assert isinstance(table, SlicedWeight)
        self.recipe, self.used, self.labels = recipe, used, labels[used, None]
        self.peak = hidden.new_full((len(used), 1), torch.finfo(torch.float32).min, dtype=torch.float32)
        self.mass, self.right_logit = torch.zeros_like(self.peak), hidden.new_zeros(len(used), 1)
        self.weighted = hidden.new_zeros(len(used), table.width, dtype=torch.float32)
        self.right_row = hidden.new_zeros(len(used), table.width, dtype=table.dtype)
        replaced = None
        if head.ids is not None:
            replaced = hidden.new_zeros(table.rows, dtype=torch.bool).index_fill_(0, head.ids, True)
        for own, weight in table.slices:
            columns = slice(own.start, own.stop)
            piece = Head(weight.dense(), None if head.bias is None else head.bias[columns], None, head.exact)
            step = max(1, (_CPU_LOGITS if hidden.is_cpu else GPU_LOGITS) // len(own))
            for start in range(0, len(used), step):
                self._add(
                    piece, own, slice(start, start + step), None if replaced is None else replaced[columns]
                )
            del piece
        if len(stray := self.labels[(self.labels < 0) | (self.labels >= table.rows)]):
            raise IndexError(
                f"The label {int(stray[0])} is out of range: {table.name} has {table.rows} rows."
            )
        self._done = 0

    def _add(self, piece: Head, own: range, tokens: slice, replaced: Tensor | None) -> None:
        assert isinstance(piece.weight, Tensor)
        logits, labels = piece.logits(self.recipe.hidden[self.used[tokens]], None), self.labels[tokens]
        is_here, column = (
            (own.start <= labels) & (labels < own.stop),
            (labels - own.start).clamp(0, len(own) - 1),
        )
        for kept, found in (
            (self.right_logit, logits.gather(1, column)),
            (self.right_row, piece.weight[column[:, 0]]),
        ):
            torch.where(is_here, found, kept[tokens], out=kept[tokens])
        with torch.enable_grad():
            final = apply_operations(logits.requires_grad_(), self.recipe.operations)
        terms = final.detach().to(torch.float32, copy=final is not logits)
        terms.scatter_(1, column, terms.gather(1, column).masked_fill_(is_here, -torch.inf))
        if replaced is not None:
            terms.masked_fill_(replaced, -torch.inf)
        peak = terms.amax(1, keepdim=True).maximum(self.peak[tokens])
        shrink, terms = (self.peak[tokens] - peak).exp_(), terms.sub_(peak).exp_()
        self.peak[tokens] = peak
        self.mass[tokens].mul_(shrink).add_(terms.sum(1, keepdim=True))
        if final is not logits:
            (terms,) = torch.autograd.grad(final, logits, terms.to(final.dtype))
        terms = terms if terms.is_cpu else terms.to(logits.dtype)
        self.weighted[tokens].mul_(shrink).add_(piece.gradients(terms, None, None)[0])

    def results(self, chunk: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """For the next of the tokens: log-probabilities, and the gradients of hidden states and rows."""
        tokens, self._done = slice(self._done, self._done + len(chunk)), self._done + len(chunk)
        head, rows, mass = self.recipe.head, self.recipe.rows, self.mass[tokens]
        logits, is_right = self.right_logit[tokens].clone(), torch.ones_like(targets, dtype=torch.bool)
        if rows is not None and head.ids is not None:
            wide, has_row = widen(self.recipe.hidden[chunk]), targets == head.ids
            bias = None if head.bias is None else head.bias[head.ids].to(wide.dtype)
            logits = torch.cat([logits, F.linear(wide, rows.to(wide.dtype), bias).to(logits.dtype)], 1)
            is_right = torch.cat([~has_row.any(1, keepdim=True), has_row], 1)
        with torch.enable_grad():
            wrong = (self.peak[tokens] + mass.log()).requires_grad_()
            final = apply_operations(logits.requires_grad_(), self.recipe.operations).float()
            frozen = final[:, :1].masked_fill(~is_right[:, :1], -torch.inf)
            log_probs = torch.cat([frozen, final[:, 1:], wrong], 1).log_softmax(1)
            chosen = log_probs.gather(1, is_right.byte().argmax(1, keepdim=True))
            grad, share = torch.autograd.grad(-chosen.sum(), (logits, wrong))
        through = self.weighted[tokens] * (share / mass.clamp(min=torch.finfo(mass.dtype).tiny))
        through.addcmul_(grad[:, :1].float(), self.right_row[tokens])
        if rows is None:
            return chosen.detach(), through, None
        own = grad[:, 1:].to(wide.dtype)
        return chosen.detach(), through.add_(own @ rows.to(wide.dtype)), own.T @ wide
