"""What GGUF says about a model's architecture: its sizes, its rotary positions and its tensors' names."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from optlinear.errors import UnsupportedError
from optlinear.integrations.internals.architectures import scaled_frequencies
from optlinear.log import warn

if TYPE_CHECKING:
    from gguf import GGUFWriter
    from transformers import PreTrainedConfig

# llama.cpp's name for each `model_type`.
_NAMES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
# The rotary settings that are written, for each `rope_type`.
_ROPE_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "yarn": ("factor", "original_max_position_embeddings"),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
}


def no_gguf(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"GGUF cannot be written for {what}. It can for causal language models of {', '.join(_NAMES)}. For "
        "others, run `optlinear merge ADAPTER MERGED`, and then llama.cpp's `convert_hf_to_gguf.py MERGED "
        "--outtype q8_0`."
    )


class Architecture:
    """Raises `UnsupportedError` for a model that llama.cpp would not run as transformers does."""

    def __init__(self, config: "PreTrainedConfig", keys: Iterable[str]) -> None:
        import gguf

        if config.model_type not in _NAMES:
            raise no_gguf(f"the model type {config.model_type}")
        self.config, self.name = config, _NAMES[config.model_type]
        self.head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.rope: dict[str, Any] = dict(config.rope_parameters)
        self.rope_type = self.rope.get("rope_type", "default")
        known = {"rope_type", "type", "rope_theta", *_ROPE_FIELDS.get(self.rope_type, ())}
        unknown = [name for name, value in self.rope.items() if name not in known and value is not None]
        if (
            self.rope_type not in _ROPE_FIELDS
            or unknown
            or (self.rope_type == "llama3" and self.name != "llama")
        ):
            raise no_gguf(f"rope_parameters={self.rope}")
        if config.hidden_act != "silu":
            raise no_gguf(f"hidden_act={config.hidden_act!r}")
        self.names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[self.name.upper()], config.num_hidden_layers)
        for key in keys:
            is_known = key.startswith(("model.", "lm_head.")) and self.names.get_name(
                key, (".weight", ".bias")
            )
            if not is_known or (self.name == "qwen3" and key.endswith(".bias")):
                raise no_gguf(f"a model that has {key}")

    def tensor_name(self, key: str) -> str:
        return str(self.names.get_name(key, (".weight", ".bias")))

    def reordered(self, key: str, rows: Tensor) -> Tensor:
        """Reorder rows for llama.cpp's Llama, which rotates adjacent values and not a head's halves."""
        if self.name != "llama" or key.split(".")[-2] not in ("q_proj", "k_proj"):
            return rows
        return rows.unflatten(0, (-1, 2, self.head_size // 2)).transpose(1, 2).flatten(0, 2)

    def describe(self, writer: "GGUFWriter") -> dict[str, Tensor]:
        """Add the sizes to `writer`. Returns the tensors that llama.cpp needs beside the weights."""
        config = self.config
        writer.add_name(config.name_or_path.rstrip("/").rpartition("/")[2] or config.model_type)
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(self._context_length())
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(float(self.rope["rope_theta"]))
        return self._describe_scaling(writer)

    def _context_length(self) -> int:
        length, window = self.config.max_position_embeddings, getattr(self.config, "sliding_window", None)
        slides = "sliding_attention" in (getattr(self.config, "layer_types", None) or ["sliding_attention"])
        if self.config.model_type == "llama" or not (window and slides and window < length):
            return length
        warn(
            f"llama.cpp runs this model without its sliding window of {window} tokens, so it agrees with "
            "transformers only up to there. That is written as its context length."
        )
        return window

    def _describe_scaling(self, writer: "GGUFWriter") -> dict[str, Tensor]:
        from gguf import RopeScalingType

        if self.rope_type == "llama3":
            exponents = torch.arange(0, self.head_size, 2, device="cpu") / self.head_size
            scaled = scaled_frequencies(self.config).cpu()
            return {"rope_freqs.weight": (self.rope["rope_theta"] ** -exponents / scaled).float()}
        if self.rope_type != "default":
            writer.add_rope_scaling_type(RopeScalingType(self.rope_type))
            writer.add_rope_scaling_factor(float(self.rope["factor"]))
        if self.rope_type == "yarn":
            writer.add_rope_scaling_orig_ctx_len(self.rope["original_max_position_embeddings"])
        return {}
