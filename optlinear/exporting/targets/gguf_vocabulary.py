"""A tokenizer, its chat template and a model's stop tokens, as GGUF has them."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optlinear.checkpoint import companions
from optlinear.checkpoint.files import read_json
from optlinear.checkpoint.gguf.architecture import no_gguf
from optlinear.errors import UnsupportedError
from optlinear.exporting.targets.gguf_original import Original
from optlinear.exporting.targets.gguf_splitting import SPACE, choose_spaces, split_name, steps_of

if TYPE_CHECKING:
    from gguf import GGUFWriter
    from transformers import PreTrainedTokenizerBase

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_MOST_STOPS = 3
_TEMPLATE = "tokenizer.chat_template"
# In a model whose name has this, llama.cpp strips the spaces after all special tokens but these.
_STRIPPING_NAME = re.compile(r"phi-?3", re.IGNORECASE)
_NEVER_STRIPPED = ("<unk>", "<s>", "<|endoftext|>")
# Jinja that gives one space.
_A_SPACE = "{{ ' ' }}"


class Vocabulary:
    """Its constructor raises `UnsupportedError` for a tokenizer that llama.cpp would not follow.

    Attributes:
        stops: The ids that end an answer.
        adds_bos: Whether a text's tokens begin with `bos_token`.
        leads_with_space: Whether a chat must be given a first space, which the tokenizer adds itself.
        strips_spaces: Whether its special tokens swallow the spaces after them, as Phi-3's do.
        notes: What the user must know about it.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stops: list[int], size: int) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise no_gguf(f"a {type(tokenizer).__name__}, which the tokenizers library does not run")
        self.tokenizer, self.stops, self.size = tokenizer, stops, size
        fields = json.loads(tokenizer.backend_tokenizer.to_str())
        self.model, self.steps = fields["model"], steps_of(fields)
        if self.model["type"] != "BPE":
            raise no_gguf(f"a {self.model['type']} tokenizer")
        self.added = tokenizer.added_tokens_decoder
        self.texts = {number: text for text, number in tokenizer.get_vocab().items()}
        stripping = {token.content for token in self.added.values() if token.rstrip}
        special = {token.content for token in self.added.values()} - {*_NEVER_STRIPPED}
        self.strips_spaces = (
            "</s>" in special and {*_NEVER_STRIPPED} <= {*self.texts.values()} and stripping == special
        )
        self._check_tokens()
        self.merges = [
            merge.split(" ") if isinstance(merge, str) else merge for merge in self.model["merges"]
        ]
        bare, whole = (tokenizer("a", add_special_tokens=special).input_ids for special in (False, True))
        self.adds_bos = whole[0] == tokenizer.bos_token_id != bare[0]
        self.adds_eos = whole[-1] == tokenizer.eos_token_id != bare[-1]
        self.is_sentencepiece = bool(self.model["byte_fallback"])
        self.adds_space, self.leads_with_space, self.notes = False, False, []
        if self.is_sentencepiece:
            self.adds_space, self.leads_with_space, lacks_space = choose_spaces(tokenizer, self.steps)
            if lacks_space:
                self.notes.append("Begin a prompt that is not a chat with a space, as its tokenizer does.")
        else:
            self.split = split_name(self.steps, self.model.get("ignore_merges", False))

    @classmethod
    def read(cls, folder: Path, size: int, original: Original | None) -> "Vocabulary | None":
        """From a model's folder, whose token table has `size` rows. None if it has no tokenizer."""
        from transformers import AutoTokenizer

        if not companions.has_tokenizer(companions.tokenizer_files(folder)):
            return None
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if not tokenizer.chat_template and (folder / "chat_template.json").exists():
            # A processor keeps it there.
            tokenizer.chat_template = read_json(folder / "chat_template.json").get("chat_template")
        file = folder / companions.GENERATION_FILE
        named = read_json(file if file.exists() else folder / "config.json").get("eos_token_id")
        stops = dict.fromkeys([tokenizer.eos_token_id, *(named if isinstance(named, list) else [named])])
        ids = [number for number in stops if number is not None]
        if original is not None and _has_tokens(original, tokenizer, size):
            return StoredVocabulary(tokenizer, ids, original)
        return cls(tokenizer, ids, size)

    def model_name(self, name: str, plain: str) -> str:
        """`name`, unless llama.cpp would then treat the special tokens in the wrong way."""
        if self.strips_spaces == bool(_STRIPPING_NAME.search(name)):
            return name
        return f"{name} (Phi-3)" if self.strips_spaces else plain

    def _check_tokens(self) -> None:
        is_prepended = any(step["type"] == "Prepend" for step in self.steps)
        for token in self.added.values():
            flags = [flag for flag in ("lstrip", "rstrip", "single_word") if getattr(token, flag)]
            flags = [flag for flag in flags if not (flag == "rstrip" and self.strips_spaces)]
            flags += ["normalized"] if token.normalized and is_prepended else []
            if flags:
                raise UnsupportedError(
                    f"The token {token.content!r} has {flags[0]}=True, which GGUF cannot say. llama.cpp "
                    "would split the text around it in another way than training did. Choose another "
                    f"target, or add the token with {flags[0]}=False before training."
                )
        for number, text in self.texts.items():
            # Gemma 3's text models have no row for the tokenizer's special token of an image.
            if number >= self.size and not (number in self.added and self.added[number].special):
                raise no_gguf(f"a tokenizer that has {text!r}, for which the model has no row")
        if len(self.stops) > _MOST_STOPS:
            left = self.tokenizer.convert_ids_to_tokens(self.stops[_MOST_STOPS:])
            raise UnsupportedError(
                f"The model has {len(self.stops)} stop tokens, and GGUF has room for three, so a server "
                f"would not stop at {left}. Take those out of the generation config's eos_token_id, and "
                "give them to the server as stop strings."
            )

    def write(self, writer: "GGUFWriter") -> None:
        tokens = [self.texts.get(number, f"[PAD{number}]") for number in range(self.size)]
        # For each piece, the earliest merge that makes it.
        ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(self.merges)))}
        writer.add_token_list(tokens)
        writer.add_token_types([self._kind(number, ranks) for number in range(self.size)])
        if self.is_sentencepiece:
            writer.add_tokenizer_model("llama")
            writer.add_tokenizer_pre("default")
            # llama.cpp joins the two pieces whose result has the highest score.
            writer.add_token_scores([-float(ranks.get(token, len(self.merges))) for token in tokens])
            writer.add_add_space_prefix(self.adds_space)
        else:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self.split)
            writer.add_token_merges([" ".join(merge) for merge in self.merges])
        self._write_special(writer)
        self._write_templates(writer)

    def _kind(self, number: int, ranks: dict[str, int]) -> int:
        from gguf import TokenType

        text = self.texts.get(number)
        if text is None:
            return TokenType.UNUSED.value
        if self.is_sentencepiece and number == self.tokenizer.unk_token_id:
            return TokenType.UNKNOWN.value
        if number in self.added and self.added[number].special:
            return TokenType.CONTROL.value
        # Gemma lists its runs of spaces as added tokens. llama.cpp would print those with their marks.
        is_merged_from_spaces = self.is_sentencepiece and SPACE in text and text in ranks
        if number in self.added and not is_merged_from_spaces:
            return TokenType.USER_DEFINED.value
        return (
            TokenType.BYTE.value
            if self.is_sentencepiece and _BYTE.fullmatch(text)
            else TokenType.NORMAL.value
        )

    def _write_special(self, writer: "GGUFWriter") -> None:
        tokenizer = self.tokenizer
        self._write_stops(writer)
        for add, number in (
            (writer.add_bos_token_id, tokenizer.bos_token_id),
            (writer.add_unk_token_id, tokenizer.unk_token_id),
            (writer.add_pad_token_id, tokenizer.pad_token_id),
        ):
            if number is not None:
                add(number)
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(self.adds_eos)

    def _write_stops(self, writer: "GGUFWriter") -> None:
        add_stops = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, number in zip(add_stops, self.stops, strict=False):
            add(number)

    def _write_templates(self, writer: "GGUFWriter") -> None:
        templates: Any = self.tokenizer.chat_template
        lead = _A_SPACE if self.leads_with_space else ""
        if isinstance(templates, dict):
            writer.add_chat_template(
                [{"name": name, "template": lead + text} for name, text in templates.items()]
            )
        elif templates:
            writer.add_chat_template(lead + templates)


class StoredVocabulary(Vocabulary):
    """That of the GGUF file which was trained on, if no token is new. It is copied as it is.

    Attributes:
        has_new_stops: Whether training ends an answer at a token at which that file does not.
        new_template: The chat template of training, if it is not the file's.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stops: list[int], original: Original) -> None:
        self.tokenizer, self.file, self.notes, self.leads_with_space = tokenizer, original.file, [], False
        self.adds_bos = tokenizer("a").input_ids[0] == tokenizer.bos_token_id
        self.has_new_stops = not {*stops} <= {*original.stops}
        # llama.cpp finds some stops by their text, so the new ones come first.
        self.stops = sorted(stops, key=original.stops.__contains__)
        template = tokenizer.get_chat_template() if tokenizer.chat_template else None
        self.new_template = None if template == self.file.get(_TEMPLATE, str, "") else template

    def model_name(self, name: str, plain: str) -> str:
        return self.file.get("general.name", str, plain)

    def write(self, writer: "GGUFWriter") -> None:
        replaced = [_TEMPLATE] if self.new_template else []
        if self.has_new_stops:
            replaced += [f"tokenizer.ggml.{role}_token_id" for role in ("eos", "eot", "eom")]
            self._write_stops(writer)
        if self.new_template:
            writer.add_chat_template(self.new_template)
        for key, (kind, *item) in self.file.field_types.items():
            if key.startswith("tokenizer.") and key not in replaced:
                value = self.file.get(key, list) if item else self.file.fields[key]
                writer.add_key_value(key, value, kind, *item[:1])


def _has_tokens(original: Original, tokenizer: "PreTrainedTokenizerBase", size: int) -> bool:
    """llama.cpp's converter spells the spaces in added tokens out, and fills unused rows with names."""
    stored = original.file.get("tokenizer.ggml.tokens", list, [])
    texts = ((text, stored[number]) for text, number in tokenizer.get_vocab().items() if number < size)
    return len(stored) == size and all(
        one.replace(SPACE, " ") == str(other).replace(SPACE, " ") for one, other in texts
    )
