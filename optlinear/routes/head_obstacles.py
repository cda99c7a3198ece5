"""Why a head's logits are computed whole."""

from typing import Any, NamedTuple

from torch import nn

from optlinear.formats import FLOAT_DTYPES
from optlinear.interop.architectures import is_transformers_model
from optlinear.interop.engines import is_dtensor
from optlinear.interop.own_code import is_linear_patched
from optlinear.layers.host import WeaklyBound
from optlinear.layers.overlays import Overlaid
from optlinear.layers.pending import peek_parameters
from optlinear.layers.state import Obstacle
from optlinear.routes.decisions import CallObstacle
from optlinear.routes.untouched import patched

_NOT_PLAIN = Obstacle("it is not a plain, dense nn.Linear with its own forward")
_TRAINED = Obstacle(
    "it is trained, or has an adapter", "Train only single rows, with trainable_token_indices"
)
_SPLIT = Obstacle("FSDP2 has split it")
_ODD_WEIGHT = Obstacle("its weight is not a contiguous matrix of floats")
_OWN_LOSS = CallObstacle(
    "the loss is not transformers' own", "Pass labels=, and neither replace nor patch the loss function"
)


class HeadCall(NamedTuple):
    loss_follows: bool


def heads_of(model: nn.Module) -> list[nn.Module]:
    """The output embedding of each transformers model in it that generates."""
    models: list[Any] = [inner for inner in model.modules() if is_transformers_model(inner)]
    heads = (inner.get_output_embeddings() for inner in models if inner.can_generate())
    return [head for head in dict.fromkeys(heads) if head is not None]


def is_plain_head(head: nn.Module) -> bool:
    return (getattr(head, "original_class", None) or type(head)) is nn.Linear


def code_obstacle(head: nn.Module) -> Obstacle | None:
    if is_linear_patched():
        return Obstacle("torch's linear has been patched", "Leave that patch out")
    return patched([type(head), nn.Linear])


def weight_obstacle(head: nn.Module) -> Obstacle | None:
    """Why optlinear cannot multiply by this plain head's weight itself."""
    weight, bias = peek_parameters(head)["weight"], head._parameters["bias"]
    if weight.requires_grad or (bias is not None and bias.requires_grad):
        return _TRAINED
    if isinstance(head, Overlaid):
        if head.active_copy() is not None or any(host.active for host in head.added_children().values()):
            return _TRAINED
    if is_dtensor(weight):
        return _SPLIT
    if weight.dtype not in FLOAT_DTYPES or not weight.is_contiguous():
        return _ODD_WEIGHT
    return code_obstacle(head)


def of_lazy_logits(head: nn.Module, call: HeadCall | None) -> Obstacle | None:
    if call is not None:
        return weight_obstacle(head) or (None if call.loss_follows else _OWN_LOSS)
    if not is_plain_head(head) or "weight" not in peek_parameters(head):
        return _NOT_PLAIN
    return weight_obstacle(head) or (
        None if isinstance(vars(head).get("forward"), WeaklyBound) else _NOT_PLAIN
    )
