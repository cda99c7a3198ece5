"""Marking the transformers models that have frozen weights, so that the patches act on them."""

from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel

from optlinear.layers.frozen_host import FrozenHost
from optlinear.layers.ownership import ownership
from optlinear.layers.packed_table import packed_table
from optlinear.layers.pending import peek_parameters
from optlinear.layers.state import marks_of
from optlinear.layers.unfrozen import watch_parameters
from optlinear.routes.hf.forwards import install_forwards
from optlinear.weight.frozen import FrozenWeight


def leading_weight(model: nn.Module) -> FrozenWeight | None:
    """The packed weight, if any, that stands where the plain model has its first parameter."""
    for module in model.modules():
        if isinstance(module, FrozenHost) and module.base is not None:
            return module.base
        table = packed_table(module)
        if table is not None:
            return table.weight.first
        if peek_parameters(module):
            break
    return None


def _frozen_models(module: nn.Module, is_inner: bool = False) -> Iterator[tuple[PreTrainedModel, bool]]:
    """Each transformers model that has frozen weights, and whether it is inside another."""
    is_model = isinstance(module, PreTrainedModel)
    if is_model and ownership(module).has_base:
        yield module, is_inner
    for child in module.children():
        yield from _frozen_models(child, is_inner or is_model)


def mark_models(root: nn.Module) -> list[PreTrainedModel]:
    """Switch the patches on for the frozen transformers models in `root`. Returns the outermost ones."""
    models = list(_frozen_models(root))
    for model, is_inner in models:
        marks = marks_of(model)
        marks.role = "part" if is_inner or marks.role == "part" else "whole"
        marks.starts_packed = leading_weight(model) is not None
    return [model for model, is_inner in models if not is_inner]


def prepare_models(root: nn.Module) -> None:
    """Bring the transformers models in `root` in line with their adapters. Idempotent."""
    for model in mark_models(root):
        watch_parameters(model)
        install_forwards(model)
