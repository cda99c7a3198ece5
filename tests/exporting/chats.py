"""Chat templates of the shapes that real families have, and chats to give them."""

TEMPLATES = {
    # A default system message, with marks that mean something in Go and in a Modelfile.
    "chatml": (
        "{% if messages[0].role != 'system' %}<s>system\n"
        'Say {{ \'"""{{ .Prompt }}\' }} \\ é</s>\n{% endif %}'
        "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    ),
    # The system message goes before the last question.
    "mistral": (
        "<s>{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content }}[/INST]{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    ),
    # It begins with plain text, to which a SentencePiece tokenizer adds a space.
    "zephyr": (
        "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}</s>\n{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
    ),
}
_TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Is it a café?"},
    {"role": "assistant", "content": "It is  one."},
    {"role": "user", "content": "And {{ this }}?"},
]
CHATS = [_TURNS, _TURNS[:2], _TURNS[1:], _TURNS[1:2]]
