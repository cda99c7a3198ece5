"""Making the adapter that a script asks PEFT for as one of ours."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from optlinear.checkpoint.hub import place_options
from optlinear.checkpoint.peft_keys import without_prefix
from optlinear.config import AdapterConfig
from optlinear.model.manage import add_adapter
from optlinear.patches.peft import shown
from optlinear.patches.peft.answers import Answers
from optlinear.selection.candidates import find_candidates


def add_scripts_adapter(model: nn.Module, config: AdapterConfig, given: dict[str, Any]) -> None:
    """Carry out a call of `get_peft_model` that has these arguments. `config` stands for the script's own."""
    name, theirs = given["adapter_name"], given["peft_config"]
    with torch.random.fork_rng(devices=[]):
        add_adapter(model, config, name)
    answers, start = Answers(model), getattr(config, "init", None)
    if start in ("zero", "gaussian"):
        _draw_as_peft(model, name, is_gaussian=start == "gaussian")
    answers.set_adapter(name, inference_mode=theirs.inference_mode)
    saved = answers.peft_config[name]
    saved.task_type = theirs.task_type or saved.task_type
    saved.revision = given["revision"] or theirs.revision or saved.revision


def _draw_as_peft(model: Any, name: str, is_gaussian: bool) -> None:
    """Draw LoRA's start from torch's generator as PEFT does, so that a seed gives the run that it did."""
    tensors = shown.adapter_state(model, name)
    owners = {site.path for site in find_candidates(model) if site.is_parameter}
    # PEFT adapts all the bare parameters first, and then the modules.
    for key in sorted(tensors, key=lambda key: _owner(key) not in owners):
        if key.endswith(".lora_A.weight"):
            b = tensors[key.removesuffix("A.weight") + "B.weight"]
            tensors[key] = _linear_start(tensors[key], b, is_gaussian).to(model.dtype).float()
        elif key.endswith(".lora_embedding_B"):
            a = tensors[key.removesuffix("B") + "A"]
            # PEFT fills both matrices once, and then again.
            torch.randn(a.shape)
            tensors[key] = torch.randn(tensors[key].shape).normal_().to(model.dtype).float()
    shown.set_adapter_state(model, name, tensors)


def _owner(key: str) -> str:
    """The path of the module that a tensor of PEFT's belongs to."""
    return without_prefix(key).partition(".lora_")[0].replace(".base_layer", "")


def _linear_start(a: Tensor, b: Tensor, is_gaussian: bool) -> Tensor:
    # PEFT's matrices are linear layers, which draw values of their own when they are made.
    start = torch.empty(a.shape).uniform_()
    torch.empty(b.shape).uniform_()
    if is_gaussian:
        return start.normal_(std=1 / len(start))
    return nn.init.kaiming_uniform_(start, a=math.sqrt(5))


def load_scripts_adapter(model: nn.Module, given: dict[str, Any]) -> None:
    """Carry out a call of `PeftModel.from_pretrained`, which passes over keywords that it does not know."""
    where = place_options(given)
    Answers(model).load_adapter(
        given["model_id"], given["adapter_name"], given["config"], is_trainable=given["is_trainable"], **where
    )
