"""The methods of transformers' base classes that a frozen model needs to be different.

They are patched on those classes, and act only on models that `mark_models` has marked. So the model's class
stays the user's, an override in a subclass runs first and reaches them through `super()`, and nothing on the
model refers back to it.
"""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from optlinear.checkpoint import saving
from optlinear.checkpoint.files import read_json
from optlinear.checkpoint.peft_keys import CONFIG_FILE
from optlinear.checkpoint.writers.beside_peft import complete_stock_save
from optlinear.checkpoint.writers.model_card import write_card
from optlinear.errors import StateError
from optlinear.layers.host import selected_names
from optlinear.layers.ownership import ownership
from optlinear.layers.state import find_marks
from optlinear.model.hf.marking import leading_weight
from optlinear.patches.gates import Gate
from optlinear.patches.patch import Function, given_arguments


def save_pretrained(stock: Function) -> Function:
    parameters = inspect.signature(stock).parameters
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}

    def save(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        given = given_arguments(stock, self, *args, **kwargs)
        if self._hf_peft_config_loaded and not selected_names(self):
            # transformers saves the adapter that its own `add_adapter` has left to stock PEFT.
            stock(self, *args, **kwargs)
            complete_stock_save(self, Path(given["save_directory"]), {"": None}, given["is_main_process"])
            return None
        if ownership(self).role == "part":
            raise StateError(
                "This part's save_pretrained would leave out its packed weights. Save the whole model's "
                "adapter, or take the part from merge_and_dequantize_lora(model)."
            )
        del given["self"]
        # Only what differs from transformers' default counts, since an override may hand on every argument.
        chosen = {name: v for name, v in given.items() if name not in defaults or v != defaults[name]}
        return saving.save_pretrained(self, **chosen)

    return save


def upload_with_card(stock: Function) -> Function:
    """`push_to_hub` has put the repository's own card, or an empty one, in the place of ours."""

    def upload(self: PreTrainedModel, working_dir: str, *args: Any, **kwargs: Any) -> Any:
        config = Path(working_dir, CONFIG_FILE)
        if config.exists():
            write_card(Path(working_dir), read_json(config))
        return stock(self, working_dir, *args, **kwargs)

    return upload


def _starts_packed(model: nn.Module) -> bool:
    marks = find_marks(model)
    return marks is not None and marks.starts_packed


STARTS_PACKED = Gate("A model whose first weight is packed", _starts_packed, "self")


def of_first_weight(stock: Function) -> Function:
    """Give the packed weight's device or dtype, where transformers would take an adapter's."""
    name = stock.__name__

    def get(self: PreTrainedModel) -> torch.device | torch.dtype:
        weight = leading_weight(self)
        return stock(self) if weight is None else getattr(weight, name)

    return get
