"""Switching the fused parts off, to compare against."""

from functools import partial

from optlinear.layers.state import find_marks


def unfuse(model):
    """Give each norm, MLP and attention a `forward` of its own, which optlinear then leaves alone."""
    for module in model.modules():
        if getattr(find_marks(module), "fused_forward", None):
            module.forward = partial(type(module).forward, module)
    return model
