"""What the post-init step decided about a model. Adapters themselves live in the layers."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from optlinear.layers.host import AdapterHost

_ATTRIBUTE = "_optlinear"


@dataclass
class ModelState:
    """A record kept on the root module.

    Attributes:
        dense: Why each of these sites stayed dense.
        unadapted: Why each of these targets got no adapter.
        task_heads: Modules that every new adapter trains and stores.
        token_ids: Rows that every new adapter trains and stores.
        token_changes: None if no tokenizer was ever given.
    """

    dense: dict[str, str] = field(default_factory=dict)
    unadapted: dict[str, str] = field(default_factory=dict)
    task_heads: tuple[str, ...] = ()
    token_ids: tuple[int, ...] = ()
    token_changes: list[str] | None = None
    tokenizer: Any = None
    revision: str | None = None


def state_of(model: nn.Module) -> ModelState | None:
    return vars(model).get(_ATTRIBUTE)


def set_state(model: nn.Module, state: ModelState | None) -> None:
    if state is None:
        vars(model).pop(_ATTRIBUTE, None)
    else:
        setattr(model, _ATTRIBUTE, state)


def unwrap(model: nn.Module) -> Any:
    """The model inside DDP, a DeepSpeed engine or `torch.compile`, whose names the files use."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, but got a {type(model).__name__}.")
    while not isinstance(model, AdapterHost):
        wrapper = type(model).__module__.startswith(("torch.nn.parallel", "torch._dynamo", "deepspeed"))
        inner = model._modules.get("module", model._modules.get("_orig_mod")) if wrapper else None
        if inner is None:
            break
        model = inner
    return model


def own_class(model: nn.Module) -> Any:
    """The model's class, beneath the one that `fully_shard` gives it."""
    return next(cls for cls in type(model).__mro__ if not cls.__name__.startswith("FSDP"))


def find_state(model: nn.Module) -> ModelState | None:
    """The record of the model, or of the one that it wraps."""
    return next((state for module in model.modules() if (state := state_of(module)) is not None), None)


def note_tokens(model: nn.Module | None, tokenizer: Any, changes: list[str]) -> None:
    """Record token repairs for `report`, and the tokenizer for `save_adapter`."""
    state = None if model is None else find_state(model)
    if state is not None:
        state.tokenizer = tokenizer
        state.token_changes = [*(state.token_changes or ()), *changes]
