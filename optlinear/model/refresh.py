"""Keeping a frozen model's hooks and patches in line with its adapters."""

from torch import nn

from optlinear.adapters.method import Adapter
from optlinear.interop.architectures import is_transformers_model
from optlinear.interop.engines import own_class
from optlinear.layers.experts import owned_experts, tell_of_failure
from optlinear.layers.frozen_host import FrozenHost
from optlinear.layers.host import has_hook, named_adapters
from optlinear.layers.overlays import Overlaid
from optlinear.layers.ownership import ownership
from optlinear.layers.parameters import ParameterHost
from optlinear.layers.sites import frozen_weights
from optlinear.layers.state import marks_of
from optlinear.model.state_record import install_state_hooks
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
    if not ownership(model).has_base:
        return
    guard_against_kernels(model)
    install_state_hooks(model)
    for _, _, _, adapter in named_adapters(model, Adapter):
        adapter.mark_own_experts()
    requires_grad_for_gradient_checkpointing(model)
    install_penalty_hooks(model)
    models = [module for module in model.modules() if is_transformers_model(module)]
    if not isinstance(model, FrozenHost):
        _mark_passes(model, models)
    if models:
        from optlinear.model.hf.marking import prepare_models

        prepare_models(model)
    frozen_models = [inner for inner in models if ownership(inner).has_base]
    guard_against_idling(frozen_models)
    for inner in frozen_models:
        _install_patches(inner, own_class(inner))
    has_overlays = any(isinstance(module, Overlaid | ParameterHost) for module in model.modules())
    if (has_overlays or owned_experts(model)) and model not in frozen_models:
        _install_patches(model, None)


def _install_patches(module: nn.Module, model_class: type | None) -> None:
    # The one import against the order of the folders: the patches call this folder's functions, and a model
    # can be frozen without `Init`, by `add_adapter`.
    from optlinear.patches.table import Installation

    marks_of(module).installation = Installation(model_class, owns_experts=bool(owned_experts(module)))


def _mark_passes(root: nn.Module, models: list[nn.Module]) -> None:
    """Tell the gathers when `root` runs, or one of its inner `models`, which trainers also call directly."""
    if all(weight.is_whole for weight in frozen_weights(root)):
        return
    for module in (root, *models):
        if not has_hook(module, passes.enter):
            module.register_forward_pre_hook(passes.enter)
            module.register_forward_hook(passes.leave, always_call=True)
        if not has_hook(module, tell_of_failure) and owned_experts(module):
            module.register_forward_pre_hook(tell_of_failure)
