"""The weights that TRL sends to vLLM: each one decoded and merged in turn, under the plain model's name."""

import sys
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from optlinear.basics.scoped import scoped
from optlinear.checkpoint.readers.packed_base import INDEX_FILE
from optlinear.errors import UnsupportedError
from optlinear.interop.architectures import output_embedding
from optlinear.interop.engines import full_shape, gathered, unsharded, unwrap
from optlinear.interop.stock_peft import inner_model, is_adapted_layer
from optlinear.layers.host import plain_modules, selected_names
from optlinear.layers.overlays import acting_on, base_weight, identity
from optlinear.layers.ownership import ownership
from optlinear.layers.sites import packed_sites
from optlinear.layers.token_rows import input_embedding, tied_to_embedding
from optlinear.loading.hf.inspection import side_settings
from optlinear.model.merging import merged_tensors
from optlinear.patches.patch import Function, given_arguments
from optlinear.patches.peft.recognition import passing_as_plain

if TYPE_CHECKING:
    from transformers import PreTrainedModel, Trainer
    from trl.generation.vllm_generation import VLLMGeneration

Weights = Iterator[tuple[str, Tensor]]
_MERGE_FIRST = (
    "Or merge it, with merge_and_dequantize_lora(model).save_pretrained(path), and start from that."
)


def _check_model(outer: nn.Module) -> None:
    """Raise if no stream of plain weights can give vLLM this model."""
    outer = unwrap(outer)
    model = inner_model(outer)
    if ownership(outer).has_stock_adapters and (model is outer or selected_names(model)):
        raise UnsupportedError(
            "The weights for vLLM can be merged with optlinear's adapters, or with those of a PeftModel, but "
            "this model has others. Give the adapter's config to Init, and to nothing else."
        )
    if len({identity(acting_on(module, "weight"), "weight") for module in tied_to_embedding(model)}) > 1:
        raise UnsupportedError(
            "vLLM keeps the embedding and the head tied, but the adapter changes them differently. Set "
            "ensure_weight_tying=True in its config."
        )


def _check_base_files(model: "PreTrainedModel") -> None:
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


def _under_stock_peft(stock: Function, model: nn.Module, dense: Weights, values: bool = True) -> Weights:
    """TRL's own stream of the dense weights, and then the packed ones, merged with TRL's own function."""
    from torch.distributed.tensor.experimental import implicit_replication

    yield from ((name, weight) for name, weight in dense if ".adapters." not in name)
    inner = inner_model(unwrap(model))
    modules = plain_modules(inner)
    for site in packed_sites(inner):
        if "original_module" in site.path:
            continue
        weight = site.frozen_host.stored_weight() if values else site.without_values()
        layer = modules[site.path.rpartition(".")[0]]
        if values and is_adapted_layer(layer):
            merge_lora = sys.modules[stock.__module__]._merge_lora
            with gathered(layer.parameters()), implicit_replication():
                merged = unsharded(merge_lora(layer, weight.T if site.transposed else weight)).detach()
            weight = merged.T.contiguous() if site.transposed else merged
        yield site.key.replace(".base_layer", ""), weight


def _on_device(weights: Weights, device: torch.device) -> Weights:
    return ((name, weight.to(device)) for name, weight in weights)


# Trainers that wait for each batch of completions

# During a sync, the streams of ours that TRL has read to their end.
_finished: ContextVar[list[Weights] | None] = ContextVar("optlinear_streams", default=None)


def checking(stock: Function) -> Function:
    def __init__(self: "VLLMGeneration", model: nn.Module, *args: Any, **kwargs: Any) -> None:
        _check_model(model)
        if given_arguments(stock, self, model, *args, **kwargs)["mode"] == "colocate":
            _check_base_files(inner_model(unwrap(model)))
        # TRL's own checks are of what it can merge, and it merges nothing of ours.
        with passing_as_plain(None if ownership(model).has_stock_adapters else model):
            return stock(self, model, *args, **kwargs)

    return __init__


def named_params(stock: Function) -> Function:
    def iterate(self: "VLLMGeneration") -> Weights:
        _check_model(self.model)
        if ownership(self.model).has_stock_adapters:
            weights = _under_stock_peft(stock, self.model, stock(self))
        else:
            weights = merged_tensors(self.model)
        return _noting_end(_on_device(weights, self.accelerator.device), _finished.get())

    return iterate


def _noting_end(weights: Weights, finished: list[Weights] | None) -> Weights:
    yield from weights
    if finished is not None:
        finished.append(weights)


def requiring_all_weights(stock: Function) -> Function:
    def sync_weights(self: "VLLMGeneration", *args: Any, **kwargs: Any) -> Any:
        finished: list[Weights] = []
        with scoped(_finished, finished):
            result = stock(self, *args, **kwargs)
        if not finished:
            raise UnsupportedError(
                "This version of TRL has not sent vLLM all the packed weights, so vLLM would generate with "
                "another model than the one in training. Set use_vllm=False, or install an earlier trl."
            )
        return result

    return sync_weights


# Trainers that go on while vLLM generates


def manifest(stock: Function) -> Function:
    """The weights' names and shapes. Only one rank calls this, so it must not gather anything."""

    def iterate(model: nn.Module) -> Weights:
        _check_model(model)
        if ownership(model).has_stock_adapters:
            return _under_stock_peft(stock, model, stock(model), values=False)
        return merged_tensors(model, buffers=True, values=False)

    return iterate


def streaming(stock: Function) -> Function:
    def iterate(self: "Trainer") -> Weights:
        if ownership(self.model).has_stock_adapters:
            # TRL's stream follows the manifest, where the packed weights come last and have no values.
            dense = ((name, weight) for name, weight in stock(self) if not weight.is_meta)
            weights = _under_stock_peft(stock, self.model, dense)
        else:
            weights = merged_tensors(self.model, buffers=True)
        return _on_device(weights, self.accelerator.device)

    return iterate


def never_adapter_alone(stock: Function) -> Function:
    """Always send merged weights. The server's base is not the quantized one, which the adapter needs."""
    return lambda *args, **kwargs: False
