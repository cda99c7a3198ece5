"""From a row in one of the usual layouts (chats, pairs, Alpaca, ShareGPT, text) to an example for TRL."""

import json
from collections.abc import Sequence
from typing import Any

KNOWN_COLUMNS = (
    ("messages",),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("conversations",),
    ("instruction", "output"),
    ("instruction", "response"),
    ("text",),
)
ROLES = ("system", "developer", "user", "assistant", "tool")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}

Row = tuple[str, dict[str, Any]]  # Where in the file it is, and its values by column.
Choices = Sequence[tuple[str, ...]]
Chat = list[dict[str, Any]]


class DataError(ValueError):
    """The data cannot be read without guessing."""


class BlankError(DataError):
    """A row has no text where it needs some."""


class Number(str):
    """A JSON number as it was written. As text 1.50 stays "1.50"; in a tool's arguments it is a number."""


def column_name(column: str) -> str:
    return column.strip().casefold()


def choose(names: list[str], choices: Choices) -> tuple[str, ...]:
    for choice in choices:
        if set(choice) <= set(names):
            return choice
    wanted = ", or ".join(" and ".join(map(repr, choice)) for choice in choices)
    raise DataError(f"its columns are {names}, but it needs {wanted}. Name yours with `--columns`.")


def is_chat(value: Any) -> bool:
    turns = value if isinstance(value, list) and value else [None]
    return all(isinstance(turn, dict) and ("role" in turn or {"from", "value"} <= {*turn}) for turn in turns)


def make_example(row: Row, columns: tuple[str, ...]) -> dict[str, Any]:
    """`text`, `messages`, or `prompt` and `completion`; beside them the row's `system` and `tools`."""
    place, values = row
    first = values.get(columns[0])
    if len(columns) == 2 and is_chat(first):
        example = {"prompt": _chat(row, columns[0]), "completion": _chat(row, columns[1])}
    elif len(columns) == 2:
        example = _pair(row, *columns)
    elif columns[0] in ("messages", "conversations") or isinstance(first, list):
        example = {"messages": _chat(row, columns[0])}
    else:
        return {"text": _text(row, columns[0])}
    if "system" not in columns and not _is_blank(values.get("system")):
        example["system"] = _text(row, "system")
    if not _is_blank(values.get("tools")) and (tools := _listed(row, "tools")):
        example["tools"] = _with_numbers(tools)
    chat = example.get("messages", example.get("prompt"))
    if "system" in example and is_chat(chat) and chat[0]["role"] == "system":
        if example.pop("system") != chat[0]["content"]:
            raise DataError(f"{place} has one system prompt in its chat and another under 'system'.")
    return example


def as_chat(example: dict[str, Any]) -> dict[str, Any]:
    """The example as turns, of which its system prompt is the first."""
    chat = {name: value for name, value in example.items() if name != "system"}
    if isinstance(chat.get("prompt"), str):
        chat |= {
            "prompt": [_turn("user", chat["prompt"])],
            "completion": [_turn("assistant", chat["completion"])],
        }
    if example.get("system"):
        name = "prompt" if "prompt" in chat else "messages"
        chat[name] = [_turn("system", example["system"]), *chat[name]]
    return chat


def _turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _text(row: Row, column: str) -> str:
    place, text = row[0], row[1].get(column)
    if _is_blank(text) or type(text) not in (str, Number, int, float):
        kind = BlankError if _is_blank(text) else DataError
        raise kind(f"{place} needs text under {column!r}, but has {text!r:.40}. Fill or delete it.")
    return str(text)


def _pair(row: Row, prompt: str, completion: str) -> dict[str, Any]:
    """Alpaca's instructions may have an `input` or a `context`, and a `history` of earlier pairs."""
    place, values = row
    is_alpaca = prompt == "instruction"
    more = [c for c in ("input", "context") if is_alpaca and c != completion and not _is_blank(values.get(c))]
    asked = "\n\n".join(_text(row, column) for column in (prompt, *more))
    pair = {"prompt": asked, "completion": _text(row, completion)}
    if not is_alpaca or _is_blank(values.get("history")) or not (history := _listed(row, "history")):
        return pair
    if not all(isinstance(two, list) and [isinstance(t, str) for t in two] == [True] * 2 for two in history):
        raise DataError(f"'history' in {place} must list pairs of a question and its answer.")
    earlier = [
        _turn(role, str(t)) for two in history for role, t in zip(("user", "assistant"), two, strict=True)
    ]
    chat = as_chat(pair)
    return chat | {"prompt": earlier + chat["prompt"]}


def _parsed(text: str, what: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise DataError(f"{what} is not JSON: {error.msg}.") from None


def _listed(row: Row, column: str) -> list[Any]:
    """A list, which a table holds as JSON text."""
    what, value = f"{column!r} in {row[0]}", row[1].get(column)
    value = _parsed(value, what) if isinstance(value, str) else value
    if not isinstance(value, list):
        raise DataError(f"{what} must be a list, but is {value!r:.40}.")
    return value


def _with_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item) for item in value]
    return json.loads(value) if isinstance(value, Number) else value


def _chat(row: Row, column: str) -> Chat:
    what, turns = f"{column!r} in {row[0]}", _listed(row, column)
    if not is_chat(turns):
        raise DataError(f"{what} must list messages, each with a 'role' and 'content'.")
    return [_message(turn if "role" in turn else _from_sharegpt(turn, what), what) for turn in turns]


def _from_sharegpt(turn: dict[str, Any], what: str) -> dict[str, Any]:
    speaker, value = column_name(str(turn["from"])), turn["value"]
    if speaker != "function_call":
        return _turn(SHAREGPT_ROLES.get(speaker, speaker), value)
    calls = _parsed(value, f"a function_call of {what}") if isinstance(value, str) else value
    calls = [{"type": "function", "function": one} for one in (calls if isinstance(calls, list) else [calls])]
    return _turn("assistant", "") | {"tool_calls": calls}


def _message(turn: dict[str, Any], what: str) -> dict[str, Any]:
    role, content = column_name(str(turn["role"])), turn.get("content")
    # A template passes an unknown role through, or drops the turn, without an error.
    if role not in ROLES:
        raise DataError(f"{what} has the role {turn['role']!r}. Use one of {', '.join(ROLES)}.")
    if not isinstance(content, str) and not (content is None and turn.get("tool_calls")):
        raise DataError(f"{what} has a message whose 'content' is {content!r:.40}, and not text.")
    # In a table each message has the keys of all, and a template would take an empty one for a real one.
    given = {key: _with_numbers(value) for key, value in turn.items() if value is not None}
    return given | _turn(role, str(content or ""))
