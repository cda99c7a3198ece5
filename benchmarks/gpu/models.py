"""The Llama-8B shape with a rank-16 LoRA, as each contender loads it."""

import contextlib
import importlib
import json
import shutil
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama

from benchmarks import common, contenders
from benchmarks.gpu import installed
from benchmarks.gpu.bench import free_memory
from benchmarks.gpu.installed import OURS, PEFT_BNB, PEFT_DENSE, PEFT_LIGER
from benchmarks.gpu.schedule import ROOT

EVERYONE = (OURS, PEFT_BNB, PEFT_LIGER, PEFT_DENSE)
_CONFIG = ROOT / "examples/configs/llama-3.1-8b.json"
# A little more than the activations and logits of a peer's longest step.
_WORKING_BYTES = 6 * 10**9


class Loaded(NamedTuple):
    model: torch.nn.Module
    megabytes: float


def settings(bench):
    """The fields of the Llama's config."""
    fields = json.loads(_CONFIG.read_text()) | bench.sizes.config
    if bench.blocks is not None:
        fields["num_hidden_layers"] = bench.blocks
    return fields


def checkpoint(bench):
    """The folder of random weights, which the first part to need it writes."""
    config = LlamaConfig(**settings(bench))
    if bench.claim("model"):
        bench.write("model", blocks=config.num_hidden_layers, width=config.hidden_size)
    try:
        return common.checkpoint("llama", config, device="cuda")
    except OSError as error:
        # A full disk would lose the records too, which are written beside the weights.
        shutil.rmtree(common.CACHE / "llama", ignore_errors=True)
        raise OSError("The weights could not be written. Set TMPDIR, or use fewer --blocks.") from error


def import_modules(contender):
    for module in installed.MODULES[contender]:
        importlib.import_module(module)


def load(contender, path, dtype):
    if contender == OURS:
        return contenders.ours(path, "cuda", dtype=dtype)
    return contenders.with_peft(path, "cuda", quantized=contender != PEFT_DENSE, dtype=dtype)


def load_together(bench, wanted, for_training):
    """Each installed contender's `Loaded`. They share the GPU, so that they can take turns."""
    path = checkpoint(bench)
    table = "Setting up"
    case = f"Load for `{bench.part}`"
    found = {}
    for contender in filter(installed.has, wanted):
        if bench.has_result(table, case, contender):
            continue
        work = partial(_set_up, contender, path, bench.dtype, for_training)
        loaded = bench.attempt(table, case, contender, work)
        if loaded is not None:
            found[contender] = loaded
    return found


def running(contender):
    """The context in which to call a contender's model. Liger replaces a function that all models share."""
    if contender != PEFT_LIGER:
        return contextlib.nullcontext()
    from liger_kernel.transformers.rope import liger_rotary_pos_emb

    return mock.patch.object(modeling_llama, "apply_rotary_pos_emb", liger_rotary_pos_emb)


def _set_up(contender, path, dtype, for_training):
    free_memory()
    before = torch.cuda.memory_allocated()
    model = load(contender, path, dtype)
    if contender == PEFT_LIGER:
        _apply_liger(model.get_base_model(), fused_loss=for_training)
    if for_training:
        model.activation_checkpointing_enable()
    else:
        _prepare_to_generate(contender, model, dtype)

    free_memory()
    free_bytes, _ = torch.cuda.mem_get_info()
    if contender != OURS and free_bytes < _WORKING_BYTES:
        raise MemoryError("it would leave the other contenders too little of the GPU. Try fewer --blocks.")
    return Loaded(model, (torch.cuda.memory_allocated() - before) / 1e6)


def _apply_liger(model, fused_loss):
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    # Liger also replaces these classes, which would reach every model that is loaded later.
    classes = {"LlamaRMSNorm": modeling_llama.LlamaRMSNorm, "LlamaMLP": modeling_llama.LlamaMLP}
    with mock.patch.multiple(modeling_llama, **classes):
        apply_liger_kernel_to_llama(rope=False, fused_linear_cross_entropy=fused_loss, model=model)


def _prepare_to_generate(contender, model, dtype):
    model.eval()
    for parameter in model.parameters():
        if not parameter.requires_grad:
            continue
        # A fresh adapter adds zeros, which would hide a fault in it.
        torch.nn.init.normal_(parameter, std=0.01)
        if contender != OURS:
            # PEFT is at its fastest with 16-bit adapters. With its default it casts every input to fp32.
            parameter.data = parameter.data.to(dtype)
