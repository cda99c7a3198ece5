"""The fixed text that a chat template puts around the turns, found by giving it made-up chats."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SYSTEM, USER, ASSISTANT = "system", "user", "assistant"
_WORDS = re.compile(r"what-the-(?:system|user|assistant)-says")


def _words(role: str) -> str:
    return f"what-the-{role}-says"


def rendered(tokenizer: "PreTrainedTokenizerBase", roles: Sequence[str]) -> str | None:
    """The prompt for a made-up chat. None if there is no template, or if it refuses these turns."""
    if not tokenizer.chat_template:
        return None
    from jinja2 import TemplateError

    turns = [{"role": role, "content": _words(role)} for role in roles]
    try:
        return str(tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True))
    except (TemplateError, TypeError, ValueError):
        return None


class ChatShape(NamedTuple):
    """The texts between the turns of a chat in which the user and the assistant take turns.

    Attributes:
        start: Before the first turn, if there is no system message.
        around_system: Before and after a system message, in place of `start`.
        around_late_system: The same in place of `to_user`, if the message goes before the last turn.
        to_assistant, to_user: Before an earlier answer, and before a later question.
        end: After the last question.
    """

    start: str
    around_system: tuple[str, str]
    around_late_system: tuple[str, str] | None
    to_assistant: str
    to_user: str
    end: str

    @classmethod
    def of(cls, tokenizer: "PreTrainedTokenizerBase") -> Self | None:
        """None if the template does more than such texts can."""
        plain = _WORDS.split(rendered(tokenizer, [USER, ASSISTANT, USER]) or "")
        if len(plain) != 4:
            return None
        start, to_assistant, to_user, end = plain
        with_system = rendered(tokenizer, [SYSTEM, USER, ASSISTANT, USER])
        first = _WORDS.split(rendered(tokenizer, [SYSTEM, USER]) or "")
        if with_system is None or len(first) != 3:
            # The template takes no system message. Ollama cannot refuse one, so it opens the first question.
            shape = cls(start, (start, "\n\n"), None, to_assistant, to_user, end)
            return shape if shape._agrees(tokenizer, ()) else None
        texts = _WORDS.split(with_system)
        is_late = len(texts) == 5 and _WORDS.findall(with_system)[2] == _words(SYSTEM)
        late = (texts[2], texts[3]) if is_late else None
        shape = cls(start, (first[0], first[1]), late, to_assistant, to_user, end)
        return shape if shape._agrees(tokenizer, ()) and shape._agrees(tokenizer, (SYSTEM,)) else None

    def _agrees(self, tokenizer: "PreTrainedTokenizerBase", first: Sequence[str]) -> bool:
        return all(
            rendered(tokenizer, [*first, *[USER, ASSISTANT] * answers, USER])
            == self._text(bool(first), answers)
            for answers in range(4)
        )

    def _text(self, has_system: bool, answers: int) -> str:
        leads = [self.start, *[self.to_user] * answers]
        if has_system and self.around_late_system is not None and answers:
            leads[-1] = _words(SYSTEM).join(self.around_late_system)
        elif has_system:
            leads[0] = _words(SYSTEM).join(self.around_system)
        answer = self.to_assistant + _words(ASSISTANT)
        return answer.join(lead + _words(USER) for lead in leads) + self.end
