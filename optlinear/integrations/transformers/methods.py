"""The methods of transformers' base classes that a frozen model needs to be different.

They are patched on those classes, and act only on models that `mark_models` has marked. So the model's class
stays the user's, an override in a subclass runs first and reaches them through `super()`, and nothing on the
model refers back to it.
"""

import inspect
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_utils import ModuleUtilsMixin

from optlinear.checkpoint.saving import save_pretrained, trained_state
from optlinear.checkpoint.writers.peft_adapter import write_notes_for_stock_peft
from optlinear.errors import StateError
from optlinear.integrations import bookkeeping
from optlinear.integrations.internals.engines import own_class
from optlinear.integrations.patching import Function, Patch, given_arguments, install_for_good
from optlinear.integrations.transformers import generation, resizing
from optlinear.integrations.transformers.forwards import install_forwards, restore_loss
from optlinear.layers.frozen_host import FrozenHost
from optlinear.layers.host import selected_names
from optlinear.layers.packed_table import packed_table
from optlinear.layers.pending import peek_parameters
from optlinear.layers.record import find_record, record_of, role_of
from optlinear.layers.sites import is_prepared
from optlinear.weight.frozen import FrozenWeight


def _save_pretrained(stock: Function) -> Function:
    signature = inspect.signature(stock)

    def save(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        if role_of(self) is None:
            return stock(self, *args, **kwargs)
        if self._hf_peft_config_loaded and not selected_names(self):
            # transformers saves the adapter that its own `add_adapter` has left to stock PEFT.
            stock(self, *args, **kwargs)
            given = given_arguments(stock, self, *args, **kwargs)
            if given["is_main_process"]:
                write_notes_for_stock_peft(self, [Path(given["save_directory"])])
            return None
        if role_of(self) == "part":
            raise StateError(
                "This part's save_pretrained would leave out its packed weights. Save the whole model's "
                "adapter, or take the part from merge_and_dequantize_lora(model)."
            )
        given = dict(zip(list(signature.parameters)[1:], args, strict=False)) | kwargs
        # An override may hand on every argument, with transformers' own default for those it was not given.
        defaults = {name: p.default for name, p in signature.parameters.items() if p.default is not None}
        return save_pretrained(
            self, **{k: v for k, v in given.items() if k not in defaults or v != defaults[k]}
        )

    return save


def _resize_token_embeddings(stock: Function) -> Function:
    def resize(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        if role_of(self) != "whole":
            return stock(self, *args, **kwargs)
        resizing.resize(stock, self, *args, **kwargs)
        prepare_models(self)
        return self.get_input_embeddings()

    return resize


def _leading_weight(model: nn.Module) -> FrozenWeight | None:
    """The packed weight, if any, that stands where the plain model has its first parameter."""
    for module in model.modules():
        if isinstance(module, FrozenHost) and module.base is not None:
            return module.base
        if (table := packed_table(module)) is not None:
            return table.weight.slices[0][1]
        if peek_parameters(module):
            break
    return None


def _of_first_weight(name: str, stock: Function) -> Function:
    """Give the packed weight's device or dtype, where transformers would take an adapter's."""

    def get(self: PreTrainedModel) -> torch.device | torch.dtype:
        record = find_record(self)
        weight = _leading_weight(self) if record is not None and record.starts_packed else None
        return stock(self) if weight is None else getattr(weight, name)

    return get


_PATCHES = (
    Patch(PreTrainedModel, "save_pretrained", "save_directory is_main_process state_dict", _save_pretrained),
    Patch(
        PreTrainedModel,
        "resize_token_embeddings",
        "new_num_tokens pad_to_multiple_of",
        _resize_token_embeddings,
    ),
    Patch(ModuleUtilsMixin, "device", "self", partial(_of_first_weight, "device")),
    Patch(ModuleUtilsMixin, "dtype", "self", partial(_of_first_weight, "dtype")),
)


class _Patched:
    """Installs the patches that models of one class need: when it is made, and when it is unpickled."""

    def __init__(self, model_class: type) -> None:
        self.model_class = model_class
        bookkeeping.install()
        for patch in (*_PATCHES, *generation.patches(model_class)):
            install_for_good(patch)

    def __reduce__(self) -> tuple[type, tuple[type]]:
        return _Patched, (self.model_class,)


def _frozen_models(module: nn.Module, is_inner: bool = False) -> Iterator[tuple[PreTrainedModel, bool]]:
    """Each transformers model that has frozen weights, and whether it is inside another."""
    is_model = isinstance(module, PreTrainedModel)
    if is_model and is_prepared(module):
        yield module, is_inner
    for child in module.children():
        yield from _frozen_models(child, is_inner or is_model)


def mark_models(root: nn.Module) -> list[PreTrainedModel]:
    """Switch the patches on for the frozen transformers models in `root`. Returns the outermost ones."""
    models = list(_frozen_models(root))
    for model, is_inner in models:
        record = record_of(model)
        record.patches = _Patched(own_class(model))
        record.role = "part" if is_inner or record.role == "part" else "whole"
        record.starts_packed = _leading_weight(model) is not None
    return [model for model, is_inner in models if not is_inner]


def prepare_models(root: nn.Module) -> None:
    """Bring the transformers models in `root` in line with their adapters. Idempotent."""
    for model in mark_models(root):
        record = record_of(model)
        if record.ignored_on_save is None:
            record.ignored_on_save = set(model._keys_to_ignore_on_save or ())
        # With exactly these missing from a checkpoint, Trainer resumes without a warning.
        model._keys_to_ignore_on_save = set(model.state_dict()) - set(trained_state(model))
        install_forwards(model)


def restore_model(model: PreTrainedModel) -> None:
    """Undo what `prepare_models` set on a model that is plain again."""
    if (ignored := record_of(model).ignored_on_save) is not None:
        model._keys_to_ignore_on_save = ignored
    restore_loss(model)
