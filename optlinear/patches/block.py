"""The patches that are in place while any thread is inside `Init`. Each acts only on such a thread."""

from typing import Any

import torch
from torch import nn

from optlinear.layers.linear import OptimizedLinear
from optlinear.loading.scope import current_block, suspended
from optlinear.patches import bookkeeping
from optlinear.patches.patching import Function, Patch, SharedPatches


def _waiting_linear(original: Function) -> Function:
    def __init__(self: nn.Linear, *args: Any, **kwargs: Any) -> None:
        block = current_block()
        if block is None or type(self) is not nn.Linear or not (settings := block.settings).freezes:
            return original(self, *args, **kwargs)
        rng_state = torch.get_rng_state()
        original(self, *args, **kwargs)
        layer = OptimizedLinear.adopt(self)
        layer.wait(settings, rng_state)
        block._note_layer(layer)

    return __init__


def _plain_layers(original: Function) -> Function:
    """The linear layers that this makes are adapters or resized heads, not parts of a model being built."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with suspended():
            return original(*args, **kwargs)

    return call


def _patches() -> list[Patch]:
    # These take seconds to import, so `import optlinear` leaves them alone. The first refuses a version
    # of transformers on which the others might not import.
    from optlinear.patches.transformers import seams  # noqa: I001
    from optlinear.loading.hf import version
    from optlinear.patches.transformers import adapter_folders
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTuner
    from transformers import PreTrainedModel

    version.check_names()
    bookkeeping.known_patches()
    return [
        Patch(nn.Linear, "__init__", "", _waiting_linear),
        Patch(PreTrainedModel, "_get_resized_lm_head", "", _plain_layers),
        Patch(BaseTuner, "inject_adapter", "", _plain_layers),
        Patch(PeftModel, "__init__", "", _plain_layers),
        Patch(PeftModel, "add_adapter", "", _plain_layers),
        *seams.PATCHES,
        *adapter_folders.patches(),
    ]


PATCHES = SharedPatches(_patches)
