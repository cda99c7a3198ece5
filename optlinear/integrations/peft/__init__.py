"""Being an adapter model to PEFT, and to the code that asks PEFT. Importing this does not import PEFT."""

from typing import Any

from torch import nn

from optlinear.errors import StateError
from optlinear.integrations.internals.engines import unwrap
from optlinear.integrations.peft.recognition import has_own_adapters


def as_peft(model: nn.Module) -> Any:
    """A real `PeftModel` over the same layers, for code that insists on one. Nothing is copied."""
    from optlinear.integrations.peft.shell import AdaptedModel

    model = unwrap(model)
    if not has_own_adapters(model):
        raise StateError(
            "as_peft needs a model whose adapters are all optlinear's, and at least one. Give Init an "
            "adapter's config, or call optlinear.add_adapter."
        )
    return AdaptedModel(model)
