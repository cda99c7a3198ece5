"""Giving the token rows that were repaired or added on a frozen model to the adapter that stock PEFT adds."""

from typing import Any

from torch import nn

from optlinear.errors import UnsupportedError
from optlinear.interop.peft_tokens import check_trainable
from optlinear.layers.host import selected_names
from optlinear.layers.sites import is_prepared
from optlinear.layers.state import find_state
from optlinear.patches.patching import Function, Patch, Redirect
from optlinear.tokens.embeddings import TokenTables
from optlinear.tokens.settings import text_tokenizer
from optlinear.tokens.trainable import train_peft_rows


def _waiting_ids(model: nn.Module) -> list[int]:
    """The rows that no adapter of ours holds. A new pad alone needs none, since nothing is learned of it."""
    state = find_state(model)
    if state is None or not is_prepared(model) or selected_names(model):
        return []
    pad = None if state.tokenizer is None else text_tokenizer(state.tokenizer).pad_token_id
    return [] if state.token_ids == (pad,) else list(state.token_ids)


def _get_peft_model(stock: Function) -> Function:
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


def patches(peft: Any) -> list[Patch]:
    return [Redirect(peft, "get_peft_model", "model peft_config", _get_peft_model)]
