"""Letting the code that ties, shards or looks up parameters see the registered ones.

On a module with trained token rows or an adapter's own copy, `module.weight` is the adapter's version, so
that whoever computes with it is right. These functions mean the frozen original. No other module is affected.
"""

from functools import cache
from pkgutil import resolve_name
from typing import Any

import torch

from optlinear.errors import UnsupportedError
from optlinear.integrations.patching import Function, Patch, install_for_good
from optlinear.layers.parameters import registered_tensors
from optlinear.log import warn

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
def known_patches() -> list[Patch]:
    """Import and check each target. One that has changed gets a warning: most models never need it."""
    found = []
    for owner, name, parameters in _BOOKKEEPERS + _DISTRIBUTED * torch.distributed.is_available():
        try:
            patch = Patch(resolve_name(owner), name, parameters, _on_registered)
            patch.replacement()
            found.append(patch)
        except (AttributeError, ImportError, UnsupportedError):
            warn(
                f"{owner}.{name} has changed in this version, so with modules_to_save or trained token rows "
                "it may take an adapter's weight for the model's. Upgrade optlinear."
            )
    return found


def install() -> None:
    for patch in known_patches():
        install_for_good(patch)
