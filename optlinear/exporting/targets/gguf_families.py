"""How each family of models differs in llama.cpp."""

import math
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from optlinear.exporting.targets.gguf_models import Architecture, Piece, no_gguf, places
from optlinear.interop.architectures import scaled_frequencies

if TYPE_CHECKING:
    from gguf import GGUFWriter
    from transformers import PreTrainedConfig

# llama.cpp knows Gemma 3 27B by its number of layers.
_LAYERS_OF_GEMMA_27B = 62
# Ollama takes every sixth layer of Gemma 3 for one with full attention.
_GEMMA_PERIOD = 6


def _period(config: "PreTrainedConfig") -> int:
    """llama.cpp knows one pattern of layers: every so-manyth has full attention."""
    is_full = [kind == "full_attention" for kind in config.layer_types]
    period = is_full.index(True) + 1 if any(is_full) else len(is_full) + 1
    if is_full != [(number + 1) % period == 0 for number in range(len(is_full))]:
        raise no_gguf(f"layer_types={config.layer_types}")
    return period


class _Llama(Architecture):
    name = "llama"
    rope_types = (*Architecture.rope_types, "llama3")
    biases = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")

    def adjusted(self, key: str, shape: torch.Size, piece: Piece) -> Piece:
        if key.split(".")[-2] not in ("q_proj", "k_proj"):
            return piece
        # llama.cpp rotates adjacent values, and transformers a head's two halves.
        halves = places(shape[0]).view(-1, 2, self.head_size // 2)
        return piece._replace(rows=halves.mT.flatten())

    def more_tensors(self) -> dict[str, Tensor]:
        if self.rope_type != "llama3":
            return {}
        exponents = torch.arange(0, self.head_size, 2, device="cpu") / self.head_size
        scaled = scaled_frequencies(self.config).cpu()
        return {"rope_freqs.weight": (self.rope["rope_theta"] ** -exponents / scaled).float()}


class _Mixtral(_Llama):
    def describe(self, writer: "GGUFWriter") -> None:
        super().describe(writer)
        self.describe_experts(writer, self.config.num_local_experts, self.config.intermediate_size)


class _Qwen2(Architecture):
    name = "qwen2"
    biases = ("q_proj", "k_proj", "v_proj")


class _Qwen3(Architecture):
    name = "qwen3"


class _Qwen3Experts(Architecture):
    name = "qwen3moe"

    def __init__(self, config: "PreTrainedConfig") -> None:
        super().__init__(config)
        self.require("norm_topk_prob", True)

    def describe(self, writer: "GGUFWriter") -> None:
        super().describe(writer)
        self.describe_experts(writer, self.config.num_experts, self.config.moe_intermediate_size)


class _Qwen35(Architecture):
    """Most of its layers have linear attention, in which several value heads share a key head."""

    name = "qwen35"
    more_rope_fields = ("partial_rotary_factor", "mrope_section", "mrope_interleaved")
    renamed: ClassVar = {"linear_attn.dt_bias": "ssm_dt.bias"}

    def __init__(self, config: "PreTrainedConfig") -> None:
        super().__init__(config)
        self.require("linear_value_head_dim", config.linear_key_head_dim)
        self.period = _period(config)

    def _by_key_head(self, count: int) -> Tensor:
        """transformers keeps a key head's value heads together, and llama.cpp deals them out in turn."""
        config = self.config
        shared = config.linear_num_value_heads // config.linear_num_key_heads
        return places(count).view(config.linear_num_key_heads, shared, -1).transpose(0, 1).flatten()

    def adjusted(self, key: str, shape: torch.Size, piece: Piece) -> Piece:
        name = key.removesuffix(".weight").rpartition(".")[2]
        if ".linear_attn." not in key:
            return piece._replace(convert=lambda weight: weight + 1) if name.endswith("norm") else piece
        if name == "norm":
            return piece
        if name == "out_proj":
            return piece._replace(columns=self._by_key_head(shape[1]))
        # These two have the rows of the queries and the keys first.
        has_keys = name in ("in_proj_qkv", "conv1d")
        first = 2 * self.config.linear_num_key_heads * self.config.linear_key_head_dim if has_keys else 0
        rows = torch.cat([places(first), first + self._by_key_head(shape[0] - first)])
        converters = {"A_log": lambda logarithm: -logarithm.exp(), "conv1d": lambda weight: weight[:, 0]}
        return piece._replace(rows=rows, convert=converters.get(name))

    def describe(self, writer: "GGUFWriter") -> None:
        super().describe(writer)
        config = self.config
        writer.add_full_attention_interval(self.period)
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
        # The default is transformers' own, and the fourth section is for a kind of position that it lacks.
        writer.add_rope_dimension_sections([*self.rope.get("mrope_section", (11, 11, 10)), 0])


class _Qwen35Experts(_Qwen35):
    name = "qwen35moe"
    not_adapted = ("shared_expert_gate",)

    def mlp_size(self) -> int:
        return self.config.shared_expert_intermediate_size

    def adjusted(self, key: str, shape: torch.Size, piece: Piece) -> Piece:
        if key.endswith(".shared_expert_gate.weight"):
            return piece._replace(convert=lambda row: row[0])
        return super().adjusted(key, shape, piece)

    def describe(self, writer: "GGUFWriter") -> None:
        super().describe(writer)
        self.describe_experts(writer, self.config.num_experts, self.config.moe_intermediate_size)
        writer.add_expert_shared_feed_forward_length(self.config.shared_expert_intermediate_size)


class _Gemma3(Architecture):
    name = "gemma3"
    rope_types = ("default", "linear")
    activation = ("hidden_activation", "gelu_pytorch_tanh")

    def __init__(self, config: "PreTrainedConfig") -> None:
        super().__init__(config)
        self.require("attn_logit_softcapping", None)
        self.require("use_bidirectional_attention", False)
        self.local_rope = config.rope_parameters["sliding_attention"]
        if _period(config) != min(_GEMMA_PERIOD, config.num_hidden_layers + 1):
            raise no_gguf(f"layer_types={config.layer_types}")
        if self.local_rope.get("rope_type", "default") != "default":
            raise no_gguf(f"rope_parameters={config.rope_parameters}")

    def rotary_settings(self) -> dict[str, Any]:
        return dict(self.config.rope_parameters["full_attention"])

    def adjusted(self, key: str, shape: torch.Size, piece: Piece) -> Piece:
        if not key.endswith("norm.weight"):
            return piece
        factor = self._query_factor() if key.endswith(".q_norm.weight") else 1
        return piece._replace(convert=lambda weight: (weight + 1) * factor)

    def _query_factor(self) -> float:
        """llama.cpp does not read the scale of the queries, so their norm makes up the difference."""
        config = self.config
        is_27b = config.num_hidden_layers == _LAYERS_OF_GEMMA_27B
        assumed = config.hidden_size // config.num_attention_heads if is_27b else self.head_size
        return math.sqrt(assumed / config.query_pre_attn_scalar)

    def context_length(self) -> int:
        return self.config.max_position_embeddings

    def describe(self, writer: "GGUFWriter") -> None:
        super().describe(writer)
        writer.add_sliding_window(self.config.sliding_window)
        writer.add_rope_freq_base_swa(float(self.local_rope["rope_theta"]))
        # Ollama's name for the same.
        writer.add_float32(f"{self.name}.rope.local.freq_base", float(self.local_rope["rope_theta"]))
        if self.config.final_logit_softcapping:
            writer.add_final_logit_softcapping(self.config.final_logit_softcapping)


class _DeepSeek3(Architecture):
    """Its keys and values come from one small vector a token, which is all that llama.cpp caches."""

    name = "deepseek2"
    rope_types = ("default", "yarn")
    more_rope_fields = ("mscale", "mscale_all_dim")
    renamed: ClassVar = {"mlp.gate.e_score_correction_bias": "exp_probs_b.bias"}
    not_adapted = ("q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")
    is_right_in_ollama = False

    def __init__(self, config: "PreTrainedConfig") -> None:
        super().__init__(config)
        self.require("rope_interleave", True)
        if self.rope_type == "yarn" and self.rope.get("mscale", 0) != self.rope.get("mscale_all_dim"):
            raise no_gguf(f"rope_parameters={self.rope}")

    def pieces(self, key: str, shape: torch.Size) -> list[Piece]:
        if not key.endswith(".kv_b_proj.weight"):
            return super().pieces(key, shape)
        heads = self.config.num_attention_heads
        sizes = [self.config.qk_nope_head_dim, self.config.v_head_dim]
        keys, values = (part.flatten() for part in places(shape[0]).view(heads, -1).split(sizes, dim=1))
        return [
            Piece(
                self.in_block(key, "attn_k_b"), keys, convert=lambda rows: rows.unflatten(0, (heads, -1)).mT
            ),
            Piece(
                self.in_block(key, "attn_v_b"), values, convert=lambda rows: rows.unflatten(0, (heads, -1))
            ),
        ]

    def describe_heads(self, writer: "GGUFWriter") -> None:
        config = self.config
        writer.add_head_count_kv(1)
        writer.add_q_lora_rank(config.q_lora_rank or 0)
        writer.add_kv_lora_rank(config.kv_lora_rank)
        writer.add_key_length(config.kv_lora_rank + config.qk_rope_head_dim)
        writer.add_value_length(config.kv_lora_rank)
        writer.add_key_length_mla(config.qk_nope_head_dim + config.qk_rope_head_dim)
        writer.add_value_length_mla(config.v_head_dim)
        writer.add_rope_dimension_count(config.qk_rope_head_dim)

    def describe(self, writer: "GGUFWriter") -> None:
        from gguf import ExpertGatingFuncType

        super().describe(writer)
        config = self.config
        self.describe_experts(writer, config.n_routed_experts, config.moe_intermediate_size)
        writer.add_leading_dense_block_count(config.first_k_dense_replace)
        writer.add_expert_shared_count(config.n_shared_experts)
        writer.add_expert_group_count(config.n_group)
        writer.add_expert_group_used_count(config.topk_group)
        writer.add_expert_gating_func(ExpertGatingFuncType.SIGMOID)
        writer.add_expert_weights_norm(bool(config.norm_topk_prob))
        writer.add_expert_weights_scale(config.routed_scaling_factor)
        if self.rope_type == "yarn":
            writer.add_rope_scaling_yarn_log_mul(0.1 * self.rope["mscale_all_dim"])


# By the `model_type` of the language model.
FAMILIES: dict[str, type[Architecture]] = {
    "llama": _Llama,
    "mistral": _Llama,
    "mixtral": _Mixtral,
    "qwen2": _Qwen2,
    "qwen3": _Qwen3,
    "qwen3_moe": _Qwen3Experts,
    "qwen3_5_text": _Qwen35,
    "qwen3_5_moe_text": _Qwen35Experts,
    "gemma3_text": _Gemma3,
    "deepseek_v3": _DeepSeek3,
}


def architecture_of(config: "PreTrainedConfig") -> Architecture:
    text = config.get_text_config()
    # Other models with towers give their language model positions or inputs of their own.
    is_whole = text is config or f"{config.model_type}_text" == text.model_type
    if text.model_type not in FAMILIES or not is_whole:
        raise no_gguf(f"the model type {config.model_type}, but only for {', '.join(FAMILIES)}")
    return FAMILIES[text.model_type](text)
