"""PVeRA's KL term: its value, and its way into the loss."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from optlinear.adapters.pvera import PVeRA
from optlinear.errors import StateError
from optlinear.layers.host import named_adapters
from optlinear.layers.state import unwrap
from optlinear.selection.structure import block_of, find_blocks
from optlinear.training.checkpointing import has_hook, remove_hooks


class _Deferred(torch.autograd.Function):
    """Under reentrant checkpointing a layer's KL has no history: it is only made in backward.

    This node depends on the model's output, so it runs first, and leaves each layer what it is owed.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, values: Tensor, adapters: Sequence[PVeRA]) -> Tensor:
        ctx.adapters, ctx.anchor = adapters, id(anchor.grad_fn)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor | None, None, None]:
        for adapter, grad in zip(ctx.adapters, grads, strict=True):
            if adapter.owed is not None and adapter.owed_by != ctx.anchor:
                raise StateError(
                    "The KL of two forward passes cannot go into one backward pass under reentrant "
                    "checkpointing. Use use_reentrant=False."
                )
            adapter.owed, adapter.owed_by = grad if adapter.owed is None else adapter.owed + grad, ctx.anchor
        return None, None, None


def active_pvera(model: nn.Module) -> list[tuple[str, str, PVeRA]]:
    return [(path, name, a) for path, host, name, a in named_adapters(model, PVeRA) if name in host.active]


def _is_cut_off(adapter: PVeRA) -> bool:
    recorded = adapter.kl is None or adapter.kl.requires_grad
    return not recorded and adapter.training and adapter.pvera_lambda_d.requires_grad


def _weighted_kl(model: nn.Module, layers: Sequence[tuple[str, str, PVeRA]], weighted: bool) -> Tensor:
    values: dict[PVeRA, Any] = {adapter: adapter.kl for _, _, adapter in layers}
    cut_off = [a for a in values if _is_cut_off(a) and a.projection.anchor is not None]
    if cut_off and torch.is_grad_enabled():
        stacked = torch.stack([values[adapter] for adapter in cut_off])
        values |= zip(cut_off, _Deferred.apply(cut_off[0].projection.anchor, stacked, cut_off), strict=True)
    blocks, groups = find_blocks(model), defaultdict(list)
    for path, name, adapter in layers:
        groups[name, block_of(path, blocks)].append(
            values[adapter] * (adapter.config.kl_weight if weighted else 1)
        )
    return torch.stack([torch.stack(group).mean() for group in groups.values()]).sum()


def pvera_kl(model: nn.Module) -> Tensor:
    """The last forward pass's KL to N(0, 1), differentiable: `(mu^2 + exp(logvar) - 1 - logvar) / 2`,
    averaged over rank and tokens, averaged over a block's adapted layers, and summed over blocks."""
    model = unwrap(model)
    layers = active_pvera(model)
    if not layers:
        raise StateError("pvera_kl needs a model with an active PVeRA adapter.")
    if not (ran := [layer for layer in layers if layer[2].kl is not None]):
        raise StateError("pvera_kl is that of the last forward pass. Run the model first.")
    return _weighted_kl(model, ran, weighted=False)


def _forget(model: nn.Module, args: Any) -> None:
    for module in model.modules():
        if isinstance(module, PVeRA):
            module.kl = module.owed = module.projection.anchor = None


def _charge(model: Any, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    """Add `kl_weight * KL` to whichever loss the output carries. If none, backward says so."""
    if not (model.training and torch.is_grad_enabled()):
        return None
    layers = [layer for layer in active_pvera(model) if layer[2].kl is not None]
    if not torch.compiler.is_compiling() and any(_is_cut_off(adapter) for _, _, adapter in layers):
        result = next((t for t in tree_leaves(output) if isinstance(t, Tensor) and t.requires_grad), None)
        anchor = None if result is None else result.reshape(-1)[:0].sum()
        for _, _, adapter in layers:
            adapter.projection.anchor = anchor
    if not (layers := [layer for layer in layers if layer[2].config.kl_weight > 0]):
        return None
    kl = _weighted_kl(model, layers, weighted=True)
    if getattr(output, "log_probs", None) is not None:
        output.log_probs = _per_token(output.log_probs, output.label_mask, kl)
    if getattr(output, "loss", None) is not None:
        output.loss = output.loss + kl * _share_of_step(model, kwargs)
    elif isinstance(output, tuple) and kwargs.get("labels") is not None:
        return output[0] + kl * _share_of_step(model, kwargs), *output[1:]
    return None


def _share_of_step(model: Any, kwargs: dict[str, Any]) -> Any:
    """With `num_items_in_batch` a loss is this batch's share of an accumulated step. So is its KL."""
    total, labels = kwargs.get("num_items_in_batch"), kwargs.get("shift_labels")
    if total is None or (labels is None and kwargs.get("labels") is None):
        return 1
    if labels is None:
        shifted = model.can_generate() and not model.config.is_encoder_decoder
        labels = kwargs["labels"][..., int(shifted) :]
    return labels.ne(-100).sum() / total


def _per_token(log_probs: Tensor, mask: Tensor, kl: Tensor) -> Tensor:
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


def install_kl_hooks(model: nn.Module) -> None:
    if not has_hook(model, _charge):
        model.register_forward_pre_hook(_forget)
        model.register_forward_hook(_charge, with_kwargs=True)


def remove_kl_hooks(model: nn.Module) -> None:
    remove_hooks(model, _forget, _charge)
