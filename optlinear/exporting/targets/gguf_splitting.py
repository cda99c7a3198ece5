"""What llama.cpp does to text before it joins pieces, and which of its ways is the tokenizer's."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from optlinear.checkpoint.gguf.architecture import no_gguf
from optlinear.checkpoint.gguf.splits import SPLITS
from optlinear.exporting.targets.chat_shape import ASSISTANT, USER, rendered

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Step = Mapping[str, Any]
# How SentencePiece writes a space.
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def steps_of(fields: Mapping[str, Any]) -> list[Step]:
    """The normalizers and the pre-tokenizers in the contents of a `tokenizer.json`."""

    def flat(step: Step | None, children: str) -> list[Step]:
        if step is None:
            return []
        return (
            [own for child in step[children] for own in flat(child, children)] if children in step else [step]
        )

    return flat(fields["normalizer"], "normalizers") + flat(fields["pre_tokenizer"], "pretokenizers")


def split_name(steps: Sequence[Step], takes_whole_words: bool) -> str:
    """llama.cpp's name for the steps of a tokenizer of bytes."""
    found = []
    for step in steps:
        if "behavior" in step and "Regex" in step.get("pattern", ()):
            found.append(step["pattern"]["Regex"].replace("\r", r"\r").replace("\n", r"\n"))
        elif step.get("add_prefix_space") or step.get("individual_digits") is False:
            found.append(str(step))
        # llama.cpp leaves out NFC, which changes little text, also for tokenizers that it converts itself.
        elif step["type"] != "NFC" and step.get("use_regex", True):
            found.append(step["type"])
    if (tuple(found), takes_whole_words) not in SPLITS:
        raise no_gguf(f"a tokenizer that splits text by {found}, with ignore_merges={takes_whole_words}")
    return SPLITS[tuple(found), takes_whole_words]


class Spaces(NamedTuple):
    """Where llama.cpp is to put the spaces that a SentencePiece tokenizer adds.

    Attributes:
        everywhere: At the start and after every added token. Its only other way is to add none.
        before_a_chat: The chat template must begin with one.
        lacks_first: A text that is not a chat does not get the first space that the tokenizer gives it.
    """

    everywhere: bool
    before_a_chat: bool
    lacks_first: bool


def choose_spaces(tokenizer: "PreTrainedTokenizerBase", steps: Sequence[Step]) -> Spaces:
    """Try llama.cpp's ways on a chat, or else on text around a special token, and take one that agrees."""
    for step in steps:
        _check_step(step)
    chat = rendered(tokenizer, [USER, ASSISTANT, USER])
    sample = chat or f"{tokenizer.eos_token or ''}a{tokenizer.eos_token or ''}a"
    expected = _spelled(tokenizer, sample)
    adds_first = _spelled(tokenizer, "a") == " a"
    if adds_first and _with_spaces(tokenizer, sample) == expected:
        return Spaces(everywhere=True, before_a_chat=False, lacks_first=False)
    if expected in (sample, f" {sample}"):
        return Spaces(everywhere=False, before_a_chat=expected != sample, lacks_first=adds_first)
    raise no_gguf(f"a tokenizer that reads {sample!r} as {expected!r}")


def _check_step(step: Step) -> None:
    """Refuse what does more than to mark spaces and to add one."""
    # This step replaces the spaces, or it is Gemma's, which splits at them once they have all been replaced.
    if step.get("pattern") == {"String": " "}:
        return
    if step["type"] == "Prepend" or (step["type"] == "Metaspace" and not step.get("split")):
        return
    raise no_gguf(f"a SentencePiece tokenizer with the step {step}")


def _spelled(tokenizer: "PreTrainedTokenizerBase", text: str) -> str:
    """The text that the tokens of `text` stand for, with the spaces that the tokenizer has added."""
    added, spelling = tokenizer.get_added_vocab(), b""
    for token in tokenizer.tokenize(text):
        byte = re.fullmatch(r"<0x([0-9A-F]{2})>", token)
        if byte:
            spelling += bytes.fromhex(byte[1])
        else:
            spelling += (token if token in added and token in text else token.replace(SPACE, " ")).encode()
    return spelling.decode()


def _with_spaces(tokenizer: "PreTrainedTokenizerBase", text: str) -> str:
    """`text` with a space before each part that is not an added token."""
    added = sorted((token for token in tokenizer.get_added_vocab() if token in text), key=len, reverse=True)
    parts = re.split(f"({'|'.join(map(re.escape, added))})", text) if added else [text]
    return "".join(part if not part or part in added else f" {part}" for part in parts)
