"""Keeping a frozen model's hooks and patches in line with its adapters."""

from torch import nn

from optlinear.interop.architectures import is_transformers_model
from optlinear.layers.frozen_host import FrozenHost
from optlinear.layers.host import has_hook
from optlinear.layers.overlays import Overlaid
from optlinear.layers.parameters import ParameterHost
from optlinear.layers.sites import frozen_weights, is_prepared
from optlinear.layers.state import record_of
from optlinear.model.state_record import install_state_hooks
from optlinear.patches import bookkeeping
from optlinear.patches.patching import Installation
from optlinear.routes.activations import manage_activations
from optlinear.routes.hub_kernels import guard_against_kernels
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
    install_state_hooks(model)
    requires_grad_for_gradient_checkpointing(model)
    install_penalty_hooks(model)
    models = [module for module in model.modules() if is_transformers_model(module)]
    if not isinstance(model, FrozenHost):
        _mark_passes(model, models)
    if models:
        from optlinear.model.hf.marking import prepare_models
        from optlinear.patches import table

        prepare_models(model)
        guard_against_idling([inner for inner in models if is_prepared(inner)])
        for inner in models:
            record_of(inner).ecosystem = Installation(table.install)
    if any(isinstance(module, Overlaid | ParameterHost) for module in model.modules()):
        record = record_of(model)
        record.patches = record.patches or Installation(bookkeeping.install)


def _mark_passes(root: nn.Module, models: list[nn.Module]) -> None:
    """Tell the gathers when `root` runs, or one of its inner `models`, which trainers also call directly."""
    if all(weight.is_whole for weight in frozen_weights(root)):
        return
    for module in (root, *models):
        if not has_hook(module, passes.enter):
            module.register_forward_pre_hook(passes.enter)
            module.register_forward_hook(passes.leave, always_call=True)
