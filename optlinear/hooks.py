"""Keeping a frozen model's hooks and patches in line with its adapters."""

import itertools
from typing import Any

from torch import nn

from optlinear.integrations import bookkeeping
from optlinear.integrations.hub_kernels import guard_against_kernels
from optlinear.integrations.internals.architectures import is_transformers_model
from optlinear.integrations.patching import Installation
from optlinear.layers.bypass import Watch
from optlinear.layers.frozen_host import FrozenHost
from optlinear.layers.host import has_hook
from optlinear.layers.overlays import Overlaid
from optlinear.layers.parameters import ParameterHost
from optlinear.layers.record import record_of
from optlinear.layers.sites import frozen_weights, is_prepared
from optlinear.training.activations import manage_activations
from optlinear.training.checkpointing import requires_grad_for_gradient_checkpointing
from optlinear.training.hand_over import connect_devices
from optlinear.training.idle import guard_against_idling
from optlinear.training.kl import install_penalty_hooks
from optlinear.weight import passes


def refresh(model: nn.Module) -> None:
    """Call this after any change to the model's layers or adapters. Idempotent."""
    connect_devices(model)
    manage_activations(model)
    if not is_prepared(model):
        return
    guard_against_kernels(model)
    requires_grad_for_gradient_checkpointing(model)
    install_penalty_hooks(model)
    models = [module for module in model.modules() if is_transformers_model(module)]
    if not isinstance(model, FrozenHost):
        _watch(model, models)
    if models:
        from optlinear.integrations import ecosystem
        from optlinear.integrations.transformers.methods import prepare_models

        prepare_models(model)
        guard_against_idling([inner for inner in models if is_prepared(inner)])
        for inner in models:
            record_of(inner).ecosystem = Installation(ecosystem.install)
    if any(isinstance(module, Overlaid | ParameterHost) for module in model.modules()):
        record = record_of(model)
        record.patches = record.patches or Installation(bookkeeping.install)


def _watch(root: nn.Module, models: list[nn.Module]) -> None:
    """Tell the layers when `root` runs, or one of its inner `models`, which trainers also call directly."""
    layers = [module for module in root.modules() if isinstance(module, FrozenHost)]
    watch = next((layer.watch for layer in layers if layer.watch is not None), Watch())
    for layer in layers:
        layer.watch = watch
    hooks: list[Any] = [(watch.enter, watch.leave)]
    if not all(weight.is_whole for weight in frozen_weights(root)):
        hooks.append((passes.enter, passes.leave))
    for module, (enter, leave) in itertools.product((root, *models), hooks):
        if not has_hook(module, enter):
            module.register_forward_pre_hook(enter)
            module.register_forward_hook(leave, always_call=True)
