"""Adapters' penalties, such as PVeRA's KL: their total, and its way into the loss."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from optlinear.adapters.method import Adapter
from optlinear.adapters.penalty import Debt, Penalty
from optlinear.errors import StateError
from optlinear.integrations.internals.engines import unwrap
from optlinear.integrations.internals.trainers import change_log_probs
from optlinear.layers.host import AdapterHost, has_hook, named_adapters
from optlinear.layers.record import record_of
from optlinear.selection.structure import block_of, find_blocks

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class _Deferred(torch.autograd.Function):
    """Under reentrant checkpointing a layer's penalty has no history: that is only made in backward.

    This node depends on the model's output, so it runs first. It leaves each penalty's gradient in a
    `Debt`, which the layer's backward collects.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, values: Tensor, debts: Sequence[Debt]) -> Tensor:
        ctx.debts, ctx.anchor = debts, id(anchor.grad_fn)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor | None, None, None]:
        for debt, grad in zip(ctx.debts, grads, strict=True):
            if debt.owed is not None and debt.owed_by != ctx.anchor:
                raise StateError(
                    "The KL of two forward passes cannot go into one backward pass under reentrant "
                    "checkpointing. Use use_reentrant=False."
                )
            debt.owed, debt.owed_by = grad if debt.owed is None else debt.owed + grad, ctx.anchor
        return None, None, None


class _Term(NamedTuple):
    """The penalty of one layer's adapter, which is called `name`."""

    path: str
    name: str
    adapter: Adapter
    penalty: Penalty

    def is_cut_off(self) -> bool:
        """Whether it should have a history, and has none."""
        recorded = self.penalty.value is None or self.penalty.value.requires_grad
        return (
            not recorded and self.adapter.training and any(p.requires_grad for p in self.adapter.parameters())
        )


def _active_terms(model: nn.Module) -> list[_Term]:
    return [
        _Term(path, name, adapter, adapter.penalty)
        for path, host, name, adapter in named_adapters(model, Adapter)
        if name in host.active and adapter.penalty is not None
    ]


def _total(model: nn.Module, terms: Sequence[_Term], weighted: bool) -> Tensor:
    values: dict[Penalty, Any] = {term.penalty: term.penalty.value for term in terms}
    cut_off = [term.penalty for term in terms if term.penalty.anchor is not None and term.is_cut_off()]
    anchor = cut_off[0].anchor() if cut_off and cut_off[0].anchor else None
    if anchor is not None and torch.is_grad_enabled():
        stacked = torch.stack([values[penalty] for penalty in cut_off])
        values |= zip(cut_off, _Deferred.apply(anchor, stacked, [p.debt for p in cut_off]), strict=True)
    blocks, groups = find_blocks(model), defaultdict(list)
    for path, name, _, penalty in terms:
        groups[name, block_of(path, blocks)].append(values[penalty] * (penalty.weight if weighted else 1))
    return torch.stack([torch.stack(group).mean() for group in groups.values()]).sum()


def pvera_kl(model: nn.Module) -> Tensor:
    """The last forward pass's KL to N(0, 1), differentiable: `(mu^2 + exp(logvar) - 1 - logvar) / 2`,
    averaged over rank and tokens, averaged over a block's adapted layers, and summed over blocks."""
    model = unwrap(model)
    terms = _active_terms(model)
    if not terms:
        raise StateError("pvera_kl needs a model with an active PVeRA adapter.")
    if not (ran := [term for term in terms if term.penalty.value is not None]):
        raise StateError("pvera_kl is that of the last forward pass. Run the model first.")
    return _total(model, ran, weighted=False)


def _forget(model: nn.Module, args: object) -> None:
    """Only for the adapters that are about to run: a pass of the reference leaves the policy's alone."""
    running = (a for m in model.modules() if isinstance(m, AdapterHost) for a in m.active_adapters())
    for penalty in (adapter.penalty for adapter in running if isinstance(adapter, Adapter)):
        if penalty is not None:
            if penalty.anchor is not None:
                record_of(model).anchor = None
            penalty.forget()


def _charge(model: nn.Module, args: object, kwargs: dict[str, Any], output: Any) -> Any:
    """Add the weighted penalties to whichever loss the output carries. If none, backward says so."""
    if not (model.training and torch.is_grad_enabled()):
        return None
    terms = [term for term in _active_terms(model) if term.penalty.value is not None]
    if not torch.compiler.is_compiling() and any(term.is_cut_off() for term in terms):
        result = next((t for t in tree_leaves(output) if isinstance(t, Tensor) and t.requires_grad), None)
        if result is not None:
            # The graph holds the checkpointed blocks, so a block that held the anchor would never be freed.
            anchor = record_of(model).anchor = result.reshape(-1)[:0].sum()
            for term in terms:
                term.penalty.anchor = weakref.ref(anchor)
    if not (terms := [term for term in terms if term.penalty.weight > 0]):
        return None
    kl = _total(model, terms, weighted=True)
    change_log_probs(output, partial(_per_token, kl))
    if getattr(output, "loss", None) is not None:
        output.loss = output.loss + kl * _share_of_step(model, kwargs)
    elif isinstance(output, tuple) and kwargs.get("labels") is not None:
        return output[0] + kl * _share_of_step(model, kwargs), *output[1:]
    return None


def _share_of_step(model: "PreTrainedModel", kwargs: dict[str, Any]) -> Tensor | int:
    """With `num_items_in_batch` a loss is this batch's share of an accumulated step. So is its KL."""
    total, labels = kwargs.get("num_items_in_batch"), kwargs.get("shift_labels")
    if total is None or (labels is None and kwargs.get("labels") is None):
        return 1
    if labels is None:
        shifted = model.can_generate() and not model.config.is_encoder_decoder
        labels = kwargs["labels"][..., int(shifted) :]
    return labels.ne(-100).sum() / total


def _per_token(kl: Tensor, log_probs: Tensor, mask: Tensor) -> Tensor:
    """TRL builds its loss from these, as their negative mean. Charging each token gives `loss + kl`."""

    def check(grad: Tensor | None) -> None:
        weights = () if grad is None else grad[mask].unique()
        if len(weights) > 1 and weights.isfinite().all():  # type: ignore[union-attr]
            raise StateError(
                "kl_weight can only be added to a mean negative log-likelihood, and this trainer's loss is "
                "another. Set kl_weight=0, and add `weight * pvera_kl(model)` in its compute_loss."
            )

    charged = log_probs - kl * mask
    charged.register_hook(check)
    return charged


def install_penalty_hooks(model: nn.Module) -> None:
    """Do nothing unless an adapter has a penalty. Idempotent."""
    needed = any(adapter.penalty is not None for _, _, _, adapter in named_adapters(model, Adapter))
    if needed and not has_hook(model, _charge):
        model.register_forward_pre_hook(_forget)
        model.register_forward_hook(_charge, with_kwargs=True)
