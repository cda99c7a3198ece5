"""Adapters' penalties, such as PVeRA's KL: their total, and its way into the loss."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from optlinear.adapters.method import Adapter
from optlinear.adapters.penalty import Call, Debt, Penalty
from optlinear.errors import StateError
from optlinear.interop.engines import unwrap
from optlinear.interop.trainers import change_log_probs
from optlinear.layers.host import AdapterHost, has_hook, named_adapters
from optlinear.layers.state import marks_of
from optlinear.selection.names import ancestors
from optlinear.selection.structure import block_of, find_blocks

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class _Deferred(torch.autograd.Function):
    """Passes the penalties' gradients to layers that reentrant checkpointing has yet to run again.

    In that mode a layer's penalty has no autograd history in the forward pass. This node depends on the
    model's output, so its backward runs first, and stores each penalty's gradient in a `Debt`. The layer
    applies that gradient when it is run again.
    """

    @staticmethod
    def forward(
        ctx: Any, sums: Tensor, debts: Sequence[tuple[Debt, int, object]], *anchors: Tensor
    ) -> Tensor:
        ctx.debts = debts
        return sums.clone()

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[None, ...]:
        for (debt, calls, anchor), grad in zip(ctx.debts, grads, strict=True):
            if anchor is None:
                raise StateError(
                    "The KL has no gradient, since the reentrant checkpoint that it was computed in is not "
                    "inside the model. Use use_reentrant=False, or the model's own gradient checkpointing."
                )
            debt.add(grad, calls, anchor)
        return (None,) * len(ctx.needs_input_grad)


class _Term(NamedTuple):
    """The penalty of one layer's adapter, which is called `name`."""

    path: str
    name: str
    adapter: Adapter
    penalty: Penalty

    def cut_off(self) -> list[Call]:
        """The calls whose penalty lacks the autograd history that it should have."""
        calls = [call for call in self.penalty.calls if not call.value.requires_grad]
        is_due = calls and self.penalty.is_tracked and self.adapter.training
        return calls if is_due and any(p.requires_grad for p in self.adapter.parameters()) else []


def _active_terms(model: nn.Module) -> list[_Term]:
    return [
        _Term(path, name, adapter, adapter.penalty)
        for path, host, name, adapter in named_adapters(model, Adapter)
        if name in host.active and adapter.penalty is not None
    ]


def _sum(calls: Sequence[Call]) -> Tensor:
    """The penalty summed over all tokens. A call with no tokens adds zero, though its mean is NaN."""
    values = [call.value * call.tokens if call.tokens else torch.zeros_like(call.value) for call in calls]
    return sum(values[1:], values[0])


@torch.compiler.disable
def _deferred_sums(terms: Sequence[_Term]) -> dict[Penalty, Tensor]:
    anchors = [term.penalty.anchor and term.penalty.anchor() for term in terms]
    debts = [
        (term.penalty.debt, len(term.cut_off()), None if anchor is None else term.penalty.anchor)
        for term, anchor in zip(terms, anchors, strict=True)
    ]
    each = [_sum(term.cut_off()) for term in terms]
    sums = torch.stack([one.to(each[0].device) for one in each]).requires_grad_()
    sums = _Deferred.apply(sums, debts, *{anchor for anchor in anchors if anchor is not None})
    return dict(zip((term.penalty for term in terms), sums, strict=True))


def _mean(penalty: Penalty, deferred: Tensor | None) -> Tensor:
    """The mean penalty over all of a layer's tokens. `deferred` is the sum over its `cut_off` calls."""
    calls = penalty.calls
    if deferred is None and len(calls) == 1 and calls[0].tokens:
        return calls[0].value
    direct = [call for call in calls if deferred is None or call.value.requires_grad]
    parts = [*([_sum(direct)] if direct else []), *([] if deferred is None else [deferred])]
    return sum(parts[1:], parts[0]) / max(1, sum(call.tokens for call in calls))


def _total(model: nn.Module, terms: Sequence[_Term], weighted: bool) -> Tensor:
    cut_off = [term for term in terms if term.cut_off()] if torch.is_grad_enabled() else []
    deferred = _deferred_sums(cut_off) if cut_off else {}
    blocks = find_blocks(model)
    places = [(term.name, block_of(term.path, blocks)) for term in terms]
    # Terms with one factor are added up together, which spares a GPU a launch for each layer.
    sizes, by_factor, device = Counter(places), defaultdict(list), terms[0].penalty.calls[0].value.device
    for place, (_, _, _, penalty) in zip(places, terms, strict=True):
        factor = (penalty.weight if weighted else 1) / sizes[place]
        by_factor[factor].append(_mean(penalty, deferred.get(penalty)).to(device))
    parts = [torch.stack(means).sum() * factor for factor, means in by_factor.items()]
    return sum(parts[1:], parts[0])


def pvera_kl(model: nn.Module) -> Tensor:
    """Return the KL divergence of PVeRA's posterior from N(0, 1) in the last forward pass.

    It is `(mu^2 + exp(logvar) - 1 - logvar) / 2`, averaged over the rank and the tokens (padding included),
    then averaged over each block's adapted layers, and summed over the blocks.

    Args:
        model: A model with an active PVeRA adapter.

    Returns:
        A differentiable scalar, to add to your own loss.

    Raises:
        StateError: No PVeRA adapter is active, or the model has not run yet.

    Examples:
        >>> with optlinear.Init(optlinear.PVeRAConfig(r=16)):
        ...     model = AutoModelForCausalLM.from_pretrained(name).train()
        >>> loss = model(ids, labels=ids).loss + 0.001 * optlinear.pvera_kl(model)
    """
    model = unwrap(model)
    terms = _active_terms(model)
    if not terms:
        raise StateError("pvera_kl needs a model with an active PVeRA adapter.")
    ran = [term for term in terms if term.penalty.calls]
    if not ran:
        raise StateError("pvera_kl gives the KL of the last forward pass. Run the model first.")
    return _total(model, ran, weighted=False)


def _running(module: nn.Module) -> Iterator[Penalty]:
    """The penalties of the active adapters only, so that a reference pass does not reset the policy's."""
    adapters = (m.adapters[name] for m in module.modules() if isinstance(m, AdapterHost) for name in m.active)
    return (a.penalty for a in adapters if isinstance(a, Adapter) and a.penalty is not None)


def _begin(module: nn.Module, args: object) -> None:
    """Calling the model starts a new pass. Calling a part of it does too, unless one is running."""
    first = next(_running(module), None)
    if first is None or first.is_replayed():
        return
    if first.opener in (None, id(module)) or has_hook(module, _charge):
        for penalty in _running(module):
            if penalty.anchor is not None:
                marks_of(module).anchor = None
            penalty.begin(id(module))


def _end(module: nn.Module, args: object, output: Any) -> None:
    first = next(_running(module), None)
    if first is None or first.opener != id(module):
        return
    for penalty in _running(module):
        penalty.opener = None
    if torch.is_grad_enabled() and (cut_off := [t.penalty for t in _active_terms(module) if t.cut_off()]):
        _anchor(module, cut_off, output)


@torch.compiler.disable
def _anchor(module: nn.Module, penalties: Sequence[Penalty], output: Any) -> None:
    results = [t for t in tree_leaves(output) if isinstance(t, Tensor) and t.requires_grad]
    if results:
        # The blocks' penalties hold the anchor weakly. Its graph refers to those blocks, so a strong
        # reference would make a cycle that is never freed.
        anchor = marks_of(module).anchor = results[0].reshape(-1)[:0].sum()
        for penalty in penalties:
            penalty.anchor = weakref.ref(anchor)


def _charge(model: nn.Module, args: object, kwargs: dict[str, Any], output: Any) -> Any:
    """Add the weighted penalties to the loss in the model's output. If there is none, backward raises."""
    if not (model.training and torch.is_grad_enabled()):
        return None
    terms = [term for term in _active_terms(model) if term.penalty.calls and term.penalty.weight > 0]
    if not terms:
        return None
    kl = _total(model, terms, weighted=True)
    change_log_probs(output, partial(_per_token, kl))
    if getattr(output, "loss", None) is not None:
        output.loss = output.loss + kl * _share_of_step(model, kwargs)
    elif isinstance(output, tuple) and kwargs.get("labels") is not None:
        return output[0] + kl * _share_of_step(model, kwargs), *output[1:]
    return None


def _share_of_step(model: "PreTrainedModel", kwargs: dict[str, Any]) -> Tensor | int:
    """The factor for the KL when the loss is only this batch's share of an accumulated step."""
    total, labels = kwargs.get("num_items_in_batch"), kwargs.get("shift_labels")
    if total is None or (labels is None and kwargs.get("labels") is None):
        return 1
    if labels is None:
        shifted = model.can_generate() and not model.config.is_encoder_decoder
        labels = kwargs["labels"][..., int(shifted) :]
    return labels.ne(-100).sum() / total


def _per_token(kl: Tensor, log_probs: Tensor, mask: Tensor) -> Tensor:
    """Subtract the KL from each token's log-probability.

    TRL's loss, their negative mean, is then `loss + kl`.
    """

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
    """Add the hooks if an adapter has a penalty. A second call changes nothing."""
    if all(adapter.penalty is None for _, _, _, adapter in named_adapters(model, Adapter)):
        return
    # Trainers also call the backbone alone, or one tower.
    for path in {"", *(above for block in find_blocks(model) for above in ancestors(block))}:
        if not has_hook(module := model.get_submodule(path), _begin):
            module.register_forward_pre_hook(_begin)
            module.register_forward_hook(_end, always_call=True)
    if not has_hook(model, _charge):
        model.register_forward_hook(_charge, with_kwargs=True)
