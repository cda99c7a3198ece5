"""The `PeftModel` that `as_peft` gives. It has no layers of its own, and hands each call to the model."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NoReturn

from peft import MODEL_TYPE_TO_PEFT_MODEL_MAPPING, PeftModel
from peft.tuners.tuners_utils import BaseTuner
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys

from optlinear.checkpoint.files import PathLike
from optlinear.checkpoint.saving import save_pretrained
from optlinear.errors import UnsupportedError
from optlinear.interop.architectures import is_transformers_model, peft_task_type
from optlinear.interop.engines import Shell, own_class
from optlinear.layers.host import adapter_names
from optlinear.layers.state import choices_of
from optlinear.log import warn
from optlinear.model import manage
from optlinear.model.adapter_loading import load_active
from optlinear.model.mixed.calls import KEYWORD, call_by_row
from optlinear.patches.peft.answers import NAMES, Answers, open_adapter
from optlinear.patches.peft.shown import inner_state
from optlinear.patches.transformers.generation import generate_by_row

_NO_PROMPT = "It is for learned prompts. For those, give Init no adapter, and use stock PEFT on top."
# Why these methods of PEFT's model or tuner raise, and what to do.
REFUSED = {
    "get_prompt": _NO_PROMPT,
    "get_prompt_embedding_to_save": _NO_PROMPT,
    "inject_adapter": "Use add_adapter(name, config).",
    "subtract_mutated_init": "A saved adapter has its start subtracted already, and fits the original base.",
}


class _Tuner(nn.Module):
    """Stands where PEFT has its tuner, so that the model is `base_model.model`."""

    get_model_config = staticmethod(BaseTuner.get_model_config)

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "model":
                raise
            return getattr(Answers(self.model) if name in NAMES else self.model, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if KEYWORD in kwargs:
            return call_by_row(self.model, self.model, args, kwargs)
        return self.model(*args, **kwargs)

    def supports_lora_conversion(self, adapter_name: str = "default") -> bool:
        """PEFT's `convert_to_lora` takes only its own layers."""
        return False


class AdaptedModel(Shell, PeftModel):
    """A `PeftModel` whose adapters are optlinear's. `shell_for` makes one."""

    _is_prompt_learning = False
    from_pretrained = PeftModel.from_pretrained

    def __init__(self, model: nn.Module) -> None:
        nn.Module.__init__(self)
        self.base_model = _Tuner(model)
        self.training = self.base_model.training = model.training

    def __setattr__(self, name: str, value: Any) -> None:
        # PEFT hands this to the model at each `generate`.
        if name == "generation_config":
            self.inner.generation_config = value
        else:
            super().__setattr__(name, value)

    @property
    def inner(self) -> Any:
        return self.base_model.model

    @property
    def peft_type(self) -> Any:  # type: ignore[override]
        return Answers(self.inner).active_peft_config.peft_type

    @property
    def active_adapters(self) -> list[str]:
        return self.base_model.active_adapters()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.base_model.forward(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        if KEYWORD in kwargs:
            return generate_by_row(self.inner, self.inner.generate, args, kwargs)
        return self.inner.generate(*args, **kwargs)

    def prepare_inputs_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner.prepare_inputs_for_generation(*args, **kwargs)

    def get_layer_status(self) -> Any:
        return PeftModel.get_layer_status(self)

    def load_adapter(  # type: ignore[override]
        self, model_id: PathLike, adapter_name: str, is_trainable: bool = False, **options: Any
    ) -> _IncompatibleKeys:
        """As in PEFT, a new adapter does not become active, and an old one only gets new values."""
        allow_other_base = options.pop("allow_other_base", False)
        model, stored = manage.ready_for(self.inner, adapter_name), open_adapter(model_id, options)
        known = adapter_names(model)
        with manage.keeping_modes(model):
            load_active(model, stored, adapter_name, allow_other_base)
        Answers(model).set_requires_grad([n for n in adapter_names(model) if n not in known], is_trainable)
        if not is_trainable:
            self.eval()
        return _IncompatibleKeys([], [])

    def save_pretrained(  # type: ignore[override]
        self,
        save_directory: PathLike,
        safe_serialization: bool = True,
        selected_adapters: Sequence[str] | None = None,
        save_embedding_layers: str | bool = "auto",
        is_main_process: bool = True,
        path_initial_model_for_weight_conversion: PathLike | None = None,
        **options: Any,
    ) -> None:
        """PEFT's options, for a script that was written for it. An error here would cost the whole run."""
        given: Mapping[str, Tensor] | None = options.get("state_dict")
        options |= {"state_dict": inner_state(given)} if given else {}
        if not safe_serialization and safe_serialization is not None:
            warn("The adapter is written as safetensors, which PEFT opens too, and not as a pickle.")
        # `save_embedding_layers` has nothing to do: the file always has the rows that differ from the base's.
        save_pretrained(
            self.inner,
            save_directory,
            is_main_process=is_main_process,
            selected_adapters=selected_adapters,
            path_initial_model_for_weight_conversion=path_initial_model_for_weight_conversion,
            **options,
        )


def _handed_on(name: str) -> property:
    return property(lambda self: getattr(self.base_model, name))


def _refusal(name: str) -> Any:
    def refuse(self: nn.Module, *args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedError(f"{name} does not work on optlinear's adapters. {REFUSED[name]}")

    return refuse


# PEFT's versions of these would look for PEFT's layers.
for _name in NAMES:
    if _name not in vars(AdaptedModel):
        setattr(AdaptedModel, _name, _handed_on(_name))
for _name in REFUSED:
    setattr(AdaptedModel if hasattr(PeftModel, _name) else _Tuner, _name, _refusal(_name))


@cache
def _shell_class(model_class: Any, task: str | None) -> type[AdaptedModel]:
    """PEFT's class for the task, with a `forward` from whose signature trainers find labels and columns."""
    stock = MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(task, PeftModel)

    def forward(self: AdaptedModel, *args: Any, **kwargs: Any) -> Any:
        return AdaptedModel.forward(self, *args, **kwargs)

    def reduce(self: AdaptedModel, protocol: int) -> tuple[Any, ...]:
        return _blank, (model_class, task), self.__getstate__()

    vars(forward)["__signature__"] = inspect.signature(model_class.forward)
    own = {"forward": forward, "__reduce_ex__": reduce, "__module__": __name__}
    return type(stock.__name__, (AdaptedModel, stock), own)


def _blank(model_class: type, task: str | None) -> AdaptedModel:
    return object.__new__(_shell_class(model_class, task))


def shell_for(model: Any) -> AdaptedModel:
    task = peft_task_type(model, bool(choices_of(model).task_heads)) if is_transformers_model(model) else None
    model_class: type = own_class(model)
    return _shell_class(model_class, task)(model)
