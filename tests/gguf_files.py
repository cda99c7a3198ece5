"""Tiny GGUF files of each family that can be opened."""

import contextlib
import copy
import io
import re
import subprocess

import gguf
import numpy as np
import torch
import transformers

import optlinear
from optlinear.checkpoint.gguf.rows import FORMATS
from optlinear.formats import blocks
from tests.exporting import families, tiny_tokenizers
from tests.kernels.toolchain import tool
from tests.support import LORA, load

# K-quants need widths that are multiples of 256.
SIZES = families.SIZES | {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.04}
SIZES |= {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 4}
SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA_3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = SCALED | {"rope_type": "yarn"}
GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 16}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.75}
LONG_ROPE |= {"long_factor": [1 + n / 4 for n in range(24)], "short_factor": [1 + n / 8 for n in range(24)]}
# The model's type, its fields, and its tokenizer.
FAMILIES = {
    "llama": ("llama", {"rope_parameters": LLAMA_3, "tie_word_embeddings": True}, "llama3"),
    "mistral": ("mistral", {"head_dim": 128, "sliding_window": None}, "mistral"),
    "mixtral": ("mixtral", EXPERTS, "mistral"),
    "qwen2": ("qwen2", {"rope_parameters": YARN}, "qwen2"),
    "qwen3": ("qwen3", {"head_dim": 128}, "qwen2"),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 256, "norm_topk_prob": True}, "qwen2"),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}, "gemma"),
    "gemma3": ("gemma3_text", families.GEMMA_TEXT | GEMMA, "gemma"),
    "phi3": (
        "phi3",
        {
            "rope_parameters": LONG_ROPE,
            "original_max_position_embeddings": 1024,
            "max_position_embeddings": 4096,
        },
        "phi3",
    ),
    "gpt-oss": ("gpt_oss", EXPERTS | {"rope_parameters": YARN, "sliding_window": 16}, "gpt_4o"),
}


def save_unquantized(name, folder, **changes):
    """Writes the safetensors checkpoint and `F32.gguf` into `folder`."""
    kind, fields, tokenizer = FAMILIES[name]
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(SIZES | fields | changes))
    families.save_checkpoint(config, folder)
    getattr(tiny_tokenizers, tokenizer)().save_pretrained(folder)
    with contextlib.redirect_stdout(io.StringIO()):
        out = optlinear.export(load(folder, LORA), folder / "out", target="gguf")
    return (out / "base.gguf").rename(folder / "F32.gguf")


def llama_cpp_program(name, *arguments):
    command = [tool(name, "llama.cpp of conda-forge"), *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)


def quantized(unquantized, mix):
    """By llama.cpp's own quantizer."""
    file = unquantized.with_name(f"{mix}.gguf")
    if not file.exists():
        llama_cpp_program("llama-quantize", unquantized, file, mix, 1)
    return file


def random_blocks(kind, shape, seed):
    """Any codes, with scales that give weights of about the usual size."""
    rows, width, ggml_type = int(np.prod(shape[:-1])), shape[-1], gguf.GGMLQuantizationType[kind]
    size = gguf.GGML_QUANT_SIZES[ggml_type][1]
    if FORMATS[kind].is_blocks:
        return blocks.random_rows(kind.lower(), rows, width, seed).view(*shape[:-1], -1).numpy()
    data = np.random.default_rng(seed).integers(256, size=(*shape[:-1], width // 32, size), dtype=np.uint8)
    if kind == "MXFP4":
        data[..., 0] = 119 + data[..., 0] % 4
    else:
        data[..., 1] = data[..., 1] & 0x87 | 0x08
    return data.reshape(*shape[:-1], -1)


def rewritten(file, new, fields=None, tensors=None, kinds=()):
    """A copy by the gguf package, with these values changed, added, or with None left out.

    Args:
        kinds: The types, in turn, of random blocks that replace the matrices.
    """
    reader, fields, tensors = gguf.GGUFReader(file), dict(fields or {}), dict(tensors or {})
    writer = gguf.GGUFWriter(
        new, fields.pop("general.architecture", reader.fields["general.architecture"].contents())
    )
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")) and key not in fields:
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for key, value in fields.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    matrices = [
        t.name
        for t in reader.tensors
        if re.search(r"(embd|output|_[qkv]|qkv|gate|up|down|exps)\.weight", t.name)
    ]
    for tensor in reader.tensors:
        if kinds and tensor.name in matrices:
            # The experts' gates and up projections are one weight of the model's.
            place = matrices.index(tensor.name.replace("up_exps", "gate_exps"))
            kind = kinds[place % len(kinds)]
            data = random_blocks(kind, tensor.shape[::-1].tolist(), matrices.index(tensor.name))
            tensors.setdefault(tensor.name, (data, gguf.GGMLQuantizationType[kind]))
        tensors.setdefault(tensor.name, (tensor.data, tensor.tensor_type))
    for name, value in tensors.items():
        if value is not None:
            writer.add_tensor(name, value[0], raw_dtype=value[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return new


def decoded(file, new):
    """A copy in fp32, with the values that the gguf package decodes."""
    tensors = {
        tensor.name: (gguf.quants.dequantize(tensor.data, tensor.tensor_type), None)
        for tensor in gguf.GGUFReader(file).tensors
    }
    return rewritten(file, new, tensors=tensors)


def opened(file, adapter=LORA, quant=None, **options):
    return load(file.parent, adapter, quant, gguf_file=file.name, **{"dtype": torch.float32} | options)
