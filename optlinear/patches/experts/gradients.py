"""Clipping and fp16's overflow check, which must count every rank's experts once and agree on all ranks."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from optlinear.interop.engines import expert_part, unsharded
from optlinear.patches.patch import Function
from optlinear.weight.expert_shares import owners_by_gradient


def _listed(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def by_kind(parameters: Iterable[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The others, and this rank's own. No kernel takes both once FSDP2 has sharded the others."""
    kinds: tuple[list[Tensor], list[Tensor]] = [], []
    for parameter in parameters:
        kinds[expert_part(parameter) is not None].append(parameter)
    return kinds


def total_norm(stock: Function) -> Function:
    def norm(
        tensors: Tensor | Iterable[Tensor],
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> Tensor:
        tensors, owners = _listed(tensors), owners_by_gradient()
        if not any(id(tensor) in owners for tensor in tensors):
            return stock(tensors, norm_type, error_if_nonfinite, foreach)
        norms = []
        for groups in dict.fromkeys(owners.get(id(tensor)) for tensor in tensors):
            alike = [tensor for tensor in tensors if owners.get(id(tensor)) is groups]
            own = unsharded(stock(alike, norm_type, False, foreach)).float()
            norms.append(own if groups is None else groups.from_all(own))
        return stock(norms, norm_type, error_if_nonfinite, False)

    return norm


def clip_with_norm(stock: Function) -> Function:
    def clip(parameters: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
        for kind in filter(None, by_kind(_listed(parameters))):
            stock(kind, *args, **kwargs)

    return clip


def unscale(stock: Function) -> Function:
    def _unscale_grads_(
        self: object, optimizer: Any, *args: Any, **kwargs: Any
    ) -> dict[torch.device, Tensor]:
        others, own = by_kind(p for group in optimizer.param_groups for p in group["params"])
        if not own:
            return stock(self, optimizer, *args, **kwargs)
        found, found_own = (
            stock(self, SimpleNamespace(param_groups=[{"params": kind}]), *args, **kwargs)
            for kind in (others, own)
        )
        for device, flag in found_own.items():
            anywhere = expert_part(own[0]).share.groups.from_all(flag).amax(0)
            found[device] = torch.maximum(found.get(device, anywhere), anywhere)
        return found

    return _unscale_grads_
