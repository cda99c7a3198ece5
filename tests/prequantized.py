"""Checkpoints in other libraries' quantized formats, with the weights that those libraries decode."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file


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
