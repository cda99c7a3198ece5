"""TRL's rows for one model, which must get to see all of each example."""

import json
import re
import warnings
from argparse import Namespace
from copy import deepcopy
from dataclasses import dataclass, field

from data_files import convert_each, read_examples
from data_layouts import DataError, Example, Row
from datasets import Dataset, Features, Json
from datasets.features.features import register_feature
from jinja2 import TemplateError
from transformers import AutoTokenizer
from transformers import PreTrainedTokenizerBase as Tokenizer
from trl.chat_template_utils import supports_tool_calling

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.role | capitalize }}:{{ '\\n' }}{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)


@dataclass
class ExactJson(Json):
    """As Arrow's records, turns would gain each other's keys. `Json` turns 0.3 into 0.30000000000000004."""

    _type: str = field(default="ExactJson", init=False, repr=False)
    encode_example = staticmethod(lambda value: json.dumps(value))
    decode_example = staticmethod(lambda text, **_: json.loads(text))


with warnings.catch_warnings(action="ignore"):
    register_feature(ExactJson, "ExactJson")


def load_rows(args: Namespace, held_out: int = 0) -> tuple[Tokenizer, Dataset, Dataset]:
    """The tokenizer, the rows to train on, and those of `held_out` examples: by default a tenth, up to 64."""
    examples, tokenizer = read_examples(args), AutoTokenizer.from_pretrained(args.model)
    chats = [example for example in examples.values() if isinstance(example, Example)]
    if 0 < len(chats) < len(examples):
        places = {type(example): place for place, example in examples.items()}
        raise DataError(f"{' and '.join(places.values())} mix chats with plain text. Use one or the other.")
    if not tokenizer.chat_template and not all(chat.is_pair for chat in chats):
        if not args.plain_chats:
            advice = "Pass --plain-chats or an instruction-tuned --model, or see examples/chat_template.py."
            raise DataError(f"The data holds chats, but {args.model} has no chat template. {advice}")
        tokenizer.chat_template = PLAIN_TEMPLATE
    is_whole = all(chat.is_whole for chat in chats)
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]

    def rows_of(example: Example | str) -> list[Row]:
        if isinstance(example, str):
            return [{"text": example}]
        text = json.dumps([example.turns, example.options], ensure_ascii=False)
        for token in special:
            if tokenizer.chat_template and token in text:
                raise DataError(f"has {token!r} in its text, which the model would get as a control token.")
        parts = [example.turns] if is_whole else [example.turns[: i + 1] for i in example.replies]
        return [_row(turns, example.options, tokenizer, is_whole, args.max_length) for turns in parts]

    advice = " To leave out such examples, pass `--skip-unfit`."
    groups = list(convert_each(examples, rows_of, (DataError,) if args.skip_unfit else (), advice).values())
    if len(groups) < 2:
        raise DataError("The data holds one example, but one to train on and one to hold out are needed.")
    held_out = held_out or min(64, max(1, len(groups) // 10))
    split = Dataset.from_dict({"n": range(len(groups))}).train_test_split(held_out, seed=0)
    train, test = ([row for n in part["n"] for row in groups[n]] for part in split.values())
    features = Features(dict.fromkeys(test[0], ExactJson())) if chats and tokenizer.chat_template else None
    return tokenizer, Dataset.from_list(train, features), Dataset.from_list(test, features)


def _row(turns: list[Row], options: Row, tokenizer: Tokenizer, is_whole: bool, limit: int) -> Row:
    *prompt, reply = turns
    if not prompt:
        raise DataError("opens with a reply. Put a prompt before it, or give it a 'weight' of 0.")
    if tokenizer.chat_template:
        row = {"messages": turns} if is_whole else {"prompt": prompt, "completion": [reply]}
        row["chat_template_kwargs"] = options
        ids = tokenizer.encode(_written(turns, options, tokenizer), add_special_tokens=False)
        _check_template(turns, options, tokenizer, is_whole)
    else:
        row = {"prompt": "".join(turn["content"] + "\n" for turn in prompt), "completion": reply["content"]}
        ids = tokenizer.encode(row["prompt"] + row["completion"] + tokenizer.eos_token)
    if len(ids) > limit:
        raise DataError(f"has {len(ids)} tokens, so --max-length {limit} would cut its reply. Raise it.")
    return row


def _written(turns: list[Row], options: Row, tokenizer: Tokenizer, opens: bool = False) -> str:
    """The chat as text. `opens` adds the start of a reply."""
    try:
        return tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=opens, **options)
    except (TemplateError, TypeError) as error:
        calls = [call["function"] for turn in turns for call in turn.get("tool_calls", [])]
        calls = [call for call in calls if isinstance(call["arguments"], dict)]
        if not calls or isinstance(error, TemplateError):
            raise DataError(f"is refused by this model's chat template ({error}).") from None
    # DeepSeek's templates take arguments only as JSON text, so the turns are changed to hold that.
    for call in calls:
        call["arguments"] = json.dumps(call["arguments"], ensure_ascii=False)
    return _written(turns, options, tokenizer, opens)


def _check_template(turns: list[Row], options: Row, tokenizer: Tokenizer, is_whole: bool) -> None:
    """Templates drop what they do not know, with no error. So mark each piece in a copy, and look for it."""
    turns, options = deepcopy((turns, options))
    # Of the reasoning, only the last reply's counts: templates mean to drop the rest.
    pieces = [(f"its {key!r}", turns[-1], key) for key in ("thinking", "reasoning", "reasoning_content")]
    # A few templates write calls and never list the tools, so the served model gets no list either.
    if options["tools"] and not supports_tool_calling(tokenizer):
        pieces += [("its 'tools'", tool["function"], "name") for tool in options["tools"]]
    for number, turn in enumerate(turns, 1):
        for call in turn.get("tool_calls", []):
            pieces.append((f"a tool call in turn {number}", call["function"], "name"))
        pieces.append((f"the {turn['role']}'s text in turn {number}", turn, "content"))
    pieces = [(what, holder, key) for what, holder, key in pieces if holder.get(key)]
    for number, (_, holder, key) in enumerate(pieces):
        end = r"(?=</think>)|\Z" if holder is turns[-1] else r"\Z"
        holder[key] = re.sub(end, f"_mark_{number}_", str(holder[key]), count=1)
    written = _written(turns, options, tokenizer)
    for number, (what, _, _) in enumerate(pieces):
        if f"_mark_{number}_" not in written:
            raise DataError(f"would lose {what} in this model's chat template. Try another --model.")
    # TRL trains from where the prompt and the whole chat first differ.
    prompt = "" if is_whole else _written(turns[:-1], options, tokenizer, opens=True)
    if not written.startswith(prompt.rpartition("_mark_")[0]):
        raise DataError("has a prompt that this model's chat template rewrites when the reply follows.")
