"""The kinds of block whose launches are counted, here on a real GPU and by `benchmarks.overhead`."""

from transformers import AutoConfig

# Each is a family and LoRA's dropout.
STEPS = {
    "Llama": ("llama", 0.0),
    "Llama, dropout 0.05": ("llama", 0.05),
    "Phi-3": ("phi3", 0.0),
    "Gemma 3": ("gemma3_text", 0.0),
}
_WIDTHS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")


def family_config(family, llama_settings, blocks):
    """A config of `family` with the widths of a Llama."""
    widths = {name: llama_settings[name] for name in _WIDTHS}
    head_dim = widths["hidden_size"] // widths["num_attention_heads"]
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return AutoConfig.for_model(family, **widths, **tokens, head_dim=head_dim, num_hidden_layers=blocks)
