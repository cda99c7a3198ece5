"""A second set of modules for a live model, with the user's changes and without any trainer's or engine's."""

import copy
import pickle
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from optlinear.adapters.method import Adapter
from optlinear.interop.engines import own_class, wrapped_module
from optlinear.interop.trainers import own_attributes
from optlinear.layers.host import named_adapters
from optlinear.layers.sites import frozen_weights
from optlinear.layers.state import find_state


def copy_modules(model: nn.Module, tensors: Mapping[int, Tensor] | None = None) -> dict[nn.Module, Any]:
    """Copy each module of `model`, without optlinear's hooks. The copies are called its twins.

    Twins share the parameters, buffers and frozen weights, except those that `tensors` replaces by `id`.
    """
    modules = [module for module in model.modules() if wrapped_module(module) is None]
    twins = {module: object.__new__(own_class(module)) for module in modules}
    for wrapper in reversed(list(model.modules())):
        inner = wrapped_module(wrapper)
        if inner is not None:
            twins[wrapper] = twins[inner]
    state = find_state(model)
    shared = [*model.parameters(), *model.buffers(), *frozen_weights(model), state and state.tokens.tokenizer]
    shared += [t for _, _, _, adapter in named_adapters(model, Adapter) for t in adapter.shared_tensors()]
    memo: dict[int, Any] = {id(item): item for item in shared}
    memo |= {**(tensors or {}), **{id(module): twin for module, twin in twins.items()}}
    for module in modules:
        vars(twins[module]).update({name: _copied(v, memo) for name, v in own_attributes(module).items()})
    return twins


def _copied(value: object, memo: dict[int, Any]) -> object:
    """What cannot be copied, such as a lock or a tensor that a forward pass left behind, is shared."""
    known = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except (TypeError, RuntimeError, pickle.PicklingError):
        # Forget the parts that were half made.
        while len(memo) > known:
            memo.popitem()
        return value
