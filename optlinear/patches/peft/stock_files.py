"""Stock PEFT's saves and loads on a frozen base, which keep and check the same record as ours."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint import same_model
from optlinear.checkpoint.adapter_source import Group, read_arrangement, read_group
from optlinear.checkpoint.files import PathLike, check_version, read_json
from optlinear.checkpoint.hub import HUB_OPTIONS, local_folder
from optlinear.checkpoint.same_base import format_difference
from optlinear.checkpoint.saving import STACKED
from optlinear.checkpoint.writers.beside_peft import complete_stock_save
from optlinear.errors import CheckpointError, ConfigError, StateError
from optlinear.interop.engines import Shell
from optlinear.interop.stock_peft import inner_model, stock_configs
from optlinear.layers.host import selected_names
from optlinear.layers.ownership import ownership
from optlinear.layers.state import state_of
from optlinear.layers.unfrozen import dense_parameters, mark_trained
from optlinear.loading.scope import current_block
from optlinear.patches.patch import Function, given_arguments

if TYPE_CHECKING:
    from peft import PeftModel

_ADVICE = "To use it on this base all the same, give Init allow_other_base=True."


def save_pretrained(stock: Function) -> Function:
    def save(self: "PeftModel", *args: Any, **kwargs: Any) -> None:
        if selected_names(self):
            raise StateError(STACKED)
        stock(self, *args, **kwargs)
        given, model = given_arguments(stock, self, *args, **kwargs), self.get_base_model()
        if ownership(model).role == "whole":
            adapters = {
                "" if n == "default" else n: n for n in given["selected_adapters"] or self.peft_config
            }
            folder = Path(given["save_directory"])
            complete_stock_save(model, folder, adapters, given["is_main_process"], self.active_adapters)

    return save


def notes_of(model_id: PathLike, options: dict[str, Any]) -> dict[str, Any]:
    """The notes of the adapter that PEFT is asked to load. Empty if it has none."""
    hub = {name: options[name] for name in HUB_OPTIONS & options.keys()}
    file = None
    # PEFT says in its own words that there is no such adapter.
    with suppress(CheckpointError):
        file = local_folder(model_id, [names.NOTES_FILE], options.get("subfolder"), **hub) / names.NOTES_FILE
    if file is None or not file.is_file():
        return {}
    notes = read_json(file)
    check_version(notes, names.FORMAT_VERSION, file)
    return notes


def check_stock_load(model: nn.Module, notes: dict[str, Any], has_own_blocks: bool = True) -> None:
    """Check the frozen model that is about to get one of stock PEFT's adapters."""
    if not state_of(model).base.allows_other:
        same_model.check_base(model, notes, _ADVICE)
        same_model.check_config(model, notes)
        if has_own_blocks:
            same_model.check_blocks(model, notes, read_arrangement(notes))
    same_model.warn_of_other_format(model, notes)


def load_adapter(stock: Function) -> Function:
    def load(self: "PeftModel", model_id: PathLike, *args: Any, **kwargs: Any) -> Any:
        model, notes = inner_model(self), notes_of(model_id, kwargs)
        replicates = any(
            getattr(config, "layer_replication", None) for config in stock_configs(self).values()
        )
        check_stock_load(model, notes, has_own_blocks=not replicates)
        result = stock(self, model_id, *args, **kwargs)
        for key, parameter in dense_parameters(model).items():
            if names.without_wrappers(key) in notes.get(names.UNFROZEN, ()):
                mark_trained(parameter)
        return result

    return load


def from_pretrained(stock: Function) -> Function:
    def load(cls: type, model: nn.Module, model_id: PathLike, *args: Any, **kwargs: Any) -> Any:
        notes = notes_of(model_id, kwargs)
        # PEFT changes the model before it reads the adapter.
        if not state_of(model).base.allows_other:
            same_model.check_base(model, notes, _ADVICE)
        result = stock(cls, model, model_id, *args, **kwargs)
        group = read_group(notes)
        # Under `optlinear run` the adapters are ours, and all the active ones have been loaded.
        if group is not None and group.active != [group.top] and not isinstance(result, Shell):
            _activate(result, model_id, group, given_arguments(stock, cls, model, model_id, *args, **kwargs))
        return result

    return load


def _activate(model: "PeftModel", model_id: PathLike, group: Group, given: dict[str, Any]) -> None:
    """Load the folder's other adapters that were active, and switch to those."""
    options = {name: given[name] for name in (*HUB_OPTIONS, "is_trainable") if name in given}
    for name in group.active:
        if name != group.top:
            subfolder = "/".join(filter(None, (given.get("subfolder"), name)))
            model.load_adapter(model_id, name, subfolder=subfolder, **options)
    active = [given["adapter_name"] if name == group.top else name for name in group.active]
    model.active_adapter = active[0]
    model.base_model.set_adapter(active, inference_mode=not given["is_trainable"])


def auto_from_pretrained(stock: Function) -> Function:
    """PEFT's auto classes load the base by its name, which has no record."""

    def load(cls: type, pretrained_model_name_or_path: PathLike, *args: Any, **kwargs: Any) -> Any:
        path, block = pretrained_model_name_or_path, current_block()
        notes = {} if block is None else notes_of(path, kwargs)
        if "dtype" in notes and not kwargs.keys() & {"dtype", "torch_dtype"}:
            kwargs["dtype"] = notes["dtype"]
        model = stock(cls, path, *args, **kwargs)
        if block is None or "formats" not in notes or "quantization_config" in kwargs:
            return model
        difference = format_difference(model.get_base_model(), same_model.trained_formats(notes))
        if difference is not None and block.settings.quant is None and not block.settings.stays_unquantized:
            raise ConfigError(
                f"The adapter {difference}, since {cls.__name__} does not read its record. Give the folder "
                "to transformers' from_pretrained, or give Init the quant_config."
            )
        return model

    return load
