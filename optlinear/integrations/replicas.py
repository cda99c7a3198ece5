"""Checking, when an engine takes a frozen model, that all ranks loaded the same checkpoint.

An unsharded load involves no other rank. The engine then gives every rank rank 0's parameters, but not its
frozen weights.
"""

from functools import partial
from typing import Any

from torch import nn

from optlinear.integrations.patching import Function, Patch
from optlinear.layers.record import state_of
from optlinear.layers.sites import is_prepared
from optlinear.weight import ranks


def _require_one_base(model: nn.Module) -> None:
    if ranks.has_peers() and is_prepared(model):
        states = ((path, state) for path, module in model.named_modules() if (state := state_of(module)))
        samples = {
            f"{path}.{k}".lstrip("."): v for path, state in states for k, v in state.base_samples.items()
        }
        ranks.require_same_weights(partial(ranks.exchange, "Starting the engine"), samples)


def _wrapping(group: str, stock: Function) -> Function:
    """`group` is the engine's attribute for the ranks that hold the same model."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if ranks.is_everyone(getattr(self, group, None)):
            _require_one_base(self.module)

    return __init__


def _prepare_fsdp2(stock: Function) -> Function:
    def prepare(self: Any, *args: Any) -> Any:
        for model in args:
            if isinstance(model, nn.Module):
                _require_one_base(model)
        return stock(self, *args)

    return prepare


def _ddp(module: Any) -> list[Patch]:
    return [Patch(module.DistributedDataParallel, "__init__", "module", partial(_wrapping, "process_group"))]


def _deepspeed(module: Any) -> list[Patch]:
    return [Patch(module.DeepSpeedEngine, "__init__", "model", partial(_wrapping, "data_parallel_group"))]


def _accelerate(module: Any) -> list[Patch]:
    return [Patch(module.Accelerator, "_prepare_fsdp2", "args", _prepare_fsdp2)]


MODULES = [
    ("torch.nn.parallel", _ddp),
    ("deepspeed.runtime.engine", _deepspeed),
    ("accelerate", _accelerate),
]
