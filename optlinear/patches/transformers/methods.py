"""The methods of transformers' base classes that a frozen model needs to be different.

They are patched on those classes, and act only on models that `mark_models` has marked. So the model's class
stays the user's, an override in a subclass runs first and reaches them through `super()`, and nothing on the
model refers back to it.
"""

import inspect
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_utils import ModuleUtilsMixin
from transformers.utils import PushToHubMixin

from optlinear.checkpoint.files import read_json
from optlinear.checkpoint.peft_keys import CONFIG_FILE
from optlinear.checkpoint.saving import save_pretrained
from optlinear.checkpoint.writers.beside_peft import complete_stock_save
from optlinear.checkpoint.writers.model_card import write_card
from optlinear.errors import StateError
from optlinear.layers.host import selected_names
from optlinear.layers.state import find_record, role_of
from optlinear.model.hf.marking import leading_weight, prepare_models
from optlinear.patches import bookkeeping
from optlinear.patches.patching import Function, Patch, given_arguments, install_for_good
from optlinear.patches.transformers import generation, resizing


def _save_pretrained(stock: Function) -> Function:
    signature = inspect.signature(stock)

    def save(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        if role_of(self) is None:
            return stock(self, *args, **kwargs)
        if self._hf_peft_config_loaded and not selected_names(self):
            # transformers saves the adapter that its own `add_adapter` has left to stock PEFT.
            stock(self, *args, **kwargs)
            given = given_arguments(stock, self, *args, **kwargs)
            complete_stock_save(self, Path(given["save_directory"]), {"": None}, given["is_main_process"])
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


def _upload_with_card(stock: Function) -> Function:
    """`push_to_hub` has put the repository's own card, or an empty one, in the place of ours."""

    def upload(self: Any, working_dir: str, *args: Any, **kwargs: Any) -> Any:
        config = Path(working_dir, CONFIG_FILE)
        if isinstance(self, nn.Module) and role_of(self) == "whole" and config.exists():
            write_card(Path(working_dir), read_json(config))
        return stock(self, working_dir, *args, **kwargs)

    return upload


def _resize_token_embeddings(stock: Function) -> Function:
    def resize(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        if role_of(self) != "whole":
            return stock(self, *args, **kwargs)
        resizing.resize(stock, self, *args, **kwargs)
        prepare_models(self)
        return self.get_input_embeddings()

    return resize


def _of_first_weight(name: str, stock: Function) -> Function:
    """Give the packed weight's device or dtype, where transformers would take an adapter's."""

    def get(self: PreTrainedModel) -> torch.device | torch.dtype:
        record = find_record(self)
        weight = leading_weight(self) if record is not None and record.starts_packed else None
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
    Patch(PushToHubMixin, "_upload_modified_files", "working_dir", _upload_with_card),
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
