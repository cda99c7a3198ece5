"""`generate` for frozen models: fused steps, and ranks whose texts end at different lengths."""

import inspect
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from transformers import GenerationMixin, PreTrainedModel
from transformers.generation.configuration_utils import ALL_STATIC_CACHE_IMPLEMENTATIONS
from transformers.integrations import is_fsdp_managed_module

from optlinear.interop.engines import is_under_zero3
from optlinear.layers.sites import frozen_weights
from optlinear.layers.state import role_of
from optlinear.patches.patching import Function, Patch
from optlinear.routes.fused_decoding import fused_decoding
from optlinear.weight import ranks

_is_synced: ContextVar[bool] = ContextVar("optlinear_synced", default=False)


def _generate(stock: Function) -> Function:
    """Wrap `generate`. A rank that finishes early keeps sending its shards to the others.

    Under ZeRO-3 or FSDP2 it must run empty steps instead.
    """
    position = list(inspect.signature(stock).parameters).index("synced_gpus") - 1

    def generate(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        if role_of(self) is None:
            return stock(self, *args, **kwargs)
        with fused_decoding(self):
            return (among_ranks if ranks.has_peers() else stock)(self, *args, **kwargs)

    def among_ranks(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        synced = args[position] if len(args) > position else kwargs.get("synced_gpus")
        has_engine = is_fsdp_managed_module(self) or any(map(is_under_zero3, self.parameters()))
        if synced is None and has_engine and len(args) <= position:
            kwargs["synced_gpus"] = True
        with ExitStack() as stack:
            stack.callback(_is_synced.reset, _is_synced.set(has_engine if synced is None else synced))
            for gatherer in dict.fromkeys(weight.placement.gatherer for weight in frozen_weights(self)):
                stack.enter_context(gatherer.serving())
            return stock(self, *args, **kwargs)

    return generate


def _prepare_cache(stock: Function) -> Function:
    """Empty steps are written to the cache too, so a static one needs room for the slowest rank's."""
    signature = inspect.signature(stock)

    def prepare(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(self, *args, **kwargs).arguments if _is_synced.get() else None
        if (
            given is None
            or given["generation_config"].cache_implementation not in ALL_STATIC_CACHE_IMPLEMENTATIONS
        ):
            return stock(self, *args, **kwargs)
        own_steps = given["generation_config"].max_new_tokens or 0
        most_steps = torch.tensor(own_steps or given["max_cache_length"], device=self.device)
        dist.all_reduce(most_steps, dist.ReduceOp.MAX)
        given["max_cache_length"] += int(most_steps) - own_steps
        return stock(**given)

    return prepare


def patches(model_class: type) -> list[Patch]:
    # Whisper's own `generate` has a default for `synced_gpus`, which it passes on.
    owners = [
        cls
        for cls in model_class.__mro__
        if inspect.isfunction(own := vars(cls).get("generate"))
        and "synced_gpus" in inspect.signature(own).parameters
    ]
    return [
        *(Patch(cls, "generate", "synced_gpus", _generate) for cls in owners),
        Patch(
            GenerationMixin,
            "_prepare_cache_for_generation",
            "generation_config max_cache_length",
            _prepare_cache,
        ),
    ]
