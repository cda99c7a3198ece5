"""`num_parameters` and `get_memory_footprint`, against transformers' and PEFT's own on dense weights."""

import itertools

import peft
import pytest
import transformers

import optlinear
from optlinear import LoRAConfig, PVeRAConfig
from tests.patches.twins import peft_twin
from tests.support import NF4, load, plain, tokens, training_arguments

TABLES = {"embedding_format": "int8"}
OFFLOADED = {"offload": True, "offload_ratio": 0.5}
CASES = [
    ("llama", LoRAConfig(4, bias="all", modules_to_save=["embed_tokens", "lm_head"]), None),
    ("llama", LoRAConfig(4, target_modules=["q_proj", "embed_tokens"], use_dora=True), TABLES),
    ("tied", LoRAConfig(4, trainable_token_indices=[5, 7], **OFFLOADED), TABLES),
    ("gpt2", PVeRAConfig(4), None),
    ("mixtral", LoRAConfig(4, target_parameters=["gate_up_proj", "down_proj"]), None),
]


def counts(model):
    return [model.num_parameters(*flags) for flags in itertools.product((False, True), repeat=2)]


@pytest.mark.parametrize(("base", "config", "init"), CASES, indirect=["base"])
def test_the_parameters_are_pefts_and_the_bytes_the_reports(base, config, init):
    model = load(base, config, NF4, init=init)
    twin = peft_twin(model)
    assert counts(model) == counts(optlinear.as_peft(model)) == counts(twin)
    assert counts(model.base_model) == counts(twin.get_base_model().base_model)
    report, buffers = optlinear.report(model), sum(buffer.nbytes for buffer in model.buffers())
    assert (
        model.get_memory_footprint()
        == report.base_bytes + report.dense_bytes + report.adapter_bytes + buffers
    )


@pytest.mark.parametrize("config", [LoRAConfig(4, **OFFLOADED), PVeRAConfig(4)])
def test_an_unquantized_base_has_pefts_footprint(config, tied):
    model = load(tied, config)
    twin = peft_twin(model)
    for with_buffers in (False, True):
        assert model.get_memory_footprint(with_buffers) == twin.get_memory_footprint(with_buffers)
    assert model.model.get_memory_footprint() == twin.get_base_model().model.get_memory_footprint()


def test_stock_peft_and_trainer_count_a_packed_base_as_a_dense_one(llama, tmp_path):
    found = []
    for base in (load(llama, None, NF4, init=TABLES), plain(llama)):
        model = peft.get_peft_model(base, peft.LoraConfig(r=4, modules_to_save=["embed_tokens"]))
        trainer = transformers.Trainer(model, training_arguments(tmp_path))
        operations = trainer.floating_point_ops({"input_ids": tokens()})
        found.append((counts(model), model.get_nb_trainable_parameters(), operations))
    assert found[0] == found[1]


def test_layers_of_bitsandbytes_beside_our_adapter_count_in_full(llama):
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True)
    model = plain(llama, quantization_config=quantization, device_map="cpu")
    before = model.num_parameters()
    optlinear.add_adapter(model, LoRAConfig(4, target_modules=["lm_head"]), "default")
    assert model.num_parameters() == before + 4 * sum(model.lm_head.weight.shape)
