"""Giving the token rows that were repaired or added on a frozen model to the adapter that stock PEFT adds."""

from typing import Any

from torch import nn

from optlinear.errors import UnsupportedError
from optlinear.interop.peft_tokens import check_trainable
from optlinear.layers.host import selected_names
from optlinear.layers.state import state_of
from optlinear.patches.patch import Function
from optlinear.tokens.embeddings import TokenTables
from optlinear.tokens.settings import text_tokenizer
from optlinear.tokens.trainable import train_peft_rows


def _waiting_ids(model: nn.Module) -> list[int]:
    """The rows that no adapter of ours holds. A new pad alone needs none, since nothing is learned of it."""
    if selected_names(model):
        return []
    tokens = state_of(model).tokens
    pad = None if tokens.tokenizer is None else text_tokenizer(tokens.tokenizer).pad_token_id
    return [] if tokens.ids == (pad,) else list(tokens.ids)


def training_waiting_rows(stock: Function) -> Function:
    def get_peft_model(model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        wrapped = stock(model, *args, **kwargs)
        ids = _waiting_ids(model)
        if not ids:
            return wrapped
        try:
            check_trainable(TokenTables(wrapped))
        except UnsupportedError as error:
            # Prompt learning has put nothing into the model.
            if wrapped.base_model is not model:
                wrapped.unload()
            raise UnsupportedError(f"The model has new or repaired token rows to train. {error}") from None
        train_peft_rows(wrapped, ids)
        return wrapped

    return get_peft_model
