"""A tiny config for any model type, made by shrinking its default one."""

import contextlib
import copy
import dataclasses
import re

from transformers import CONFIG_MAPPING, PreTrainedConfig

VOCABULARY = 128

_SIZES = {
    32: "hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim dim embedding_dim "
    "lru_width attention_hidden_size input_embedding_size output_embedding_size projection_dim "
    "out_hidden_size image_size vision_hidden_size text_hidden_size",
    48: "intermediate_size ffn_dim d_ff n_inner dff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size feed_forward_size dim_ff block_ff_dim hidden_dim",
    24: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size",
    16: "q_lora_rank kv_lora_rank o_lora_rank hidden_size_per_layer_input laurel_rank index_head_dim",
    8: "head_dim d_head d_kv kv_channels v_head_dim qk_rope_head_dim qk_nope_head_dim global_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state state_size ssm_state_size "
    "mamba_chunk_size chunk_size swa_head_dim swa_v_head_dim index_topk "
    "patch_size",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads num_key_value_heads "
    "num_kv_heads num_experts num_local_experts n_routed_experts moe_num_experts linear_num_key_heads "
    "linear_num_value_heads linear_num_heads rotary_dim index_n_heads zero_expert_num",
    2: "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts o_groups",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace "
    "num_group n_shared_experts index_kv_heads",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
}
SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
DEPTHS = [
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "encoder_layers",
    "depth",
    "num_blocks",
    "num_decoder_layers",
]
_NEEDED = (
    "head_dim",
    "num_key_value_heads",
    "index_n_heads",
    "index_kv_heads",
    "index_head_dim",
    "index_topk",
)
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_num_heads": 8, "mamba_head_dim": 8, "mamba_d_ssm": 64}
# Ways out of the constraints that tie sizes together, tried in turn: (depth, sizes, derive lists again).
_ATTEMPTS = (
    (2, _MAMBA, True),
    (4, _MAMBA, True),
    (2, _MAMBA, False),
    (4, _MAMBA | {"num_heads": 8, "head_dim": 8, "num_key_value_heads": 2}, False),
    (6, _MAMBA | {"head_dim": 16, "qk_rope_head_dim": 16, "hidden_size": 64, "mamba_n_heads": 16}, True),
    (None, _MAMBA, False),
)


def _shrunk(config, depth, sizes, derive, is_decoder):
    fields = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    if derive:
        declared = {field.name for field in dataclasses.fields(config)}
        fields = {name: value for name, value in fields.items() if name in declared}
    deep = {value for name, value in fields.items() if name in DEPTHS and isinstance(value, int)}
    for name, value in list(fields.items()):
        if isinstance(value, PreTrainedConfig):
            fields[name] = _shrunk(value, depth, sizes, derive, is_decoder)
        elif name in DEPTHS and depth and isinstance(value, int):
            fields[name] = depth
        elif name in sizes and (
            type(value) is int or (value is None and ("expert" in name or name in _NEEDED))
        ):
            fields[name] = sizes[name]
        elif isinstance(value, list | tuple) and len(value) in deep and depth:
            # One entry for each layer: keep every kind of layer that fits.
            kinds = [kind for i, kind in enumerate(value) if kind not in value[:i]]
            fields[name] = [sizes.get(name, kinds[i % len(kinds)]) for i in range(depth)]
            if derive and len(kinds) == 1 and name not in sizes:
                del fields[name]
        elif (
            name.endswith(("token_id", "token_index", "pad_index"))
            and type(value) is int
            and value >= VOCABULARY
        ):
            fields[name] = 1
        elif name == "pad_token_id" and value is None and not is_decoder:
            # A classifier finds the end of each text by it.
            fields[name] = 0
        elif name == "is_decoder" and is_decoder:
            fields[name] = True
        elif name == "qk_head_dim":
            fields[name] = sizes["qk_rope_head_dim"] + sizes["qk_nope_head_dim"]
    fields |= _tied_sizes(type(config), fields)
    fields.pop("model_type", None)
    fields.pop("ignore_keys_at_rope_validation", None)
    return type(config)(**copy.deepcopy(fields))


def _tied_sizes(kind, fields):
    """What must follow from the other fields, in the families that do not derive it."""
    if re.fullmatch(r"(qwen2_vl|qwen2_5_vl|glm4v\w*)_text", kind.model_type):
        rope = {"mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
        return {"rope_parameters": (fields["rope_parameters"] or {}) | rope}
    if "depths" in fields and isinstance(fields.get("num_heads"), list | tuple):
        return {"num_heads": [2] * len(fields["depths"]), "image_size": 64, "patch_size": 4, "window_size": 2}
    if fields.get("is_encoder_decoder") and fields.get("decoder_start_token_id") is None:
        return {"decoder_start_token_id": 0}
    return {}


def tiny_configs(model_type, is_decoder=True):
    """Candidates, of which the first that runs is used."""
    for depth, sizes, derive in _ATTEMPTS:
        config = None
        with contextlib.suppress(Exception):
            config = _shrunk(CONFIG_MAPPING[model_type](), depth, SMALL | sizes, derive, is_decoder)
        if config is not None:
            yield config
