"""All public names of PEFT's model, of its tuner and of its helpers, on a model with our adapters."""

import copy
import inspect
import pickle

import peft
import pytest
import torch
import transformers
from peft import functional, helpers
from peft.utils import hotswap
from transformers.utils import find_labels

import optlinear
from optlinear import ConfigError, LoRAConfig, StateError, UnsupportedError
from optlinear.patches.peft.answers import NAMES
from optlinear.patches.peft.shell import REFUSED
from tests.checkpoint.test_own_files import repository  # noqa: F401
from tests.patches.twins import peft_twin
from tests.support import NF4, VOCAB, close, gradients, load, logits, perturb, tokens, trainable

CONFIG = LoRAConfig(4, target_mods=["q_proj", "embed_tokens"], modules_to_save=["lm_head"])
# These are read, or called without arguments, and must give what they give in PEFT.
COMPARED = {
    *("active_adapter", "active_adapters", "active_peft_config", "base_model_torch_dtype", "peft_config"),
    *("get_layer_status", "get_model_status", "get_nb_trainable_parameters", "has_active_enabled_adapter"),
    *("modules_to_save", "peft_type", "targeted_module_names", "targeted_parameter_names"),
}
# Each of these has a test here, in test_model_methods.py or in test_weighted_adapters.py.
TESTED = {
    *("add_adapter", "add_weighted_adapter", "create_or_update_model_card", "delete_adapter", "forward"),
    *("disable_adapter", "disable_adapter_layers", "enable_adapter_layers", "generate", "get_base_model"),
    *("get_model_config", "healthcheck", "load_adapter", "merge_adapter", "merge_and_unload", "unload"),
    *("prepare_inputs_for_generation", "prepare_model_for_gradient_checkpointing", "print_healthcheck"),
    *("print_trainable_parameters", "push_to_hub", "save_pretrained", "set_adapter", "set_requires_grad"),
    *("supports_lora_conversion", "unmerge_adapter", "from_pretrained"),
}
# PEFT's helpers that are given a model. The first act on ours or raise, and the others need no patch.
PATCHED = {
    *("cast_adapter_dtype", "cast_mixed_precision_params", "delete_adapter", "get_base_model_state_dict"),
    *("get_layer_status", "get_model_status", "get_peft_model", "get_peft_model_state_dict", "set_adapter"),
    *("hotswap_adapter", "hotswap_adapter_from_state_dict", "prepare_model_for_compiled_hotswap"),
    *("prepare_model_for_kbit_training", "rescale_adapter_scale", "set_base_model_state_dict"),
    *("set_peft_model_state_dict", "set_requires_grad", "set_training"),
    *("replace_lora_weights_loftq", "replace_lora_weights_pissa"),
}
LEFT_TO_PEFT = {
    # They need no adapter, or add a stock one.
    *("find_kappa_target_modules", "inject_adapter_in_model", "create_arrow_model", "preprocess_loraga"),
    *("update_forward_signature", "update_generate_signature", "update_signature"),
    # Our layers take an input of any dtype.
    "disable_input_dtype_casting",
    # They are for other methods or starts, and say so.
    *("convert_to_lora", "save_as_lora"),
    *("initialize_kv_prefix_from_past_key_values", "initialize_kv_prefix_from_text"),
    *("get_eva_state_dict", "initialize_lora_eva_weights"),
}


@pytest.fixture
def model(llama):
    return perturb(load(llama, CONFIG, NF4))


@pytest.fixture(scope="module")
def pair(llama):
    """For tests that leave them as they are."""
    model = perturb(load(llama, CONFIG, NF4))
    return optlinear.as_peft(model), peft_twin(model)


def test_every_public_method_and_property_is_known():
    found = set()
    for cls in (peft.PeftModelForCausalLM, peft.LoraModel):
        members = inspect.getmembers(cls, lambda m: inspect.isroutine(m) or isinstance(m, property))
        found |= {name for name, _ in members if name[0] != "_"}
    assert found - {*dir(torch.nn.Module)} - COMPARED - TESTED == REFUSED.keys()


def test_every_helper_that_takes_a_model_is_known(pair):
    found = {}
    for module in (peft, functional, helpers, hotswap):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            is_own = function.__module__ == module.__name__ or name in getattr(module, "__all__", ())
            takes_model = {"model", "peft_model", "base_model"} & {*inspect.signature(function).parameters}
            if is_own and takes_model and name[0] != "_":
                found[name] = inspect.unwrap(function).__code__.co_filename
    assert found.keys() == PATCHED | LEFT_TO_PEFT
    assert all("optlinear" in found[name].replace(peft.__path__[0], "") for name in PATCHED)


@pytest.mark.parametrize("name", sorted(COMPARED))
def test_what_is_only_read_equals_pefts(name, pair):
    def read(one):
        return getattr(one, name)() if name.startswith("get_") else getattr(one, name)

    shell, twin = pair
    assert read(shell) == read(twin)
    if name == "get_layer_status":
        assert read(shell.model) == peft.get_layer_status(twin.model)
    elif name in NAMES:
        assert read(shell.model) == read(twin)


def test_what_cannot_work_raises_with_advice(pair):
    shell = pair[0]
    for name, advice in REFUSED.items():
        with pytest.raises(UnsupportedError, match=advice[:15]):
            getattr(shell, name)()
    functions = (peft.get_base_model_state_dict, peft.replace_lora_weights_loftq)
    for function in (*functions, hotswap.prepare_model_for_compiled_hotswap):
        with pytest.raises(UnsupportedError, match=function.__name__):
            function(shell)
    assert not shell.supports_lora_conversion()
    with pytest.raises(TypeError, match="conversion"):
        peft.convert_to_lora(shell, 2)
    with pytest.raises(StateError, match="add_adapter"):
        peft.get_peft_model(shell, peft.LoraConfig())


def test_the_health_check_is_pefts(pair):
    printed = []
    for key in ("is_ready", "summary", "adapter_state", "findings", "adapter_configurations"):
        ours, theirs = (one.healthcheck(max_trainable_params_percent=1)[key] for one in pair)
        assert ours == theirs
    pair[0].print_healthcheck(printed.append)
    assert "lora.Linear=2" in printed[0]


def test_the_shell_has_what_scripts_look_for(pair, tmp_path):
    shell, twin = pair
    model = shell.get_base_model()
    assert isinstance(shell, peft.PeftModelForCausalLM)
    assert shell.model is shell.base_model.model is model
    assert shell.config is model.config
    assert shell.get_model_config(shell)["model_type"] == "llama"
    assert inspect.signature(shell.forward) == inspect.signature(model.forward)
    assert find_labels(type(shell)) == ["labels"]
    close(*(one.prepare_inputs_for_generation(tokens())["input_ids"] for one in pair))
    shell.create_or_update_model_card(tmp_path)
    assert "library_name: peft" in (tmp_path / "README.md").read_text()
    for again in (copy.deepcopy(shell), pickle.loads(pickle.dumps(shell))):
        assert type(again) is type(shell) and again.model is not model
        close(logits(again), logits(twin), 1e-4)


def test_a_script_changes_the_model_through_the_shell(model, llama, tmp_path):
    shell, expected = optlinear.as_peft(model), gradients(model)
    shell.prepare_model_for_gradient_checkpointing(model)
    shell.gradient_checkpointing_enable()
    assert model.is_gradient_checkpointing
    close([*gradients(shell).values()], [*expected.values()])
    shell.generation_config = transformers.GenerationConfig(max_new_tokens=2, min_new_tokens=2)
    assert shell.eval().generate(tokens(1, 3)).shape == (1, 5)
    shell.resize_token_embeddings(VOCAB + 2)
    with pytest.warns(UserWarning, match="safetensors"):
        shell.save_pretrained(tmp_path, False, ["default"], True)
    close(logits(load(tmp_path, None)), logits(shell), 0)


def test_the_shell_pushes_its_adapter(pair, repository, llama):  # noqa: F811
    shell = pair[0]
    shell.push_to_hub("me/it")
    assert "library_name: peft" in (repository / "README.md").read_text()
    close(logits(shell.from_pretrained(load(llama, None, NF4), repository)), logits(shell), 1e-4)


def test_pefts_switches_act_on_our_adapters(model):
    shell, twin = optlinear.as_peft(model), peft_twin(model)
    for one in (shell, twin):
        one.add_adapter("other", peft.LoraConfig(r=2, lora_dropout=0.5))
    for step in (
        lambda one: one.base_model.disable_adapter_layers(),
        lambda one: one.base_model.enable_adapter_layers(),
        lambda one: functional.set_adapter(one, "other"),
        lambda one: functional.set_requires_grad(one, "default"),
        lambda one: functional.delete_adapter(one, "other", "lora_"),
    ):
        results = []
        for one in (shell, twin):
            step(one)
            status = peft.get_model_status(one)
            results.append(
                (status.enabled, status.available_adapters, status.enabled and status.requires_grad)
            )
        assert results[0] == results[1]
        close(logits(shell), logits(twin), 1e-4)
    functional.set_training(model, "default")
    assert model.lm_head.adapters["default"].training and not model.lm_head.training
    functional.cast_adapter_dtype(model.bfloat16(), "default")
    assert {value.dtype for value in trainable(model).values()} == {torch.float32}


def test_rescaling_equals_pefts(pair, llama):
    before, results = logits(pair[0]), []
    for one in pair:
        with helpers.rescale_adapter_scale(one, -0.5):
            results.append((logits(one), one.generate(tokens(), max_new_tokens=4)))
    close(*results, 1e-4)
    close(logits(pair[0]), before, 0)
    with pytest.raises(ConfigError, match="no such adapter"):
        helpers.rescale_adapter_scale(load(llama, optlinear.PVeRAConfig(r=4)), 2).__enter__()


def test_hotswapping_fills_the_adapter_in_place(model, pair, tmp_path):
    pair[0].save_pretrained(tmp_path)
    parameters = list(perturb(model, 2).parameters())
    hotswap.hotswap_adapter(optlinear.as_peft(model), str(tmp_path), "default")
    close(logits(model), logits(pair[1]), 1e-4)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))


def test_casting_for_mixed_precision_reaches_the_packed_base(model):
    expected = logits(model)
    peft.cast_mixed_precision_params(model, torch.float16)
    assert {model.dtype, model.model.layers[0].mlp.up_proj.weight.dtype} == {torch.float16}
    assert {value.dtype for value in trainable(model).values()} == {torch.float32}
    close(logits(model).float(), expected, 5e-2)
