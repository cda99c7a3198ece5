"""Installing the faster head, loss, attention and parts on a frozen transformers model."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel
from transformers.loss import loss_utils
from transformers.loss.loss_utils import LOSS_MAPPING

from optlinear.interop.engines import is_under_fsdp2
from optlinear.interop.own_code import is_written_in
from optlinear.layers.host import WeaklyBound, has_hook
from optlinear.layers.state import marks_of
from optlinear.routes.head import head_forward
from optlinear.routes.head_obstacles import is_plain_head
from optlinear.routes.hf.parts import install_parts
from optlinear.routes.logits import LazyLogits
from optlinear.routes.loss import chunked_cross_entropy
from optlinear.routes.untouched import StandIn
from optlinear.routes.widening import widened_forward, widened_parts
from optlinear.training.overflow import guard_against_overflow


class ChunkedLoss:
    """transformers' `ForCausalLMLoss`, in chunks if nobody has read the logits or patched that loss.

    Attributes:
        loss_type: The model's key in transformers' table of losses.
    """

    def __init__(self, loss_type: str) -> None:
        self.loss_type = loss_type

    def is_stock(self) -> bool:
        stock = LOSS_MAPPING[self.loss_type]
        return (
            stock is loss_utils.ForCausalLMLoss
            and is_written_in(stock, loss_utils.__name__)
            and is_written_in(loss_utils.fixed_cross_entropy, loss_utils.__name__)
            and is_written_in(F.cross_entropy, F.__name__)
        )

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        # The logits are lazy only if `is_stock` held when this pass began.
        if not isinstance(logits, LazyLogits) or not logits.is_pending or logits.shape[-1] != vocab_size:
            return LOSS_MAPPING[self.loss_type](
                logits=logits,
                labels=labels,
                vocab_size=vocab_size,
                num_items_in_batch=num_items_in_batch,
                ignore_index=ignore_index,
                shift_labels=shift_labels,
                **kwargs,
            )
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        return chunked_cross_entropy(logits, shift_labels, ignore_index, num_items_in_batch)


def _expect_loss(model: PreTrainedModel, args: object, kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_compiling():
        return
    head, loss = model.get_output_embeddings(), vars(model).get("_loss_function")
    if head is None or kwargs.get("labels") is None or not isinstance(loss, ChunkedLoss):
        return
    if loss.is_stock():
        is_freed_early = is_under_fsdp2(model) or is_under_fsdp2(head)
        marks_of(head).loss_follows = "copy" if is_freed_early else "share"


def _expect_nothing(model: PreTrainedModel, args: object, output: object) -> None:
    head = None if torch.compiler.is_compiling() else model.get_output_embeddings()
    if head is not None:
        marks_of(head).loss_follows = None


def install_forwards(model: PreTrainedModel) -> None:
    """Install them, except where the user has set a `forward` or a loss. A second call changes nothing."""
    guard_against_overflow(model)
    for part in widened_parts(model):
        marks_of(part).is_widened = True
        vars(part).setdefault("forward", StandIn(widened_forward, part))
    install_parts(model)
    head = model.get_output_embeddings() if model.can_generate() else None
    if head is None or not is_plain_head(head):
        return
    vars(head).setdefault("forward", WeaklyBound(head_forward, head))
    # Read as transformers does, without its warning for a class that has no loss_type.
    loss_type = str(getattr(model, "loss_type", None))
    loss = ChunkedLoss(loss_type if loss_type in LOSS_MAPPING else "ForCausalLM")
    if "_loss_function" not in vars(model) and LOSS_MAPPING[loss.loss_type] is loss_utils.ForCausalLMLoss:
        model.loss_function = loss
    if not has_hook(model, _expect_loss):
        model.register_forward_pre_hook(_expect_loss, with_kwargs=True)
        model.register_forward_hook(_expect_nothing, always_call=True)


def restore_loss(model: PreTrainedModel) -> None:
    if isinstance(vars(model).get("_loss_function"), ChunkedLoss):
        del model._loss_function
