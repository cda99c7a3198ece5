"""Pad, untrained and new tokens."""

from optlinear.tokens.added import add_new_tokens
from optlinear.tokens.pad import patch_tokenizer
from optlinear.tokens.repair import repair_tokens
from optlinear.tokens.resize import MAX_NEW_TOKENS, resize_tables
from optlinear.tokens.untrained import find_untrained_tokens, fix_untrained_tokens, mean_of_trained_tokens

__all__ = [
    "MAX_NEW_TOKENS",
    "add_new_tokens",
    "find_untrained_tokens",
    "fix_untrained_tokens",
    "mean_of_trained_tokens",
    "patch_tokenizer",
    "repair_tokens",
    "resize_tables",
]
