"""The tokenizer of a GGUF file, for the folders that a merge or an export writes."""

from pathlib import Path

from optlinear.checkpoint import companions
from optlinear.checkpoint.gguf.container import GGUFFile
from optlinear.checkpoint.gguf.splits import SPLITS
from optlinear.log import warn


def save_tokenizer(file: GGUFFile, folder: Path) -> None:
    """transformers builds it. It does not know every way of splitting text, so ours is set."""
    from tokenizers import Regex, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    if "tokenizer.ggml.tokens" not in file.fields:
        return
    try:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(file.path.parent, gguf_file=file.path.name)
    except Exception as error:
        # transformers and tokenizers raise exceptions of their own.
        warn(f"transformers can make no tokenizer of {file.path}: {error}")
        return
    name, backend = file.get("tokenizer.ggml.pre", str, ""), tokenizer.backend_tokenizer
    for steps, takes_whole_words in (way for way, own in SPLITS.items() if own == name):
        last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex="ByteLevel" in steps)
        earlier = [
            pre_tokenizers.Digits(True) if step == "Digits" else pre_tokenizers.Split(Regex(step), "isolated")
            for step in steps
            if step != "ByteLevel"
        ]
        backend.pre_tokenizer = pre_tokenizers.Sequence([*earlier, last])
        backend.model.ignore_merges = takes_whole_words
    companions.save_tokenizer(tokenizer, folder)
