"""What a frozen transformers model does differently. Set on the instance: its class stays the user's own."""

import sys
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from optlinear.checkpoint.saving import save_pretrained, trained_state
from optlinear.errors import StateError
from optlinear.hf.scope import suspended
from optlinear.layers.overlays import Overlaid
from optlinear.layers.sites import frozen_weights
from optlinear.training.attention import attention_forward, needs_wide_attention
from optlinear.training.checkpointing import has_hook, remove_hooks
from optlinear.training.logits import LazyLogits
from optlinear.training.loss import chunked_cross_entropy, head_forward
from optlinear.weight import ranks


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """transformers' `ForCausalLMLoss`, in chunks if nobody has read the logits."""
    if (
        not isinstance(logits, LazyLogits)
        or logits.recipe.value is not None
        or logits.shape[-1] != vocab_size
    ):
        return ForCausalLMLoss(
            logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs
        )
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    return chunked_cross_entropy(logits.recipe, shift_labels, ignore_index, num_items_in_batch)


def _expect_loss(model: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling() and (head := model.get_output_embeddings()) is not None:
        fsdp = sys.modules.get("torch.distributed.fsdp")
        frees_memory = fsdp is not None and any(isinstance(m, fsdp.FSDPModule) for m in (model, head))
        expected = kwargs.get("labels") is not None and model.loss_function is causal_lm_loss
        vars(head)["defer_logits"] = expected and ("copy" if frees_memory else True)


def _expect_nothing(model: Any, args: Any, output: Any) -> None:
    if not torch.compiler.is_compiling() and (head := model.get_output_embeddings()) is not None:
        vars(head).pop("defer_logits", None)


def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    # A rank that has finished must go on serving its shards to those that have not.
    if ranks.has_peers() and kwargs.get("synced_gpus") is None:
        sharded = any(weight.placement.shards > 1 for weight in frozen_weights(model))
        if sharded or any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
            kwargs["synced_gpus"] = True
    return type(model).generate(model, *args, **kwargs)


def _resize_token_embeddings(model: Any, *args: Any, **kwargs: Any) -> Any:
    if any(
        isinstance(table, Overlaid) for table in (model.get_input_embeddings(), model.get_output_embeddings())
    ):
        raise StateError("resize_token_embeddings would drop the adapter's trained rows. Use add_new_tokens.")
    with suspended():
        embedding = type(model).resize_token_embeddings(model, *args, **kwargs)
    install_methods(model)
    return embedding


def _refuse_saving_a_part(*args: Any, **kwargs: Any) -> None:
    raise StateError(
        "This part's save_pretrained would leave out its packed weights. Save the whole model's adapter, or "
        "take the part from merge_and_dequantize_lora(model)."
    )


_OWN_IGNORED = "_own_keys_to_ignore_on_save"
_METHODS = {
    "save_pretrained": save_pretrained,
    "generate": _generate,
    "resize_token_embeddings": _resize_token_embeddings,
}


def install_methods(model: Any) -> None:
    """Idempotent. Partials, unlike bound functions, survive pickling and deep copies."""
    for name, function in _METHODS.items():
        if hasattr(type(model), name):
            setattr(model, name, partial(function, model))
    widen_attention = needs_wide_attention(model.device)
    for part in model.modules():
        if part is not model and isinstance(part, PreTrainedModel) and frozen_weights(part):
            part.save_pretrained = _refuse_saving_a_part
        if widen_attention and "is_causal" in vars(part):
            vars(part).setdefault("forward", partial(attention_forward, part))
    vars(model).setdefault(_OWN_IGNORED, model._keys_to_ignore_on_save)
    # With exactly these missing from a checkpoint, Trainer resumes without a warning.
    model._keys_to_ignore_on_save = set(model.state_dict()) - set(trained_state(model))
    head = model.get_output_embeddings() if model.can_generate() else None
    if (getattr(head, "original_class", None) or type(head)) is not nn.Linear:
        return
    vars(head).setdefault("forward", partial(head_forward, head))
    # Read as transformers does, without its warning for a class that has no loss_type.
    stock = vars(model).get("_loss_function") or LOSS_MAPPING.get(
        getattr(model, "loss_type", None), ForCausalLMLoss
    )
    if stock is ForCausalLMLoss:
        model.loss_function = causal_lm_loss
    if not has_hook(model, _expect_loss):
        model.register_forward_pre_hook(_expect_loss, with_kwargs=True)
        model.register_forward_hook(_expect_nothing, always_call=True)


def remove_methods(model: nn.Module) -> None:
    remove_hooks(model, _expect_loss, _expect_nothing)
    if _OWN_IGNORED in vars(model):
        model._keys_to_ignore_on_save = vars(model).pop(_OWN_IGNORED)
    ours = (causal_lm_loss, head_forward, attention_forward, _refuse_saving_a_part, *_METHODS.values())
    for name, value in list(vars(model).items()):
        if any(getattr(value, "func", value) is function for function in ours):
            delattr(model, name)
