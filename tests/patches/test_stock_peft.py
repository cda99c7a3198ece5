"""Stock PEFT on a packed base does all that it is asked, or raises. So does a run that cannot train."""

import copy

import peft
import pytest
import torch
import transformers
from peft import prepare_model_for_kbit_training

import optlinear
from optlinear import LoRAConfig, PVeRAConfig, StateError, UnsupportedError
from tests.patches.twins import trl_trainer
from tests.support import (
    LORA,
    NF4,
    close,
    decoded_twin,
    enable_checkpointing,
    gradients,
    load,
    logits,
    perturb,
    rows,
    tokens,
    training_arguments,
)

TARGETS = {"target_modules": ["q_proj", "down_proj"]}


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=4, use_dora=True, modules_to_save=["o_proj"], **TARGETS),
        peft.LoraConfig(r=4, modules_to_save=["mlp"], bias="all", target_modules=["q_proj"]),
        peft.LoraConfig(r=4, lora_bias=True, trainable_token_indices=[5], **TARGETS),
        peft.IA3Config(),
        peft.VeraConfig(r=4, **TARGETS),
        peft.LoHaConfig(r=4, **TARGETS),
        peft.LNTuningConfig(),
        peft.LoraConfig(r=4, layer_replication=[[0, 2], [1, 2]], **TARGETS),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_it_trains_and_saves_what_it_does_on_the_decoded_weights(config, llama, tmp_path):
    packed = load(llama, None, NF4)
    results = []
    for base in (decoded_twin(packed, llama), packed):
        torch.manual_seed(0)
        model = perturb(peft.get_peft_model(base, copy.deepcopy(config)))
        results.append((logits(model), gradients(model)))
    close(results[1], results[0], 1e-4)
    model.save_pretrained(tmp_path)
    close(logits(peft.PeftModel.from_pretrained(load(llama, None, NF4), tmp_path)), results[0][0], 1e-4)


def test_llama_adapter_needs_no_parameter_in_the_attention(tied):
    config = peft.AdaptionPromptConfig(adapter_len=2, adapter_layers=2, task_type="CAUSAL_LM")
    packed, results = load(tied, None, NF4), []
    for base in (decoded_twin(packed, tied), packed):
        torch.manual_seed(0)
        model = perturb(peft.get_peft_model(base, copy.deepcopy(config)))
        results.append((logits(model), gradients(model)))
    close(results[1], results[0], 1e-4)


def test_repeated_blocks_share_their_packed_weights(llama):
    base = load(llama, None, NF4)
    before = optlinear.report(base)
    model = peft.get_peft_model(base, peft.LoraConfig(r=1, layer_replication=[[0, 2]] * 3))
    after = optlinear.report(model)
    assert len(base.model.layers) == 6
    assert after.base_bytes == before.base_bytes
    assert after.total_parameters - after.trainable_parameters == before.total_parameters


@pytest.mark.filterwarnings("ignore:.*stay dense")
@pytest.mark.parametrize("kind", ["GLORA", "LN_TUNING", "PACA"])
def test_a_method_that_needs_dense_targets_is_refused_with_advice_that_works(kind, llama):
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind](target_modules=["q_proj"])
    model = load(llama, None, NF4)
    names = list(dict(model.named_modules()))
    with pytest.raises(UnsupportedError, match=r"skip_modules=\['q_proj'\]"):
        peft.get_peft_model(model, copy.deepcopy(config))
    assert list(dict(model.named_modules())) == names
    spared = load(llama, None, NF4, init={"skip_modules": ["q_proj"]})
    assert any(gradient.any() for gradient in gradients(peft.get_peft_model(spared, config)).values())


@pytest.mark.parametrize("base", ["llama", "gpt2"], indirect=True)
def test_unload_gives_the_base_back_and_a_merge_in_place_is_refused(base):
    model = load(base, None, NF4)
    bare = logits(model)
    wrapped = perturb(peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear")))
    with pytest.raises(optlinear.OptlinearError, match="merge_and_dequantize_lora"):
        copy.deepcopy(wrapped).merge_and_unload()
    close(logits(optlinear.merge_and_dequantize_lora(wrapped)), logits(wrapped), 1e-4)
    close(logits(wrapped.unload()), bare, 0)
    assert not hasattr(model, "peft_config")


def test_packed_experts_are_refused_with_advice_that_works(mixtral, tmp_path):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    right = peft.get_peft_model(decoded_twin(load(mixtral, None, NF4), mixtral), copy.deepcopy(config))
    right.save_pretrained(tmp_path)
    model = load(mixtral, None, NF4)
    with pytest.raises(UnsupportedError, match=r"experts.*config to Init"):
        peft.get_peft_model(model, copy.deepcopy(config))
    with pytest.raises(UnsupportedError, match="load_adapter"):
        peft.PeftModel.from_pretrained(model, tmp_path)
    optlinear.load_adapter(model, tmp_path)
    close(logits(model), logits(right), 1e-4)
    assert load(mixtral, config, NF4).get_nb_trainable_parameters() == right.get_nb_trainable_parameters()
    with pytest.warns(UserWarning, match="stay dense"):
        spared = load(mixtral, None, NF4, init={"skip_modules": ["experts"]})
    right = peft.PeftModel.from_pretrained(decoded_twin(spared, mixtral), tmp_path)
    close(logits(peft.PeftModel.from_pretrained(spared, tmp_path)), logits(right), 1e-4)


def test_two_stacked_adapters_are_only_saved_merged(llama, tmp_path):
    model = perturb(load(llama, quant=NF4))
    with pytest.warns(UserWarning, match="no adapter file can hold the two"):
        stacked = perturb(peft.get_peft_model(model, peft.LoraConfig(r=4)))
    for save in (
        stacked.save_pretrained,
        model.save_pretrained,
        lambda p: optlinear.save_adapter(stacked, p),
    ):
        with pytest.raises(StateError, match="merge_and_dequantize_lora"):
            save(tmp_path)
    assert not list(tmp_path.iterdir())
    optlinear.merge_and_dequantize_lora(stacked).save_pretrained(tmp_path)
    close(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(stacked), 1e-4)


@pytest.mark.parametrize(
    "own", [LoRAConfig(4, use_dora=True, bias="all", modules_to_save=["norm"]), PVeRAConfig(r=4)]
)
def test_an_untrained_adapter_gives_way(own, llama, tmp_path):
    with pytest.warns(UserWarning, match="switched off"):
        stacked = perturb(peft.get_peft_model(load(llama, own, NF4), peft.LoraConfig(r=4)))
    stacked.save_pretrained(tmp_path)
    close(logits(load(tmp_path, None, NF4)), logits(stacked))


def test_a_leftover_prepare_model_for_kbit_training_is_harmless(llama):
    model = perturb(load(llama, quant=NF4, dtype=torch.bfloat16))
    expected = gradients(model)
    assert prepare_model_for_kbit_training(model) is model
    close(gradients(model), expected, 0)
    assert model.model.layers[0].gradient_checkpointing
    assert model.model.norm.weight.dtype == torch.bfloat16
    other = prepare_model_for_kbit_training(torch.nn.Linear(2, 2).bfloat16())
    assert (other.weight.dtype, other.weight.requires_grad) == (torch.float32, False)


# A run in which nothing can train


def frozen(model):
    return model.requires_grad_(False)


def calling(method, *args):
    return lambda model: getattr(model, method)(*args) or model


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(
    ("spoil", "advice", "mend"),
    [
        (frozen, r"set_adapter\(model, 'default'\)", lambda model: optlinear.set_adapter(model, "default")),
        (calling("disable_adapters"), "enable_adapters", calling("enable_adapters")),
        (calling("merge_adapter"), "unmerge_adapters", optlinear.unmerge_adapters),
        (calling("unload"), "Give Init", lambda model: optlinear.add_adapter(model, LORA, "default")),
    ],
    ids=["frozen", "disabled", "merged", "no adapter"],
)
def test_the_first_backward_raises_and_its_advice_works(spoil, advice, mend, reentrant, llama):
    model = spoil(load(llama))
    if reentrant is not None:
        enable_checkpointing(model, reentrant)
    loss = model.train()(input_ids=tokens(), labels=tokens()).loss
    with pytest.raises(StateError, match=f"Nothing can train.*{advice}"):
        (loss / 2).backward()
    mend(model)
    assert any(gradient.any() for gradient in gradients(model).values())


def test_trainers_raise_too_also_under_stock_peft(llama, tmp_path):
    load(llama).save_pretrained(tmp_path / "adapter")
    stock = peft.PeftModel.from_pretrained(load(llama, None, NF4), tmp_path / "adapter")
    enable_checkpointing(stock, False)
    for trainer in (
        transformers.Trainer(stock, training_arguments(tmp_path), train_dataset=rows()),
        trl_trainer("SFT", frozen(load(llama)), tmp_path),
        trl_trainer("DPO", frozen(load(llama)), tmp_path, settings={"gradient_checkpointing": False}),
    ):
        with pytest.raises(StateError, match="Nothing can train"):
            trainer.train()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_frozen_model_may_be_part_of_a_run_that_trains_something(reentrant, llama):
    teacher, student = frozen(load(llama)).train(), load(llama).train()
    for model in (teacher, student):
        enable_checkpointing(model, reentrant)
    inputs = {"input_ids": tokens(), "labels": tokens()}
    (student(**inputs).loss * teacher(**inputs).loss).backward()
    scale, prompt = torch.ones((), requires_grad=True), torch.ones(2, 9, 40, requires_grad=True)
    (teacher(**inputs).loss * scale).backward()
    teacher(inputs_embeds=prompt, labels=tokens()).loss.backward()
    assert scale.grad != 0
    assert prompt.grad.any()
    assert any(p.grad is not None and p.grad.any() for p in student.parameters())
