"""PEFT's and transformers' adapter methods, such as `set_adapter`, for a model with optlinear's adapters.

They are put on `PreTrainedModel`, and exist only on a frozen model that stock PEFT has not adapted. So the
model's class stays the user's, and whatever that class defines comes first.
"""

from collections import UserList
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys

from optlinear.basics.checks import unhonoured
from optlinear.checkpoint.adapter_source import StoredAdapter
from optlinear.checkpoint.files import PathLike
from optlinear.checkpoint.hub import HUB_OPTIONS
from optlinear.checkpoint.writers.model_card import write_card
from optlinear.errors import ConfigError, NonFiniteError, NotOursError
from optlinear.layers.host import adapter_names, hosts, named_adapters, selected_names
from optlinear.layers.merge import merge_adapters, require_unmerged, resolve_names, unmerge_adapters
from optlinear.layers.ownership import ownership
from optlinear.layers.unfrozen import was_trained
from optlinear.model import manage, references
from optlinear.model.adapter_loading import load_active
from optlinear.model.counts import count_parameters
from optlinear.model.merging import merge_and_dequantize_lora
from optlinear.patches.peft import shown, status
from optlinear.patches.peft.combining import Combination
from optlinear.patches.peft.recognition import passes_as_plain
from optlinear.patches.peft.stock_files import check_stock_load, notes_of
from optlinear.patches.peft.weighted import add_combined
from optlinear.selection.candidates import adapted_sites

if TYPE_CHECKING:
    from peft import PeftConfig
    from peft.peft_model import TunerLayerStatus, TunerModelStatus
    from transformers import PreTrainedModel

Names = str | Iterable[str]
# These options have nothing to do: an adapter is always made on its layer's device, in fp32, without a second
# copy.
_MOOT = ("low_cpu_mem_usage", "device_map", "torch_device", "use_safetensors", "ephemeral_gpu_offload")
# A file that does not fit always raises.
_HONOURED = {"autocast_adapter_dtype": (True,), "strict_adapter_check": ("warn", "error")}


class _ActiveAdapters(UserList[str]):
    """A list that can be called too, since `active_adapters` is PEFT's property and transformers' method."""

    def __call__(self) -> list[str]:
        return list(self)


def _check_options(method: str, options: Mapping[str, object]) -> None:
    for name, value in unhonoured(options, _MOOT, _HONOURED).items():
        raise NotOursError(f"{method} cannot honour {name}={value!r}. Leave that out.")


def open_adapter(
    path: PathLike | None,
    options: dict[str, Any],
    config: "PeftConfig | None" = None,
    tensors: Mapping[str, Tensor] | None = None,
) -> StoredAdapter:
    options = {**options, **(options.get("adapter_kwargs") or {}), "adapter_kwargs": None}
    hub = {name: options.pop(name) for name in (*HUB_OPTIONS, "subfolder") if name in options}
    _check_options("load_adapter", options)
    if path is None:
        if config is None or tensors is None:
            raise ConfigError("load_adapter needs a path, or both peft_config and adapter_state_dict.")
        return StoredAdapter(shown.config_fields(config), tensors)
    stored = StoredAdapter.open(path, **hub)
    return stored.replaced(None if config is None else shown.config_fields(config), tensors)


class Answers:
    """The methods and properties of one model. Each means what it does in PEFT or in transformers."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    # Looking

    @property
    def peft_config(self) -> dict[str, "PeftConfig"]:
        configs = shown.peft_configs(self.model)
        if references.is_being_made():
            # TRL asks for this name, whatever the adapter is called.
            configs.setdefault("default", next(iter(configs.values())))
        return configs

    @property
    def active_adapters(self) -> _ActiveAdapters:
        return _ActiveAdapters(selected_names(self.model))

    @property
    def active_adapter(self) -> str | list[str]:
        names = selected_names(self.model)
        return names[0] if len(names) == 1 else names

    @property
    def active_peft_config(self) -> "PeftConfig":
        return self.peft_config[self._one_name(None)]

    @property
    def has_active_enabled_adapter(self) -> bool:
        return any(host.active or host.merged for _, host in hosts(self.model))

    @property
    def modules_to_save(self) -> set[str] | None:
        configs = self.peft_config.values()
        return {name for config in configs for name in getattr(config, "modules_to_save", None) or ()} or None

    @property
    def targeted_module_names(self) -> list[str]:
        return [site.name for site in adapted_sites(self.model) if not site.is_parameter]

    @property
    def targeted_parameter_names(self) -> list[str]:
        return [site.name for site in adapted_sites(self.model) if site.is_parameter]

    def get_layer_status(self) -> list["TunerLayerStatus"]:
        return status.layer_status(self.model)

    def get_model_status(self) -> "TunerModelStatus":
        from peft import get_model_status

        return get_model_status(self.model)

    def healthcheck(self, *args: Any, **limits: Any) -> dict[str, Any]:
        from peft.utils.healthcheck import run_healthcheck

        result = run_healthcheck(self.model, *args, **limits)
        # PEFT looks for its own wrapper around a new task head. Every adapter of ours has a copy of that.
        result["findings"] = [one for one in result["findings"] if one["code"] != "TASK_HEAD_NOT_SAVED"]
        return result

    def print_healthcheck(self, *args: Any, **options: Any) -> None:
        from peft import PeftModel

        PeftModel.print_healthcheck(self, *args, **options)

    def _one_name(self, name: str | None) -> str:
        return (resolve_names(self.model, name) or adapter_names(self.model))[0]

    def get_base_model(self) -> nn.Module:
        """The model itself: its adapters are inside its layers, as PEFT's are."""
        return self.model

    def get_nb_trainable_parameters(self) -> tuple[int, int]:
        """The numbers of trainable and of all parameters, with the packed ones."""
        return count_parameters(self.model, only_trainable=True), count_parameters(self.model)

    def print_trainable_parameters(self) -> None:
        trained, total = self.get_nb_trainable_parameters()
        share = 100 * trained / total
        print(f"trainable params: {trained:,} || all params: {total:,} || trainable%: {share:.4f}")

    def get_adapter_state_dict(
        self, adapter_name: str | None = None, state_dict: Mapping[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        return shown.inner_state(shown.adapter_state(self.model, self._one_name(adapter_name), state_dict))

    def create_or_update_model_card(self, output_dir: str) -> None:
        write_card(Path(output_dir), shown.config_fields(self.active_peft_config))

    # Adding and loading

    def add_adapter(self, *args: Any, **options: Any) -> None:
        """`(config, name)` adds and activates, as in transformers. `(name, config)` only adds, as in PEFT."""
        as_in_peft = isinstance(args[0], str) if args else "peft_config" in options
        order = ("adapter_name", "peft_config") if as_in_peft else ("adapter_config", "adapter_name")
        options |= dict(zip((*order, "low_cpu_mem_usage", "autocast_adapter_dtype"), args, strict=False))
        name = options.pop("adapter_name", None) or "default"
        config = options.pop("peft_config" if as_in_peft else "adapter_config", None)
        _check_options("add_adapter", options)
        if name == references.REFERENCE and references.is_being_made():
            return references.add_reference(self.model)
        require_unmerged(self.model, "add an adapter")
        manage.add_adapter(self.model, config, name)
        if not as_in_peft:
            manage.set_adapter(self.model, name)

    def add_weighted_adapter(
        self,
        adapters: Sequence[str],
        weights: Sequence[float],
        adapter_name: str,
        combination_type: str = "svd",
        svd_rank: int | None = None,
        svd_clamp: float | None = None,
        svd_full_matrices: bool = True,
        svd_driver: str | None = None,
        density: float | None = None,
        majority_sign_method: str = "total",
    ) -> None:
        """Add a LoRA that combines others. As in PEFT, it is frozen and does not become active."""
        how = Combination(
            combination_type,
            svd_rank,
            svd_clamp,
            svd_full_matrices,
            svd_driver,
            density,
            majority_sign_method,
        )
        add_combined(self.model, adapters, weights, adapter_name, how)

    def load_adapter(
        self,
        peft_model_id: PathLike | None = None,
        adapter_name: str | None = None,
        peft_config: "PeftConfig | None" = None,
        adapter_state_dict: Mapping[str, Tensor] | None = None,
        low_cpu_mem_usage: bool = False,
        is_trainable: bool = False,
        hotswap: bool | str = "auto",
        allow_other_base: bool = False,
        **options: Any,
    ) -> _IncompatibleKeys:
        """Load and activate an adapter, in place of any of that name. As in transformers, it is frozen and
        the model is put in eval mode, unless `is_trainable`."""
        name = adapter_name or "default"
        if hotswap is True:
            resolve_names(self.model, [name])
        require_unmerged(self.model, "load an adapter")
        stored = open_adapter(peft_model_id, options, peft_config, adapter_state_dict)
        active = load_active(manage.ready_for(self.model, name), stored, name, allow_other_base)
        self.set_adapter(active, inference_mode=not is_trainable)
        if not is_trainable:
            for parameter in filter(was_trained, self.model.parameters()):
                parameter.requires_grad_(False)
            self.model.eval()
        return _IncompatibleKeys([], [])

    # Switching and removing

    def set_adapter(self, adapter_name: Names, inference_mode: bool = False) -> None:
        names = resolve_names(self.model, adapter_name)
        if not references.switch(self.model, names):
            manage.set_adapter(self.model, names)
        if inference_mode:
            self.set_requires_grad(names, False)

    def set_requires_grad(self, adapter_names: Names, requires_grad: bool = True) -> None:
        names = resolve_names(self.model, adapter_names)
        for _, _, name, adapter in named_adapters(self.model, nn.Module):
            for parameter in adapter.parameters() if name in names else ():
                parameter.requires_grad_(requires_grad and parameter.is_floating_point())

    def disable_adapter(self) -> AbstractContextManager[None]:
        return manage.adapters_disabled(self.model)

    def disable_adapters(self) -> None:
        require_unmerged(self.model, "disable the adapters")
        manage.set_disabled({host: True for _, host in hosts(self.model)})

    def enable_adapters(self) -> None:
        manage.set_disabled({host: False for _, host in hosts(self.model)})

    disable_adapter_layers, enable_adapter_layers = disable_adapters, enable_adapters

    def delete_adapter(self, adapter_names: Names = (), *, adapter_name: Names = ()) -> None:
        """If no adapter is left active, the first that remains becomes so."""
        for name in resolve_names(self.model, adapter_names or adapter_name):
            manage.delete_adapter(self.model, name)
        left = references.without_copies(self.model)
        if left and not selected_names(self.model):
            manage.set_adapter(self.model, left[0])

    def unload(self) -> nn.Module:
        """Delete every adapter, and return the model: its frozen base."""
        self.delete_adapter(adapter_names(self.model))
        return self.model

    # Merging

    def merge_adapter(self, adapter_names: Names | None = None, safe_merge: bool = False) -> None:
        merge_adapters(self.model, adapter_names, safe_merge)

    def unmerge_adapter(self) -> None:
        unmerge_adapters(self.model)

    def merge_and_unload(
        self, progressbar: bool = False, safe_merge: bool = False, adapter_names: Names | None = None
    ) -> nn.Module:
        """`merge_and_dequantize_lora`: a new plain model. This one stays as it is."""
        with _applying(self.model, resolve_names(self.model, adapter_names)):
            plain = merge_and_dequantize_lora(self.model)
        for key, value in plain.named_parameters() if safe_merge else ():
            if not value.isfinite().all():
                raise NonFiniteError(f"Merging gives {key} NaN or infinite values. Nothing was changed.")
        return plain


@contextmanager
def _applying(model: nn.Module, names: list[str]) -> Iterator[None]:
    manage.check_together(model, names)
    with manage.keeping_modes(model):
        for _, host in hosts(model):
            host.disabled = False
            host.select(names)
        yield


class _FirstAdapter(Answers):
    """`add_adapter` and `load_adapter` for a model that has no adapter yet.

    A config that only stock PEFT supports is passed on to transformers' own method.
    """

    def _ours_or_stock(self, name: str, *args: Any, **kwargs: Any) -> Any:
        from transformers.integrations import PeftAdapterMixin

        with suppress(NotOursError):
            return getattr(super(), name)(*args, **kwargs)
        path = args[0] if args else kwargs.get("peft_model_id")
        if name == "load_adapter" and path:
            check_stock_load(self.model, notes_of(path, kwargs | (kwargs.get("adapter_kwargs") or {})))
        return getattr(PeftAdapterMixin, name)(self.model, *args, **kwargs)

    def add_adapter(self, *args: Any, **kwargs: Any) -> None:
        if args and isinstance(args[0], str):
            return super().add_adapter(*args, **kwargs)
        return self._ours_or_stock("add_adapter", *args, **kwargs)

    def load_adapter(self, *args: Any, **kwargs: Any) -> Any:
        return self._ours_or_stock("load_adapter", *args, **kwargs)


NAMES = tuple(name for name in vars(Answers) if not name.startswith("_"))
_WITHOUT_ADAPTERS = (
    "add_adapter",
    "load_adapter",
    "get_nb_trainable_parameters",
    "print_trainable_parameters",
)


class Answer:
    """One name on `PreTrainedModel`. It has no `__set__`, so an attribute of the instance comes first."""

    def __init__(self, owner: type, name: str) -> None:
        self.owner, self.name = owner, name

    def __get__(self, model: "PreTrainedModel | None", cls: type) -> Any:
        whose = ownership(model)
        if (
            model is not None
            and whose.role == "whole"
            and not passes_as_plain(model)
            and not self._is_taken(model)
        ):
            adapters = whose.adapters
            if adapters == "ours":
                return getattr(Answers(model), self.name)
            if self.name in _WITHOUT_ADAPTERS and adapters == "none":
                return getattr(_FirstAdapter(model), self.name)
        return getattr(super(self.owner, cls if model is None else model), self.name)

    def _is_taken(self, model: nn.Module) -> bool:
        """Whether a submodule has the name, or a user's mixin that comes after `PreTrainedModel`."""
        order = type(model).__mro__
        mixins = [vars(cls) for cls in order[order.index(self.owner) :] if cls not in self.owner.__mro__]
        return self.name in {*model._modules, *model._parameters} or any(self.name in own for own in mixins)
