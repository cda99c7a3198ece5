"""The `config.json` and the `generation_config.json` of the model that llama.cpp makes of a GGUF file."""

from typing import Any

from optlinear.checkpoint.gguf.container import GGUFFile
from optlinear.checkpoint.gguf.families import FAMILIES
from optlinear.checkpoint.gguf.metadata import Metadata
from optlinear.errors import CheckpointError, UnsupportedError

# llama.cpp ends an answer at these tokens too, whichever the file names.
_STOP_TEXTS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>"}
_STOP_TEXTS |= {"<|return|>", "<|call|>"}
# gpt-oss goes on after this one, and Phi-3 stops.
_END = "<|end|>"


def config_fields(file: GGUFFile) -> dict[str, Any]:
    """Raises `UnsupportedError` for a family, or a setting, that transformers would compute differently."""
    metadata = Metadata(file)
    if file.get("general.type", str, "model") != "model":
        raise CheckpointError(f"{file.path} holds no model, but a GGUF {file.fields['general.type']!r:.40}.")
    readable = {kind: family for kind, family in FAMILIES.items() if family.is_readable}
    model_type = next((kind for kind, family in readable.items() if family.is_in(metadata)), None)
    if model_type is None:
        names = ", ".join(dict.fromkeys(family.name for family in readable.values()))
        raise UnsupportedError(
            f"{file.path} holds the family {metadata.family!r:.40}, and optlinear opens GGUF files "
            f"of {names}. Load the model's safetensors checkpoint instead."
        )
    fields = readable[model_type].read(metadata)
    metadata.check_all_read()
    blocks = {name.split(".")[1] for name in file.entries if name.startswith("blk.")}
    if fields["num_hidden_layers"] != len(blocks):
        raise CheckpointError(
            f"{file.path} has the tensors of {len(blocks)} blocks, but claims {fields['num_hidden_layers']}."
        )
    size = file.source("token_embd.weight", file.dtype).shape[0]
    return fields | {
        "model_type": model_type,
        "dtype": str(file.dtype).removeprefix("torch."),
        "vocab_size": size,
        "tie_word_embeddings": "output.weight" not in file.entries,
        "bos_token_id": _token(file, "bos", size),
        "eos_token_id": _token(file, "eos", size),
        "pad_token_id": _token(file, "padding", size),
    }


def generation_fields(file: GGUFFile, config: dict[str, Any]) -> dict[str, Any]:
    size = config["vocab_size"]
    stops = [_token(file, role, size) for role in ("eos", "eot", "eom")]
    texts = _STOP_TEXTS if config["model_type"] == "gpt_oss" else {*_STOP_TEXTS, _END}
    tokens = file.get("tokenizer.ggml.tokens", list, [])[:size]
    stops += [number for number, text in enumerate(tokens) if text in texts]
    named = {name: config[name] for name in ("bos_token_id", "pad_token_id")}
    return named | {"eos_token_id": [number for number in dict.fromkeys(stops) if number is not None] or None}


def _token(file: GGUFFile, role: str, size: int) -> int | None:
    """As in llama.cpp, an id beyond the vocabulary stands for none."""
    number = file.get(f"tokenizer.ggml.{role}_token_id", int, -1)
    return number if 0 <= number < size else None
