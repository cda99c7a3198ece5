"""What a row means in the usual layouts: chats, pairs, preferences, Alpaca, ShareGPT and plain text."""

import json
import re
from decimal import Decimal
from typing import Any, NamedTuple

import rapidjson

PROMPTS = ("prompt", "conversations", "messages", "question", "instruction", "input")
KNOWN_COLUMNS = [(prompt, "chosen", "rejected") for prompt in PROMPTS]
KNOWN_COLUMNS += [("messages",), ("prompt", "completion"), ("prompt", "response"), ("question", "answer")]
KNOWN_COLUMNS += [("conversations",), ("instruction", "output"), ("instruction", "response")]
KNOWN_COLUMNS += [("input", "preferred_output"), ("chosen", "rejected"), ("text",)]
ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
ROLES |= dict.fromkeys(("assistant", "gpt", "function_call"), "assistant")
ROLES |= dict.fromkeys(("tool", "function", "observation"), "tool")
ANSWERS = {"completion", "response", "answer", "output", "chosen"}
WEIGHTS = {"weight", "train", "training", "loss"}
MEDIA = re.compile(r"(decoded_)?(image|img|video|audio)s?(_(urls?|paths?|files?|\d+))?")
# A table holds a chat as JSON text.
CHAT = re.compile(rf"""[\s\[]*\{{.*?["'](role|from)["']: *["']({"|".join(ROLES)})["']""", re.S | re.I)
NUMBERS = rapidjson.NM_DECIMAL | rapidjson.NM_NAN

Row = dict[str, Any]


class DataError(ValueError):
    """The data cannot be trained on without guessing."""


class BlankError(DataError):
    """A row has no text where it needs some."""


class UnwantedError(DataError):
    """The file says that a row is not to be learned."""


class Example(NamedTuple):
    turns: list[Row]
    options: Row  # For the chat template, with the tools.
    replies: list[int]  # The turns to learn.
    is_whole: bool  # The file singles out no reply, so the other turns may be learned too.
    is_pair: bool  # It was two texts, which need no chat template.


def make_example(row: Row, columns: tuple[str, ...], ignored: set[str]) -> Example | str:
    """`columns` hold a chat or a text, or a prompt and its answer. `ignored` are keys to drop from turns."""
    if columns == ("input", "preferred_output") and isinstance(row["input"], dict):
        row, columns = {"messages": None, **row, **row["input"]}, ("messages", "preferred_output")
    _refuse_media(row)
    first = columns[0]
    is_chat = first in ("messages", "conversations") or (first != "text" and CHAT.match(str(row[first])))
    if len(columns) == 1 and not is_chat:
        return _text(row[first], first)
    labels = {"label", "kto_tag"} & (row.keys() - columns)
    if not all(_flag(row[name], name) for name in labels):
        raise UnwantedError("has a label that marks it as bad.")
    if len(columns) == 1 or first == "chosen":
        prompt, answer = _chat(row, first, ignored), []
    else:
        prompt = _chat(row, first, ignored) if is_chat else _question(row, first, columns[1])
        answer = _answer(row, columns[1], is_chat or "chosen" in columns, ignored)
        if answer[0]["role"] in ("system", "user") and (prompt[-1]["role"] == "user" or "chosen" in columns):
            prompt, answer = answer, []  # The answer repeats the prompt.
    turns = _with_system(prompt + answer, None if "system" in columns else row.get("system"))
    options = next(iter(_objects(row.get("chat_template_kwargs"), "chat_template_kwargs")), {})
    tools = _objects(row.get("tools") or row.get("functions") or options.get("tools"), "tools")
    options["tools"] = [_function(tool) for tool in tools] or None
    # Decimals have kept a text such as 1.50 as it was written. Templates need floats.
    turns, options = json.loads(rapidjson.dumps([turns, options], default=str, number_mode=NUMBERS))

    start = len(turns) - len(answer) if answer else 0
    is_answered_elsewhere = turns[-1]["role"] == "user" and ANSWERS & row.keys()
    if not answer and (labels or len(columns) > 1 or is_answered_elsewhere):
        # A label or a preference is about what follows the last question.
        start = max((i for i, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    is_whole = len(columns) == 1 and not labels and not any(WEIGHTS & turn.keys() for turn in turns)
    is_pair = not is_chat and not tools and len(prompt) == len(answer) == 1 and "tool_calls" not in turns[-1]
    return Example(turns, options, _replies(turns, start), is_whole, is_pair)


def _replies(turns: list[Row], start: int) -> list[int]:
    replies = [i for i in range(start, len(turns)) if turns[i]["role"] == "assistant"]
    if not replies:
        raise BlankError("has no reply to learn. If it is in another column, name both with `--columns`.")
    wanted = [i for i in replies if all(_flag(turns[i][name], name) for name in WEIGHTS & turns[i].keys())]
    if not wanted:
        raise UnwantedError("has a weight of 0 on every reply.")
    if not all(turns[i]["content"].strip() or "tool_calls" in turns[i] for i in wanted):
        raise BlankError("has an empty reply. Fill or delete it.")
    return wanted


def _turn(role: str, content: str) -> Row:
    return {"role": role, "content": content}


def _is_blank(value: Any) -> bool:
    # NaN, which differs from itself, is how a table's empty cell is often saved.
    return value in (None, [], {}) or value != value or not str(value).strip()


def _text(value: Any, name: str) -> str:
    if _is_blank(value) or type(value) not in (str, int, float, Decimal):
        kind = BlankError if _is_blank(value) else DataError
        raise kind(f"needs text under {name!r}, but has {value!r:.40}. Fill or delete it.")
    return f"{value:f}" if isinstance(value, Decimal) else str(value)


def _flag(value: Any, name: str) -> bool:
    word = str(value).strip().lower().removesuffix(".0")
    if word not in ("true", "false", "1", "0"):
        raise DataError(f"has the {name} '{value}'. Use true, false, 1 or 0, or pass `--ignore {name}`.")
    return word in ("true", "1")


def _refuse_media(values: Row) -> None:
    for name in filter(MEDIA.fullmatch, values):
        if not _is_blank(values[name]) and values[name] != "[]":
            raise DataError(f"has {name!r}, but only text is read. See vision.py, or pass `--ignore {name}`.")


def _parsed(value: Any, name: str) -> Any:
    """A list or an object, which may be given as JSON text."""
    try:
        return json.loads(value, strict=False, parse_float=Decimal) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise DataError(f"has {value!r:.40} under {name!r}, which is not JSON: {error}.") from None


def _objects(value: Any, name: str) -> list[Row]:
    value = [] if _is_blank(value) else _parsed(value, name) or []
    objects = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in objects):
        raise DataError(f"needs a list of objects under {name!r}, but has {value!r:.40}.")
    return objects


def _question(row: Row, column: str, answer: str) -> list[Row]:
    """Alpaca's instructions may have an `input` or a `context`, and a `history` of earlier pairs."""
    if column != "instruction":
        return [_turn("user", _text(row[column], column))]
    history = [] if _is_blank(row.get("history")) else _parsed(row["history"], "history")
    if not isinstance(history, list) or not all(isinstance(two, list) and len(two) == 2 for two in history):
        raise DataError("must list pairs of a question and its answer under 'history'.")
    texts = [_text(text, "history") for two in history for text in two]
    turns = [_turn("assistant" if i % 2 else "user", text) for i, text in enumerate(texts)]
    more = [name for name in ("input", "context") if name != answer and not _is_blank(row.get(name))]
    return [*turns, _turn("user", "\n\n".join(_text(row[name], name) for name in (column, *more)))]


def _answer(row: Row, column: str, may_be_chat: bool, ignored: set[str]) -> list[Row]:
    """After a plain prompt, a text that looks like a chat is what the model should write."""
    if (may_be_chat or not isinstance(row[column], str)) and CHAT.match(str(row[column])):
        return _chat(row, column, ignored)
    return [_turn("assistant", _text(row[column], column))]


def _with_system(turns: list[Row], system: Any) -> list[Row]:
    if _is_blank(system):
        return turns
    if turns[0]["role"] == "system" and turns[0]["content"] != system:
        raise DataError("has one system prompt in its chat and another under 'system'.")
    return turns if turns[0]["role"] == "system" else [_turn("system", _text(system, "system")), *turns]


def _chat(row: Row, column: str, ignored: set[str]) -> list[Row]:
    turns = _objects(row[column], column)
    if not turns:
        raise BlankError(f"has no messages under {column!r}. Fill or delete it.")
    return [_message({key: turn[key] for key in turn if key.lower() not in ignored}) for turn in turns]


def _message(given: Row) -> Row:
    """A turn of OpenAI's or ShareGPT's, as templates expect it. They take an empty key for a real one."""
    _refuse_media(given)
    turn = {key: value for key, value in given.items() if value not in (None, [])}
    speaker = str(turn.pop("role", None) or turn.pop("from", None)).strip().lower()
    if speaker not in ROLES:
        raise DataError(f"has the role {speaker!r}. Give each turn a 'role' among {', '.join(ROLES)}.")
    content = turn.pop("content", turn.pop("value", None))
    calls = turn.pop("tool_calls", turn.pop("function_call", None))
    if speaker == "function_call":
        content, calls = None, content
    calls = [_call(call) for call in _objects(calls, "tool_calls")]
    turn |= _turn(ROLES[speaker], "" if calls and content is None else _content(content))
    return turn | {"tool_calls": calls} if calls else turn


def _content(value: Any) -> str:
    if isinstance(value, list):
        return "".join(map(_content, value))
    if isinstance(value, dict) and value.get("type") not in ("text", "input_text", "output_text"):
        raise DataError(f"has the content {value!r:.60}, but only text is read. See vision.py for images.")
    text = value.get("text") if isinstance(value, dict) else value
    return text if isinstance(text, str) else _text(text, "content")


def _function(given: Row) -> Row:
    """A tool or a call in OpenAI's form. ShareGPT has the function alone."""
    function = given.get("function") or {key: given[key] for key in given if key not in ("id", "type")}
    if not isinstance(function, dict) or _is_blank(function.get("name")):
        raise DataError(f"has a tool or a call with no 'name': {given!r:.60}.")
    return {"type": "function", "function": function} | {key: given[key] for key in given.keys() & {"id"}}


def _call(given: Row) -> Row:
    call = _function(given)
    name, text = call["function"]["name"], call["function"].get("arguments")
    # OpenAI's arguments are JSON text, which a template would quote again.
    arguments = {} if text == "" else _parsed(text, "arguments")
    if not isinstance(arguments, dict):
        raise DataError(f"calls {name!r} with the 'arguments' {text!r:.40}, which must be an object.")
    return call | {"function": {"name": name, "arguments": arguments}}
