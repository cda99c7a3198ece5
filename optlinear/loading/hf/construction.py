"""Running a model's constructor without giving its weights any memory."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedConfig, PreTrainedModel, initialization
from transformers.modeling_utils import set_quantized_state

from optlinear.errors import ConfigError
from optlinear.loading.scope import suspended

# Matrices above the first size are parameters' weights. No buffer is as large as the second.
_SMALL, _HUGE = 1 << 14, 1 << 27
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)


def is_custom(cls: type) -> bool:
    """Whether a class is the user's or a checkpoint's, and so may follow the rules of transformers 4."""
    return not cls.__module__.startswith(("transformers.", "torch."))


def _is_weight(tensor: Tensor) -> bool:
    return tensor.dim() > 1 and tensor.numel() > _SMALL


class _HugeOnMeta(TorchFunctionMode):
    """Puts huge tensors on meta, and fills small empty ones with NaN, to show if nothing sets them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES and (shaped := func(*args, **kwargs | {"device": "meta"})).numel() > _HUGE:
            return shaped
        # `skip_init` builds on meta, then asks for memory like this.
        if func is torch.empty_like and args and args[0].is_meta and _is_weight(args[0]):
            return func(*args, **kwargs | {"device": "meta"})
        made = func(*args, **kwargs)
        if func in (torch.empty, torch.empty_like) and made.is_floating_point() and not _is_weight(made):
            made.detach().fill_(torch.nan)
        return made


@contextmanager
def weights_on_meta() -> Iterator[None]:
    """Buffers and small parameters get the values that their constructors give them; weights get none.

    Code written for transformers 4 computes its buffers in `__init__` alone, so on meta they would be lost.
    """
    thread, moved = threading.get_ident(), WeakIdKeyDictionary()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if threading.get_ident() != thread or parameter.is_meta or not _is_weight(parameter):
            return None
        return moved.setdefault(parameter, nn.Parameter(parameter.to("meta"), parameter.requires_grad))

    hook = register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
    with hook, torch.device("cpu"), _HugeOnMeta():
        yield


@contextmanager
def without_weights(keep_small: bool) -> Iterator[None]:
    """A model built here is on meta, or with `keep_small` its weights are. DeepSpeed's `zero.Init` is off."""
    device = weights_on_meta() if keep_small else torch.device("meta")
    with device, initialization.meta_device_safe_creation_ops(), set_quantized_state():
        yield


def take_values(model: nn.Module) -> dict[str, Tensor]:
    """Leave every parameter and buffer on meta, and return the values that some of them had, by key."""
    values: dict[str, Tensor] = {}
    moved: dict[int, Tensor] = {}
    for path, module in model.named_modules():
        vars(module).pop("_is_hf_initialized", None)
        tables: tuple[dict[str, Any], ...] = (module._parameters, module._buffers)
        for table, name, tensor in [(own, *item) for own in tables for item in own.items()]:
            if tensor is not None and tensor.is_meta:
                vars(tensor).pop("_is_hf_initialized", None)
            elif tensor is not None:
                values[f"{path}.{name}" if path else name] = tensor
                like = tensor.detach().to("meta")
                like = nn.Parameter(like, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else like
                table[name] = moved.setdefault(id(tensor), like)
    return values


def is_text_class(config: PreTrainedConfig, class_name: str | None) -> bool:
    """Whether that class of transformers is only the language model inside the model of `config`."""
    cls: Any = getattr(transformers, class_name, None) if isinstance(class_name, str) else None
    return hasattr(cls, "config_class") and cls.config_class is config.sub_configs.get("text_config")


def skeleton_of_class(cls: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    """As `skeleton`, for a class that is at hand. That may be the user's own."""
    with suspended(), torch.random.fork_rng([]), without_weights(keep_small=is_custom(cls)):
        model = cls._from_config(config, dtype=config.dtype or torch.float32)
    take_values(model)
    return model


def skeleton(
    config: PreTrainedConfig,
    dtype: torch.dtype | None = None,
    class_name: str | None = None,
    trust_remote_code: bool = False,
) -> PreTrainedModel:
    """The plain model on meta. Its class is `class_name`, else the config's own, else its causal LM."""
    config = copy.deepcopy(config)
    options = {"dtype": dtype or config.dtype or torch.float32}
    name = class_name or next(iter(config.architectures or ()), None)
    cls: Any = getattr(transformers, name, None) if isinstance(name, str) else None
    with suspended(), torch.random.fork_rng([]), without_weights(keep_small=trust_remote_code):
        if PreTrainedModel in getattr(cls, "__mro__", ()) and not trust_remote_code:
            return cls._from_config(
                config.get_text_config() if is_text_class(config, name) else config, **options
            )
        try:
            model = transformers.AutoModelForCausalLM.from_config(
                config, trust_remote_code=trust_remote_code, **options
            )
        except ValueError as error:
            raise ConfigError(
                f"No model class is known for this config: {str(error).splitlines()[0]}"
            ) from None
    take_values(model)
    return model
