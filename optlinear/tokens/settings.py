"""What tokenizers, processors and nested configs say about tokens."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from optlinear.errors import ConfigError

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

    from optlinear.layers.state import AnyTokenizer

ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


def text_tokenizer(tokenizer: "AnyTokenizer") -> "PreTrainedTokenizerBase":
    """The tokenizer itself, or the one inside a processor."""
    inner = tokenizer if hasattr(tokenizer, "get_vocab") else getattr(tokenizer, "tokenizer", None)
    if not hasattr(inner, "added_tokens_decoder"):
        raise ConfigError(
            f"`tokenizer` is a {type(tokenizer).__name__}, but must be a transformers tokenizer or a "
            "processor that has one. Load it with `AutoTokenizer.from_pretrained`."
        )
    return inner


def role_ids(tokenizer: "PreTrainedTokenizerBase", roles: Iterable[str] = ROLES) -> set[int]:
    return {getattr(tokenizer, f"{role}_token_id", None) for role in roles} - {None}  # type: ignore[return-value]


def added_ids(tokenizer: "PreTrainedTokenizerBase") -> set[int]:
    """The ids of added and special tokens."""
    return {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids} - {None}


def nested_configs(config: "PreTrainedConfig | None") -> Iterator["PreTrainedConfig"]:
    if config is not None:
        yield config
        for value in vars(config).values():
            if hasattr(value, "get_text_config"):
                yield from nested_configs(value)


def text_configs(model: "PreTrainedModel") -> list["PreTrainedConfig"]:
    """The model's configs, without those of a part that has another vocabulary, such as an audio codec."""
    root = getattr(model, "config", None)
    if not hasattr(root, "get_text_config"):
        return []
    configs = list(nested_configs(root))
    size = getattr(configs[0].get_text_config(), "vocab_size", None)
    return [config for config in configs if config is root or vars(config).get("vocab_size") in (None, size)]


def generation_configs(model: "PreTrainedModel") -> list["GenerationConfig"]:
    config = getattr(model, "generation_config", None)
    return [] if config is None else [config]


def configured_ids(model: "PreTrainedModel", *suffixes: str) -> set[int]:
    """The token ids under every config field whose name has one of these endings."""
    ids: set[int] = set()
    for config in text_configs(model) + generation_configs(model):
        for name, value in vars(config).items():
            if name.endswith(suffixes):
                values = value if isinstance(value, list | tuple) else [value]
                ids.update(item for item in values if isinstance(item, int))
    return ids


def listed(tokens: Iterable[str], most: int = 8) -> str:
    """Tokens as they appear in a message."""
    names = [repr(token) for token in tokens]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
