"""A tiny checkpoint of each family, laid out as the published ones are, and a strong adapter for it."""

import torch
import transformers
from safetensors.torch import load_file, save_file

import optlinear
from optlinear import LoRAConfig, QuantizationConfig
from tests.exporting import tiny_tokenizers
from tests.support import load, logits, perturb

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "vocab_size": 640, "max_position_embeddings": 256}
SIZES |= {"initializer_range": 0.06}
# Every token goes to every expert that it may. With a choice, a server's rounding would change some.
EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 64}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
        "partial_rotary_factor": 0.25,
    },
}
QWEN_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 80, "num_heads": 1, "out_hidden_size": 128}
GEMMA_TEXT = {
    "head_dim": 64,
    "query_pre_attn_scalar": 32,
    "sliding_window": 16,
    "num_hidden_layers": 6,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
    },
}
GEMMA_VISION = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 1, "num_attention_heads": 1}
GEMMA_VISION |= {"image_size": 28, "patch_size": 14, "vision_use_head": False}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 500.0,
        "factor": 4.0,
        "original_max_position_embeddings": 64,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    # vLLM reads these, and transformers does not.
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}


def _gemma3():
    tokens = {"boi_token_index": 637, "eoi_token_index": 638, "image_token_index": 639}
    return transformers.Gemma3Config(
        text_config=SIZES | GEMMA_TEXT, vision_config=GEMMA_VISION, mm_tokens_per_image=4, **tokens
    )


FAMILIES = {
    "llama": (lambda: transformers.LlamaConfig(**SIZES, tie_word_embeddings=True), tiny_tokenizers.llama3),
    "qwen3": (lambda: transformers.Qwen3Config(**SIZES, head_dim=64), tiny_tokenizers.qwen2),
    "qwen3.5": (
        lambda: transformers.Qwen3_5Config(text_config=SIZES | LINEAR_ATTENTION, vision_config=QWEN_VISION),
        tiny_tokenizers.qwen3_5,
    ),
    "gemma3": (_gemma3, tiny_tokenizers.gemma),
    "mixtral": (
        lambda: transformers.MixtralConfig(**SIZES, num_local_experts=4, num_experts_per_tok=4),
        tiny_tokenizers.sentencepiece,
    ),
    "qwen3-moe": (
        lambda: transformers.Qwen3MoeConfig(**SIZES | EXPERTS, num_experts=4, norm_topk_prob=True),
        tiny_tokenizers.qwen2,
    ),
    "deepseek-v3": (
        lambda: transformers.DeepseekV3Config(**SIZES | EXPERTS | DEEPSEEK),
        tiny_tokenizers.deepseek,
    ),
}
WITH_EXPERTS = ("mixtral", "qwen3-moe", "deepseek-v3")
# Tensors that the published checkpoints have, and that transformers does not build.
UNBUILT = {"qwen3.5": "mtp.fc.weight", "deepseek-v3": "model.layers.2.eh_proj.weight"}


def add_tensors(folder, tensors):
    file = folder / "model.safetensors"
    # The loaded tensors are views of the file that is about to be replaced.
    stored = {key: tensor.clone() for key, tensor in load_file(file).items()}
    save_file(stored | tensors, file, {"format": "pt"})


def save_checkpoint(config, folder, dtype=torch.float32):
    """Its norms and other vectors are not at their first values, which would hide a wrong one."""
    has_tower = "vision_config" in config.sub_configs
    auto = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=dtype)
    for key, tensor in model.state_dict().items():
        if tensor.dim() == 1 or key.endswith("mlp.gate.weight"):
            tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    return folder


def save_family(name, folder, dtype=torch.float32):
    make_config, make_tokenizer = FAMILIES[name]
    save_checkpoint(make_config(), folder, dtype)
    tokenizer = make_tokenizer()
    # vLLM fails on a log-probability whose token has no text.
    tokenizer.add_tokens([f"<spare{number}>" for number in range(len(tokenizer), SIZES["vocab_size"])])
    tokenizer.save_pretrained(folder)
    if name in UNBUILT:
        add_tensors(folder, {UNBUILT[name]: torch.randn(128, 256, dtype=dtype)})
    return folder


def fine_tuned(folder, fmt, **fields):
    """As a user loads it: through AutoModelForCausalLM, with an adapter on every layer and every expert."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if "vision_config" in config.sub_configs:
        fields = {"finetune_vision_layers": False} | fields
    if hasattr(config, "num_experts_per_tok"):
        fields = {"target_mods": r".*\.layers\..*proj\w*"} | fields
    quant = fmt and QuantizationConfig(format=fmt)
    return perturb(load(folder, LoRAConfig(4, 8, **fields), quant), std=0.03)


def log_probabilities(model, ids):
    """For each position, with the adapter and without it."""
    tuned = logits(model, ids[None])[0].float().log_softmax(-1)
    with optlinear.adapters_disabled(model):
        return tuned, logits(model, ids[None])[0].float().log_softmax(-1)
