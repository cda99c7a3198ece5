"""Choosing a pad token that hides nothing from the loss."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from optlinear.interop.stock_peft import inner_model
from optlinear.layers.host import has_hook
from optlinear.layers.packed_table import rows_of
from optlinear.layers.state import note_tokens
from optlinear.tokens.added import lacks_row, plan_addition
from optlinear.tokens.embeddings import TokenTables
from optlinear.tokens.settings import (
    configured_ids,
    generation_configs,
    nested_configs,
    role_ids,
    text_configs,
    text_tokenizer,
)
from optlinear.tokens.survey import EPS
from optlinear.tokens.untrained import surveys, untrained_in
from optlinear.tokens.usage import measure_usage

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from optlinear.layers.state import AnyTokenizer

RESERVED = ("<|finetune_right_pad_id|>", "<pad>", "<|vision_pad|>")
FAMILIES = ("<|reserved", "<|placeholder", "[control", "|<EXTRA_TOKENS_", "<SPECIAL_", "<unused")
MEDIA_PADS = ("<|image_pad|>", "<|video_pad|>")
NEW_PAD = "<|PAD_TOKEN|>"

_CONTEXT_FIELDS = ("max_position_embeddings", "max_seq_len", "seq_length", "context_length")


def patch_tokenizer(
    model: "PreTrainedModel | None", tokenizer: "AnyTokenizer", train_dataset: object = None
) -> tuple["PreTrainedModel | None", "AnyTokenizer"]:
    """Give the tokenizer a pad token that is not an eos, and make the model's configs agree with it.

    `Init` does this when it is given a tokenizer. A pad that equals the eos hides the eos from the loss, so
    the model never learns to stop. A valid pad is kept. A generation `max_length` that was never set becomes
    the context length.

    Args:
        model: A plain, PEFT or optlinear model, or None to change only the tokenizer.
        tokenizer: A tokenizer or processor, which is changed in place.
        train_dataset: The training data. A new pad is never a token that this or the chat template uses.

    Returns:
        The model and the tokenizer.

    Raises:
        ConfigError: An argument is wrong. Neither the model nor the tokenizer is changed.

    Examples:
        >>> tokenizer.pad_token = tokenizer.eos_token
        >>> model, tokenizer = optlinear.patch_tokenizer(model, tokenizer)
        >>> tokenizer.pad_token == tokenizer.eos_token
        False
    """
    text_tokenizer(tokenizer)
    tables = None if model is None else TokenTables(model)
    usage = measure_usage(tokenizer, train_dataset)
    token = choose_pad(tables, tokenizer, usage.ids)
    note_tokens(model, tokenizer, usage.notes + set_pad(tables, text_tokenizer(tokenizer), token))
    return model, tokenizer


def choose_pad(tables: TokenTables | None, processor: "AnyTokenizer", used: set[int]) -> str:
    """The token to pad with. Changes nothing."""
    tokenizer, model = text_tokenizer(processor), None if tables is None else tables.model
    if tables is not None:
        tables.require_values()
    size = len(tokenizer) if tables is None else tables.embedding.size
    eos = role_ids(tokenizer, ["eos"]) | configured_ids(model, "eos_token_id")
    vocabulary = tokenizer.get_vocab()
    present = vocabulary.get(tokenizer.pad_token)
    if present is not None and present not in eos and (tables is None or present < size):
        return str(tokenizer.pad_token)

    barred = eos | used | role_ids(tokenizer, ["bos", "sep", "cls", "mask"])
    for token in _candidates(tables, processor, vocabulary):
        if vocabulary.get(token, size) < size and vocabulary[token] not in barred:
            return token
    token = NEW_PAD
    while vocabulary.get(token) in barred:
        token = token.replace("|>", "_|>")
    return token


def set_pad(tables: TokenTables | None, tokenizer: "PreTrainedTokenizerBase", token: str) -> list[str]:
    """Make `token` the pad everywhere. Returns a sentence for each change."""
    changes = []
    known = tokenizer.get_vocab().get(token)
    if tables is not None and lacks_row(tables, tokenizer, token):
        changes += plan_addition(tables, tokenizer, [token]).apply(tables, tokenizer)
    if tokenizer.pad_token != token or known is None:
        before = "was missing" if tokenizer.pad_token is None else f"was {tokenizer.pad_token!r}"
        tokenizer.add_special_tokens({"pad_token": token})
        changes.append(f"The pad token {before}; it is now {token!r} (id {tokenizer.pad_token_id}).")
    if tables is None:
        return changes
    if _align_configs(tables, tokenizer.pad_token_id) and not changes:
        changes.append(
            f"Set pad_token_id to the tokenizer's {tokenizer.pad_token_id} in the model's configs."
        )
    return changes + _set_max_length(tables.model) + _guard_zero_pad(tables, tokenizer.pad_token_id)


def _candidates(
    tables: TokenTables | None, processor: "AnyTokenizer", vocabulary: dict[str, int]
) -> Iterator[str]:
    """Possible pad tokens, best first.

    Within a family the last comes first, since users repurpose the first.
    """
    tokenizer = text_tokenizer(processor)
    yield from RESERVED
    for family in FAMILIES:
        yield from sorted((t for t in vocabulary if t.startswith(family)), key=lambda t: -vocabulary[t])
    if tables is not None:
        if not _takes_images(tables.model, processor):
            yield from MEDIA_PADS
        untrained = set().union(*(untrained_in(survey, tables, tokenizer) for survey in surveys(tables)))
        untrained -= configured_ids(tables.model, "_token_id", "_token_index")
        for i, token in sorted(tokenizer.added_tokens_decoder.items(), reverse=True):
            if token.special and i in untrained and token.content not in MEDIA_PADS:
                yield token.content
    if tokenizer.unk_token is not None:
        yield str(tokenizer.unk_token)


def _takes_images(model: "PreTrainedModel", processor: "AnyTokenizer") -> bool:
    settings = [processor, *nested_configs(getattr(model, "config", None))]
    names = [name for holder in settings for name, value in vars(holder).items() if value is not None]
    return any(name.startswith(("vision_config", "visual", "image_", "video_")) for name in names)


def _align_configs(tables: TokenTables, pad: int) -> bool:
    configs = text_configs(tables.model)
    main = [configs[0], configs[0].get_text_config()] if configs else []
    nested = [config for config in configs if "pad_token_id" in vars(config)]
    changed = False
    for config in main + nested + generation_configs(tables.model):
        changed |= vars(config).get("pad_token_id") != pad
        config.pad_token_id = pad
    for layer in (tables.embedding.layer, *tables.embedding.copies):
        # The row at `padding_idx` gets no gradient, and it may be that of the eos which served as pad.
        if isinstance(layer, nn.Embedding) and layer.padding_idx is not None:
            layer.padding_idx = pad
    return changed


def _set_max_length(model: "PreTrainedModel") -> list[str]:
    configs = [config.get_text_config() for config in text_configs(model)[:1]]
    lengths = [getattr(config, name, None) for config in configs for name in _CONTEXT_FIELDS]
    length = next((value for value in lengths if isinstance(value, int) and value > 0), None)
    for generation in generation_configs(model):
        if generation.max_length is None and length is not None:
            generation.max_length = length
            return [f"Generation's max_length was not set; it is now the context length, {length:,}."]
    return []


def _guard_zero_pad(tables: TokenTables, pad: int) -> list[str]:
    root = inner_model(tables.model)
    backbone = getattr(root, "base_model", None)
    if backbone is None or has_hook(backbone, _detach_padding):
        return []
    # An encoder-decoder's mask describes its inputs, not the states that it returns.
    if getattr(root.config, "is_encoder_decoder", False):
        return []
    if rows_of(tables.embedding.weight, [pad]).float().abs().max() > EPS:
        return []
    backbone.register_forward_hook(_detach_padding, with_kwargs=True)
    return ["The pad row is zero, so gradients now stop at padded positions."]


def _detach_padding(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    """Keep gradients out of the positions that the attention mask hides. No value changes.

    Under left padding the last pad predicts the first real token. If its state is zero, a norm multiplies
    its gradient by `1 / sqrt(eps)`; that can overflow, and infinity times the zero input is NaN.
    """
    states, mask = output[0], kwargs.get("attention_mask")
    if not states.requires_grad or not isinstance(mask, torch.Tensor) or mask.shape != states.shape[:2]:
        return None
    states = torch.where(mask.to(states.device, torch.bool)[..., None], states, states.detach())
    if isinstance(output, tuple):
        return (states, *output[1:])
    output[next(iter(output))] = states
    return output
