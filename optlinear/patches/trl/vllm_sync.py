"""The weights that TRL sends to vLLM: each one decoded and merged in turn, under the plain model's name."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from optlinear.checkpoint.readers.packed_base import INDEX_FILE
from optlinear.errors import UnsupportedError
from optlinear.interop.architectures import output_embedding
from optlinear.interop.engines import full_shape, gathered, unsharded, unwrap
from optlinear.interop.stock_peft import has_stock_adapters, inner_model, is_adapted_layer
from optlinear.layers.host import plain_modules, selected_names
from optlinear.layers.overlays import acting_on, base_weight, identity
from optlinear.layers.sites import is_prepared, packed_sites
from optlinear.layers.token_rows import input_embedding, tied_to_embedding
from optlinear.loading.hf.inspection import side_settings
from optlinear.model.merging import merged_tensors
from optlinear.patches.patching import Function, Patch, given_arguments
from optlinear.patches.peft.recognition import passing_as_plain

Weights = Iterator[tuple[str, Tensor]]
_MERGE_FIRST = (
    "Or merge it, with merge_and_dequantize_lora(model).save_pretrained(path), and start from that."
)


def _is_ours_alone(model: nn.Module) -> bool:
    return is_prepared(model) and not has_stock_adapters(unwrap(model))


def _check_model(outer: nn.Module) -> None:
    """Raise if no stream of plain weights can give vLLM this model."""
    outer = unwrap(outer)
    model = inner_model(outer)
    if has_stock_adapters(outer) and (model is outer or selected_names(model)):
        raise UnsupportedError(
            "The weights for vLLM can be merged with optlinear's adapters, or with those of a PeftModel, but "
            "this model has others. Give the adapter's config to Init, and to nothing else."
        )
    if len({identity(acting_on(module, "weight"), "weight") for module in tied_to_embedding(model)}) > 1:
        raise UnsupportedError(
            "vLLM keeps the embedding and the head tied, but the adapter changes them differently. Set "
            "ensure_weight_tying=True in its config."
        )


def _check_base_files(model: Any) -> None:
    """In colocate mode vLLM builds its model from the base's own files, and ours must have those shapes."""
    stored = type(model.config).get_config_dict(model.name_or_path)[0]
    text = stored.get("text_config") or stored
    has_entry = stored.get("quantization_config") or text.get("quantization_config")
    if has_entry or side_settings(model.name_or_path) or Path(model.name_or_path, INDEX_FILE).exists():
        raise UnsupportedError(
            f"vLLM would open {model.name_or_path}, which is stored quantized, and could not take decoded "
            f"weights. Use vllm_mode='server' with an unquantized copy. {_MERGE_FIRST}"
        )
    size = text.get("vocab_size")
    tables = [input_embedding(model), output_embedding(model)]
    rows = min(full_shape(base_weight(table))[0] for table in tables if table is not None)
    if size is not None and rows > size:
        raise UnsupportedError(
            f"The model has grown to {rows} tokens, but vLLM would open {model.name_or_path}, which has "
            f"{size}. Use vllm_mode='server' with a copy that has the new tokens. {_MERGE_FIRST}"
        )


def _under_stock_peft(module: Any, model: nn.Module, dense: Weights, values: bool = True) -> Weights:
    """TRL's own stream of the dense weights, and then the packed ones, merged with TRL's own function."""
    from torch.distributed.tensor.experimental import implicit_replication

    yield from ((name, weight) for name, weight in dense if ".adapters." not in name)
    inner = inner_model(unwrap(model))
    modules = plain_modules(inner)
    for site in packed_sites(inner):
        if "original_module" in site.path:
            continue
        weight = site.frozen_host.stored_weight() if values else site.without_values()
        if values and is_adapted_layer(layer := modules[site.path.rpartition(".")[0]]):
            with gathered(layer.parameters()), implicit_replication():
                merged = unsharded(
                    module._merge_lora(layer, weight.T if site.transposed else weight)
                ).detach()
            weight = merged.T.contiguous() if site.transposed else merged
        yield site.key.replace(".base_layer", ""), weight


# Trainers that wait for each batch of completions


def _checking(stock: Function) -> Function:
    def __init__(self: Any, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        if not is_prepared(model):
            return stock(self, model, *args, **kwargs)
        _check_model(model)
        if given_arguments(stock, self, model, *args, **kwargs)["mode"] == "colocate":
            _check_base_files(inner_model(unwrap(model)))
        # TRL's own checks are of what it can merge, and it merges nothing of ours.
        with passing_as_plain(model if _is_ours_alone(model) else None):
            return stock(self, model, *args, **kwargs)

    return __init__


def _named_params(module: Any, stock: Function) -> Function:
    def iterate(self: Any) -> Weights:
        if not is_prepared(self.model):
            return stock(self)
        _check_model(self.model)
        if _is_ours_alone(self.model):
            return _on_device(merged_tensors(self.model), self)
        return _on_device(_under_stock_peft(module, self.model, stock(self)), self)

    return iterate


def _on_device(weights: Weights, owner: Any) -> Weights:
    return ((name, weight.to(owner.accelerator.device)) for name, weight in weights)


def _generation_patches(module: Any) -> list[Patch]:
    return [
        Patch(module.VLLMGeneration, "__init__", "model mode", _checking),
        Patch(module.VLLMGeneration, "_iter_named_params", "self", partial(_named_params, module)),
    ]


# Trainers that go on while vLLM generates


def _manifest(module: Any, stock: Function) -> Function:
    """The weights' names and shapes. Only one rank calls this, so it must not gather anything."""

    def iterate(model: nn.Module) -> Weights:
        if not is_prepared(model):
            return stock(model)
        _check_model(model)
        if _is_ours_alone(model):
            return merged_tensors(model, buffers=True, values=False)
        return _under_stock_peft(module, model, stock(model), values=False)

    return iterate


def _streaming(module: Any, stock: Function) -> Function:
    def iterate(self: Any) -> Weights:
        if not is_prepared(self.model):
            return stock(self)
        if _is_ours_alone(self.model):
            return _on_device(merged_tensors(self.model, buffers=True), self)
        # TRL's stream follows the manifest, where the packed weights come last and have no values.
        dense = ((name, weight) for name, weight in stock(self) if not weight.is_meta)
        return _on_device(_under_stock_peft(module, self.model, dense), self)

    return iterate


def _never_adapter_alone(stock: Function) -> Function:
    """Always send merged weights.

    The server's base is not the quantized one, so the adapter would not fit it.
    """

    def select(server_info: object, model: nn.Module, *args: Any, **kwargs: Any) -> bool:
        return not is_prepared(model) and stock(server_info, model, *args, **kwargs)

    return select


def _async_patches(trainer: str, module: Any) -> list[Patch]:
    return [
        Patch(module, "_iter_vllm_named_params", "model", partial(_manifest, module)),
        Patch(module, "select_adapter_sync", "server_info model", _never_adapter_alone),
        Patch(getattr(module, trainer), "_streaming_iter", "self", partial(_streaming, module)),
    ]


MODULES: list[tuple[str, Callable[[Any], list[Patch]]]] = [
    ("trl.generation.vllm_generation", _generation_patches),
    ("trl.trainer.async_grpo_trainer", partial(_async_patches, "AsyncGRPOTrainer")),
    (
        "trl.experimental.async_distillation.async_distillation_trainer",
        partial(_async_patches, "AsyncDistillationTrainer"),
    ),
]
