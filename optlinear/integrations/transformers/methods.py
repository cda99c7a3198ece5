"""The methods of transformers' base classes that a frozen model needs to be different.

They are patched on those classes, and act only on models that `mark_models` has marked. So the model's class
stays the user's, an override in a subclass runs first and reaches them through `super()`, and nothing on the
model refers back to it.
"""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_utils import ModuleUtilsMixin

from optlinear.checkpoint.saving import save_pretrained, trained_state
from optlinear.errors import StateError
from optlinear.integrations import bookkeeping
from optlinear.integrations.internals.engines import is_under_zero3, own_class
from optlinear.integrations.patching import Function, Patch, given_arguments, install_for_good
from optlinear.integrations.transformers.forwards import install_forwards, restore_loss
from optlinear.layers.frozen_host import FrozenHost
from optlinear.layers.host import selected_names
from optlinear.layers.overlays import Overlaid
from optlinear.layers.pending import peek_parameters
from optlinear.layers.record import ModelState, find_record, record_of, state_of
from optlinear.layers.sites import frozen_weights, is_prepared
from optlinear.layers.token_rows import train_token_rows
from optlinear.loading.scope import suspended
from optlinear.tokens.embeddings import TokenTables
from optlinear.tokens.resize import resize_tables
from optlinear.weight import ranks
from optlinear.weight.frozen import FrozenWeight


def _role(model: nn.Module) -> str | None:
    record = find_record(model)
    return None if record is None else record.role


def _save_pretrained(stock: Function) -> Function:
    signature = inspect.signature(stock)

    def save(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        # transformers saves the adapters that its own `add_adapter` has left to stock PEFT.
        if _role(self) is None or (self._hf_peft_config_loaded and not selected_names(self)):
            return stock(self, *args, **kwargs)
        if _role(self) == "part":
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
        if _role(self) != "whole":
            return stock(self, *args, **kwargs)
        before = TokenTables(self).size
        if any(isinstance(m, Overlaid) for m in (self.get_input_embeddings(), self.get_output_embeddings())):
            # transformers would make new modules, without the adapter's part of the old ones.
            given = given_arguments(stock, self, *args, **kwargs)
            step = given["pad_to_multiple_of"] or 1
            if (size := -(-(given["new_num_tokens"] or before) // step) * step) < before:
                raise StateError(
                    f"The adapter trains parts of the token tables, so they cannot shrink from {before} "
                    f"rows to {size}. Leave the call out: spare rows do no harm."
                )
            resize_tables(self, size)
        else:
            with suspended():
                stock(self, *args, **kwargs)
        if (after := TokenTables(self).size) > before:
            (state_of(self) or ModelState()).is_resized = True
            train_token_rows(self, range(before, after))
        prepare_models(self)
        return self.get_input_embeddings()

    return resize


def _generate(stock: Function) -> Function:
    """A rank that has finished must go on serving its shards to those that have not."""
    position = list(inspect.signature(stock).parameters).index("synced_gpus") - 1

    def generate(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        unset = len(args) <= position and kwargs.get("synced_gpus") is None
        if unset and ranks.has_peers() and _role(self) is not None:
            sharded = any(weight.placement.shards > 1 for weight in frozen_weights(self))
            if sharded or any(map(is_under_zero3, self.parameters())):
                kwargs["synced_gpus"] = True
        return stock(self, *args, **kwargs)

    return generate


def _leading_weight(model: nn.Module) -> FrozenWeight | None:
    """The packed weight, if any, that stands where the plain model has its first parameter."""
    for module in model.modules():
        if isinstance(module, FrozenHost) and module.base is not None:
            return module.base
        if peek_parameters(module):
            break
    return None


def _of_first_weight(name: str, stock: Function) -> Function:
    """transformers takes a model's device and dtype from its first parameter, which may be an adapter's."""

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
        for patch in _PATCHES:
            install_for_good(patch)
        # Whisper's own `generate` has a default for `synced_gpus`, which it passes on.
        for cls in model_class.__mro__:
            own = vars(cls).get("generate")
            if inspect.isfunction(own) and "synced_gpus" in inspect.signature(own).parameters:
                install_for_good(Patch(cls, "generate", "synced_gpus", _generate))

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
