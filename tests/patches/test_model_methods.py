"""The names that people type on an adapter model, against PEFT's and transformers' own."""

import copy
import json

import accelerate
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import optlinear
from optlinear import ConfigError, LoRAConfig, NonFiniteError, PVeRAConfig, StateError
from tests.patches.twins import adapter_values, peft_twin
from tests.support import LORA, NF4, close, decoded_twin, load, logits, perturb, plain, tokens, trainable


def peft_lora(**fields):
    return peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], **fields)


@pytest.fixture
def model(llama):
    return perturb(load(llama, quant=NF4))


@pytest.fixture(params=["the model", "as_peft"])
def shown(request, model):
    return optlinear.as_peft(model) if request.param == "as_peft" else model


def test_the_counts_and_the_config_are_pefts(shown, model, capsys):
    twin = peft_twin(model)
    for one in (shown, twin):
        one.print_trainable_parameters()
    ours, theirs = capsys.readouterr().out.splitlines()
    assert ours == theirs
    assert shown.peft_config == twin.peft_config
    assert shown.active_peft_config is shown.peft_config["default"]
    assert (shown.active_adapter, shown.active_adapters) == ("default", ["default"])
    assert shown.get_base_model() is model


def test_disabling_merging_and_unloading(shown, model, llama):
    adapted, bare = logits(model), logits(load(llama, None, NF4))
    with shown.disable_adapter():
        close(logits(shown), bare, 0)
    shown.disable_adapters()
    close(logits(shown), bare, 0)
    merged = shown.merge_and_unload(safe_merge=True)
    shown.enable_adapters()
    close(logits(shown), adapted, 0)
    close(logits(merged), adapted, 1e-4)
    assert not hasattr(merged, "peft_config")
    assert shown.unload() is model
    close(logits(model), bare, 0)


def test_merge_and_unload_takes_named_adapters_and_checks_them(model):
    model.add_adapter("other", peft_lora(init_lora_weights=False))
    merged = model.merge_and_unload(adapter_names=["other"])
    assert model.active_adapters() == ["default"]
    model.set_adapter("other")
    close(logits(merged), logits(model), 1e-4)
    next(p for p in model.parameters() if p.requires_grad).data.fill_(torch.nan)
    with pytest.raises(NonFiniteError):
        model.merge_and_unload(safe_merge=True)


def test_merge_adapter_works_in_place_on_an_unquantized_base(llama):
    model = perturb(load(llama))
    before, layer = logits(model), model.model.layers[0].mlp.up_proj
    weight = layer.full_weight()
    model.merge_adapter()
    close(layer.full_weight(), weight + layer.get_delta_weight("default"))
    close(logits(model), before)
    model.unmerge_adapter()
    close(layer.full_weight(), weight, 0)


def test_the_order_of_add_adapters_arguments_says_whether_it_activates(model):
    model.add_adapter("first", peft_lora())
    model.add_adapter(adapter_name="second", peft_config=LORA)
    assert model.active_adapters() == ["default"]
    model.add_adapter(peft_lora(), adapter_name="third")
    assert model.active_adapters() == ["third"]
    assert all(".third." in name for name in trainable(model))
    model.delete_adapter(["third", "first"])
    assert (list(model.peft_config), model.active_adapter) == (["default", "second"], "default")
    with pytest.raises(ConfigError, match="autocast_adapter_dtype"):
        model.add_adapter("fourth", LORA, autocast_adapter_dtype=False)


def test_transformers_own_methods_do_what_they_do_on_a_plain_model(model, llama, tmp_path):
    model.save_pretrained(tmp_path / "saved")
    results = []
    for one in (load(llama, None, NF4), decoded_twin(model, llama)):
        one.train().load_adapter(str(tmp_path / "saved"), "loaded")
        state = [one.training, one.active_adapters(), any(".loaded." in name for name in trainable(one))]
        one.add_adapter(peft_lora(), "added")
        state += [one.active_adapters(), len(trainable(one))]
        one.set_adapter("loaded")
        results.append((state, logits(one), one.get_adapter_state_dict()))
    assert results[0][0] == results[1][0]
    close(results[0][1:], results[1][1:], 1e-4)


def test_load_adapter_replaces_and_takes_a_state_dict(model, llama, tmp_path):
    model.save_pretrained(tmp_path / "inner")
    fresh, bare = load(llama, LoRAConfig(2), NF4), load(llama, None, NF4)
    fresh.load_adapter(tmp_path, adapter_kwargs={"subfolder": "inner"}, is_trainable=True)
    bare.load_adapter(
        peft_config=model.peft_config["default"], adapter_state_dict=model.get_adapter_state_dict()
    )
    close(trainable(fresh), trainable(model), 0)
    close(logits(bare), logits(model), 0)
    with pytest.raises(ConfigError, match="no adapter 'other'"):
        fresh.load_adapter(tmp_path / "inner", "other", hotswap=True)
    with pytest.raises(ConfigError, match="key_mapping"):
        fresh.load_adapter(tmp_path / "inner", key_mapping={"a": "b"})


def test_what_only_stock_peft_does_is_left_to_it(llama, tmp_path):
    model = load(llama, None, NF4)
    model.add_adapter(peft.IA3Config())
    perturb(model).save_pretrained(tmp_path)
    again = load(llama, None, NF4)
    again.load_adapter(str(tmp_path))
    close(logits(again), logits(model))
    close(logits(optlinear.merge_and_dequantize_lora(again)), logits(model), 1e-4)
    with pytest.raises(ConfigError, match="IA3"):
        load(llama).add_adapter(peft.IA3Config(), "other")


@pytest.mark.parametrize("config", [LoRAConfig(4, modules_to_save=["norm"]), PVeRAConfig(r=4)])
def test_pefts_state_dict_functions_read_and_write_the_adapter(config, llama):
    source, target = perturb(load(llama, config, NF4)), load(llama, config, NF4)
    close(adapter_values(source), adapter_values(peft_twin(source)), 0)
    parameters = list(target.parameters())
    peft.set_peft_model_state_dict(target, adapter_values(source))
    close(logits(target), logits(source), 0)
    assert all(a is b for a, b in zip(parameters, target.parameters(), strict=True))


def test_changes_to_the_shown_config_are_saved_or_warned_of(model, tmp_path):
    model.peft_config["default"].base_model_name_or_path = "someone/base"
    model.peft_config["default"].lora_alpha = 99
    with pytest.warns(UserWarning, match="lora_alpha"):
        model.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (saved["base_model_name_or_path"], saved["lora_alpha"]) == ("someone/base", 8)


def test_other_models_and_the_users_own_definitions_are_untouched(llama):
    class Later:
        def unload(self):
            return "mixin"

    class Mine(transformers.LlamaForCausalLM, Later):
        def get_base_model(self):
            return "subclass", super().get_base_model()

    model, other = load(llama, auto=Mine), plain(llama)
    assert (model.unload(), model.get_base_model()) == ("mixin", ("subclass", model))
    assert not any(
        hasattr(m, n) for m in (other, type(other), model.model) for n in ("peft_config", "unload")
    )
    with pytest.raises(ValueError, match="No adapter loaded"):
        other.active_adapters()
    assert copy.deepcopy(model).peft_config == model.peft_config


def test_as_peft_is_a_peft_model_over_the_same_layers(model, llama, tmp_path):
    wrapped = optlinear.as_peft(model.eval())
    assert isinstance(wrapped, peft.PeftModel)
    assert wrapped.base_model.model is model
    assert wrapped.peft_type == "LORA"
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(wrapped.generate(tokens(), **options), peft_twin(model).generate(tokens(), **options))
    wrapped.save_pretrained(tmp_path, state_dict=wrapped.state_dict())
    close(logits(peft.PeftModel.from_pretrained(decoded_twin(model, llama), tmp_path)), logits(model), 1e-4)
    wrapped.load_adapter(tmp_path, "copy")
    assert wrapped.active_adapters == ["default"]
    assert all(".default." in name for name in trainable(model))
    assert optlinear.report(wrapped).adapted == optlinear.report(model).adapted
    with pytest.raises(StateError, match="at least one"):
        optlinear.as_peft(load(llama, None, NF4))


def test_other_libraries_ways_of_saving_write_the_adapter(model, llama, tmp_path):
    accelerator = accelerate.Accelerator(cpu=True)
    model.save_pretrained(tmp_path / "accelerate", is_main_process=True, save_function=accelerator.save)
    optlinear.save_adapter(torch.nn.ModuleDict({"wrapped": model}), tmp_path / "wrapper")
    for folder in ("accelerate", "wrapper"):
        close(
            logits(peft.PeftModel.from_pretrained(load(llama, None, NF4), tmp_path / folder)),
            logits(model),
            1e-4,
        )


def test_a_state_dict_has_no_base_and_restores_a_model_that_init_built(model, llama, tmp_path):
    accelerate.Accelerator(cpu=True).save_model(model, tmp_path)
    state, again = load_file(tmp_path / "model.safetensors"), load(llama, quant=NF4)
    assert not any(key.endswith("proj.weight") for key in state)
    again.load_state_dict(state)
    close(logits(again), logits(model), 0)
