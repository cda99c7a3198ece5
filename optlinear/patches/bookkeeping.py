"""Letting the code that ties, shards or looks up parameters see the registered ones.

On a module with trained token rows or an adapter's own copy, `module.weight` is the adapter's version, so
that whoever computes with it is right. These functions mean the frozen original. No other module is affected.
"""

from functools import cache
from pkgutil import resolve_name
from typing import Any

import torch

from optlinear.errors import UnsupportedError
from optlinear.layers.parameters import registered_tensors
from optlinear.patches.patching import Function, Patch, install_for_good
from optlinear.weight.ranks import world_size

# Owner, attribute, and the parameters that it must have.
_BOOKKEEPERS = [
    ("torch.nn:Module", "get_parameter", "target"),
    ("torch.nn:Module", "get_buffer", "target"),
    ("transformers:PreTrainedModel", "tie_weights", "self"),
    ("accelerate:Accelerator", "prepare", "self"),
    ("accelerate:Accelerator", "prepare_model", "model"),
]
_DISTRIBUTED = [
    ("torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam", "reset_sharded_param", "self"),
    ("torch.distributed.checkpoint.state_dict", "_get_fqns", "model"),
]


def _on_registered(original: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        with registered_tensors():
            return original(*args, **kwargs)

    return call


@cache
def known_patches() -> dict[tuple[str, str, str], Patch | None]:
    """Import and check each target. None stands for one that has changed, which most models never need."""
    found: dict[tuple[str, str, str], Patch | None] = {}
    for target in _BOOKKEEPERS + _DISTRIBUTED * torch.distributed.is_available():
        owner, name, parameters = target
        try:
            patch = Patch(resolve_name(owner), name, parameters, _on_registered)
            patch.replacement()
            found[target] = patch
        except (AttributeError, ImportError, UnsupportedError):
            found[target] = None
    return found


def install() -> None:
    for target, patch in known_patches().items():
        if patch is not None:
            install_for_good(patch)
        elif target in _BOOKKEEPERS or world_size() > 1:
            owner, name, _ = target
            raise UnsupportedError(
                f"{owner}.{name} has changed in this version, so with modules_to_save, trained token rows or "
                "an adapter on a dense layer it could take the adapter's weight for the model's. Upgrade "
                "optlinear, or install an earlier version of that library."
            )
