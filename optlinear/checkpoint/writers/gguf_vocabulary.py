"""A tokenizer, its chat template and a model's stop tokens, as GGUF has them."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optlinear.checkpoint import companions
from optlinear.checkpoint.files import read_json
from optlinear.checkpoint.writers.gguf_models import no_gguf
from optlinear.errors import UnsupportedError

if TYPE_CHECKING:
    from gguf import GGUFWriter
    from transformers import PreTrainedTokenizerBase

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
_LETTERS = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp does not read how text is split before merging. It knows each way by a name.
_SPLITS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_CONTRACTIONS + _LETTERS + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,): "llama-bpe",
    (_CONTRACTIONS + _LETTERS + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,): "qwen2",
    (
        f"{_LETTERS}{_UPPER}*{_LOWER}+|{_LETTERS}{_UPPER}+{_LOWER}*"
        + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
        + _SPACES,
    ): "tekken",
}
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def add_vocabulary(writer: "GGUFWriter", folder: Path, size: int) -> None:
    """Write the vocabulary from a model's folder. Its token table has `size` rows."""
    from transformers import AutoTokenizer

    if not companions.has_tokenizer(companions.tokenizer_files(folder)):
        writer.add_tokenizer_model("none")
        return
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise no_gguf(f"a {type(tokenizer).__name__}, which the tokenizers library does not run")
    fields = json.loads(tokenizer.backend_tokenizer.to_str())
    model = fields["model"]
    if model["type"] != "BPE":
        raise no_gguf(f"a {model['type']} tokenizer")
    tokens = _add_tokens(writer, tokenizer, size, model["byte_fallback"])
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    steps = _steps(fields["normalizer"], "normalizers") + _steps(fields["pre_tokenizer"], "pretokenizers")
    if model["byte_fallback"]:
        _add_sentencepiece(writer, tokens, merges, steps)
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_split_name(steps))
        writer.add_token_merges([" ".join(merge) for merge in merges])
    _add_special(writer, tokenizer, folder)


def _steps(step: dict[str, Any] | None, children: str) -> list[dict[str, Any]]:
    if step is None:
        return []
    return (
        [own for child in step[children] for own in _steps(child, children)] if children in step else [step]
    )


def _add_tokens(
    writer: "GGUFWriter", tokenizer: "PreTrainedTokenizerBase", size: int, has_bytes: bool
) -> list[str]:
    from gguf import TokenType

    known, added = (
        {number: text for text, number in tokenizer.get_vocab().items()},
        tokenizer.added_tokens_decoder,
    )
    if max(known) >= size:
        raise no_gguf(f"a tokenizer of {max(known) + 1} tokens, when the model has rows for {size}")

    def kind(number: int) -> int:
        if number not in known:
            return TokenType.UNUSED
        if has_bytes and number == tokenizer.unk_token_id:
            return TokenType.UNKNOWN
        if number in added:
            return TokenType.CONTROL if added[number].special else TokenType.USER_DEFINED
        return TokenType.BYTE if has_bytes and _BYTE.fullmatch(known[number]) else TokenType.NORMAL

    tokens = [known.get(number, f"[PAD{number}]") for number in range(size)]
    writer.add_token_list(tokens)
    writer.add_token_types([int(kind(number)) for number in range(size)])
    return tokens


def _add_sentencepiece(
    writer: "GGUFWriter", tokens: list[str], merges: list[list[str]], steps: list[dict[str, Any]]
) -> None:
    if other := [step["type"] for step in steps if step["type"] not in ("Prepend", "Replace", "Metaspace")]:
        raise no_gguf(f"a SentencePiece tokenizer with a {other[0]} step")
    # llama.cpp joins the two pieces whose result has the highest score, which is the earliest merge.
    ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    writer.add_add_space_prefix(
        any(step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in steps)
    )


def _split_name(steps: list[dict[str, Any]]) -> str:
    found = []
    for step in steps:
        if "behavior" in step and "pattern" in step:
            found.append(step["pattern"].get("Regex"))
        elif step.get("add_prefix_space") or step.get("individual_digits") is False:
            found.append(str(step))
        # llama.cpp leaves out NFC, which changes little text, also for tokenizers that it converts itself.
        elif step["type"] != "NFC" and step.get("use_regex", True):
            found.append(step["type"])
    if tuple(found) not in _SPLITS:
        raise no_gguf(f"a tokenizer that splits text by {found}")
    return _SPLITS[tuple(found)]


def _add_special(writer: "GGUFWriter", tokenizer: "PreTrainedTokenizerBase", folder: Path) -> None:
    file = folder / "generation_config.json"
    named = read_json(file if file.exists() else folder / "config.json").get("eos_token_id")
    named = named if isinstance(named, list) else [named]
    stops = [number for number in dict.fromkeys([tokenizer.eos_token_id, *named]) if number is not None]
    if len(stops) > 3:
        left = tokenizer.convert_ids_to_tokens(stops[3:])
        raise UnsupportedError(
            f"The model has {len(stops)} stop tokens, and GGUF has room for three, so a server would not "
            f"stop at {left}. Take those out of the generation config's eos_token_id, and give them to the "
            "server as stop strings."
        )
    for add, number in (
        *zip(
            (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), stops, strict=False
        ),
        (writer.add_bos_token_id, tokenizer.bos_token_id),
        (writer.add_unk_token_id, tokenizer.unk_token_id),
        (writer.add_pad_token_id, tokenizer.pad_token_id),
    ):
        if number is not None:
            add(number)
    bare, whole = (tokenizer("a", add_special_tokens=special).input_ids for special in (False, True))
    writer.add_add_bos_token(whole[0] == tokenizer.bos_token_id != bare[0])
    writer.add_add_eos_token(whole[-1] == tokenizer.eos_token_id != bare[-1])
    if isinstance(template := tokenizer.chat_template, dict):
        writer.add_chat_template([{"name": name, "template": text} for name, text in template.items()])
    elif template:
        writer.add_chat_template(template)
