"""Ollama's Modelfile. It needs the chat template in Go's language, and a GGUF file has it in Jinja."""

import json
import re

from optlinear.exporting.targets.chat_shape import ChatShape
from optlinear.exporting.targets.gguf_vocabulary import Vocabulary

MODELFILE = "Modelfile"

_TEMPLATE = """\
{{- $isFirst := true }}
{{- range $place, $turn := .Messages }}
  {{- $isLast := eq (len (slice $.Messages $place)) 1 }}
  {{- if eq .Role "assistant" }}
    {{- if $isLast }}{{ <end> }}{{ else }}{{ <to_assistant> }}{{ end }}{{ .Content }}
  {{- else if ne .Role "system" }}
    {{- if and $.System $isFirst (or $isLast (not <is_late>)) }}
      {{- <before_system> }}{{ $.System }}{{ <after_system> }}
    {{- else if and $.System $isLast <is_late> }}
      {{- <before_late_system> }}{{ $.System }}{{ <after_late_system> }}
    {{- else if $isFirst }}{{ <start> }}
    {{- else }}{{ <to_user> }}
    {{- end }}
    {{- .Content }}{{ if $isLast }}{{ <end> }}{{ end }}{{ $isFirst = false }}
  {{- end }}
{{- end }}"""


def _literal(text: str) -> str:
    """A string of Go. It has no quote inside, since three in a row would end the Modelfile's entry."""
    parts = (json.dumps(part, ensure_ascii=False)[1:-1] for part in text.split('"'))
    return '"{}"'.format(r"\x22".join(parts))


def _template(shape: ChatShape, vocabulary: Vocabulary) -> str:
    def opening(text: str) -> str:
        # Ollama adds the first token itself, if the tokenizer does.
        if vocabulary.adds_bos:
            text = text.removeprefix(str(vocabulary.tokenizer.bos_token))
        return f" {text}" if vocabulary.leads_with_space else text

    late = shape.around_late_system or ("", "")
    texts = {
        "start": opening(shape.start),
        "before_system": opening(shape.around_system[0]),
        "after_system": shape.around_system[1],
        "before_late_system": late[0],
        "after_late_system": late[1],
        "to_assistant": shape.to_assistant,
        "to_user": shape.to_user,
        "end": shape.end,
    }
    values = {name: _literal(text) for name, text in texts.items()}
    values["is_late"] = "false" if shape.around_late_system is None else "true"
    return re.sub(r"<(\w+)>", lambda place: values[place[1]], _TEMPLATE)


def modelfile_for(vocabulary: Vocabulary, model: str, adapter: str | None) -> str | None:
    """The text of a Modelfile. None if the chat template cannot be written in Go.

    Args:
        model, adapter: Their paths, from the Modelfile's folder or absolute.
    """
    template = "{{ .Prompt }}"
    if vocabulary.tokenizer.chat_template:
        shape = ChatShape.of(vocabulary.tokenizer)
        if shape is None:
            return None
        template = _template(shape, vocabulary)
    lines = [f"FROM {model}", *([f"ADAPTER {adapter}"] if adapter else []), f'TEMPLATE """{template}"""']
    for stop in vocabulary.tokenizer.convert_ids_to_tokens(vocabulary.stops):
        # A Modelfile has no escapes. Ollama also stops at the ids in the GGUF file, whatever their text.
        if stop and stop.isprintable() and '"' not in stop:
            lines.append(f'PARAMETER stop "{stop}"')
    return "\n".join(lines) + "\n"
