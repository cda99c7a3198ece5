"""Making a frozen model look like an adapter model to PEFT and its users. This does not import PEFT."""

from typing import Any

from torch import nn

from optlinear.errors import StateError
from optlinear.interop.engines import unwrap
from optlinear.layers.ownership import ownership


def as_peft(model: nn.Module) -> Any:
    """Wrap the model in a real `PeftModel`, for code that was written for one.

    Args:
        model: A model with at least one of optlinear's adapters.

    Returns:
        A `PeftModel` over the same layers. Nothing is copied, so training either one trains both.

    Raises:
        StateError: The model has no adapter, or has stock PEFT's.

    Examples:
        >>> import peft
        >>> isinstance(optlinear.as_peft(model), peft.PeftModel)
        True
    """
    from optlinear.patches.peft.shell import shell_for

    model = unwrap(model)
    if ownership(model).adapters != "ours":
        raise StateError(
            "as_peft needs a model whose adapters are all optlinear's, and at least one. Give Init an "
            "adapter's config, or call optlinear.add_adapter."
        )
    return shell_for(model)
