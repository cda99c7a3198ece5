"""Helpers for the tests of what a saved folder gives back."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import optlinear
from optlinear import LoRAConfig, QuantizationConfig
from tests.support import (
    NF4,
    gradients,
    load,
    perturb,
    plain,
    rows,
    training_arguments,
)

INT8 = QuantizationConfig(format="int8")
WIDE = {"hidden_size": 64, "intermediate_size": 64}
quiet = pytest.mark.filterwarnings("error::UserWarning")


def merged(adapter, base=None, **options):
    output = adapter.with_name(f"{adapter.name} merged")
    return plain(optlinear.merge_and_overwrite_lora(base, adapter, output, overwrite=True, **options))


def changed_copy(base, folder, change):
    shutil.copytree(base, folder)
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def negate_a_layer(tensors):
    tensors["model.layers.1.mlp.up_proj.weight"].neg_()


def step(model):
    gradients(model)
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.5).step()
    return model


def run(model, folder, checkpoint=None, **changes):
    arguments = training_arguments(folder, max_steps=2, save_strategy="steps", save_steps=1, **changes)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows(), eval_dataset=rows(2))
    trainer.train(checkpoint and str(checkpoint))
    return trainer


def with_second_adapter(base, active):
    model = perturb(load(base, quant=NF4))
    optlinear.add_adapter(model, LoRAConfig(2, target_mods=["q_proj", "up_proj"]), "task")
    optlinear.set_adapter(model, active)
    return perturb(model, seed=2)
