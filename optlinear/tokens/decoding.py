"""Making new tokens decode to their own text.

A byte-level decoder takes each letter of a token for the name of a byte, if all can be taken so. That suits
its own vocabulary, but turns an added "café" into "caf�".
"""

import re
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING

from optlinear.errors import ConfigError
from optlinear.tokens.settings import listed

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Unicode sets these aside for a program's own use, so no text has them, and they name no byte.
_MARK = "\ufdd0\ufdef"


def plan_protection(trial: "PreTrainedTokenizerBase", texts: Sequence[str]) -> list[str]:
    """Those of these new tokens that need `protect`. `trial` is a copy that has them, and is changed.

    Raises `ConfigError` if that does not help, or does not outlast a save: some tokenizer classes build
    their decoder anew when they are opened.
    """
    garbled = _garbled(trial, texts)
    if not garbled:
        return []
    if getattr(getattr(trial, "backend_tokenizer", None), "decoder", None) is not None:
        protect(trial, list(garbled))
        with tempfile.TemporaryDirectory() as folder:
            trial.save_pretrained(folder)
            if not _garbled(type(trial).from_pretrained(folder), texts):
                return list(garbled)
    raise ConfigError(
        f"This tokenizer would decode the new {listed(garbled)} as {listed(garbled.values())}, so the model "
        "could never write that text. Leave it out, or spell it another way: a byte-level tokenizer keeps "
        "the accents of a token that begins with a space."
    )


def protect(tokenizer: "PreTrainedTokenizerBase", texts: Sequence[str]) -> None:
    """Have these tokens carry a mark through the decoder, which then leaves them as they are."""
    if not texts:
        return
    from tokenizers import Regex, decoders

    backend = tokenizer.backend_tokenizer
    choices = "|".join(map(re.escape, texts))
    mark = decoders.Replace(Regex(rf"\A(?=(?:{choices})\z)"), _MARK)
    backend.decoder = decoders.Sequence([mark, backend.decoder, decoders.Replace(_MARK, "")])


def _garbled(tokenizer: "PreTrainedTokenizerBase", texts: Sequence[str]) -> dict[str, str]:
    """What each of these tokens decodes to, if that is neither its text nor the normalised one."""
    normalizer = getattr(getattr(tokenizer, "backend_tokenizer", None), "normalizer", None)
    found = {}
    for text in texts:
        decoded = tokenizer.decode(
            [tokenizer.convert_tokens_to_ids(text)], clean_up_tokenization_spaces=False
        )
        spellings = [text] if normalizer is None else [text, normalizer.normalize_str(text)]
        if _trimmed(decoded) not in map(_trimmed, spellings):
            found[text] = decoded
    return found


def _trimmed(text: str) -> str:
    """Decoders drop the space before the first word, which SentencePiece spells "▁"."""
    return text.strip().lstrip("▁")
