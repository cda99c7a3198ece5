"""Stock PEFT on a frozen model either does all that it is asked, or raises."""

import copy
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys

from optlinear.checkpoint.saving import STACKED
from optlinear.errors import StateError, UnsupportedError
from optlinear.interop import peft_targets
from optlinear.interop.checkpoints import can_checkpoint, enable_checkpointing
from optlinear.interop.engines import Shell, unwrap
from optlinear.layers.host import adapter_names, selected_names
from optlinear.layers.sites import frozen_weights, packed_sites, packed_tables
from optlinear.layers.state import state_of
from optlinear.log import warn
from optlinear.model.manage import changes_nothing, set_adapter
from optlinear.model.merging import merge_and_dequantize_lora
from optlinear.patches.patch import Function, given_arguments
from optlinear.patches.peft import other_methods, shown
from optlinear.patches.peft.recognition import passing_as_plain
from optlinear.selection.candidates import outline

if TYPE_CHECKING:
    from peft import PeftConfig
    from peft.tuners.tuners_utils import BaseTuner
    from peft.utils import ModulesToSaveWrapper


def _make_room(model: nn.Module) -> None:
    """Check and switch off our adapters before PEFT adds its own, which would freeze ours."""
    if isinstance(model, Shell):
        raise StateError("The model that as_peft gave is a PeftModel already. Use its add_adapter.")
    if packed_tables(model) and state_of(model).tokens.is_resized:
        raise UnsupportedError(
            "The token tables have been resized, and PEFT cannot save packed ones. Give the adapter's config "
            "to Init, or leave embedding_format out."
        )
    names = selected_names(model)
    if not names:
        return
    if changes_nothing(model, names):
        set_adapter(model, [])
        warn(
            f"PEFT's adapter takes the place of optlinear's untrained {names}, which is now switched off. "
            "Give the adapter's config either to Init or to PEFT, not to both."
        )
    else:
        warn(
            f"{STACKED} To go on training, give PEFT no config: optlinear's adapter can be trained as it is."
        )


def stacking(stock: Function) -> Function:
    def __init__(self: nn.Module, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        _make_room(model)
        with passing_as_plain(model):
            stock(self, model, *args, **kwargs)

    return __init__


def _refuse_packed_parameters(model: nn.Module, config: "PeftConfig") -> None:
    """Refuse `target_parameters` that are packed.

    They are not parameters, so PEFT would skip them silently.
    """
    if not hasattr(config, "target_parameters"):
        return
    packed = {site.key for site in packed_sites(model)}
    wanted: set[str] = set()
    # PEFT itself refuses such targets, in its own words.
    with suppress(ValueError):
        fields, model_config = copy.deepcopy(vars(config)), getattr(model, "config", None)
        wanted = peft_targets.select(config.peft_type, fields, outline(model), model_config).parameters
    missed = sorted(wanted & packed)
    if missed:
        raise UnsupportedError(
            f"PEFT's config covers {missed[0]}, which is packed, so stock PEFT would leave it out. Give that "
            "config to Init, or load the adapter with optlinear.load_adapter(model, path). To use stock PEFT "
            f"all the same, keep it dense with Init's skip_modules=[{missed[0].split('.')[-2]!r}]."
        )


def checking_targets(stock: Function) -> Function:
    def inject_adapter(
        self: "BaseTuner", model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any
    ) -> Any:
        _refuse_packed_parameters(model, self.peft_config[adapter_name])
        other_methods.refuse_packed_targets(model, self.peft_config[adapter_name])
        return stock(self, model, adapter_name, *args, **kwargs)

    return inject_adapter


def dense_copy(stock: Function) -> Function:
    """Give `modules_to_save` a dense copy of a packed module, since a packed copy has nothing to train."""

    def update(self: "ModulesToSaveWrapper", adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        if adapter_name not in self.modules_to_save:
            self.modules_to_save[adapter_name] = merge_and_dequantize_lora(self.original_module)
        return stock(self, adapter_name, *args, **kwargs)

    return update


def prepare_for_kbit_training(stock: Function) -> Function:
    """The base is frozen already. PEFT would freeze the adapters too, and widen what is dense to fp32."""

    def prepare(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        given = given_arguments(stock, model, *args, **kwargs)
        if not adapter_names(model) and any(p.dtype == torch.float16 for p in model.parameters()):
            # PEFT's `modules_to_save` copies these, and a gradient scaler refuses fp16 parameters.
            stock(model, *args, **kwargs)
        is_quantized = not all(weight.format.is_dense for weight in frozen_weights(model))
        if is_quantized and given["use_gradient_checkpointing"] and can_checkpoint(model):
            options = given.get("activation_checkpointing_kwargs") or given["gradient_checkpointing_kwargs"]
            enable_checkpointing(model, options)
        return model

    return prepare


def get_state_dict(stock: Function) -> Function:
    def get(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        given = given_arguments(stock, model, *args, **kwargs)
        if given["save_embedding_layers"] is True:
            raise UnsupportedError(
                "An adapter holds the token rows that it trains. Leave save_embedding_layers out."
            )
        return shown.adapter_state(unwrap(model), given["adapter_name"], given["state_dict"])

    return get


def set_state_dict(stock: Function) -> Function:
    def set_(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        given = given_arguments(stock, model, *args, **kwargs)
        shown.set_adapter_state(unwrap(model), given["adapter_name"], given["peft_model_state_dict"])
        return _IncompatibleKeys([], [])

    return set_
