"""The `PeftModel` that `as_peft` gives. It has no layers of its own, and hands each call to the model."""

from collections.abc import Mapping
from typing import Any

from peft import PeftModel
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys

from optlinear.checkpoint.saving import save_pretrained
from optlinear.errors import UnsupportedError
from optlinear.interop.engines import Shell
from optlinear.layers.host import adapter_names, hosts
from optlinear.model import manage
from optlinear.model.adapter_loading import load_active
from optlinear.patches.peft.answers import NAMES, Answers, open_adapter
from optlinear.patches.peft.shown import without_prefix


class _Tuner(nn.Module):
    """Stands where PEFT has its tuner, so that the model is `base_model.model`."""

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
        return self.model(*args, **kwargs)

    def enable_adapter_layers(self) -> None:
        self.enable_adapters()

    def disable_adapter_layers(self) -> None:
        self.disable_adapters()


class AdaptedModel(Shell, PeftModel):
    """A `PeftModel` whose adapters are optlinear's."""

    _is_prompt_learning = False

    def __init__(self, model: nn.Module) -> None:
        nn.Module.__init__(self)
        self.base_model = _Tuner(model)
        self.training = self.base_model.training = model.training

    @property
    def inner(self) -> Any:
        return self.base_model.model

    @property
    def peft_type(self) -> Any:  # type: ignore[override]
        return Answers(self.inner).active_peft_config.peft_type

    @property
    def active_adapters(self) -> list[str]:
        return self.base_model.active_adapters()

    @property
    def has_active_enabled_adapter(self) -> bool:
        return any(host.active or host.merged for _, host in hosts(self.inner))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner(*args, **_for_whole_batch(kwargs))

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner.generate(*args, **_for_whole_batch(kwargs))

    def load_adapter(  # type: ignore[override]
        self, model_id: Any, adapter_name: str, is_trainable: bool = False, **options: Any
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

    def save_pretrained(self, save_directory: Any, **options: Any) -> None:  # type: ignore[override]
        given: Mapping[str, Tensor] | None = options.get("state_dict")
        options |= {"state_dict": without_prefix(given)} if given else {}
        save_pretrained(self.inner, save_directory, **options)


def _for_whole_batch(kwargs: dict[str, Any]) -> dict[str, Any]:
    if kwargs.pop("adapter_names", None) is not None:
        raise UnsupportedError(
            "adapter_names= chooses an adapter for each sequence, which is not implemented. Call set_adapter "
            "for each batch."
        )
    return kwargs


def _handed_on(name: str) -> property:
    return property(lambda self: getattr(self.base_model, name))


# PEFT's versions of these would look for PEFT's layers.
for _name in NAMES:
    if _name not in vars(AdaptedModel):
        setattr(AdaptedModel, _name, _handed_on(_name))
