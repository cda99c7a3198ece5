"""llama.cpp on the 1B shape, through llama-cpp-python, which pip builds for the CPU at hand."""

import ctypes
import itertools

import gguf
import llama_cpp
import torch
from safetensors.torch import load_file
from transformers import AutoConfig


def _write_gguf(folder, path):
    """The weights are random, so the order of the rows does not matter, and no tokenizer is needed."""
    config, writer = AutoConfig.from_pretrained(folder), gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for file in folder.glob("*.safetensors"):
        for key, weight in load_file(file).items():
            values = weight.float() if weight.dim() == 1 else weight.half()
            writer.add_tensor(names.get_name(key, try_suffixes=[".weight"]), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantized(folder):
    """The IQ4_NL file, made once with llama.cpp's own quantizer and its defaults."""
    path, dense = folder.with_name(f"{folder.name}-iq4_nl.gguf"), folder.with_name(f"{folder.name}-f16.gguf")
    if not path.exists():
        _write_gguf(folder, dense)
        options, partial = llama_cpp.llama_model_quantize_default_params(), path.with_suffix(".part")
        options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_IQ4_NL
        if llama_cpp.llama_model_quantize(bytes(dense), bytes(partial), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp could not quantize {dense}.")
        partial.rename(path)
        dense.unlink()
    return path


def generator(file, prompt, count):
    """A function that generates `count` tokens greedily."""
    threads = torch.get_num_threads()
    model = llama_cpp.Llama(str(file), n_threads=threads, n_threads_batch=threads, verbose=False)

    def generate():
        model.reset()
        return list(itertools.islice(model.generate(prompt, temp=0), count))

    return generate
