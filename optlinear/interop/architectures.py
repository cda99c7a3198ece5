"""Facts about transformers' models that come from private attributes, or from the names of their classes."""

import re
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor, nn

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_Marked = TypeVar("_Marked")

_ROUTER_CLASS = re.compile(r"Router|Gating$|(Moe|MoE|TopK|Topk)Gate$")
_TASKS = ("Classification", "QuestionAnswering", "MultipleChoice")
# Layers that these classes call on one path, and whose weight they use directly on another.
_ALSO_READ = {
    "DisentangledSelfAttention": ("in_proj",),
    "Gemma3nTextAltUp": ("correction_coefs", "prediction_coefs"),
    "LSHSelfAttention": ("query_key", "value"),
}
_SLICED_BY_BLOOM = {"BloomAttention": ("dense",), "BloomMLP": ("dense_4h_to_h",)}
# Gemma 4 looks each token up a second time, in a table with a slice for every layer.
PER_LAYER_TABLE, PER_LAYER_VOCAB_SIZE = "embed_tokens_per_layer", "vocab_size_per_layer_input"


def is_transformers_model(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is `[in, out]`."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def set_conv1d_outputs(module: Any, count: int) -> None:
    module.nf = count


def mark_initialized(item: _Marked) -> _Marked:
    """Keep transformers' initialisation away from a tensor, or from every tensor of a class."""
    item._is_hf_initialized = True  # type: ignore[attr-defined]
    return item


def tied_keys(model: nn.Module) -> dict[str, str]:
    """For each tied tensor's key, the key of the tensor that it repeats."""
    return getattr(model, "all_tied_weights_keys", {})


def fp32_patterns(model: "PreTrainedModel") -> set[str]:
    """The names of the modules that the model wants to keep in fp32."""
    return {*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())}


def is_spared(path: str, skip_list: Sequence[str]) -> bool:
    """Whether transformers leaves this layer unquantized for a `BitsAndBytesConfig` with that skip list."""
    from transformers.quantizers.quantizers_utils import should_convert_module

    return not should_convert_module(path, list(skip_list))


def saved_tensors(model: "PreTrainedModel", tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some of the model's tensors, under the names and in the parts that `save_pretrained` would give."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


def language_path(model: "PreTrainedModel") -> str:
    """The path of the language model inside a model that also reads images or sound. Otherwise ""."""
    if model.config.is_encoder_decoder or model.config.get_text_config() is model.config:
        return ""
    decoder = model.get_decoder()
    return next((path for path, module in model.named_modules() if module is decoder), "")


def towers(model: "PreTrainedModel") -> Callable[[str], bool]:
    """A function that tells whether a key or a path is outside the language model and its head."""
    language = language_path(model)
    if not language:
        return lambda name: False
    head = output_embedding(model)
    heads = [path for path, module in model.named_modules() if module is head]
    inside = tuple(f"{path}." for path in (language, *heads))
    return lambda name: not f"{name}.".startswith(inside)


def scaled_frequencies(config: Any) -> Tensor:
    """The rotary frequencies of a model whose `rope_type` is not the default."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    return ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config)[0]


def output_embedding(model: "PreTrainedModel") -> nn.Module | None:
    try:
        return model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return None


def break_ties(model: "PreTrainedModel", keys: Collection[str]) -> None:
    """Record that the tensors of these keys no longer repeat another. The model's other ties stay.

    One flag in the config stands for all its ties, so it goes only with the last. While it is set,
    transformers leaves tensors apart that a checkpoint has with different values.
    """
    if not keys:
        return
    kept = {key: source for key, source in tied_keys(model).items() if key not in keys}
    for module in model.modules():
        if is_transformers_model(module):
            module._tied_weights_keys = None
    model._tied_weights_keys, model.all_tied_weights_keys = kept or None, kept
    for config in () if kept else (model.config, model.config.get_text_config()):
        if getattr(config, "tie_word_embeddings", False):
            config.tie_word_embeddings = False


def logits_bias(module: nn.Module) -> tuple[str, Tensor] | None:
    """The name and value of the `[1, vocabulary]` buffer that BART and its kin add to their logits."""
    bias = module._buffers.get("final_logits_bias")
    return None if bias is None else ("final_logits_bias", bias)


def task_heads(model: "PreTrainedModel") -> tuple[str, ...]:
    """The modules that a task class puts on top of its base model."""
    if model.base_model is model or not type(model).__name__.endswith(_TASKS):
        return ()
    return tuple(n for n, m in model.named_children() if m is not model.base_model and list(m.parameters()))


def peft_task_type(model: "PreTrainedModel", has_task_head: bool) -> str | None:
    name = type(model).__name__
    if name.endswith(("ForCausalLM", "LMHeadModel")):
        return "CAUSAL_LM"
    if name.endswith("ForSequenceClassification") and has_task_head:
        return "SEQ_CLS"
    if name.endswith("ForConditionalGeneration") and model.config.is_encoder_decoder:
        return "SEQ_2_SEQ_LM" if model.main_input_name == "input_ids" else None
    return None


def auto_class(model: "PreTrainedModel", has_towers: bool) -> str:
    """The name of the `Auto` class that opens the model, or with `has_towers` the one that it is part of."""
    if has_towers or (language_path(model) and model.can_generate()):
        return "AutoModelForImageTextToText"
    if model.can_generate():
        return "AutoModelForSeq2SeqLM" if model.config.is_encoder_decoder else "AutoModelForCausalLM"
    task = re.search(r"For[A-Z]\w+$", type(model).__name__)
    return "AutoModel" + (task[0] if task else "")


def is_router(module: nn.Module) -> bool:
    return bool(_ROUTER_CLASS.search(type(module).__name__))


def is_called_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


def is_mamba_mixer(module: nn.Module) -> bool:
    by_name = re.search("Mamba.*Mixer", type(module).__name__)
    return {"A_log", "D"} <= module._parameters.keys() or bool(by_name)


def in_place_change(path: str, above: Sequence[Any]) -> str | None:
    """How one of the modules `above` the layer at `path` writes to that layer's weight, if one does."""
    rescales = any(hasattr(module, "_rescale_layers") and module.config.rescale_every > 0 for module in above)
    if rescales and path.endswith(("attention.output", "feed_forward.value")):
        return "RWKV rescales it in place"
    clip = getattr(getattr(above[-1], "config", None), "altup_coef_clip", None) if above else None
    return "Gemma 3n clips it in place" if clip is not None and path.endswith(".prediction_coefs") else None


def also_reads(owner: Any, child: str) -> bool:
    """Whether `owner` is known to compute with the weight of `child`, though it can also call that layer."""
    for name in (cls.__name__ for cls in type(owner).__mro__):
        if child in _SLICED_BY_BLOOM.get(name, ()):
            return owner.pretraining_tp > 1 and owner.slow_but_exact
        if child in _ALSO_READ.get(name, ()):
            return True
    return False


def copy_model_code(model: "PreTrainedModel", folder: Path) -> None:
    """Copy the files of a model's own code, which its config names, if it was loaded from such files."""
    from transformers.dynamic_module_utils import custom_object_save

    for item in (model, model.config):
        if type(item).__module__.startswith("transformers_modules."):
            custom_object_save(item, folder)
