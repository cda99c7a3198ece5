"""How each family of models differs in llama.cpp."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from optlinear.checkpoint.gguf.architecture import Architecture, Piece, no_gguf, places
from optlinear.checkpoint.gguf.metadata import Metadata
from optlinear.interop.architectures import scaled_frequencies

if TYPE_CHECKING:
    from gguf import GGUFWriter
    from transformers import PreTrainedConfig

# Every Llama 3 has these, which a file does not say.
_LLAMA_3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_NOISE = 1e-4
# Ollama takes every sixth layer of Gemma 3 for one with full attention.
_GEMMA_PERIOD = 6


def _period(config: "PreTrainedConfig") -> int:
    """llama.cpp knows one pattern of layers: every so-manyth has full attention."""
    is_full = [kind == "full_attention" for kind in config.layer_types]
    period = is_full.index(True) + 1 if any(is_full) else len(is_full) + 1
    if is_full != [(number + 1) % period == 0 for number in range(len(is_full))]:
        raise no_gguf(f"layer_types={config.layer_types}")
    return period


def _require_alternation(config: "PreTrainedConfig") -> None:
    if _period(config) != 2:
        raise no_gguf(f"layer_types={config.layer_types}")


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
        scaled = scaled_frequencies(self.config).cpu()
        return {"rope_freqs.weight": (_frequencies(self.rope["rope_theta"], self.head_size) / scaled).float()}

    @classmethod
    def is_in(cls, metadata: Metadata) -> bool:
        return super().is_in(metadata) and not metadata.get("expert_count", int, 0)

    @classmethod
    def read(cls, metadata: Metadata) -> dict[str, Any]:
        metadata.ignore("expert_used_count")
        return super().read(metadata) | {
            "attention_bias": metadata.has_tensor("blk.0.attn_q.bias"),
            "mlp_bias": metadata.has_tensor("blk.0.ffn_up.bias"),
        }

    @classmethod
    def read_rope(cls, metadata: Metadata, head_size: int, length: int) -> dict[str, Any]:
        rope = super().read_rope(metadata, head_size, length)
        if not metadata.has_tensor("rope_freqs.weight"):
            return rope
        scaling = _llama_3_scaling(metadata.factors("rope_freqs.weight", head_size // 2), rope["rope_theta"])
        if scaling is None or rope["rope_type"] != "default":
            raise metadata.refusal("rotary frequencies that are not scaled in Llama 3's way")
        return rope | scaling


def _frequencies(theta: float, size: int) -> Tensor:
    return theta ** -(torch.arange(0, size, 2, device="cpu") / size)


def _llama_3_scaling(divisors: Tensor, theta: float) -> dict[str, Any] | None:
    """The settings that divide the frequencies by `divisors`, if there are any."""
    factor, (low, high) = round(float(divisors.max()), 4), _LLAMA_3_ROPE.values()
    if factor == 1:
        return {}
    turns = _frequencies(theta, 2 * len(divisors)).double() / (2 * math.pi)
    # How much of each frequency is unscaled. That rises evenly with its turns in the original context.
    shares = (factor / divisors.double() - 1) / (factor - 1)
    fastest_scaled = int((shares < 1 - _NOISE).int().argmax())
    length = round(float((low + shares[fastest_scaled] * (high - low)) / turns[fastest_scaled]))
    if not torch.allclose(((length * turns - low) / (high - low)).clamp(0, 1), shares, atol=_NOISE):
        return None
    return {
        "rope_type": "llama3",
        "factor": factor,
        "original_max_position_embeddings": length,
    } | _LLAMA_3_ROPE


class _Mixtral(_Llama):
    @classmethod
    def is_in(cls, metadata: Metadata) -> bool:
        return metadata.family == cls.name and not _Llama.is_in(metadata)

    @classmethod
    def read(cls, metadata: Metadata) -> dict[str, Any]:
        fields = super().read(metadata) | cls.read_experts(metadata)
        metadata.require("expert_feed_forward_length", fields["intermediate_size"])
        return fields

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

    @classmethod
    def read(cls, metadata: Metadata) -> dict[str, Any]:
        metadata.require("expert_shared_feed_forward_length", 0)
        own = {"moe_intermediate_size": metadata.size("expert_feed_forward_length"), "norm_topk_prob": True}
        return super().read(metadata) | cls.read_experts(metadata) | own

    def describe(self, writer: "GGUFWriter") -> None:
        super().describe(writer)
        self.describe_experts(writer, self.config.num_experts, self.config.moe_intermediate_size)


class _Qwen35(Architecture):
    """Most of its layers have linear attention, in which several value heads share a key head."""

    name = "qwen35"
    is_readable = False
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


class _Gemma(Architecture):
    """llama.cpp does not read the scale of the queries. It knows the 27B model by its number of layers."""

    activation = ("hidden_activation", "gelu_pytorch_tanh")
    layers_of_27b: ClassVar[int]

    @classmethod
    def assumed_scalar(cls, fields: Mapping[str, Any]) -> int:
        is_27b = fields["num_hidden_layers"] == cls.layers_of_27b
        return fields["hidden_size"] // fields["num_attention_heads"] if is_27b else fields["head_dim"]

    def adjusted(self, key: str, shape: torch.Size, piece: Piece) -> Piece:
        if not key.endswith("norm.weight"):
            return piece
        # The norm of the queries makes up for another scale.
        ratio = self.assumed_scalar(vars(self.config)) / self.config.query_pre_attn_scalar
        factor = math.sqrt(ratio) if key.endswith(".q_norm.weight") else 1
        return piece._replace(
            convert=lambda weight: (weight + 1) * factor, revert=lambda stored: stored / factor - 1
        )

    @classmethod
    def read(cls, metadata: Metadata) -> dict[str, Any]:
        fields = super().read(metadata)
        return fields | {"query_pre_attn_scalar": cls.assumed_scalar(fields)}

    def context_length(self) -> int:
        return self.config.max_position_embeddings


class _Gemma2(_Gemma):
    name = "gemma2"
    rope_types = ("default",)
    layers_of_27b = 46

    def __init__(self, config: "PreTrainedConfig") -> None:
        super().__init__(config)
        self.require("query_pre_attn_scalar", self.assumed_scalar(vars(config)))
        _require_alternation(config)
        if getattr(config, "use_bidirectional_attention", None):
            raise no_gguf("use_bidirectional_attention=True")
        if not (config.attn_logit_softcapping and config.final_logit_softcapping):
            raise no_gguf("a Gemma 2 without its two soft caps")

    @classmethod
    def read(cls, metadata: Metadata) -> dict[str, Any]:
        return super().read(metadata) | {
            "sliding_window": metadata.size("attention.sliding_window", 4096),
            "attn_logit_softcapping": metadata.number("attn_logit_softcapping", 50.0),
            "final_logit_softcapping": metadata.number("final_logit_softcapping", 30.0),
        }

    def describe(self, writer: "GGUFWriter") -> None:
        super().describe(writer)
        writer.add_sliding_window(self.config.sliding_window)
        writer.add_attn_logit_softcapping(self.config.attn_logit_softcapping)
        writer.add_final_logit_softcapping(self.config.final_logit_softcapping)


class _Gemma3(_Gemma):
    name = "gemma3"
    rope_types = ("default", "linear")
    layers_of_27b = 62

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

    @classmethod
    def read(cls, metadata: Metadata) -> dict[str, Any]:
        fields = super().read(metadata)
        local = {"rope_type": "default", "rope_theta": metadata.number("rope.freq_base_swa", 10000.0)}
        metadata.require("rope.local.freq_base", local["rope_theta"])
        metadata.require("attention.sliding_window_pattern", _GEMMA_PERIOD)
        return fields | {
            "rope_parameters": {"full_attention": fields["rope_parameters"], "sliding_attention": local},
            "sliding_window": metadata.size("attention.sliding_window"),
            "final_logit_softcapping": metadata.get("final_logit_softcapping", float, 0.0) or None,
        }

    def describe(self, writer: "GGUFWriter") -> None:
        super().describe(writer)
        writer.add_sliding_window(self.config.sliding_window)
        writer.add_rope_freq_base_swa(float(self.local_rope["rope_theta"]))
        # Ollama's name for the same.
        writer.add_float32(f"{self.name}.rope.local.freq_base", float(self.local_rope["rope_theta"]))
        if self.config.final_logit_softcapping:
            writer.add_final_logit_softcapping(self.config.final_logit_softcapping)


class _Phi3(Architecture):
    """llama.cpp has its joined layers as they are."""

    name = "phi3"
    rope_types = ("default", "longrope")
    more_rope_fields = ("partial_rotary_factor", "original_max_position_embeddings")

    def more_tensors(self) -> dict[str, Tensor]:
        kinds = ("long", "short") if self.rope_type == "longrope" else ()
        return {
            f"rope_factors_{kind}.weight": torch.tensor(self.rope[f"{kind}_factor"], device="cpu").float()
            for kind in kinds
        }

    @classmethod
    def read(cls, metadata: Metadata) -> dict[str, Any]:
        fields = super().read(metadata)
        original = metadata.size("rope.scaling.original_context_length", fields["max_position_embeddings"])
        return fields | {"original_max_position_embeddings": original}

    @classmethod
    def read_rope(cls, metadata: Metadata, head_size: int, length: int) -> dict[str, Any]:
        rotated = metadata.size("rope.dimension_count", head_size)
        if rotated > head_size or int(head_size * (rotated / head_size)) != rotated:
            raise metadata.refusal(f"heads of {head_size} values, of which {rotated} are rotated")
        rope = super().read_rope(metadata, rotated, length) | {"partial_rotary_factor": rotated / head_size}
        if not metadata.has_tensor("rope_factors_long.weight"):
            return rope
        for kind in ("long", "short"):
            rope[f"{kind}_factor"] = metadata.factors(f"rope_factors_{kind}.weight", rotated // 2).tolist()
        original = metadata.size("rope.scaling.original_context_length", length)
        return rope | {
            "rope_type": "longrope",
            "factor": length / original,
            "original_max_position_embeddings": original,
            "attention_factor": metadata.number("rope.scaling.attn_factor", 1.0),
        }

    def describe(self, writer: "GGUFWriter") -> None:
        super().describe(writer)
        if self.rope_type == "longrope":
            original = self.rope["original_max_position_embeddings"]
            factor = self.rope.get("factor") or self.config.max_position_embeddings / original
            usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
            writer.add_rope_scaling_orig_ctx_len(original)
            writer.add_rope_scaling_attn_factors(self.rope.get("attention_factor") or usual)


class _GptOss(Architecture):
    """Its experts have biases, and the rows of their gates and up projections alternate."""

    name = "gpt-oss"
    # llama.cpp always rounds the ends of YaRN's ramp to whole numbers, for the published model too.
    more_rope_fields = ("truncate",)
    biases = ("q_proj", "k_proj", "v_proj", "o_proj", "router")
    renamed: ClassVar = {"self_attn.sinks": "attn_sinks.weight"}

    def __init__(self, config: "PreTrainedConfig") -> None:
        super().__init__(config)
        for field, value in (("swiglu_limit", 7.0), ("swiglu_alpha", 1.702), ("attention_bias", True)):
            self.require(field, value)
        _require_alternation(config)

    def pieces(self, key: str, shape: torch.Size) -> list[Piece]:
        if ".experts." not in key:
            return super().pieces(key, shape)
        is_matrix = not key.endswith("bias")
        ending = "weight" if is_matrix else "bias"
        piece = Piece(self.in_block(key, "ffn_down_exps", ending), axis=1, transposed=is_matrix)
        if ".down_proj" in key:
            return [piece]
        return [
            piece._replace(name=self.in_block(key, name, ending), rows=places(shape[-1])[first::2])
            for first, name in enumerate(("ffn_gate_exps", "ffn_up_exps"))
        ]

    @classmethod
    def read(cls, metadata: Metadata) -> dict[str, Any]:
        fields = super().read(metadata) | cls.read_experts(metadata)
        return fields | {
            "intermediate_size": metadata.size("expert_feed_forward_length"),
            "sliding_window": metadata.size("attention.sliding_window"),
        }

    def context_length(self) -> int:
        return self.config.max_position_embeddings

    def describe(self, writer: "GGUFWriter") -> None:
        super().describe(writer)
        writer.add_sliding_window(self.config.sliding_window)
        self.describe_experts(writer, self.config.num_local_experts, self.config.intermediate_size)


class _DeepSeek3(Architecture):
    """Its keys and values come from one small vector a token, which is all that llama.cpp caches."""

    name = "deepseek2"
    rope_types = ("default", "yarn")
    more_rope_fields = ("mscale", "mscale_all_dim")
    renamed: ClassVar = {"mlp.gate.e_score_correction_bias": "exp_probs_b.bias"}
    not_adapted = ("q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")
    is_right_in_ollama = is_readable = False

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


# By the `model_type` of the language model. A file is read as the first that it is.
FAMILIES: dict[str, type[Architecture]] = {
    "llama": _Llama,
    "mistral": _Llama,
    "mixtral": _Mixtral,
    "qwen2": _Qwen2,
    "qwen3": _Qwen3,
    "qwen3_moe": _Qwen3Experts,
    "qwen3_5_text": _Qwen35,
    "qwen3_5_moe_text": _Qwen35Experts,
    "gemma2": _Gemma2,
    "gemma3_text": _Gemma3,
    "phi3": _Phi3,
    "gpt_oss": _GptOss,
    "deepseek_v3": _DeepSeek3,
}


def architecture_of(config: "PreTrainedConfig") -> Architecture:
    text = config.get_text_config()
    # Other models with towers give their language model positions or inputs of their own.
    is_whole = text is config or f"{config.model_type}_text" == text.model_type
    if text.model_type not in FAMILIES or not is_whole:
        raise no_gguf(f"the model type {config.model_type}, but only for {', '.join(FAMILIES)}")
    return FAMILIES[text.model_type](text)
