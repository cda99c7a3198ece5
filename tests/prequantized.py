"""Checkpoints in other libraries' quantized formats, with the weights that those libraries decode."""

import copy
import hashlib
import json
import shutil
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

SHIPPED = Path(__file__).parent / "fixtures/shipped"
# Widths that every library takes.
SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}


def sha256(tensor):
    """Of the values, whatever the sign of a zero."""
    return hashlib.sha256((tensor.float() + 0.0).contiguous().numpy()).hexdigest()


def _write(source, folder, tensors, quantization):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))


def _decoded_by_bitsandbytes(weight):
    """As one long row: its AVX-512 kernel takes the wrong scale for a block that spans two rows."""
    import bitsandbytes

    state = copy.copy(weight.quant_state)
    state.shape = torch.Size([1, state.shape.numel()])
    return bitsandbytes.functional.dequantize_4bit(weight.data, state).reshape(weight.quant_state.shape)


def save_bitsandbytes(source, folder, kind, double, storage=torch.uint8, dtype=torch.float32):
    """Quantized and saved by transformers and bitsandbytes themselves."""
    import bitsandbytes
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=double,
        bnb_4bit_quant_storage=storage,
    )
    model = AutoModelForCausalLM.from_pretrained(
        source, quantization_config=config, device_map="cpu", dtype=dtype
    )
    model.save_pretrained(folder)
    return {
        name: _decoded_by_bitsandbytes(module.weight)
        for name, module in model.named_modules()
        if isinstance(module, bitsandbytes.nn.Linear4bit)
    }


def save_block_fp8(source, folder, block=(8, 16)):
    """In the layout that transformers saves. Returns the dense state that it stands for."""
    tensors = load_file(source / "model.safetensors")
    dense = dict(tensors)
    for key, weight in list(tensors.items()):
        if ".layers." in key and weight.dim() > 1 and not key.endswith(".gate.weight"):
            grid = [-(-size // step) for size, step in zip(weight.shape[-2:], block, strict=True)]
            scale = (1 + torch.rand(*weight.shape[:-2], *grid)) / 400
            spread = scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
            spread = spread[..., : weight.shape[-2], : weight.shape[-1]]
            tensors[key], tensors[f"{key}_scale_inv"] = (weight / spread).to(torch.float8_e4m3fn), scale
            dense[key] = tensors[key].float() * spread
    _write(
        source,
        folder,
        tensors,
        {"quant_method": "fp8", "weight_block_size": block, "activation_scheme": "dynamic"},
    )
    return dense


def _is_projection(key, weight):
    return ".layers." in key and weight.dim() == 2 and not key.endswith((".gate.weight", ".router.weight"))


def _save_by_layer(source, folder, quantization, convert):
    """`convert(key, weight)` gives a weight's parts by the ends of their keys, and what they decode to."""
    tensors, decoded = load_file(source / "model.safetensors"), {}
    for key in [key for key, weight in tensors.items() if _is_projection(key, weight)]:
        if (converted := convert(key, tensors[key])) is not None:
            parts, decoded[key] = converted
            del tensors[key]
            tensors |= {key.removesuffix("weight") + end: part.contiguous() for end, part in parts.items()}
    _write(source, folder, tensors, quantization)
    return decoded


def save_compressed_tensors(source, folder, preset=None, ignore=(), layout=None, **weights):
    """Quantized, packed and decoded by compressed-tensors, with one of its presets or these settings."""
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    if preset is None:
        scheme = ct.QuantizationScheme(
            targets=["Linear"], weights=ct.QuantizationArgs(**weights), format=layout
        )
    else:
        scheme = ct.preset_name_to_scheme(preset, ["Linear"])
        scheme.weights = scheme.weights.model_copy(update=weights)

    def convert(key, weight):
        if any(part in key for part in ignore):
            return None
        layer = torch.nn.Linear(*reversed(weight.shape), bias=False, dtype=weight.dtype)
        layer.weight.data = weight
        ct.initialize_module_for_quantization(layer, scheme)
        rows, columns = layer.weight_scale.shape if layer.weight_scale.dim() == 2 else (1, 1)
        blocks = weight.view(rows, len(weight) // rows, columns, -1)
        low, high = (b.view(layer.weight_scale.shape) for b in (blocks.amin((1, 3)), blocks.amax((1, 3))))
        outer = None
        if hasattr(layer, "weight_global_scale"):
            outer = layer.weight_global_scale.data = generate_gparam(low.min()[None], high.max()[None])
        scale, zero = calculate_qparams(low, high, scheme.weights, outer)
        layer.weight_scale.data, layer.weight_zero_point.data = scale.to(weight.dtype), zero
        compress_module(layer)
        parts = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
        decompress_module(layer)
        return parts, layer.weight.data

    decoded = _save_by_layer(source, folder, None, convert)
    ignored = ["lm_head", *(f"re:.*{part}.*" for part in ignore)]
    config = ct.QuantizationConfig(
        config_groups={"group_0": scheme},
        ignore=ignored,
        format=scheme.format,
        quantization_status="compressed",
    )
    _write(source, folder, load_file(folder / "model.safetensors"), config.model_dump(mode="json"))
    return decoded


def save_bitsandbytes_int8(source, folder):
    import bitsandbytes
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    config = BitsAndBytesConfig(load_in_8bit=True)
    AutoModelForCausalLM.from_pretrained(
        source, quantization_config=config, device_map="cpu"
    ).save_pretrained(folder)
    saved = load_file(folder / "model.safetensors")
    return {
        key: bitsandbytes.functional.int8_vectorwise_dequant(codes, saved[key.removesuffix("weight") + "SCB"])
        for key, codes in saved.items()
        if codes.dtype == torch.int8
    }


def save_channel_fp8(source, folder):
    """FBGEMM quantizes on a GPU only, so this is its layout with torch's own cast."""

    def convert(key, weight):
        if "attn" in key:
            return None
        scale = weight.float().abs().amax(dim=1, keepdim=True) / 448
        codes = (weight / scale).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": scale}, codes.float() * scale

    spared = ["lm_head", "model.layers.0.self_attn"]
    return _save_by_layer(
        source, folder, {"quant_method": "fbgemm_fp8", "modules_to_not_convert": spared}, convert
    )


def save_fine_grained_fp8(source, folder, block, static=False, scale=None, experts=None):
    """Decoded by transformers. `scale` names powers of two and their dtype, and `experts` may be fp4."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    generator = torch.Generator().manual_seed(0)
    config = {"quant_method": "fp8", "weight_block_size": block, "expert_dtype": experts}

    def convert(key, weight):
        (rows, width), is_fp4 = weight.shape, experts and ".experts." in key
        grid = (rows, width // 32) if is_fp4 else (rows // block[0], width // block[1]) if block else (1, 1)
        exponents = torch.randint(119, 123, grid, generator=generator, dtype=torch.uint8)
        name, dtype = scale or ("weight_scale_inv", None)
        scales = exponents.view(dtype) if dtype else (1 + torch.rand(grid, generator=generator)) / 50
        codes = (30 * weight).to(torch.float8_e4m3fn)
        if is_fp4:
            codes = torch.randint(-128, 128, (rows, width // 2), generator=generator, dtype=torch.int8)
        parts = {"weight": codes, name: scales if block else scales[0, 0]}
        parts |= {"activation_scale": torch.tensor(0.5)} if static else {}
        return parts, Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)

    return _save_by_layer(
        source, folder, config | {"activation_scheme": "static" if static else "dynamic"}, convert
    )


def save_mxfp4(source, folder):
    """Its makers quantize on a GPU only, so the bytes are random. transformers decodes them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, decoded, generator = (
        load_file(source / "model.safetensors"),
        {},
        torch.Generator().manual_seed(0),
    )
    for key in [key for key, weight in tensors.items() if weight.dim() == 3]:
        experts, width, rows = tensors.pop(key).shape
        blocks = torch.randint(256, (experts, rows, width // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(118, 124, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
        scales[0, 0, 0] = 0
        tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        decoded[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    _write(source, folder, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": spared})
    return decoded


_CT = save_compressed_tensors
_POWERS = torch.float8_e8m0fnu
# For each layout that is made as the tests run: the model, its dtype, and what saves it.
_MADE = {
    "mxfp4": ("gpt_oss", "bfloat16", save_mxfp4),
    "bnb_int8": ("llama", "float32", save_bitsandbytes_int8),
    "bnb_int8_conv1d": ("gpt2", "float16", save_bitsandbytes_int8),
    "channel_fp8": ("llama", "bfloat16", save_channel_fp8),
    "fp8_static_tensor": ("llama", "bfloat16", partial(save_fine_grained_fp8, block=None, static=True)),
    "fp8_static_block": ("mixtral", "float32", partial(save_fine_grained_fp8, block=(16, 32), static=True)),
    "fp8_byte_scales": (
        "llama",
        "bfloat16",
        partial(save_fine_grained_fp8, block=(1, 32), scale=("weight_scale_inv", torch.uint8)),
    ),
    "fp8_fp4_experts": (
        "mixtral",
        "bfloat16",
        partial(save_fine_grained_fp8, block=(16, 64), scale=("scale", _POWERS), experts="fp4"),
    ),
    "ct_int4_experts": ("mixtral", "bfloat16", partial(_CT, num_bits=4, group_size=32, ignore=["self_attn"])),
    "ct_int4_zeros": ("llama", "float16", partial(_CT, num_bits=4, group_size=32, symmetric=False)),
    "ct_int4_tensor_zeros": ("llama", "float32", partial(_CT, num_bits=4, symmetric=False)),
    "ct_int8": ("llama", "bfloat16", partial(_CT, preset="W8A8")),
    "ct_int8_packed_zeros": ("mixtral", "bfloat16", partial(_CT, strategy="channel", symmetric=False)),
    "ct_int8_zeros": (
        "llama",
        "float32",
        partial(_CT, layout="int-quantized", group_size=32, symmetric=False),
    ),
    "ct_fp8_static": ("llama", "bfloat16", partial(_CT, preset="FP8")),
    "ct_fp8_channel": ("mixtral", "float16", partial(_CT, preset="FP8_DYNAMIC")),
    "ct_fp8_block": ("llama", "bfloat16", partial(_CT, preset="FP8_BLOCK", block_structure=[16, 32])),
    "ct_fp8_zeros": ("llama", "bfloat16", partial(_CT, type="float", strategy="channel", symmetric=False)),
    "ct_mxfp8": ("llama", "bfloat16", partial(_CT, preset="MXFP8A16")),
    "ct_mxfp4": ("llama", "bfloat16", partial(_CT, preset="MXFP4A16")),
    "ct_nvfp4": ("mixtral", "bfloat16", partial(_CT, preset="NVFP4")),
}
LAYOUTS = [*_MADE, *sorted(file.parent.name for file in SHIPPED.glob("*/decoded.json"))]


def save_layout(name, folder):
    """Write a checkpoint in one of `LAYOUTS`. Returns the digest of each weight, as its makers decode it."""
    import transformers

    from tests.support import VOCAB, gpt2_config, llama_config, mixtral_config, save_random

    if name not in _MADE:
        shutil.copytree(SHIPPED / name, folder)
        return json.loads((folder / "decoded.json").read_text())
    kind, dtype, save = _MADE[name]
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "vocab_size": VOCAB}
    config = {
        "llama": lambda: llama_config(**SHAPE),
        "mixtral": lambda: mixtral_config(**SHAPE),
        "gpt2": gpt2_config,
        "gpt_oss": lambda: transformers.GptOssConfig(
            **SHAPE, **heads, num_local_experts=3, num_experts_per_tok=2
        ),
    }[kind]()
    config.dtype = getattr(torch, dtype)
    decoded = save(save_random(config, folder.with_name(f"{folder.name}-dense")), folder)
    return {key: sha256(weight.to(getattr(torch, dtype))) for key, weight in decoded.items()}


def digests(model):
    """Of what a model's quantized weights decode to, under their names in a checkpoint."""
    from transformers.core_model_loading import revert_weight_conversion

    from optlinear.layers.sites import packed_sites

    weights = {
        site.key: site.host.stored_weight() if site.is_experts else site.base.dense()
        for site in packed_sites(model)
        if not site.base.format.is_dense
    }
    found = {}
    for key, weight in revert_weight_conversion(model, weights).items():
        if weight.dim() == 2 or model.config.model_type in ("gpt_oss", "llama4_text"):
            found[key] = sha256(weight)
            continue
        # GPTQModel's own names for the experts.
        path, _, name = key.rpartition(".")
        parts = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
        for expert, matrix in enumerate(weight):
            own = zip(parts, matrix.chunk(len(parts)), strict=True)
            found |= {f"{path}.{expert}.{part}.weight": sha256(rows) for part, rows in own}
    return found
