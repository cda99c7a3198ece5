"""PEFT's optimizers and `Trainer`'s weight decay on our adapters, against stock PEFT."""

import copy
import io
from contextlib import nullcontext
from functools import partial

import bitsandbytes
import peft
import pytest
import torch
import transformers
from peft.optimizers import create_lorafa_optimizer, create_loraplus_optimizer, create_riemannian_optimizer

import optlinear
from optlinear import CheckpointError, LoRAConfig, PVeRAConfig
from tests.patches.twins import adapter_values, peft_twin
from tests.routes import fused_models
from tests.support import (
    LORA,
    NF4,
    close,
    enable_checkpointing,
    load,
    logits,
    perturb,
    rows,
    tokens,
    trainable,
    training_arguments,
)

# Every rate and the decay differ, and SGD does not magnify rounding errors as Adam does.
SGD = {"optimizer_cls": torch.optim.SGD, "lr": 0.02, "momentum": 0.5}
PLUS = {"loraplus_lr_ratio": 4, "loraplus_lr_embedding": 0.005, "loraplus_weight_decay": 0.5}
FACTORIES = {
    "create_loraplus_optimizer": partial(create_loraplus_optimizer, **SGD, **PLUS),
    "create_lorafa_optimizer": partial(create_lorafa_optimizer, lr=0.002, weight_decay=2.0),
    "create_riemannian_optimizer": partial(create_riemannian_optimizer, **SGD, weight_decay=0.5),
}
lora_plus, lora_fa, riemannian = FACTORIES.values()
lora = partial(LoRAConfig, 4, 8)
CASES = {
    "tables and biases": (
        "llama",
        lora(target_modules=["q_proj", "embed_tokens", "lm_head"], bias="all", alpha_pattern={"lm_head": 3}),
    ),
    "copies and rows": (
        "llama",
        lora(target_modules=["v_proj"], modules_to_save=["mlp", "lm_head"], trainable_token_indices=[5, 7]),
    ),
    "norms": ("gpt2", lora(target_modules=["c_attn"], modules_to_save=["ln_f", "wpe"], use_rslora=True)),
    "dora": ("llama", lora(target_modules=["q_proj", "embed_tokens"], use_dora=True)),
    "experts": ("mixtral", lora(target_parameters=["gate_up_proj", "down_proj", "gate.weight"])),
    "pvera": ("llama", PVeRAConfig(4, target_modules=["q_proj"], modules_to_save=["lm_head"])),
}


def train(model, optimizer, steps=2):
    """In eval mode, where neither dropout nor PVeRA draws anything."""
    ids = tokens(4, 12)
    for _ in range(steps):
        model.eval()(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def trainers_optimizer(model, folder):
    arguments = training_arguments(folder, optim="sgd", weight_decay=0.5)
    return transformers.Trainer(model, arguments).create_optimizer()


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.fixture
def model(llama):
    return perturb(load(llama, CASES["tables and biases"][1], NF4))


def test_every_factory_of_pefts_is_tested_here():
    assert {*peft.optimizers.__all__} == FACTORIES.keys()


@pytest.mark.parametrize(("base", "config"), CASES.values(), ids=CASES, indirect=["base"])
def test_each_optimizer_takes_pefts_steps(base, config, tmp_path):
    first = perturb(load(base, config, NF4))
    first_twin, start = peft_twin(first), copy.deepcopy(adapter_values(first))
    factories = [lora_plus, partial(trainers_optimizer, folder=tmp_path)]
    # Stock LoRA-FA takes DoRA's magnitudes for factors, and the Riemannian optimizer needs LoRA.
    factories += [] if getattr(config, "use_dora", False) else [lora_fa]
    factories += [] if isinstance(config, PVeRAConfig) else [riemannian]
    for index, create in enumerate(factories):
        model, twin = copy.deepcopy(first), copy.deepcopy(first_twin)
        train(model, create(optlinear.as_peft(model) if index % 2 else model))
        train(twin, create(twin))
        ours, theirs = adapter_values(model), adapter_values(twin)
        assert any(not torch.equal(ours[key], start[key]) for key in ours)
        for key, value in ours.items():
            # LoRA-FA projects in bf16.
            close(value, theirs[key], 1e-4 if create is lora_fa else 1e-5)


def test_lora_fa_gives_doras_magnitudes_plain_adamw(llama):
    model = perturb(load(llama, lora(target_modules=["q_proj", "v_proj"], use_dora=True), NF4))
    twin = peft_twin(model)
    # With other names for the magnitudes, stock PEFT's step finds its pairs.
    stock = lora_fa(twin)
    group = stock.param_groups[0]
    group["names"] = [name.replace("lora_magnitude", "magnitude") for name in group["names"]]
    train(twin, stock)
    ours, theirs = adapter_values(train(model, lora_fa(model))), adapter_values(twin)
    close(ours, theirs, 1e-4)


@pytest.mark.parametrize("create", FACTORIES.values(), ids=FACTORIES)
def test_two_adapters_each_step_as_one_alone_would(create, llama):
    model = load(llama, LORA, NF4)
    optlinear.add_adapter(model, LoRAConfig(2, 6, modules_to_save=["lm_head"]), "lora_A")
    optlinear.set_adapter(model, ["default", "lora_A"])
    perturb(model)
    alone = {name: copy.deepcopy(model) for name in ("default", "lora_A")}
    train(model, create(model), steps=1)
    for name, own in alone.items():
        own.set_requires_grad([other for other in alone if other != name], False)
        train(own, create(own), steps=1)
        close(model.get_adapter_state_dict(name), own.get_adapter_state_dict(name))


def test_an_idle_adapter_of_ours_leaves_lora_fa_on_stock_pefts_alone(llama):
    stacked = []
    for ours in (lora(use_dora=True), None):
        model = load(llama, ours, NF4)
        torch.manual_seed(0)
        with pytest.warns(UserWarning, match="switched off") if ours else nullcontext():
            model = peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False))
        stacked.append(logits(train(model, lora_fa(model))))
    close(*stacked, 1e-3)


@pytest.mark.parametrize("create", FACTORIES.values(), ids=FACTORIES)
def test_the_state_of_stock_pefts_optimizer_goes_on_here(create, model):
    twin = peft_twin(model)
    stock = create(twin)
    train(twin, stock)
    # ZeRO leaves such an entry in the state of LoRA-FA.
    stock.state.setdefault(stock.param_groups[0]["params"][0], {})
    peft.set_peft_model_state_dict(model, adapter_values(twin))
    optimizer = create(model)
    optimizer.load_state_dict(through_a_file(stock.state_dict()))
    close(adapter_values(train(model, optimizer)), adapter_values(train(twin, stock)), 1e-4)


def test_lora_fa_refuses_the_state_of_another_adapter(model, llama):
    optimizer = lora_fa(model)
    train(model, optimizer, steps=1)
    for config in (lora(target_modules=["v_proj"]), LoRAConfig(2, target_modules=["embed_tokens"])):
        with pytest.raises(CheckpointError, match="fits none of the parameters"):
            lora_fa(load(llama, config)).load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("create", FACTORIES.values(), ids=FACTORIES)
def test_trainer_resumes_each_optimizer_exactly(create, llama, tmp_path):
    def run(seed, checkpoint=None):
        torch.manual_seed(seed)
        model = perturb(load(llama, CASES["dora"][1], NF4), seed)
        arguments = training_arguments(tmp_path / str(seed), save_strategy="steps", save_steps=2)
        trainer = transformers.Trainer(
            model, arguments, train_dataset=rows(), optimizers=(create(model), None)
        )
        trainer.train(checkpoint)
        return model

    whole, resumed = run(0), run(1, str(tmp_path / "0" / "checkpoint-2"))
    assert trainable(resumed).keys() == trainable(whole).keys()
    close(adapter_values(resumed), adapter_values(whole), 0)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_the_fused_route_is_right_when_lora_fa_has_frozen_each_a(checkpoints, family_folder, kernel_calls):
    model = fused_models.trained(family_folder("llama"), lora(lora_dropout=0.2), dtype=torch.float32).train()
    if checkpoints:
        enable_checkpointing(model, reentrant=False)
    every = dict(zip(trainable(model), fused_models.gradients(fused_models.unfused(model)), strict=True))
    lora_fa(model)
    fused_models.assert_alike(fused_models.gradients(model), [every[name] for name in trainable(model)], 1e-4)
    assert {name.rpartition(".")[2] for name in trainable(model)} == {"lora_B"}
    assert kernel_calls["stack"] and not fused_models.refusals(model)


@pytest.mark.parametrize("by_trainer", [False, True])
def test_an_8_bit_optimizer_keeps_a_trained_embedding_in_32_bits(
    by_trainer, family_folder, tmp_path, request
):
    request.addfinalizer(bitsandbytes.optim.GlobalOptimManager.get_instance().initialize)
    config = lora(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    model = load(family_folder("llama"), config, NF4, dtype=torch.bfloat16)
    if by_trainer:
        optimizer = transformers.Trainer(
            model, training_arguments(tmp_path, optim="adamw_8bit")
        ).create_optimizer()
    else:
        optimizer = create_loraplus_optimizer(
            model, bitsandbytes.optim.AdamW8bit, lr=0.01, loraplus_lr_ratio=2
        )
    train(model, optimizer, steps=1)
    copies = [table.adapters["default"].weight for table in (model.get_input_embeddings(), model.lm_head)]
    assert [optimizer.state[weight]["state1"].dtype for weight in copies] == [torch.float32, torch.uint8]
