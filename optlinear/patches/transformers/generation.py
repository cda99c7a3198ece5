"""`generate` for frozen models: fused steps, `adapter_names=`, and ranks that finish apart."""

import copy
import inspect
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from transformers import GenerationConfig, PreTrainedModel
from transformers.generation.configuration_utils import ALL_STATIC_CACHE_IMPLEMENTATIONS
from transformers.integrations import is_fsdp_managed_module

from optlinear.errors import UnsupportedError
from optlinear.interop.batches import main_inputs
from optlinear.interop.engines import is_under_zero3
from optlinear.layers.call_adapters import ONE_AT_A_TIME
from optlinear.layers.experts import owned_experts
from optlinear.layers.sites import frozen_weights
from optlinear.model.mixed.calls import KEYWORD, call_by_row
from optlinear.model.mixed.splitting import current_batch
from optlinear.patches.patch import Function
from optlinear.routes.parts.generation import generating
from optlinear.weight import ranks

# transformers' own number of new tokens, when no length is set.
_DEFAULT_STEPS = 20
_PROMPTS = ("inputs", "input_ids", "inputs_embeds", "decoder_input_ids")


def generating_classes(mixin: type, model_class: type | None) -> list[type]:
    """Each of the model's classes with a `generate`. Whisper's has its own default for `synced_gpus`."""
    methods = {cls: vars(cls).get("generate") for cls in (model_class or mixin).__mro__}
    return [
        cls
        for cls, method in methods.items()
        if inspect.isfunction(method) and "synced_gpus" in inspect.signature(method).parameters
    ]


def generate(stock: Function) -> Function:
    signature = inspect.signature(stock)

    def fused(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        with generating(self):
            if not ranks.has_peers():
                return stock(self, *args, **kwargs)
            named = dict(zip(list(signature.parameters)[1:], args, strict=False))
            return _among_ranks(stock, self, named | kwargs)

    def by_row(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        if KEYWORD not in kwargs:
            _require_same_rows(self, args, kwargs)
            return fused(self, *args, **kwargs)
        return generate_by_row(self, partial(fused, self), args, kwargs)

    return by_row


def generate_by_row(
    model: PreTrainedModel, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call `function`, a `generate` of the model, as the `adapter_names` in `kwargs` ask."""
    config = next((value for value in args if isinstance(value, GenerationConfig)), None)
    setting = partial(_setting, model, {"generation_config": config} | kwargs)
    if kwargs[KEYWORD] is not None and setting("cache_implementation") == "paged":
        raise UnsupportedError(
            "adapter_names= cannot follow the rows in continuous batching. Use another "
            "cache_implementation, or set_adapter."
        )
    copies = max(setting("num_beams") or 1, setting("num_return_sequences") or 1)
    return call_by_row(model, function, args, kwargs, copies)


def _require_same_rows(model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """For a `generate` inside one with `adapter_names=`. Whisper's goes on with only the unfinished rows."""
    batch = current_batch()
    if batch is None or batch.places.keys().isdisjoint(model.modules()):
        return
    if any(len(x) != batch.groups.count for x in main_inputs(model, args, kwargs)[:1]):
        raise UnsupportedError(
            f"adapter_names= cannot choose by row, since {type(model).__name__} goes on with another batch "
            f"than it was given. {ONE_AT_A_TIME}"
        )


def _among_ranks(stock: Function, model: PreTrainedModel, arguments: dict[str, Any]) -> Any:
    """A rank that finishes early keeps helping the others. Under ZeRO-3 or FSDP2 it runs empty steps."""
    has_engine = is_fsdp_managed_module(model) or any(map(is_under_zero3, model.parameters()))
    if has_engine and arguments.get("synced_gpus") is None:
        arguments["synced_gpus"] = True
    if arguments.get("synced_gpus"):
        _make_room_for_empty_steps(model, arguments)
    experts = owned_experts(model)
    with ExitStack() as stack:
        for gatherer in dict.fromkeys(weight.placement.gatherer for weight in frozen_weights(model)):
            served = [own for own in experts if own.weight.placement.gatherer is gatherer]
            stack.enter_context(gatherer.serving(served))
        return stock(model, **arguments)


def _setting(model: PreTrainedModel, arguments: dict[str, Any], name: str) -> Any:
    """A setting of `generate`: the call's own, or that of its config, or that of the model's."""
    if name in arguments:
        return arguments[name]
    given = getattr(arguments.get("generation_config"), name, None)
    return getattr(model.generation_config, name, None) if given is None else given


def _make_room_for_empty_steps(model: PreTrainedModel, arguments: dict[str, Any]) -> None:
    """Empty steps are written to the cache too, so a static one needs room for the slowest rank's."""
    setting = partial(_setting, model, arguments)
    if setting("cache_implementation") not in ALL_STATIC_CACHE_IMPLEMENTATIONS:
        return
    own_steps = setting("max_new_tokens") or setting("max_length") or _DEFAULT_STEPS
    most_steps = torch.tensor(own_steps, device=model.device)
    dist.all_reduce(most_steps, dist.ReduceOp.MAX)
    prompts = [arguments[name] for name in _PROMPTS if arguments.get(name) is not None]
    prompt_length = max((prompt.shape[1] for prompt in prompts), default=1)
    length = max(prompt_length + int(most_steps), setting("max_cache_len") or 0)
    if arguments.get("generation_config") is None or "max_cache_len" in arguments:
        arguments["max_cache_len"] = length
    else:
        # transformers warns of a setting that is passed beside a config.
        arguments["generation_config"] = copy.copy(arguments["generation_config"])
        arguments["generation_config"].max_cache_len = length
